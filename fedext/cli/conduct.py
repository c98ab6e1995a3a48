"""Carries out an experiment in front of the user."""

import gc
import shlex
from pathlib import Path

from fedext.cli import output
from fedext.cli.progress import Progress
from fedext.core.errors import SettingError
from fedext.experiment.options.spec import Spec
from fedext.experiment.study import runner
from fedext.experiment.study.live import only_our_warnings
from fedext.experiment.study.scores import SCORES_FILE
from fedext.report import answer
from fedext.report.publish import publish_study, refuse_foreign
from fedext.runs import ranking
from fedext.runs.formats import format_wait
from fedext.runs.history import History
from fedext.runs.label import LABEL_FILE
from fedext.runs.reading import read_history

_LONG_SECONDS = 600


def conduct(spec: Spec, out: Path | None) -> None:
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
            rankings = {out / name: _present(one, output.make_folder(out / name)) for name, one in comparisons.items()}
        except KeyboardInterrupt:
            folder = shlex.quote(str(out))
            raise KeyboardInterrupt(
                f"To go on, add --resume --out {folder}. To see what was done: fedext report {folder}"
            ) from None
        finally:
            gc.unfreeze()
    if len(rankings) > 1:
        print(f"All conditions: {publish_study(rankings, out)}")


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
    with Progress(comparison.first.spec.metric) as progress, only_our_warnings(progress.warn):
        runs = [read_history(folder) for folder in comparison.run(out, progress)]
    ranked = output.publish(runs, out)
    if comparison.is_tuned:
        print(f"Tuning: {out / runner.TUNING_FILE}, and the best settings in {out / runner.BEST_FILE}")
    if comparison.first.spec.app and (best := answer.advisable(ranked)):
        print(_advice(best))
    return ranked


def _advice(run: History) -> str:
    name, arguments = run.settings["strategy"], run.settings["strategy_arguments"]
    if "concurrency" not in arguments:
        return f"Flower's own {name} serves this app best."
    first = ""
    if name == "FedOpt" and (optimizer := arguments["server_optimizer"]):
        first = f"Momentum(beta={optimizer['beta']}), " if "beta" in optimizer else f"{optimizer['type']}(), "
    call = f"{name}({first}concurrency={arguments['concurrency']})"
    return (
        f"In your ServerApp, use {call} from fedext.strategies, with your other arguments but fraction_train. "
        f"For as long a run, num_rounds={run.versions}."
    )
