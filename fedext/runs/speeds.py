"""How slow each device is, as far as the logs show, and measurements summed up by that."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedext.core import keys
from fedext.runs.history import Finished, History
from fedext.runs.ranking import devices_of
from fedext.runtime.work import passes_of

MAX_BINS = 10
_TASKS_LOOKED_AT = 50


class Bin(NamedTuple):
    """Devices of like speed: the median seconds of their standard task, and their values."""

    seconds: float
    values: list[float]


class Speeds:
    """The seconds that a standard task takes on each device, links included.

    Runs on the same devices are pooled, so one that a strategy leaves out is known from the others.
    """

    def __init__(self, runs: Sequence[History]) -> None:
        found: dict[tuple[object, ...], dict[int, dict[bool, list[float]]]] = {}
        standards: dict[tuple[object, ...], Mapping[str, Any]] = {}
        for run in sorted(runs, key=lambda run: run.label.strategy):
            config = keys.with_hyphens((run.settings.get("run_config") or {}) | (run.settings["train_config"] or {}))
            steps = standards.setdefault(devices_of(run), config).get(keys.LOCAL_STEPS)
            nodes, batch_size = found.setdefault(devices_of(run), {}), config.get(keys.BATCH_SIZE)
            for node, tasks in run.finished.items():
                for task in tasks[:_TASKS_LOOKED_AT]:
                    seconds = _as_standard(task, steps, batch_size or keys.DEFAULT_BATCH_SIZE)
                    is_special = bool(task.costs) or (task.compute_seconds is None and task.steps != steps)
                    nodes.setdefault(node, {}).setdefault(is_special, []).append(seconds)
        # Tasks with frozen layers, extra gradients or an unknown split of their time are the poorer guide.
        self._seconds = {
            devices: {node: statistics.median(tasks[min(tasks)]) for node, tasks in nodes.items()}
            for devices, nodes in found.items()
        }

    def of(self, run: History) -> Mapping[int, float]:
        return self._seconds[devices_of(run)]


def _as_standard(task: Finished, steps: float | None, batch_size: float) -> float:
    if not (steps and task.steps):
        return task.seconds
    passes = passes_of(task.steps, task.costs, batch_size)
    return task.seconds - task.computing + task.computing * steps / (passes or steps)


def by_speed(points: Iterable[tuple[float, float]]) -> list[Bin]:
    """Sort (seconds, value) into bins of about equal count, fastest first. Equal speeds share a bin."""
    if not (pairs := sorted((_rounded(seconds), value) for seconds, value in points)):
        return []
    seconds, values = np.array(pairs).T
    starts = np.unique(seconds, return_index=True)[1]
    if len(starts) > MAX_BINS:
        starts = np.unique(np.searchsorted(seconds, seconds[np.arange(MAX_BINS) * len(seconds) // MAX_BINS]))
    parts = zip(np.split(seconds, starts[1:]), np.split(values, starts[1:]), strict=True)
    return [Bin(float(np.median(own_seconds)), own_values.tolist()) for own_seconds, own_values in parts]


def slow_half_share(run: History, speeds: Speeds) -> float | None:
    """Return the share of the updates that came from the slower half of the devices whose speed is known.

    Devices of just the median speed count in part, so that an even spread gives a half.
    """
    known = speeds.of(run)
    if not (run.staleness and known):
        return None
    seconds = np.array([_rounded(own) for own in known.values()])
    updates = np.array([run.tally.updates_of[node] for node in known])
    middle = np.sort(seconds)[len(seconds) // 2]
    slower, level = seconds > middle, seconds == middle
    in_part = (len(seconds) / 2 - slower.sum()) * updates[level].mean()
    return float((updates[slower].sum() + in_part) / len(run.staleness))


def _rounded(seconds: float) -> float:
    """Durations are differences of times, so equal devices differ in the last digits."""
    return float(f"{seconds:.6g}")
