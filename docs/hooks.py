"""What MkDocs needs to build pages that are written to be read in the repository."""

import dataclasses
import inspect
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from fedext.runtime.settings import Unsaid
from fedext.strategies import EventStrategy

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from docs.links import DOCS, with_links  # noqa: E402

_OUTSIDE = re.compile(r"(?<=\]\()(\.\./[^)#]*)")


class ForReaders(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:  # all pages that show one lie one folder deep
            obj.docstring.value = with_links(obj.docstring.value, DOCS / "any" / "any.md")

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """Show a default as its value, not by a private name, and a strategy without the arguments that all share."""
        pages = "".join(page.read_text(encoding="utf-8") for page in DOCS.rglob("*.md"))
        for name in re.findall(r"^#+ ::: fedext\.(\S+)", pages, re.M):
            real, shown = pkgutil.resolve_name(f"fedext.{name}"), pkg[name]
            function = shown.members.get("__init__") if shown.is_class else shown
            if not (function and function.is_function):
                continue
            is_strategy = isinstance(real, type) and EventStrategy in real.__mro__[1:]
            for one in inspect.signature(real).parameters.values():
                if one.name not in function.parameters:
                    continue
                if is_strategy and one.name in inspect.signature(EventStrategy).parameters:
                    del function.parameters[one.name]
                elif isinstance(one.default, Unsaid):  # its value hangs on other arguments
                    function.parameters[one.name].default = "..."
                elif isinstance(one.default, str | int | float) or dataclasses.is_dataclass(one.default):
                    function.parameters[one.name].default = repr(one.default)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Give the site a copy of each file outside docs/ that a page links to, as text that a browser will show."""
    for page in list(files.documentation_pages()):
        folder = (DOCS / page.src_uri).parent

        def copied(link: re.Match[str], folder: Path = folder) -> str:
            target = (folder / link[0]).resolve()
            if target.is_relative_to(DOCS) or not target.is_file():
                return link[0]
            uri = f"repository/{target.relative_to(ROOT)}" + ".txt" * (target.suffix != ".ipynb")
            if uri not in files.src_uris:
                files.append(File.generated(config, uri, abs_src_path=str(target)))
            return os.path.relpath(DOCS / uri, folder)

        page.content_string = _OUTSIDE.sub(copied, page.content_string)
    return files
