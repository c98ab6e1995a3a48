"""Strategies are ranked by their median time to the target or, without a target, by the median of their final metric.

A run that misses the target, or diverges, counts as infinitely bad, since leaving it out would flatter its strategy. So
if half of a strategy's runs miss, its median is "missed". A comparison goes on after a run has ended in NaN, unless the
others were to get that run's time, as with `--rounds`.

Runs are ranked only if they have finished, and share their task, fleet, target and seeds. Runs of one strategy with
different settings or tasks are named after their folders, and never averaged.

Whether lower or higher is better comes from the run's target, then from its `--better`, and then from the metric's
name. Usual names tell: lower for `loss`, `error`, `brier`, `cross_entropy` or `rmse`, and higher for `accuracy`, `f1`,
`auc`, `r2` or `dice`. A `dice_loss` is a loss. For a name such as `score` or `accuracy_drop`, add `--better lower` or
`--better higher`. Given to `fedext report`, that overrides what the runs say, for this report only.
"""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

from fedext.core.stored import differences
from fedext.core.target import ASK_DIRECTION
from fedext.runs.history import History
from fedext.runs.titles import titles

_BASELINE = "fedavg"
Cost = Literal["seconds", "updates", "bytes"]


class Range(NamedTuple):
    """A missed target or a diverged model counts as infinitely bad: leaving it out would flatter the strategy."""

    median: float
    low: float
    high: float


def range_of(values: Iterable[float | None]) -> Range | None:
    known = [value for value in values if value is not None]
    return Range(statistics.median(known), min(known), max(known)) if known else None


@dataclass(frozen=True)
class Standing:
    """A strategy's runs, one for each seed. `position` is its place among the strategies as they were given."""

    name: str
    runs: Sequence[History]
    position: int = 0

    @property
    def title(self) -> str:
        return self.runs[0].title or self.name

    def costs(self, cost: Cost) -> list[float | None]:
        """Return what each run took to reach its target."""
        return [getattr(run.at_target, cost, math.inf) if run.label.target else None for run in self.runs]

    @property
    def soonest(self) -> float:
        """Return the least that the median time to the target could be, given the versions that went unevaluated."""
        times = (run.soonest_time_to_target for run in self.runs)
        return statistics.median(math.inf if seconds is None else seconds for seconds in times)

    def finals(self, metric: str | None) -> list[float | None]:
        worst = math.inf if self.runs[0].lower_is_better else -math.inf
        values = [(run.final(metric), run.scores_of(metric) or run.has_diverged) for run in self.runs]
        return [worst if value is None and scores else value for value, scores in values]

    def over_runs(self, measure: Callable[[History], float | None]) -> Range | None:
        return range_of(map(measure, self.runs))

    @cached_property
    def reached(self) -> int:
        return sum(run.at_target is not None for run in self.runs)

    @property
    def has_finished(self) -> bool:
        return all(run.at_target or run.is_complete or run.has_diverged for run in self.runs)

    @property
    def outcomes(self) -> list[float | None]:
        """Return what the runs are ranked by: the time to the target, or without one the final metric."""
        return self.costs("seconds") if self.runs[0].label.target else self.finals(self.runs[0].metric)

    @cached_property
    def outcome(self) -> Range | None:
        return range_of(self.outcomes)

    @property
    def badness(self) -> float:
        return self.outcome.median if self.runs[0].label.target and self.outcome else self.final_badness

    @property
    def final_badness(self) -> float:
        """This ranks runs without a target, and settles a tie in the time to one."""
        if (final := range_of(self.finals(self.runs[0].metric))) is None:
            return math.inf
        return final.median if self.runs[0].lower_is_better else -final.median

    def speedup_over(self, baseline: "Standing | None") -> tuple[float, bool] | None:
        """Return the ratio of the median times, and whether it is only a lower bound, as the baseline missed."""
        own, other = range_of(self.costs("seconds")), baseline and range_of(baseline.costs("seconds"))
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
    return [
        Standing(name, sorted(own, key=lambda run: run.seed or 0), position)
        for position, (name, own) in enumerate(groups.items())
    ]


class Row(NamedTuple):
    """A run, and its speed-up over the FedAvg run with the same task, target and seed."""

    run: History
    speedup: float | None


class Ranking(NamedTuple):
    """The strategies, best first, unless `obstacle` says why they cannot be ranked. `references` stand apart."""

    standings: Sequence[Standing]
    baseline: Standing | None
    obstacle: str | None
    is_one_task: bool
    references: Sequence[Standing] = ()
    rows: Sequence[Row] = ()

    @property
    def everyone(self) -> list[Standing]:
        return [*self.standings, *self.references]

    @property
    def runs(self) -> list[History]:
        return [run for standing in self.standings for run in standing.runs]

    @property
    def first(self) -> History:
        return self.standings[0].runs[0]

    @property
    def has_repeats(self) -> bool:
        return any(len(standing.runs) > 1 for standing in self.standings)


