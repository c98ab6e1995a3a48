"""After an error, Ctrl-C or a kill, give the same command again, with `--resume` and the same `--out`.

Finished runs are kept, and an unfinished one goes on from its [checkpoint](docs/reference/checkpoints.md). It starts
again if it has none: that is, if it is for tuning, ran on a worker, or is in Flower's own loop.

You may change the experiment before you resume it.

- If you add strategies, seeds or values, only what is new is run. The runs of those that you drop stay in the folder.
  They are left out of the report, and a line says so.
- A run whose settings have changed moves to `superseded/`, and is made again. So does one whose `module:name` file has
  changed, but a change in what that file imports is not noticed. An earlier `tuning.csv` or `best.toml` that differs
  from the new one moves there too.
- A single strategy that is not tuned is treated as a plain run. Its checkpoint extends it if you allow more time, and
  refuses other settings by name.
- Another task suggests the wrong folder, and is refused. The task is the data, the split, the model, the number of
  clients, and the options for traces, step time, faulty clients, compression and privacy.

A study goes on with the defaults under which it began, even if a later release has others.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from fedext.core.errors import RunError, SettingError
from fedext.core.stored import EDITION_KEY, differences, plain
from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study import live
from fedext.experiment.study.plans import Plan
from fedext.experiment.study.scores import Scores
from fedext.fleet.fleet import had_former_outages, with_former_outages
from fedext.runs import label
from fedext.runs.history import SUPERSEDED, History
from fedext.runs.reading import read_history
from fedext.store.files import is_locked, read_json, replacing
from fedext.store.folder import (
    CHECKPOINT_FILE,
    EVENTS_FILE,
    FORMAT_VERSION,
    OWN_FILES,
    RUN_FILE,
    fleet_digests,
    has_former_defaults,
    refuse_taken,
)
from fedext.wire.flower import log

# As run.json has them, which is also how they count in a digest.
_ADAPTIVE = {"lr": 0.01, "beta1": 0.9, "tau": 1e-3, "initial_variance": None, "beta2": 0.99, "bias_correction": False}
_FORMER_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "fedavgm": {"type": "Momentum", "lr": 1.0, "beta": 0.5},
    "fedadam": {"type": "Adam", **_ADAPTIVE},
    "fedyogi": {"type": "Yogi", **_ADAPTIVE},
}


def refuse_other_task(trial: Trial, out: Path) -> None:
    """Another task suggests the wrong folder. A fleet's file may have moved, and its devices are compared later."""
    for file in sorted(out.glob(f"*/{label.LABEL_FILE}")):
        before, now = label.read_file(file.parent).task, trial.description
        for name in (name for name in {**before, **now} if name != "fleet" and before.get(name) != now.get(name)):
            raise SettingError(
                f"{file.parent} is from another task: {name} was {before.get(name)!r}, and is now {now.get(name)!r}. "
                "Set it back, or start anew with another --out."
            )


