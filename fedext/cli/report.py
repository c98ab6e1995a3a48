"""`fedext report`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedext.cli.options import Commands, add_command
from fedext.core.errors import SettingError
from fedext.core.target import PERSONAL, Target
from fedext.runs.formats import printable

if TYPE_CHECKING:
    from fedext.runs.history import History


def register(commands: Commands) -> None:
    summary = "write the page, its figures and the tables from run folders, finished or not"
    examples = {"Rank a study's runs by another target": "fedext report runs/study --target 0.85"}
    parser = add_command(commands, "report", summary, examples, report)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER", help="a run, a folder of runs, or a study")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="default: FOLDER; for several, a new one under ./runs"
    )
    parser.add_argument("--metric", metavar="NAME", help="the metric of --target (default: the runs' own)")
    parser.add_argument(
        "--target",
        type=float,
        action="append",
        metavar="LEVEL",
        help="compare the runs by their time to this level; of several, the last ranks",
    )
    parser.add_argument("--better", choices=("lower", "higher"), help="of the metric (default: as the runs have it)")


def report(arguments: argparse.Namespace) -> None:
    from fedext.cli import output
    from fedext.report import publish
    from fedext.report.study import conditions_of
    from fedext.runs.finding import find_comparisons

    if arguments.metric and arguments.target is None:
        raise SettingError("--metric needs --target.")
    folders, first, out = arguments.folders, arguments.folders[0], arguments.out
    study = next((folder for folder in folders if find_comparisons(folder) not in ([], [folder])), None)
    conditions = find_comparisons(study) if study else []
    if study and len(folders) > 1:
        raise SettingError(f"{study} is a study. Give it alone or name one of its conditions, such as {conditions[0]}.")
    by_condition = {folder.relative_to(first): _read([folder], arguments) for folder in conditions}
    everything = [run for runs in by_condition.values() for run in runs] or _read(folders, arguments)
    if len(folders) == 1 and (out is None or out.resolve() == first.resolve()):
        out = first  # its own report is made from these same runs, so nothing is lost by writing it again
    else:
        for condition, runs in {Path(): everything, **by_condition}.items():
            if out and not publish.is_report_of(runs, out / condition):  # as after a kill of this same command
                output.refuse_taken(out / condition)
        out = output.make_folder(out)
    if not study:
        output.publish(everything, out)
        return
    publish.refuse_foreign(out, is_study=True)
    for condition in by_condition:
        publish.refuse_foreign(out / condition)
    with output.private_font_cache():  # all is written before anything is printed, which may fail
        reports = {condition: publish.publish(runs, out / condition) for condition, runs in by_condition.items()}
        columns = conditions_of({condition: ranking for condition, (ranking, _) in reports.items()})
        kept_of_study = publish.publish_study(columns, out)
    for condition, (ranking, kept) in reports.items():
        output.console().print(f"\n{printable(str(condition))}", style="bold")
        output.print_report(ranking, kept, out / condition)
    output.print_study(columns, kept_of_study, out)


def _read(folders: Sequence[Path], arguments: argparse.Namespace) -> list["History"]:
    from fedext.runs.finding import find_runs
    from fedext.runs.reading import read_history

    runs, better = [read_history(folder) for folder in find_runs(folders)], arguments.better
    if arguments.target is not None:
        metric = arguments.metric or runs[0].metric
        if metric is None or not any(metric in run.curves or run.scores_of(metric) for run in runs):
            raise SettingError(f"{runs[0].folder} has no metric {metric}. It has {list(runs[0].curves)}.")
        known = {run.lower_is_better for run in runs if run.metric in (metric, PERSONAL + metric)} - {None}
        if not better and len(known) == 1:
            better = "lower" if known.pop() else "higher"
        for run in runs:
            target = Target.best_of(metric, arguments.target[-1:], better)
            run.label = replace(run.label, target=target, other_levels=arguments.target[:-1])
    elif better:
        for run in runs:
            aim = run.label.target and Target.best_of(run.label.target.metric, [run.label.target.level], better)
            run.label = replace(run.label, target=aim, metric=run.metric, better=better)
    return runs
