"""Fills in the pages' templates."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedext.store.files import replacing


def render(template: str, path: Path, **values: Any) -> None:
    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    with replacing(path) as scratch:
        # A folder's name need not be valid Unicode.
        scratch.write_text(environment.get_template(template).render(values), encoding="utf-8", errors="replace")
