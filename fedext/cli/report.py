"""`fedext report`."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedext.cli.options import Commands, add_command
from fedext.core.errors import SettingError
from fedext.core.target import Target
from fedext.runs.formats import printable

if TYPE_CHECKING:
    from fedext.runs.history import History


def register(commands: Commands) -> None:
    summary = "write the page, its figures and the tables from run folders, finished or not"
    parser = add_command(commands, "report", summary, report)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER", help="a run, a folder of runs, or a study")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="default: FOLDER; for several, a new one under ./runs"
    )
    parser.add_argument("--metric", metavar="NAME", help="the metric of --target (default: the runs' own)")
    parser.add_argument("--target", type=float, metavar="LEVEL", help="compare the runs by their time to this level")


def report(arguments: argparse.Namespace) -> None:
    from fedext.cli import output
    from fedext.report.study import find_comparisons

    if arguments.metric and arguments.target is None:
        raise SettingError("--metric needs --target.")
    first = arguments.folders[0]
    studies = {
        folder: found for folder in arguments.folders if (found := find_comparisons(folder)) not in ([], [folder])
    }
    if not studies:
        runs = _read(arguments.folders, arguments)
        output.publish(runs, _choose_out(arguments))
        return
    if len(arguments.folders) > 1:
        study, conditions = next(iter(studies.items()))
        raise SettingError(
            f"{study} is a study. Give it alone, or name one of its conditions, such as {conditions[0]}."
        )
    by_condition = {folder.relative_to(first): _read([folder], arguments) for folder in studies[first]}
    out, rankings = _choose_out(arguments, list(by_condition)), {}
    for condition, runs in by_condition.items():
        output.console().print(f"\n{printable(str(condition))}", style="bold")
        rankings[out / condition] = output.publish(runs, output.make_folder(out / condition))
    output.publish_study(rankings, out)


def _read(folders: Sequence[Path], arguments: argparse.Namespace) -> list["History"]:
    from fedext.runs.history import find_runs, read_history

    runs = [read_history(folder) for folder in find_runs(folders)]
    if arguments.target is not None:
        metric = arguments.metric or runs[0].metric
        if metric is None or not any(metric in run.curves or metric in run.client_scores for run in runs):
            raise SettingError(f"{runs[0].folder} has no metric {metric}. It has {list(runs[0].curves)}.")
        for run in runs:
            run.label = dataclasses.replace(run.label, target=Target.best_of(metric, [arguments.target]))
    return runs


def _choose_out(arguments: argparse.Namespace, conditions: Sequence[Path] = ()) -> Path:
    from fedext.cli import output

    first: Path = arguments.folders[0]
    out = arguments.out
    if len(arguments.folders) == 1 and (out is None or out.resolve() == first.resolve()):
        return first  # its own report is made from these same runs, so nothing is lost by writing it again
    for folder in (out, *(out / condition for condition in conditions)):
        output.refuse_taken(folder)
    return output.make_folder(out)
