"""The Python API as the reference shows it.

A page names an object as mkdocstrings would, but in a comment, with any options of mkdocstrings after it:

    <!-- ### ::: fedext.VirtualGrid { members: [now] } -->
    <!-- end -->

The site has mkdocstrings render it. For readers of the repository, plain Markdown is put between the two comments.
"""

import dataclasses
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any

import griffe

from docs.links import DOCS, with_links
from fedext.runtime.settings import Unsaid
from fedext.strategies import EventStrategy

ENTRY = re.compile(r"^(<!-- (#+) ::: (\S+)(?: (\{.*?\}))? -->)\n.*?^<!-- end -->$", re.S | re.M)


class ForReaders(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:  # all pages that show one lie one folder deep
            obj.docstring.value = with_links(obj.docstring.value, DOCS / "any" / "any.md")

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """Show a default as its value, not by a private name, and a strategy without the arguments that all share."""
        shared = inspect.signature(EventStrategy).parameters
        for name in shown_names():
            real, function = pkgutil.resolve_name(name), _callable(pkg[name.removeprefix("fedext.")])
            if function is None:
                continue
            is_strategy = isinstance(real, type) and EventStrategy in real.__mro__[1:]
            for one in (one for one in inspect.signature(real).parameters.values() if one.name in function.parameters):
                if is_strategy and one.name in shared:
                    del function.parameters[one.name]
                elif isinstance(one.default, Unsaid):  # its value hangs on other arguments
                    function.parameters[one.name].default = "..."
                elif isinstance(one.default, str | int | float) or dataclasses.is_dataclass(one.default):
                    function.parameters[one.name].default = repr(one.default)


def shown_names() -> list[str]:
    return [found[3] for page in DOCS.rglob("*.md") for found in ENTRY.finditer(page.read_text(encoding="utf-8"))]


def for_site(page: str) -> str:
    return ENTRY.sub(lambda found: f"{found[2]} ::: {found[3]}" + f"\n    options: {found[4]}" * bool(found[4]), page)


def for_repository(page: str) -> str:
    def entry(found: re.Match[str]) -> str:
        comment, level, name, options = found.groups("")
        shown = _package()[name.removeprefix("fedext.")]
        parts = [*_described(shown, level, "merge_init_into_class: false" not in options)]
        if "show_root_heading: false" in options:
            del parts[0]
        for member in re.findall(r"\w+", options.partition("[")[2].partition("]")[0]):
            parts += _described(shown[member], f"{level}#")
        return "\n".join([comment, "\n\n".join(parts), "<!-- end -->"])

    return ENTRY.sub(entry, page)


@cache
def _package() -> Any:
    extensions = griffe.load_extensions("dataclasses", ForReaders)
    return griffe.load("fedext", search_paths=[DOCS.parent], extensions=extensions, docstring_parser="numpy")


def _callable(shown: Any) -> Any:
    function = shown.members.get("__init__") if shown.is_class else shown
    return function if function and function.is_function else None


def _described(shown: Any, level: str, is_called: bool = True) -> Iterator[str]:
    yield f"{level} `{shown.name}`"
    if is_called and (function := _callable(shown)):
        yield textwrap.fill(_signature(shown.name, function), 112, initial_indent=" " * 4, subsequent_indent=" " * 8)
    for section in shown.docstring.parsed if shown.docstring else ():
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
            continue
        yield f"**{section.title or kind.capitalize()}**"
        if kind == "admonition":
            yield value.contents
        elif kind == "examples":
            yield from (text if part.value == "text" else f"```pycon\n{text}\n```" for part, text in value)
        else:
            names = (f"`{name}`: " if (name := getattr(item, "name", "") or item.annotation) else "" for item in value)
            texts = (item.description.strip().replace("\n", "\n  ").replace("\n  \n", "\n\n") for item in value)
            yield "\n".join(f"- {name}{text}" for name, text in zip(names, texts, strict=True))


def _signature(name: str, function: griffe.Function) -> str:
    written: list[str] = []
    for one in (one for one in function.parameters if one.name not in ("self", "cls")):
        if one.kind in (griffe.ParameterKind.var_positional, griffe.ParameterKind.var_keyword):
            written.append("*" * (1 + (one.kind is griffe.ParameterKind.var_keyword)) + one.name)
            continue
        if one.kind is griffe.ParameterKind.keyword_only and not any(text.startswith("*") for text in written):
            written.append("*")
        written.append(one.name if one.default is None else f"{one.name}={one.default}")
    return f"{name}({', '.join(written)})"
