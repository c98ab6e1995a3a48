"""The output folder, and the closing table."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from fedext.core.errors import SettingError
from fedext.grids.threads import environment
from fedext.report import answer, study, table
from fedext.report import publish as files
from fedext.runs.formats import printable
from fedext.runs.history import History
from fedext.runs.label import LABEL_FILE
from fedext.runs.nodes import health
from fedext.runs.ranking import Ranking
from fedext.store.folder import RUN_FILE

RUNS_FOLDER = Path("runs")
_WIDEST_CELL, _METHOD_WIDTH, _CONDITION_WIDTH = 28, 22, 19
_MARKS = {"winner": "* ", "front": "~ "}


def console(stderr: bool = False) -> Console:
    """Names that users typed are printed as they are."""
    return Console(stderr=stderr, force_jupyter=False, markup=False, emoji=False, highlight=False)


def refuse_taken(out: Path | None) -> None:
    if out is None or not out.exists():
        return
    if not out.is_dir():
        raise SettingError(f"--out {out} is a file. Choose a folder.")
    for pattern in (RUN_FILE, f"*/{RUN_FILE}", f"*/{LABEL_FILE}", *files.NEEDED_FILES, files.CLIENTS_FILE):
        if any(out.glob(pattern)):
            held = "a run" if pattern.endswith(".json") else pattern
            raise SettingError(f"--out {out} already holds {held}. Choose another folder, or leave out --out.")


def make_folder(out: Path | None) -> Path:
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            return out
        RUNS_FOLDER.mkdir(exist_ok=True)
        stamp = f"{datetime.now():%Y-%m-%d-%H%M%S}"
        for attempt in count(1):
            fresh = RUNS_FOLDER / (stamp if attempt == 1 else f"{stamp}-{attempt}")
            with suppress(FileExistsError):
                fresh.mkdir()
                break
    except OSError as error:
        raise SettingError(f"Cannot create {error.filename}: {error.strerror}. Choose another --out.") from None
    return fresh


def print_table(lines: Sequence[Mapping[str, str]]) -> None:
    """Cells are wrapped between words to fit the terminal. If that is not enough, the table is wider."""
    rows = [list(map(printable, line.values())) for line in lines]
    widths, least = [], []
    for heading, *cells in zip(lines[0], *rows, strict=True):
        least.append(max(map(cell_len, " ".join([heading, *cells]).split()), default=1))
        widths.append(max(least[-1], min(max(map(cell_len, cells)), _WIDEST_CELL), min(len(heading), 8)))

    def laid_out() -> Table:
        shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, (heading, width) in enumerate(zip(lines[0], widths, strict=True)):
            shown.add_column(heading, justify="right" if index else "left", width=width, overflow="fold")
        for row in rows:
            shown.add_row(*row)
        return shown

    terminal = console()
    gaps = terminal.measure(laid_out(), options=terminal.options.update_width(sys.maxsize)).maximum - sum(widths)
    while sum(widths) + gaps > terminal.width and widths != least:
        widths[max(range(len(widths)), key=lambda index: widths[index] - least[index])] -= 1
    terminal.width = max(terminal.width, sum(widths) + gaps)
    terminal.print(laid_out())


@contextmanager
def private_font_cache() -> Iterator[None]:
    """Matplotlib would otherwise leave one in the user's home."""
    with tempfile.TemporaryDirectory() as cache, environment({"MPLCONFIGDIR": os.getenv("MPLCONFIGDIR", cache)}):
        yield


def publish(runs: Sequence[History], out: Path) -> Ranking:
    """Write the report into `out`, and only then print the table and the answer."""
    with private_font_cache():
        ranking, kept = files.publish(runs, out)
    print_report(ranking, kept, out)
    return ranking


def print_report(ranking: Ranking, kept: Sequence[str], out: Path) -> None:
    # What is left fits into 80 columns.
    left_out = ["Participation", *(("Updates to target", "Bytes to target") if ranking.has_repeats else ())]
    _print_cells([{name: cell for name, cell in line.items() if name not in left_out} for line in table.cells(ranking)])
    for note in table.notes(ranking):
        console().print(printable(note), soft_wrap=True)
    for nodes in filter(None, map(health, ranking.runs)):
        console().print(printable(nodes.heading), soft_wrap=True)
        print_table(nodes.lines)
    for text, style in ((answer.headline(ranking), "bold"), (answer.caveat(ranking), None)):
        if text:
            console().print(printable(text), style=style, soft_wrap=not console().is_terminal)
    _print_files(kept, out)


def publish_study(rankings: Mapping[Path, Ranking], out: Path) -> None:
    """`rankings` is by each condition's folder, relative to `out`."""
    conditions = study.conditions_of(rankings)
    with private_font_cache():
        kept = files.publish_study(conditions, out)
    print_study(conditions, kept, out)


def print_study(conditions: Sequence[study.Condition], kept: Sequence[str], out: Path) -> None:
    at_once = max(1, (console().width - _METHOD_WIDTH) // _CONDITION_WIDTH)
    for start in range(0, len(conditions), at_once):
        _print_cells([line for block in study.blocks(conditions[start : start + at_once]) for line in block])
    for note in study.notes(conditions):
        console().print(note, soft_wrap=not console().is_terminal)
    _print_files(kept, out, "All conditions")


def _print_cells(cells: Sequence[Mapping[str, table.Cell]]) -> None:
    lines = []
    for line in cells:
        lines.append({heading: _MARKS.get(cell.mark, "") + cell.text for heading, cell in line.items()})
        ranges = {heading: "-".join(cell.range or ()) for heading, cell in line.items()}
        lines += [one for one in (ranges, {heading: cell.below for heading, cell in line.items()}) if any(one.values())]
    print_table(lines)


def _print_files(kept: Sequence[str], out: Path, page: str = "Report") -> None:
    print(f"{page}: {out / files.PAGE_FILE}\nTable:  {out / files.SUMMARY_FILE}")
    print(f"For a paper: {out / files.FIGURES_FOLDER}, {files.LATEX_FILE} and {files.TABLE_FILE}")
    for name in kept:
        print(f"Not updated, as it is yours or you changed it: {out / name}. Rename it to get a new one.")
