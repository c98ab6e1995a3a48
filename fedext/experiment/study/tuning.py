"""Chooses each strategy's best setting, on trials that hold validation data in the test set's place.

The best has the least median time to the target, and among equals the best median final value. A run is given up
once it is slower than the best median so far, which cannot change the choice.
"""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedext.core.errors import RunError, SettingError, cause_in
from fedext.core.stored import EDITION, EDITION_KEY
from fedext.core.target import lower_is_better
from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study.plans import Chain, Plan
from fedext.runs.formats import format_setting
from fedext.runs.history import read_history
from fedext.store.files import read_json, write_json
from fedext.wire.flower import log, silenced

FORMAT_VERSION = 1
SCORES_FILE = "study.json"


@dataclass(frozen=True)
class Score:
    """`final` is the last value of the metric. A run that was given up has none, and missed the target until then."""

    time_to_target: float | None = None
    final: float | None = None
    given_up_at: float | None = None
    error: str | None = None


class _Outrun(Exception):
    pass


class Scores:
    """The score of every tuning run so far, on the disk as soon as it is known."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / SCORES_FILE
        try:
            new: dict[str, Any] = {"format": FORMAT_VERSION, EDITION_KEY: EDITION, "scores": {}}
            self._document = read_json(self._path, FORMAT_VERSION) if self._path.exists() else new
            self._scores = {key: Score(**fields) for key, fields in self._document["scores"].items()}
        except (KeyError, TypeError, AttributeError):
            raise SettingError(f"{self._path} is damaged. Remove it, and the tuning is done again.") from None

    @property
    def has_former_defaults(self) -> bool:
        return EDITION_KEY not in self._document

    def get(self, key: str, give_up_at: float | None) -> Score | None:
        score = self._scores.get(key)
        was_too_short = score and score.given_up_at is not None and score.given_up_at < (give_up_at or math.inf)
        return None if was_too_short else score

    def add(self, scores: Mapping[str, Score]) -> None:
        self._scores |= scores
        stored = {key: {k: v for k, v in asdict(score).items() if v is not None} for key, score in self._scores.items()}
        write_json(self._path, self._document | {"scores": stored})


@dataclass
class Tuning:
    """One strategy's sweep. `trials` holds the tuning trials by their position."""

    candidates: Sequence[Candidate]
    trials: Mapping[int, Trial]
    results: list[tuple[Candidate, list[Score]]] = field(default_factory=list)

    @property
    def best(self) -> Candidate:
        return min(self.results, key=lambda result: self._rank(result[1]))[0]

    def chain(self, known: Scores, on_progress: Callable[[int, Candidate], None]) -> Chain:
        least = math.inf
        for candidate in self.candidates:
            give_up_at = least if least < math.inf else None
            plans = {
                f"{trial.label(candidate).digest}-{trial.max_seconds:g}": Plan(
                    position, candidate, None, trial.max_seconds, give_up_at=give_up_at
                )
                for position, trial in self.trials.items()
            }
            scores: list[Score] = []
            for keys in _halves(list(plans)):
                if give_up_at is not None and scores and all(_time(score) > least for score in scores):
                    break  # the median is one of these
                if missing := [key for key in keys if known.get(key, give_up_at) is None]:
                    known.add(dict(zip(missing, (yield [plans[key] for key in missing]), strict=True)))
                scores += filter(None, (known.get(key, give_up_at) for key in keys))
            self.results.append((candidate, scores))
            least = min(least, self._rank(scores)[0])
            on_progress(len(self.results), self.best)
        self._review()

    def lines(self) -> Iterator[dict[str, Any]]:
        """Yield a line for each run, for tuning.csv."""
        best = self.best
        for candidate, scores in self.results:
            for trial, score in zip(self.trials.values(), scores, strict=False):
                yield {
                    "strategy": candidate.name,
                    "setting": format_setting(candidate.chosen),
                    "is_best": candidate is best,
                    "seed": trial.seed,
                    "time_to_target_s": score.time_to_target,
                    f"final_{trial.spec.metric}": score.final,
                    "given_up_at_s": score.given_up_at,
                    "error": score.error,
                }

    def _rank(self, scores: Sequence[Score]) -> tuple[float, float]:
        """Less is better. A seed that was not run counts as missed."""
        sign = 1 if lower_is_better(str(next(iter(self.trials.values())).spec.metric)) else -1
        scores = [*scores, *[Score()] * (len(self.trials) - len(scores))]
        finals = [math.inf if score.final is None else sign * score.final for score in scores]
        return statistics.median_high(map(_time, scores)), statistics.median_high(finals)

    def _review(self) -> None:
        best, every = self.best, [score for _, scores in self.results for score in scores]
        if all(score.error for score in every):
            raise RunError(f"Every setting of {best.name} failed. The first: {every[0].error}")
        if next(iter(self.trials.values())).target and min(self._rank(s)[0] for _, s in self.results) == math.inf:
            log.warning("No setting of %s met the target on validation data, so the final value chose.", best.name)
        for name, value in best.chosen.items():
            tried = {candidate.chosen[name] for candidate in self.candidates if _is_number(candidate.chosen.get(name))}
            is_floor = value == 0 or (value == 1 and isinstance(value, int))
            if len(tried) > 2 and _is_number(value) and not is_floor and value in (min(tried), max(tried)):
                log.warning("The best %s for %s, %g, is at the end of its list. Try further.", name, best.name, value)


def measure(trial: Trial, plan: Plan) -> Score:
    """Make a tuning run. Settings that diverge are to be expected, so they warn of nothing."""

    def give_up_in_time(event: Mapping[str, Any]) -> None:
        if plan.give_up_at is not None and event["kind"] == "dispatch" and event["time"] > plan.give_up_at:
            raise _Outrun

    with tempfile.TemporaryDirectory(prefix="fedext-") as scratch, silenced():
        try:
            with suppress(_Outrun):
                plan.carry_out(trial, Path(scratch), give_up_in_time)
        except RunError as error:
            return Score(error=cause_in(error))
        run = read_history(Path(scratch))
    time, final = run.time_to_target, run.final(run.metric)
    if plan.give_up_at is not None and (time is None or time > plan.give_up_at):
        return Score(given_up_at=plan.give_up_at)
    return Score(time, final if final is not None and math.isfinite(final) else None)


def _halves(keys: list[str]) -> list[list[str]]:
    """The first holds just enough seeds to settle that the median is too slow."""
    enough = len(keys) - len(keys) // 2
    return [keys[:enough], keys[enough:]]


def _time(score: Score) -> float:
    return math.inf if score.time_to_target is None else score.time_to_target


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