def refuse_run_folder(folder: Path, resume: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise SettingError(f"{folder} is a file, and a run's folder needs that name. Move it, or choose another --out.")
    if (folder / label.LABEL_FILE).exists():
        label.read_file(folder)
    if not resume:
        refuse_taken(folder)
    elif (folder / RUN_FILE).exists():
        read_json(folder / RUN_FILE, FORMAT_VERSION)
        if (folder / EVENTS_FILE).exists() and is_locked(folder / EVENTS_FILE):
            raise RunError(f"The run in {folder} is still going. Stop it before you resume it.")


def refuse_other_encoding(folder: Path, encoding: Mapping[str, Any]) -> None:
    if encoding and (path := folder / label.ENCODING_FILE).exists():
        stored = read_json(path, label.FORMAT_VERSION)
        if stored != {"format": stored["format"]} | plain(encoding):
            raise SettingError(f"{path} describes other columns or classes. Move it, or choose another --out.")


@contextmanager
def keeping_the_old(path: Path) -> Iterator[Path]:
    """Yield where to write a file. An earlier one that differs may have been edited, so it moves aside."""
    with replacing(path) as scratch:
        yield scratch
        if path.exists() and path.read_bytes() != scratch.read_bytes():
            log.warning("%s has changed. The earlier one is now %s.", path.name, _move_aside(path))


def keep_outages(trials: Sequence[Trial], out: Path) -> None:
    """A study that began with the same outages for every seed goes on so, its tuning too."""
    if any(had_former_outages(trial.fleet, fleet_digests(out.glob("*"), trial.seed)) for trial in trials):
        for trial in trials:
            trial.fleet = with_former_outages(trial.fleet)


def keep_lengths(trials: Sequence[Trial], out: Path) -> None:
    """A study that began with a default time for each seed goes on so, its tuning too."""
    differing = [trial for trial in trials if trial.own_seconds not in (None, trial.max_seconds)]
    runs = (read_json(file, FORMAT_VERSION).get("settings", {}) for file in out.glob(f"*/{RUN_FILE}") if differing)
    lengths, scored = (
        {(run.get("seed"), run.get("max_seconds")) for run in runs},
        Scores(out).by_key if differing else (),
    )
    if any(
        (trial.seed, trial.own_seconds) in lengths or any(key.endswith(f"-{trial.own_seconds:g}") for key in scored)
        for trial in differing
    ):
        for trial in trials:
            trial.max_seconds = trial.own_seconds


def keep_defaults(trials: Sequence[Trial], stems: Mapping[str, str], out: Path, is_former_sweep: bool) -> None:
    """A strategy that began under the former defaults keeps them in the rest of its tuning, and for further seeds."""
    first, by_seed = trials[0], {trial.seed: trial for trial in reversed(trials)}

    def goes_on(name: str, run: History) -> bool:
        """A run whose settings have changed starts again, so it binds nothing."""
        trial = by_seed.get(run.seed or 0)
        return not trial or run.label.digest in (None, *(trial.label(one).digest for one in trial.candidates[name]))

    kept = []
    for name, own in first.candidates.items():
        runs = map(read_history, filter(has_former_defaults, out.glob(f"{stems[name]}-seed*")))
        has_begun = (is_former_sweep and len(own) > 1) or any(goes_on(name, run) for run in runs)
        if has_begun and any(getattr(first.strategy(one, first.max_seconds), EDITION_KEY, None) for one in own):
            kept.append(name)
            log.warning("%s keeps the defaults with which it began. Another --out would get safer ones.", name)
    for trial in trials:
        trial.with_former_defaults = kept


def as_begun(candidate: Candidate, folder: Path) -> Candidate:
    """Let a run that began under an earlier default go on under it."""
    former = _FORMER_OPTIMIZERS.get(candidate.kind)
    if not former or "server_optimizer" in candidate.parameters or not (folder / RUN_FILE).exists():
        return candidate
    run = read_history(folder)
    stored = run.settings["strategy_arguments"].get("server_optimizer")
    if any(differences(former, stored, run.unsaid, "strategy_arguments.server_optimizer.")):
        return candidate
    log.warning("%s keeps the server optimiser with which it began, which is no longer the default.", folder.name)
    return replace(candidate, parameters={**candidate.parameters, "server_optimizer": former})


def likely_kept(trial: Trial, folders: Mapping[str, Path]) -> list[str]:
    """Return the strategies whose runs are complete. Each hangs on those before it, since the first sets the time."""

    def is_kept(name: str) -> bool:
        run = read_history(folders[name]) if (folders[name] / RUN_FILE).exists() else None
        is_same = run and run.label.digest == trial.label(trial.candidates[name][0]).digest
        return bool(run and is_same and run.is_complete and run.settings["num_rounds"] in (None, trial.rounds))

    return list(takewhile(is_kept, folders))


def seconds_if_done(trial: Trial, plan: Plan) -> float | None:
    """Return the length of the planned run, if it is there already. Otherwise make way for it.

    A run with a checkpoint goes on from that. One that cannot, or whose settings or code have changed, is moved
    aside. But the settings of a lone run, or of one without a digest, are left to its checkpoint, which extends the
    run or names the one that differs.
    """
    folder = plan.folder
    assert folder is not None
    if not (folder / RUN_FILE).exists():  # a kill came before the run had begun, or while a worker's was copied here
        for path in filter(Path.exists, (folder / name for name in OWN_FILES)):
            if path.stat().st_size:
                _move_aside(path, folder.parent)
            path.unlink(missing_ok=True)
        return None
    run, wanted = read_history(folder), trial.label(plan.candidate)
    is_same = run.label.digest == wanted.digest
    has_same_end = (run.settings["num_rounds"], run.settings["max_seconds"]) == (plan.rounds, plan.seconds)
    has_lost = run.has_diverged and trial.may_diverge(plan.rounds)
    if is_same and has_same_end and (run.is_complete or has_lost):
        trial.conclude(plan.candidate, folder)
        return run.seconds
    is_lone = len(trial.spec.strategies) == 1 and plan.candidate.tried == run.label.tried == 1
    has_same_code = list(run.label.code) == list(wanted.code)
    goes_on = run.label.digest is None or (has_same_code and (is_lone or (is_same and has_same_end)))
    if not (goes_on and (folder / CHECKPOINT_FILE).exists()):
        log.warning("%s starts again. The earlier run is now %s.", folder.name, _move_aside(folder))
        if trial.spec.tensorboard and (logs := trial.spec.tensorboard / live.name_of(folder)).exists():
            _move_aside(logs)
    return None


def _move_aside(path: Path, study: Path | None = None) -> Path:
    (shelf := (study or path.parent) / SUPERSEDED).mkdir(exist_ok=True)
    stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
    return path.rename(next(place for n in count(1) if not (place := shelf / f"{stem}-{n}{suffix}").exists()))
