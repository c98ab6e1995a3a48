"""A study: a comparison in a folder of its own for each condition, and a page that lists their answers."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from fedext.report import answer, table
from fedext.report.templating import render
from fedext.runs.history import SUPERSEDED
from fedext.runs.ranking import Ranking
from fedext.store.folder import RUN_FILE

_DEEPEST = 6


def find_comparisons(folder: Path, depth: int = _DEEPEST) -> list[Path]:
    """Return the folder itself if it is a run or holds runs, and otherwise those below it that hold runs."""
    if not depth or not folder.is_dir():
        return []
    inner = [path for path in folder.iterdir() if path.name != SUPERSEDED and not path.name.startswith(".")]
    if any(os.path.exists(path / RUN_FILE) for path in (folder, *inner)):  # noqa: PTH110, as it may be unreadable
        return [folder]
    inner.sort(key=lambda path: re.sub(r"(?<![.\d])\d+", lambda digits: digits[0].zfill(20), path.name))
    return [found for path in inner if not path.is_symlink() for found in find_comparisons(path, depth - 1)]


def write_index(rankings: Mapping[Path, Ranking], path: Path) -> None:
    """`rankings` is by each comparison's page, which lies below the folder of `path`."""
    conditions = []
    for page, ranking in rankings.items():
        link = page.relative_to(path.parent)
        conditions.append(
            {
                "name": link.parent.as_posix(),
                "link": quote(os.fsencode(link.as_posix())),
                "headline": answer.headline(ranking),
                "caveat": answer.caveat(ranking),
                "table": table.cells(ranking),
                "explanation": table.explanation(ranking),
            }
        )
    render("study.html.jinja", path, conditions=conditions)
