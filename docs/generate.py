"""Fills the parts of the reference that are made from the code. `make docs` runs it.

A page marks such a part with two comments. The first names what goes between them: a docstring by its dotted path, or
one of `_TABLES`.

    <!-- made from fedext.store.folder -->
    <!-- end -->

api.py does the same for public names. The result is committed, so that the reference can be read without building
the site.
"""

import argparse
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from docs.api import for_repository
from docs.links import DOCS, with_links
from fedext.cli import make_parser
from fedext.cli.options import Parser
from fedext.experiment.options.names import DEFAULTS, Defaults
from fedext.experiment.options.spec import OPTIONS

_PART = re.compile(r"^<!-- made from (.+?) -->\n.*?^<!-- end -->$", re.S | re.M)
_LISTS = {"tuned": " A list is tuned.", "condition": " A list makes conditions.", None: ""}


def _options() -> Iterator[str]:
    for group in dict.fromkeys(option.group for option in OPTIONS.values()):
        yield f"\n## {group.capitalize()}\n"
        for option in (option for option in OPTIONS.values() if option.group == group):
            flag = f"--{option.flag} {option.metavar}".rstrip()
            usual = option.usual or (f"`{option.default}`" if option.default else "")
            meaning = re.sub(r"^\[?[a-z]", lambda start: start[0].upper(), option.help)
            more = f" Default: {usual}." * bool(usual) + " It can be repeated." * option.is_repeatable
            yield f"- **`{flag}`** {meaning}.{more}{_LISTS[option.lists]}"


def commands(parser: Parser) -> Iterator[Parser]:
    """Yield the parser of each command, and of those below it."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command
                yield from commands(command)


def _commands() -> Iterator[str]:
    for parser in commands(make_parser()):
        examples = "\n".join(f"# {purpose}\n{line}" for purpose, line in parser.examples.items())
        yield f"\n## {parser.prog}\n\n{parser.summary}\n\n```sh\n{examples}\n```\n"
        has_options = any(action.dest == "experiment" for action in parser._actions)
        for action in parser._actions:
            if action.help and action.dest != "help" and not (has_options and action.dest in OPTIONS):
                value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
                yield f"- `{' '.join([*action.option_strings, str(value)]).strip()}`: {action.help}."
        if has_options:
            yield "- The [options of an experiment](options.md)."


def _defaults() -> Iterator[str]:
    yield "| Data set | Model | Clients | Steps | Batch | Rate |\n|---|---|---|---|---|---|"
    rows = {f"`{name}`": usual for name, usual in DEFAULTS.items() if usual != Defaults()} | {"Any other": Defaults()}
    for name, usual in rows.items():
        model = f"`{usual.model}`" if usual.model else "`cnn` for images, or else `mlp`"
        clients = usual.clients or "One for each owner, or else 10"
        yield f"| {name} | {model} | {clients} | {usual.local_steps} | {usual.batch_size} | {usual.lr:g} |"


_TABLES: dict[str, Callable[[], Iterator[str]]] = {
    "the commands": _commands,
    "the defaults": _defaults,
    "the options": _options,
}


def filled(page: Path) -> str:
    def part(found: re.Match[str]) -> str:
        source = found[1]
        text = "\n".join(_TABLES[source]()) if source in _TABLES else inspect.getdoc(pkgutil.resolve_name(source))
        if not text:
            raise ValueError(f"{page} is made from {source}, which has no docstring.")
        return f"<!-- made from {source} -->\n{with_links(text.strip(), page)}\n<!-- end -->"

    text = page.read_text(encoding="utf-8")
    if len(re.findall(r"^<!-- ", text, re.M)) != 2 * text.count("<!-- end -->"):
        raise ValueError(f"A part of {page} lacks one of its two comments, so text of yours would be replaced.")
    return for_repository(_PART.sub(part, text))


if __name__ == "__main__":
    for path in DOCS.rglob("*.md"):
        path.write_text(filled(path), encoding="utf-8")
