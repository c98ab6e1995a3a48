"""Carries out an experiment in front of the user."""

import gc
import json
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fedext.cli import output
from fedext.cli.progress import Progress
from fedext.core.errors import SettingError
from fedext.experiment.options.spec import OPTIONS, Spec
from fedext.experiment.setup import catalog
from fedext.experiment.study import runner
from fedext.experiment.study.live import only_our_warnings
from fedext.experiment.study.scores import SCORES_FILE
from fedext.report import answer
from fedext.report.publish import refuse_foreign
from fedext.runs import ranking
from fedext.runs.finding import find_comparisons, find_runs
from fedext.runs.formats import format_setting, format_wait
from fedext.runs.history import History
from fedext.runs.label import LABEL_FILE
from fedext.runs.reading import read_history

_LONG_SECONDS = 600


def conduct(spec: Spec, out: Path | None) -> tuple[Path, dict[Path, ranking.Ranking]]:
    """Return the study's folder, and each comparison by its own, relative to that."""
    if out and not spec.resume:
        _refuse_taken(out)
    with only_our_warnings(Progress(spec.metric).warn):
        comparisons = runner.prepare(spec)
        if out:
            for name, comparison in comparisons.items():
                if not spec.resume:
                    _refuse_taken(out / name)
                comparison.examine(out / name)
                refuse_foreign(out / name)
            refuse_foreign(out, is_study=True)
        out = output.make_folder(out)
        if spec.app:
            _forecast([one.host_seconds(out / name) for name, one in comparisons.items()])
        gc.freeze()  # or each full collection would stop for a quarter of a second to walk through PyTorch
        try:
            rankings = {Path(name): _present(one, output.make_folder(out / name)) for name, one in comparisons.items()}
        except KeyboardInterrupt:
            folder = shlex.quote(str(out))
            raise KeyboardInterrupt(
                f"To go on, add --resume --out {folder}. To see what was done: fedext report {folder}"
            ) from None
        finally:
            gc.unfreeze()
    if Path() not in rankings:
        output.publish_study(rankings, out)
    if spec.resume:
        _tell_of_other_runs(out, rankings.values())
    return out, rankings


def _tell_of_other_runs(out: Path, rankings: Iterable[ranking.Ranking]) -> None:
    reported = {row.run.folder.resolve() for one in rankings for row in one.rows}
    if others := [folder for folder in find_runs(find_comparisons(out)) if folder.resolve() not in reported]:
        which = f"{len(others)} other runs in {out}, such as" if others[1:] else f"another run in {out},"
        print(
            f"This report leaves out {which} {others[0].relative_to(out)}. "
            f"For a report of all: fedext report {shlex.quote(str(out))}"
        )


def _refuse_taken(folder: Path) -> None:
    if folder.is_dir() and any(any(folder.glob(pattern)) for pattern in (SCORES_FILE, f"*/{LABEL_FILE}")):
        raise SettingError(
            f"--out {folder} already holds a run. Add --resume to go on with it, or choose another folder."
        )
    output.refuse_taken(folder)


def _forecast(parts: list[float | None]) -> None:
    if None not in parts and (seconds := sum(filter(None, parts))):
        hint = " For less, lower --rounds, or name fewer strategies." if seconds > _LONG_SECONDS else ""
        print(f"Going by a few tasks, this will take {format_wait(seconds)} on this machine.{hint}", flush=True)


def _present(comparison: runner.Comparison, out: Path) -> ranking.Ranking:
    task = comparison.first.description
    output.console().print(", ".join(f"{name}: {value}" for name, value in task.items()), soft_wrap=True)
    with (
        Progress(comparison.first.spec.metric, comparison.first.spec.tune) as progress,
        only_our_warnings(progress.warn),
    ):
        runs = [read_history(folder) for folder in comparison.run(out, progress)]
    ranked = output.publish(runs, out)
    if comparison.is_tuned:
        print(f"Tuning: {out / runner.TUNING_FILE}, and the best settings in {out / runner.BEST_FILE}")
    if comparison.first.spec.app and (best := answer.advisable(ranked)):
        print(_advice(comparison, best))
    elif comparison.is_tuned and not (comparison.first.spec.app or ranked.obstacle or ranked.first.label.is_reference):
        name, file = ranked.first.label.strategy, shlex.quote(str(out / runner.BEST_FILE))
        training = {OPTIONS[key].flag: value for key, value in comparison.chosen[name].training.items() if value}
        clients = f", and for its clients {format_setting(training)}" if training else ""
        print(f"{ranked.first.title}, as tuned: {_call_of(comparison, name)}{clients}")
        if not comparison.first.spec.objects:  # no file can hold those
            print(f"To deploy it: fedext deploy local {file} --strategy {shlex.quote(name)}")
    return ranked


def _call_of(comparison: runner.Comparison, name: str) -> str:
    trial, chosen = comparison.first, comparison.chosen[name]
    return catalog.as_python(
        chosen.kind, replace(trial.setting_for(chosen), max_seconds=trial.max_seconds), chosen.parameters
    )


def _advice(comparison: runner.Comparison, run: History) -> str:
    name, chosen = run.settings["strategy"], comparison.chosen[run.label.strategy]
    pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in chosen.config.items())
    config = f" Run the app with --run-config {shlex.quote(pairs)}." if pairs else ""
    if "concurrency" not in run.settings["strategy_arguments"]:
        arguments = f", with {format_setting(chosen.parameters)}" if chosen.parameters else ""
        return f"Flower's own {name} serves this app best{arguments}.{config}"
    return (
        f"In your ServerApp, use {_call_of(comparison, chosen.name)} from fedext.strategies, with your other arguments "
        f"but fraction_train. For as long a run, num_rounds={run.versions}.{config}"
    )
