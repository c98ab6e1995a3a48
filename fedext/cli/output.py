"""The output folder, and the closing table."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from fedext.core.errors import SettingError
from fedext.grids.threads import environment
from fedext.report import answer, latex, study, summary, table
from fedext.runs.formats import printable
from fedext.runs.health import health
from fedext.runs.history import History
from fedext.runs.label import LABEL_FILE
from fedext.runs.ranking import Ranking, make_rows, rank
from fedext.store.files import replacing
from fedext.store.folder import RUN_FILE

PAGE_FILE, SUMMARY_FILE, CLIENTS_FILE = "report.html", "summary.csv", "per_client.csv"
TABLE_FILE, LATEX_FILE, FIGURES_FOLDER = "report-table.csv", "report-table.tex", "report-figures"
RUNS_FOLDER = Path("runs")
_WIDEST_CELL = 28


def console(stderr: bool = False) -> Console:
    """Names that users typed are printed as they are."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def refuse_taken(out: Path | None) -> None:
    if out is None or not out.exists():
        return
    if not out.is_dir():
        raise SettingError(f"--out {out} is a file. Choose a folder.")
    for pattern in (RUN_FILE, PAGE_FILE, SUMMARY_FILE, CLIENTS_FILE, f"*/{RUN_FILE}", f"*/{LABEL_FILE}"):
        if any(out.glob(pattern)):
            raise SettingError(f"--out {out} already holds a run. Choose another folder, or leave out --out.")


def make_folder(out: Path | None) -> Path:
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            return out
        RUNS_FOLDER.mkdir(exist_ok=True)
        stamp = f"{datetime.now():%Y-%m-%d-%H%M%S}"
        for attempt in count(1):
            fresh = RUNS_FOLDER / (stamp if attempt == 1 else f"{stamp}-{attempt}")
            try:
                fresh.mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise SettingError(f"Cannot create {error.filename}: {error.strerror}. Choose another --out.") from None
    return fresh


@contextmanager
def run_folder(out: Path | None) -> Iterator[Path]:
    """Yield the folder for one run. If it is a new one and nothing gets written, it is removed again."""
    refuse_taken(out)
    is_new = out is None or not out.exists()
    out = make_folder(out)
    try:
        yield out
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()


def print_table(lines: Sequence[Mapping[str, str]]) -> None:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(lines[0]):
        widest = min(max(len(text) for text in (*heading.split(), *(line[heading] for line in lines))), _WIDEST_CELL)
        shown.add_column(
            heading, justify="right" if index else "left", width=max(widest, min(len(heading), 8)), overflow="fold"
        )
    for line in lines:
        shown.add_row(*map(printable, line.values()))
    console().print(shown)


def publish(runs: Sequence[History], out: Path) -> Ranking:
    """Print the table and the answer, and write the page, the tables and the figures into `out`."""
    rows = make_rows(runs)
    ranking = rank(rows)
    summary.write_csv(summary.summary_lines(rows), out / SUMMARY_FILE)
    if by_client := summary.client_lines(rows):
        summary.write_csv(by_client, out / CLIENTS_FILE)
    summary.write_csv(table.numbers(ranking), out / TABLE_FILE)
    with replacing(out / LATEX_FILE) as scratch:
        scratch.write_text(latex.tabular(ranking), encoding="utf-8")
    _print_answer(ranking)
    # Matplotlib would otherwise leave its font cache in the user's home.
    with (
        tempfile.TemporaryDirectory() as cache,
        environment({"MPLCONFIGDIR": os.getenv("MPLCONFIGDIR", cache)}),
    ):
        from fedext.report.page import write_page

        write_page(ranking, out / PAGE_FILE, out / FIGURES_FOLDER)
    print(f"Report: {out / PAGE_FILE}\nTable:  {out / SUMMARY_FILE}")
    print(f"For a paper: {out / FIGURES_FOLDER}, {LATEX_FILE} and {TABLE_FILE}")
    return ranking


def publish_study(rankings: Mapping[Path, Ranking], out: Path) -> None:
    """Write the page that lists a study's conditions. `rankings` holds what `publish` gave for each folder in `out`."""
    study.write_index({folder / PAGE_FILE: ranking for folder, ranking in rankings.items()}, out / PAGE_FILE)
    print(f"All conditions: {out / PAGE_FILE}")


def _print_answer(ranking: Ranking) -> None:
    # What is left fits into 80 columns.
    lines, left_out = [], ["Participation", *(("Updates to target", "Bytes to target") if ranking.has_repeats else ())]
    for line in table.cells(ranking):
        cells = {heading: cell for heading, cell in line.items() if heading not in left_out}
        lines.append({heading: cell.text for heading, cell in cells.items()})
        if any(cell.range for cell in cells.values()):
            lines.append({heading: "-".join(cell.range or ()) for heading, cell in cells.items()})
    print_table(lines)
    for note in filter(None, (table.explanation(ranking), *answer.tuning_notes(ranking))):
        console().print(printable(note), soft_wrap=True)
    for nodes in filter(None, map(health, ranking.runs)):
        console().print(printable(nodes.heading), soft_wrap=True)
        print_table(nodes.lines)
    for text, style in ((answer.headline(ranking), "bold"), (answer.caveat(ranking), None)):
        if text:
            console().print(printable(text), style=style, soft_wrap=not console().is_terminal)
