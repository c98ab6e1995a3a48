"""Fills the parts of the reference that are made from the code. `make docs` runs it.

A page marks such a part with two comments. The first names what goes between them: a docstring by its dotted path, or
one of `_TABLES`.

    <!-- made from fedext.store.folder -->
    <!-- end -->

The result is committed, so that the reference can be read without building the site.
"""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from docs.links import DOCS, with_links
from fedext.experiment.options.spec import OPTIONS

_PART = re.compile(r"^<!-- made from (.+?) -->\n.*?^<!-- end -->$", re.S | re.M)
_LISTS = {"tuned": "is tuned", "condition": "makes conditions", None: ""}


def _options() -> Iterator[str]:
    for group in dict.fromkeys(option.group for option in OPTIONS.values()):
        yield f"\n## {group.capitalize()}\n\n| Option | Meaning | Default | A list in a file |\n|---|---|---|---|"
        for option in (option for option in OPTIONS.values() if option.group == group):
            flag = f"`--{option.flag} {option.metavar}".rstrip() + "`" + ", repeatable" * option.is_repeatable
            usual = option.usual or (f"`{option.default}`" if option.default else "")
            meaning = re.sub(r"^\[?[a-z]", lambda start: start[0].upper(), option.help)
            yield f"| {flag} | {meaning} | {usual} | {_LISTS[option.lists]} |"


_TABLES: dict[str, Callable[[], Iterator[str]]] = {"the options": _options}


def filled(page: Path) -> str:
    def part(found: re.Match[str]) -> str:
        source = found[1]
        text = "\n".join(_TABLES[source]()) if source in _TABLES else inspect.getdoc(pkgutil.resolve_name(source))
        if not text:
            raise ValueError(f"{page} is made from {source}, which has no docstring.")
        return f"<!-- made from {source} -->\n{with_links(text.strip(), page)}\n<!-- end -->"

    return _PART.sub(part, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for path in DOCS.rglob("*.md"):
        path.write_text(filled(path), encoding="utf-8")
