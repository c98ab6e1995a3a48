r"""A report is a page, its figures and some tables, beside the run folders that it is made from.

| File | Holds |
|---|---|
| `report.html` | The answer, the table and every figure. It has no script, fetches nothing, and can be sent by itself |
| `report-figures/` | Each figure as PDF and as PNG |
| `report-table.tex` | The page's table with the answer under it, for `\input`. It needs `\usepackage{booktabs}` |
| `report-table.csv` | A row for each strategy |
| `summary.csv` | A row for each run |
| `curves.csv` | A row for each score of each run |
| `per_client.csv` | Each client's scores in the last federated evaluation, if there was one |

With all its columns, the LaTeX table is about 7 inches wide in `\small`, so in two columns it needs a `table*`. For a
narrower one, take columns from `report-table.csv`. Its notes wrap to its width. Greek letters, indices and usual signs
such as ≤ are written as maths, and other letters beyond ASCII are left as they are.
"""

# The record has each file's checksum. While files change, it has both the old and the new, so whatever a kill leaves is
# known for ours.

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedext.core.errors import RunError, SettingError
from fedext.report import answer, latex, page, study, summary, table
from fedext.runs.history import History
from fedext.runs.ranking import Ranking, rank
from fedext.store.files import read_json, remove_scratch, replacing, write_json

RECORD_FILE, FORMAT_VERSION = ".fedext-report.json", 1
PAGE_FILE, SUMMARY_FILE, CLIENTS_FILE = "report.html", "summary.csv", "per_client.csv"
TABLE_FILE, LATEX_FILE, FIGURES_FOLDER = "report-table.csv", "report-table.tex", "report-figures"
CURVES_FILE = "curves.csv"
NEEDED_FILES = (PAGE_FILE, SUMMARY_FILE, TABLE_FILE, LATEX_FILE)
_OTHER_FILES = (CLIENTS_FILE, CURVES_FILE)
_LINES: dict[str, Callable[[Ranking], Iterable[dict[str, Any]]]] = {
    SUMMARY_FILE: summary.run_lines,
    TABLE_FILE: table.numbers,
    CURVES_FILE: summary.curve_lines,
}
_LATEX_COLUMNS = 6  # conditions that fit a page side by side
# How the files of a report without a record begin. The first release wrote none.
_UNRECORDED = {
    PAGE_FILE: rb'<!doctype html>.{,999}<title>fedext report</title>.*<p class="brand">',
    SUMMARY_FILE: rb"strategy,seed,time_to_target_s,speedup_over_fedavg,[\w,]*,chosen,tried\r",
    TABLE_FILE: rb"strategy,runs,metric,target,reached,[\w,]*,chosen,tried\r",
    LATEX_FILE: rb"% Needs \\usepackage\{booktabs\}\.\s+(\\mbox\{\\sbox0\{%\s+)?\\begin\{tabular\}\{@",
    CLIENTS_FILE: rb"strategy,seed,node\b[^\n]*\r",
    ".pdf": rb"%PDF.{,999}/MediaBox \[ 0 0 244\.8 ",
    ".png": rb"\x89PNG.{12}\0\0\x03\xfc.{,99}Matplotlib",
}
_COPYING_SECONDS = 60  # the page was written last, so a file that is newer by more than this was edited


def publish(runs: Sequence[History], out: Path) -> tuple[Ranking, list[str]]:
    """Return the ranking, and the names of the files that a user's own file kept out."""
    refuse_foreign(out)
    ranking = rank(runs)
    with _draft() as draft:
        for name, lines in (_LINES | {CLIENTS_FILE: summary.client_lines}).items():
            if found := list(lines(ranking)):
                summary.write_csv(found, draft / name)
        cells, ranked = table.cells(ranking), len(ranking.standings)
        notes = [f"{answer.headline(ranking)} {answer.caveat(ranking)}".rstrip(), *table.notes(ranking)]
        (draft / LATEX_FILE).write_text(latex.tabular([cells[:ranked], cells[ranked:]], notes), "utf-8")
        (draft / FIGURES_FOLDER).mkdir()
        page.write_page(ranking, draft / PAGE_FILE, draft / FIGURES_FOLDER)
        return ranking, _install(draft, out, runs)


def publish_study(conditions: Sequence[study.Condition], out: Path) -> list[str]:
    """Write what spans a study's conditions, and return the names of the files that a user's own kept out."""
    refuse_foreign(out, is_study=True)
    with _draft() as draft:
        for name, lines in _LINES.items():
            if found := study.lines_of(conditions, lines):
                summary.write_csv(found, draft / name)
        parts = (conditions[start : start + _LATEX_COLUMNS] for start in range(0, len(conditions), _LATEX_COLUMNS))
        tables = (latex.tabular(study.blocks(part), study.notes(part, study.IN_PRINT)) for part in parts)
        (draft / LATEX_FILE).write_text("\n".join(tables), "utf-8")
        (draft / FIGURES_FOLDER).mkdir()
        page.write_index(conditions, draft / PAGE_FILE, draft / FIGURES_FOLDER)
        return _install(draft, out, [row.run for one in conditions for row in one.ranking.rows])


