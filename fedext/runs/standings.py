"""A strategy's runs taken together: the median and the range over its seeds."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from fedext.core.target import is_lower_better
from fedext.runs.history import History

Cost = Literal["seconds", "updates", "bytes"]


class Spread(NamedTuple):
    """A missed target or a diverged model counts as infinitely bad: leaving it out would flatter the strategy."""

    median: float
    low: float
    high: float

    def overlaps(self, other: "Spread") -> bool:
        return self.low <= other.high and other.low <= self.high


def spread_of(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(statistics.median(known), min(known), max(known)) if known else None


@dataclass(frozen=True)
class Standing:
    name: str
    runs: Sequence[History]

    def costs(self, cost: Cost) -> list[float | None]:
        """Return what each run took to reach its target."""
        return [
            None if run.label.target is None else getattr(reached, cost) if reached else math.inf
            for run, reached in zip(self.runs, self._at_target, strict=True)
        ]

    @property
    def soonest(self) -> float:
        """Return the least that the median time to the target could be, given the versions that went unevaluated."""
        times = (run.soonest_time_to_target for run in self.runs)
        return statistics.median(math.inf if seconds is None else seconds for seconds in times)

    def finals(self, metric: str | None) -> list[float | None]:
        worst = math.inf if is_lower_better(metric or "") else -math.inf
        values = [(run.final(metric), run.scores_of(metric)) for run in self.runs]
        return [worst if value is None and scores else value for value, scores in values]

    def over_runs(self, measure: Callable[[History], float | None]) -> Spread | None:
        return spread_of(map(measure, self.runs))

    @cached_property
    def _at_target(self) -> list[object]:
        return [run.at_target for run in self.runs]

    @property
    def reached(self) -> int:
        return sum(score is not None for score in self._at_target)

    @property
    def has_finished(self) -> bool:
        return all(run.at_target or run.is_complete for run in self.runs)

    @property
    def outcomes(self) -> list[float | None]:
        """Return what the runs are ranked by: the time to the target, or without one the final metric."""
        first = self.runs[0]
        return self.costs("seconds") if first.label.target else self.finals(first.metric)

    @property
    def outcome(self) -> Spread | None:
        return spread_of(self.outcomes)

    @property
    def badness(self) -> float:
        if not self.runs[0].label.target:
            return self.final_badness
        return math.inf if (outcome := self.outcome) is None else outcome.median

    @property
    def final_badness(self) -> float:
        """This ranks runs without a target, and settles a tie in the time to one."""
        metric = self.runs[0].metric
        if (final := spread_of(self.finals(metric))) is None:
            return math.inf
        return final.median if is_lower_better(metric or "") else -final.median

    def speedup_over(self, baseline: "Standing | None") -> tuple[float, bool] | None:
        """Return the ratio of the median times, and whether it is only a lower bound, as the baseline missed."""
        own, other = spread_of(self.costs("seconds")), baseline and spread_of(baseline.costs("seconds"))
        if not (baseline and own and other and other.median and 0 < own.median < math.inf):
            return None
        if math.isfinite(other.median):
            return other.median / own.median, False
        at_least = (run.seconds if run.time_to_target is None else run.time_to_target for run in baseline.runs)
        return statistics.median(at_least) / own.median, True


def by_strategy(runs: Iterable[History]) -> list[Standing]:
    groups: dict[str, list[History]] = {}
    for run in runs:
        groups.setdefault(run.label.strategy, []).append(run)
    return [Standing(name, sorted(own, key=lambda run: run.seed or 0)) for name, own in groups.items()]
