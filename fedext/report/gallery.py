"""The folder of figures."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from fedext.report.charts import canvas
from fedext.report.charts.canvas import Chart

_OURS = re.compile(r"(metric-by-\w+|ranking|participation|client-scores|staleness|(timeline|state)-[\w-]*)\.(pdf|png)")
_LONGEST_FILE_NAME = 60


class Shown(NamedTuple):
    name: str
    title: str
    caption: str
    svg: Markup


class Gallery:
    """Saves figures under names that any file system, and LaTeX, will take."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._names: set[str] = set()

    def add(self, charts: Iterable[Chart]) -> list[Shown]:
        named = (dataclasses.replace(chart, name=self._free_name(chart.name)) for chart in charts)
        return [Shown(c.name, c.title, c.caption, Markup(canvas.save(c, self._folder))) for c in named]

    def remove_outdated(self) -> None:
        """A figure from an earlier report of other runs must not find its way into a paper."""
        for path in self._folder.iterdir():
            if _OURS.fullmatch(path.name) and path.stem not in self._names:
                path.unlink()

    def _free_name(self, wanted: str) -> str:
        name = stem = re.sub(r"[^a-z0-9]+", "-", wanted.lower())[:_LONGEST_FILE_NAME].rstrip("-")
        copies = 1
        while name in self._names or not _OURS.fullmatch(f"{name}.pdf"):
            name, copies = f"{stem}-{copies}", copies + 1
        self._names.add(name)
        return name