def refuse_foreign(folder: Path, is_study: bool = False) -> None:
    """A new report replaces the earlier one's files, and removes those that it no longer has, but touches no other.

    It knows its files by their checksums in `.fedext-report.json`. Any other file is yours, and so is one that you have
    edited.

    - If you have a `report.html`, `summary.csv`, `report-table.csv` or `report-table.tex`, the command is refused
      before it writes anything. Rename or remove the file, and repeat the command.
    - A figure, `curves.csv` or `per_client.csv` of yours stays as it is, and a line says so if it kept a new one out.
      The figures in the page itself are always current.

    If the command is killed, repeat it. A full disk leaves the earlier report whole.

    An older report without `.fedext-report.json` is known by how its files begin, and by the figures that its page
    names. There, an edit shows only if the file is more than a minute newer than the page.
    """
    # This raises what publishing there would, and writes nothing. The top of a study needs only its page.
    ours, figures = _ours(folder), folder / FIGURES_FOLDER
    paths = [folder / name for name in ((PAGE_FILE,) if is_study else NEEDED_FILES) if name not in ours]
    if found := list(filter(os.path.lexists, paths if is_study or figures.is_dir() else [*paths, figures])):
        names, them = ", ".join(path.name for path in found), "them" if found[1:] else "it"
        raise SettingError(
            f"A report would replace {names} in {folder}, which you made or changed. Rename or remove {them} first."
        )


def is_report_of(runs: Iterable[History], folder: Path) -> bool:
    return _record(folder).get("runs") == _sources(runs, folder)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write to {folder}: {error.strerror or error}. Mend that, and try again.") from error


@contextmanager
def _draft() -> Iterator[Path]:
    with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="fedext-report-") as folder:
        yield Path(folder)


def _install(draft: Path, out: Path, runs: Iterable[History]) -> list[str]:
    with writing_to(out):
        old, drafted = _ours(out), _report_files(draft)
        kept = [name for name in drafted if name not in old and os.path.lexists(out / name)]
        new = {name: [_checksum(path)] for name, path in drafted.items() if name not in kept}
        record = {"format": FORMAT_VERSION, "runs": _sources(runs, out)}
        out.mkdir(parents=True, exist_ok=True)
        for name in (RECORD_FILE, *NEEDED_FILES, *_OTHER_FILES, f"{FIGURES_FOLDER}/*.p[dn][fg]"):
            remove_scratch(out / name)
        write_json(out / RECORD_FILE, record | {"files": old | {name: old.get(name, []) + new[name] for name in new}})
        with ExitStack() as all_at_once:  # a disk that fills up leaves the earlier report whole
            for name in new:
                (out / name).parent.mkdir(exist_ok=True)
                all_at_once.enter_context(replacing(out / name, durable=True)).write_bytes(drafted[name].read_bytes())
        for name in old.keys() - new.keys():  # a figure of other runs must not find its way into a paper
            (out / name).unlink()
        write_json(out / RECORD_FILE, record | {"files": new})
    return kept


def _ours(folder: Path) -> dict[str, list[str]]:
    """Return the checksum of each file that is still as fedext wrote it."""
    paths = _report_files(folder)
    if record := _record(folder):
        known = record["files"]
        return {name: [own] for name in known if name in paths and (own := _checksum(paths[name])) in known[name]}
    text = paths[PAGE_FILE].read_bytes() if PAGE_FILE in paths else b""
    figures = {name.decode() for name in re.findall(rb'<figure id="([\w-]+)">', text)}
    latest = paths[PAGE_FILE].stat().st_mtime + _COPYING_SECONDS if text else float("inf")
    return {
        name: [_checksum(path)]
        for name, path in paths.items()
        if (name in _UNRECORDED or path.stem in figures)
        and path.stat().st_mtime <= latest
        and re.match(_UNRECORDED.get(name) or _UNRECORDED[path.suffix], path.read_bytes(), re.DOTALL)
    }


def _report_files(folder: Path) -> dict[str, Path]:
    figures = sorted(path for kind in ("pdf", "png") for path in folder.glob(f"{FIGURES_FOLDER}/*.{kind}"))
    paths = [*(folder / name for name in (*NEEDED_FILES, *_OTHER_FILES)), *figures]
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file() and not path.is_symlink()}


def _record(folder: Path) -> dict[str, Any]:
    if not os.path.lexists(path := folder / RECORD_FILE):
        return {}
    try:
        record = read_json(path, FORMAT_VERSION)
        return record | {"files": {name: list(checksums) for name, checksums in record["files"].items()}}
    except (SettingError, OSError, KeyError, TypeError, AttributeError):
        raise SettingError(f"{path} is damaged or from a newer fedext. Remove it to write the report anew.") from None


def _sources(runs: Iterable[History], out: Path) -> list[str]:
    return sorted(os.path.relpath(run.folder.resolve(), out.resolve()) for run in runs)


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