def _rows(runs: Sequence[History]) -> list[Row]:
    name, rows = _baseline_name(runs), []
    for run in runs:
        times = (b.time_to_target for b in runs if b.label.strategy == name and b.seed == run.seed and alike(b, run))
        own, other = run.time_to_target, next(times, None)
        rows.append(Row(run, other / own if own and other else None))
    return rows


def rank(runs: Sequence[History]) -> Ranking:
    """References are ranked only if there is nothing else."""
    everyone = _named_apart(runs)
    runs = [run for run in everyone if not run.label.is_reference]
    references = by_strategy(run for run in everyone if runs and run.label.is_reference)
    runs = runs or everyone
    standings, is_one_task = by_strategy(runs), all(alike(*pair) for pair in combinations(runs, 2))
    if (obstacle := _obstacle(standings, is_one_task)) is None:
        standings.sort(key=lambda one: (one.badness, -one.reached, one.final_badness, one.name))
    baseline = next((standing for standing in standings if standing.name == _baseline_name(runs)), None)
    baseline = baseline if is_one_task and _share_seeds(standings) else None
    return Ranking(standings, baseline, obstacle, is_one_task, references, _rows(everyone))


def alike(one: History, other: History) -> bool:
    """Say whether two runs had the same task and goal and, with the same seed, the same devices."""
    return (devices_of(one) == devices_of(other) or one.seed != other.seed) and _goal(one) == _goal(other)


def devices_of(run: History) -> tuple[object, ...]:
    """Runs for which this is equal had the same devices under the same numbers."""
    return run.seed, run.settings.get("fleet", {}).get("digest")


def _goal(run: History) -> tuple[object, ...]:
    return run.label.task, run.label.target or run.label.metric


def _obstacle(standings: Sequence[Standing], is_one_task: bool) -> str | None:
    first = standings[0].runs[0]
    if not is_one_task:
        return "These runs differ in task, fleet or target, so they are not ranked."
    if not (first.label.target or first.label.metric):
        return "No target was set, so the runs are not ranked. Give one as --target."
    if not all(standing.has_finished for standing in standings):
        return "Not every run has finished, so they are not ranked."
    if not _share_seeds(standings):
        return "The strategies ran with different seeds, so they are not ranked."
    for standing in standings:
        if not all(run.scores_of(first.metric) for run in standing.runs):
            return f"{standing.title} did not measure {first.metric}, so the runs are not ranked."
    if {run.lower_is_better for standing in standings for run in standing.runs} not in ({True}, {False}):
        return f"The runs are not ranked. {ASK_DIRECTION.format(first.metric)}"
    return None


def _share_seeds(standings: Sequence[Standing]) -> bool:
    return len({frozenset(run.seed for run in standing.runs) for standing in standings}) == 1


def _baseline_name(runs: Sequence[History]) -> str | None:
    """Find FedAvg by its name or, if there is only one, under an alias."""
    if named := [run.label.strategy for run in runs if run.label.strategy.lower() == _BASELINE]:
        return named[0]
    aliases = {run.label.strategy for run in runs if run.settings["strategy"] == "FedAvg"}
    return aliases.pop() if len(aliases) == 1 else None


def _named_apart(runs: Sequence[History]) -> list[History]:
    """Runs of one strategy with different settings or tasks are no repeats: name each kind after its first folder."""
    firsts: dict[str, list[History]] = {}
    kinds: dict[str, dict[tuple[int, int], Path]] = {}
    fleets: dict[tuple[str, int, int | None], list[object]] = {}
    kind_of = []
    for run in runs:
        name, others = run.label.strategy, firsts.setdefault(run.label.strategy, [])
        settings = next((index for index, other in enumerate(others) if _is_repeat(other, run)), len(others))
        others += [run] * (settings == len(others))
        seen = fleets.setdefault((name, settings, run.seed), [])  # another fleet for the same seed is another task
        seen += [] if devices_of(run) in seen else [devices_of(run)]
        kind_of.append((settings, seen.index(devices_of(run))))
        kinds.setdefault(name, {}).setdefault(kind_of[-1], run.folder)
    named = []
    for run, kind in zip(runs, kind_of, strict=True):
        name, folders = run.label.strategy, kinds[run.label.strategy]
        if len(folders) > 1:
            folder, names_differ = folders[kind], len({path.name for path in folders.values()}) == len(folders)
            name = f"{name} ({folder.name if names_differ else folder})"
        named.append(replace(run, label=replace(run.label, strategy=name)))
    title_of = titles(run.label.strategy for run in named)
    return [replace(run, title=title_of[run.label.strategy]) for run in named]


def _is_repeat(one: History, other: History) -> bool:
    """A setting that only the later release records makes no difference, unless it was used."""
    changed = (path for path, *_ in differences(one.settings, other.settings, {*one.unsaid, *other.unsaid}))
    # The command line sets a budget from each seed's fleet.
    counts = re.compile(r"strategy_arguments(?!\.budget\b)|train_config|run_config").match
    return _goal(one) == _goal(other) and not any(map(counts, changed))
