"""What `--resume` does with the runs that a folder holds already."""

from dataclasses import replace
from itertools import count
from pathlib import Path

from fedext.core.errors import RunError, SettingError
from fedext.core.stored import plain
from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.study import live
from fedext.experiment.study.plans import AnyTrial, Plan
from fedext.runs import label
from fedext.runs.history import SUPERSEDED, read_history
from fedext.store.folder import CHECKPOINT_FILE, RUN_FILE
from fedext.strategies import Adam, Momentum, Yogi
from fedext.wire.flower import log

_FORMER_OPTIMIZERS = {"fedavgm": Momentum(beta=0.5), "fedadam": Adam(lr=0.01), "fedyogi": Yogi(lr=0.01)}


def refuse_other_task(trial: AnyTrial, out: Path) -> None:
    """Another task suggests the wrong folder. A fleet's file may have moved, and its devices are compared later."""
    for file in sorted(out.glob(f"*/{label.LABEL_FILE}")):
        before, now = label.read_file(file.parent).task, trial.description
        for name in (name for name in {**before, **now} if name != "fleet" and before.get(name) != now.get(name)):
            raise SettingError(
                f"{file.parent} is from another task: {name} was {before.get(name)!r}, and is now {now.get(name)!r}. "
                "Set it back, or start anew with another --out."
            )


def as_begun(candidate: Candidate, folder: Path) -> Candidate:
    """Let a run that began under an earlier default go on under it."""
    former = plain(_FORMER_OPTIMIZERS.get(candidate.kind))
    if not former or "server_optimizer" in candidate.parameters or not (folder / RUN_FILE).exists():
        return candidate
    if read_history(folder).settings["strategy_arguments"].get("server_optimizer") != former:
        return candidate
    log.warning("%s keeps the server optimiser with which it began, which is no longer the default.", folder.name)
    return replace(candidate, parameters={**candidate.parameters, "server_optimizer": former})


def seconds_if_done(trial: AnyTrial, plan: Plan) -> float | None:
    """Return the length of the planned run, if it is there already. Otherwise make way for it.

    A run with a checkpoint goes on from that. One that cannot, or whose settings or code have changed, is moved
    aside. But the settings of a lone run, or of one without a digest, are left to its checkpoint, which extends the
    run or names the one that differs.
    """
    folder = plan.folder
    assert folder is not None
    if not (folder / RUN_FILE).exists():
        return None
    run, wanted = read_history(folder), trial.label(plan.candidate)
    if run.is_running:
        raise RunError(f"The run in {folder} is still going. Stop it before you resume it.")
    is_same = run.label.digest == wanted.digest
    has_same_end = (run.settings["num_rounds"], run.settings["max_seconds"]) == (plan.rounds, plan.seconds)
    if is_same and has_same_end and run.is_complete:
        trial.target = trial.target or run.label.target  # an app's comes from its first run
        label.write(folder, trial.label(plan.candidate))  # the sweep may have grown
        return run.seconds
    is_lone = len(trial.spec.strategies) == 1 and plan.candidate.tried == run.label.tried == 1
    has_same_code = list(run.label.code) == list(wanted.code)
    goes_on = run.label.digest is None or (has_same_code and (is_lone or (is_same and has_same_end)))
    if not (goes_on and (folder / CHECKPOINT_FILE).exists()):
        log.warning("%s starts again. The earlier run is now %s.", folder.name, _move_aside(folder))
        if trial.spec.tensorboard and (logs := trial.spec.tensorboard / live.name_of(folder)).exists():
            _move_aside(logs)
    return None


def _move_aside(folder: Path) -> Path:
    (shelf := folder.parent / SUPERSEDED).mkdir(exist_ok=True)
    place = next(place for number in count(1) if not (place := shelf / f"{folder.name}-{number}").exists())
    return folder.rename(place)
