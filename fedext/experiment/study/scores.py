"""A tuning run leaves no folder, only its score. A sweep or a search adds three files to `--out`.

| File | Holds |
|---|---|
| `tuning.csv` | Each tuning run: its setting, its time to the target and final value, or when it was given up |
| `best.toml` | The experiment with each strategy at its best setting, to run again or to deploy |
| `study.json` | The scores so far, by a digest of each run's settings, for `--resume`. Its `format` is 1 |

`study.json` also has the `defaults_edition` with which the tuning began, so that it goes on under the same defaults.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, MetricRecord

from fedext.core.errors import Diverged, RunError, SettingError, cause_in
from fedext.core.stored import EDITION, EDITION_KEY
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study.plans import Plan, Race
from fedext.runs.history import History
from fedext.runs.reading import Reader
from fedext.runtime.settings import EvaluateFn
from fedext.store.files import read_json, write_json
from fedext.wire.flower import silenced

FORMAT_VERSION = 1
SCORES_FILE = "study.json"
_WIDE_GAP, _CLOSE_GAP, _HOME_STRAIGHT = 0.07, 0.035, 0.7  # as shares of a race's pace
_FAIR_CHANCE = 3  # scores, the first model's included, before a run can be behind


@dataclass(frozen=True)
class Score:
    """`final` is the last value of the metric. A run that was given up missed the target until then.

    One of a search also has the `seconds` that it lasted, and a `curve` with the time of each new best value.
    """

    time_to_target: float | None = None
    final: float | None = None
    given_up_at: float | None = None
    error: str | None = None
    diverged: bool | None = None
    seconds: float | None = None
    curve: Sequence[Sequence[float]] | None = None

    def line(self, metric: str | None) -> dict[str, Any]:
        return {
            "time_to_target_s": self.time_to_target,
            f"final_{metric}": self.final,
            "given_up_at_s": self.given_up_at,
            "error": self.error,
        }


class Scores:
    """The score of every tuning run so far, on the disk as soon as it is known."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / SCORES_FILE
        try:
            new: dict[str, Any] = {"format": FORMAT_VERSION, EDITION_KEY: EDITION, "scores": {}}
            self._document = read_json(self._path, FORMAT_VERSION) if self._path.exists() else new
            self.by_key = {key: Score(**fields) for key, fields in self._document["scores"].items()}
        except (KeyError, TypeError, AttributeError):
            raise SettingError(f"{self._path} is damaged. Remove it, and the tuning is done again.") from None

    @property
    def has_former_defaults(self) -> bool:
        return EDITION_KEY not in self._document

    def get(self, key: str, give_up_at: float | None) -> Score | None:
        score = self.by_key.get(key)
        was_too_short = score and score.given_up_at is not None and score.given_up_at < (give_up_at or math.inf)
        return None if was_too_short else score

    def add(self, scores: Mapping[str, Score]) -> None:
        self.by_key |= scores
        stored = {key: {k: v for k, v in asdict(score).items() if v is not None} for key, score in self.by_key.items()}
        write_json(self._path, self._document | {"scores": stored})


def refuse_if_all_failed(name: str, scores: Collection[Score], trial: Trial) -> None:
    """A strategy that only diverges may still take its place in a comparison."""
    if all(score.error for score in scores) and not (trial.may_diverge() and any(one.diverged for one in scores)):
        raise RunError(f"Every setting of {name} failed. The first: {next(iter(scores)).error}")


class _Over(Exception):
    pass


def measure(trial: Trial, plan: Plan) -> Score:
    """Make a tuning run. Settings that diverge are to be expected, so they warn of nothing."""
    race, label = plan.race, trial.label(plan.candidate)
    label = replace(label, target=race.target, metric=race.metric, better=race.better) if race else label
    run = History(Path(), label, {}, {})
    reader, milestones, fell_behind = Reader(run), list(race.milestones) if race else [], False

    def follow(event: Mapping[str, Any]) -> None:
        nonlocal fell_behind
        reader.read(event)
        if race and event["kind"].endswith("evaluate") and run.at_target:
            raise _Over
        if event["kind"] != "dispatch":
            return
        if milestones and event["time"] > milestones[0][0] and len(run.scores_of(run.metric)) >= _FAIR_CHANCE:
            level, records = milestones.pop(0)[1], _records(run)
            fell_behind = not records or _sign(run) * (records[-1][1] - level) > 0
        if fell_behind or event["time"] > (plan.give_up_at or math.inf):
            raise _Over

    with silenced():
        try:
            launch = trial.launch(plan.candidate, plan.rounds, plan.seconds, None, False, follow)
            if race and (evaluate := launch.settings.evaluate_fn):
                launch = replace(launch, settings=replace(launch.settings, evaluate_fn=_sparing(evaluate, race, run)))
            with suppress(_Over):
                trial.simulate(launch, plan.candidate)
        except RunError as error:
            return Score(error=cause_in(error), diverged=isinstance(error, Diverged) or None)
    time, final = run.time_to_target, run.final(run.metric)
    final = final if final is not None and math.isfinite(final) else None
    is_late = plan.give_up_at is not None and (time is None or time > plan.give_up_at)
    if race is None:
        return Score(given_up_at=plan.give_up_at) if is_late else Score(time, final)
    given_up_at = run.seconds if time is None and (is_late or fell_behind) else None
    return Score(time, final, given_up_at, seconds=run.seconds, curve=_records(run))


def _sparing(evaluate: EvaluateFn, race: Race, run: History) -> EvaluateFn:
    """Evaluation can cost as much as training. It must be frequent only where the race may be decided."""
    last = -math.inf

    def now_and_then(version: int, arrays: ArrayRecord) -> MetricRecord | None:
        nonlocal last
        gap = race.pace * (_CLOSE_GAP if run.seconds >= _HOME_STRAIGHT * race.pace else _WIDE_GAP)
        if run.seconds - last < gap and run.seconds < (1 - _CLOSE_GAP) * race.seconds:
            return None
        last = run.seconds
        return evaluate(version, arrays)

    return now_and_then


def _records(run: History) -> list[list[float]]:
    records, sign = list[list[float]](), _sign(run)
    for score in run.scores_of(run.metric):
        if math.isfinite(score.value) and (not records or sign * score.value < sign * records[-1][1]):
            records.append([score.seconds, score.value])
    return records


def _sign(run: History) -> int:
    return 1 if run.lower_is_better else -1
