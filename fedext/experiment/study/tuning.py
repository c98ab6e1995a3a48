"""A sweep chooses among a strategy's settings on validation data, and never sees the test set.

Its runs train on four fifths of the training set, and are scored on the last fifth. They use the seeds of
`tuning-seed`, which by default are those of the reported runs. Other seeds keep a lucky split or fleet out of the
choice. All settings must get the same time, so a sweep takes `max-seconds`, or its default, and refuses `rounds`.
An [app](docs/reference/comparing-an-app.md#tuning-an-app) keeps its data to itself, and is tuned by its own scores.

The best setting has the least median time to the target. Among equals, or without a target, the best median final value
wins. Of two middle values the worse counts, and a setting that diverges loses.

A run ends when the server sees it meet the target. It is given up once it is slower than the best median so far, which
cannot change the choice. So a sweep is quickest if the likely values come first. You get a warning if the best of three
or more numbers is the largest or the smallest, since a better one may lie beyond.

On the CPU, a sweep that has taken five seconds spreads its runs over the other cores, unless it is on an app or you
follow its [live metrics](docs/reference/report.md#live-metrics). With `--workers N`, the runs go to Ray.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study.plans import Chain, Plan, Race
from fedext.experiment.study.scores import Score, Scores, refuse_if_all_failed
from fedext.runs.formats import format_setting
from fedext.wire.flower import log


@dataclass
class Tuning:
    """One strategy's sweep. `trials` holds the tuning trials by their position."""

    candidates: Sequence[Candidate]
    trials: Mapping[int, Trial]
    race: Race
    results: list[tuple[Candidate, list[Score]]] = field(default_factory=list)

    @property
    def best(self) -> Candidate:
        return min(self.results, key=lambda result: self._rank(result[1]))[0]

    def chain(self, known: Scores, on_progress: Callable[[int, int, Candidate], None]) -> Chain:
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
            on_progress(len(self.results), len(self.candidates), self.best)
        self._review()

    def lines(self) -> Iterator[dict[str, Any]]:
        """Yield a line for each run, for tuning.csv."""
        best = self.best
        for candidate, scores in self.results:
            for trial, score in zip(self.trials.values(), scores, strict=False):
                line = {"strategy": candidate.name, "setting": format_setting(candidate.chosen)}
                yield line | {"is_best": candidate is best, "seed": trial.seed} | score.line(self.race.metric)

    def _rank(self, scores: Sequence[Score]) -> tuple[float, float]:
        """Less is better. A seed that was not run counts as missed."""
        scores = [*scores, *[Score()] * (len(self.trials) - len(scores))]
        finals = [math.inf if score.final is None else self.race.sign * score.final for score in scores]
        return statistics.median_high(map(_time, scores)), statistics.median_high(finals)

    def _review(self) -> None:
        best, every = self.best, [score for _, scores in self.results for score in scores]
        trial = next(iter(self.trials.values()))
        refuse_if_all_failed(best.name, every, trial)
        if trial.target and min(self._rank(s)[0] for _, s in self.results) == math.inf:
            log.warning("No setting of %s met the target on validation data, so the final value chose.", best.name)
        for name, value in best.chosen.items():
            tried = {candidate.chosen[name] for candidate in self.candidates if _is_number(candidate.chosen.get(name))}
            is_floor = value == 0 or (value == 1 and isinstance(value, int))
            if len(tried) > 2 and _is_number(value) and not is_floor and value in (min(tried), max(tried)):
                log.warning("The best %s for %s, %g, is at the end of its list. Try further.", name, best.name, value)


def _halves(keys: list[str]) -> list[list[str]]:
    """The first holds just enough seeds to settle that the median is too slow."""
    enough = len(keys) - len(keys) // 2
    return [keys[:enough], keys[enough:]]


def _time(score: Score) -> float:
    return math.inf if score.time_to_target is None else score.time_to_target


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
