"""Which runs can be compared, and in what order they stand."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from fedext.runs.history import History
from fedext.runs.standings import Standing, by_strategy

_BASELINE = "fedavg"


@dataclass(frozen=True)
class Row:
    """A run, and the FedAvg run with the same task, target and seed."""

    run: History
    baseline: History | None

    @property
    def speedup(self) -> float | None:
        own, other = self.run.time_to_target, self.baseline and self.baseline.time_to_target
        return other / own if own and other else None


@dataclass(frozen=True)
class Ranking:
    """The strategies, best first, unless `obstacle` says why they cannot be ranked."""

    standings: Sequence[Standing]
    baseline: Standing | None
    obstacle: str | None
    is_one_task: bool

    @property
    def runs(self) -> list[History]:
        return [run for standing in self.standings for run in standing.runs]

    @property
    def first(self) -> History:
        return self.standings[0].runs[0]

    @property
    def has_repeats(self) -> bool:
        return any(len(standing.runs) > 1 for standing in self.standings)


def make_rows(runs: Sequence[History]) -> list[Row]:
    runs = _named_apart(runs)
    name = _baseline_name(runs)
    baselines = [run for run in runs if run.label.strategy == name]
    return [Row(run, next((b for b in baselines if b.seed == run.seed and alike(b, run)), None)) for run in runs]


def rank(rows: Sequence[Row]) -> Ranking:
    runs = [row.run for row in rows]
    standings, is_one_task = by_strategy(runs), all(alike(*pair) for pair in combinations(runs, 2))
    obstacle = (
        _obstacle(standings) if is_one_task else "These runs differ in task, fleet or target, so they are not ranked."
    )
    if obstacle is None:
        standings.sort(
            key=lambda standing: (standing.badness, -standing.reached, standing.final_badness, standing.name)
        )
    baseline = next((standing for standing in standings if standing.name == _baseline_name(runs)), None)
    return Ranking(standings, baseline if is_one_task and _share_seeds(standings) else None, obstacle, is_one_task)


def fastest(rows: Sequence[Row]) -> History | None:
    """Return a run of the strategy with the least median time to the target, if any reached it."""
    best = min(by_strategy(row.run for row in rows), key=lambda standing: (standing.badness, standing.final_badness))
    return best.runs[0] if best.runs[0].label.target and math.isfinite(best.badness) else None


def alike(one: History, other: History) -> bool:
    """Say whether two runs had the same task and goal and, with the same seed, the same devices."""
    same_devices = devices_of(one) == devices_of(other) or one.seed != other.seed
    return same_devices and _goal(one) == _goal(other)


def devices_of(run: History) -> tuple[object, ...]:
    """Runs for which this is equal had the same devices under the same numbers."""
    return run.seed, run.settings.get("fleet", {}).get("digest")


def _goal(run: History) -> tuple[object, ...]:
    return run.label.task, run.label.target or run.label.metric


def _obstacle(standings: Sequence[Standing]) -> str | None:
    first = standings[0].runs[0]
    if not (first.label.target or first.label.metric):
        return "No target was set, so the runs are not ranked."
    if not all(standing.has_finished for standing in standings):
        return "Not every run has finished, so they are not ranked."
    if not _share_seeds(standings):
        return "The strategies ran with different seeds, so they are not ranked."
    for standing in standings:
        if not all(run.scores_of(first.metric) for run in standing.runs):
            return f"{standing.name} did not measure {first.metric}, so the runs are not ranked."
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
    kinds: dict[str, dict[str, Path]] = {}
    fleets: dict[tuple[str, str, int | None], list[object]] = {}
    kind_of = []
    for run in runs:
        name, kind = run.label.strategy, _kind(run)
        seen = fleets.setdefault((name, kind, run.seed), [])  # another fleet for the same seed is another task
        seen += [] if devices_of(run) in seen else [devices_of(run)]
        kind_of.append(f"{kind} {seen.index(devices_of(run))}")
        kinds.setdefault(name, {}).setdefault(kind_of[-1], run.folder)
    named = []
    for run, kind in zip(runs, kind_of, strict=True):
        name, folders = run.label.strategy, kinds[run.label.strategy]
        if len(folders) > 1:
            folder, names_differ = folders[kind], len({path.name for path in folders.values()}) == len(folders)
            name = f"{name} ({folder.name if names_differ else folder})"
        named.append(replace(run, label=replace(run.label, strategy=name)))
    return named


def _kind(run: History) -> str:
    # The command line sets a budget from each seed's fleet.
    arguments = {name: value for name, value in run.settings["strategy_arguments"].items() if name != "budget"}
    parts = [arguments, run.settings["train_config"], run.settings.get("run_config"), _goal(run)]
    return json.dumps(parts, sort_keys=True, default=repr)
