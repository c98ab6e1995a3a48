"""What the logs show of each node: how slow it is, and whether it is in trouble."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedext.core import keys
from fedext.runs.formats import format_seconds
from fedext.runs.history import Finished, History
from fedext.runs.ranking import devices_of
from fedext.runtime.work import passes_of

MAX_BINS, _MAX_ROWS, _TASKS_LOOKED_AT = 10, 30, 50
_SLOW, _OVERDUE = 2.0, 3.0  # times the fleet's median, and times the node's own
_WORST_FIRST = ("gone", "failing", "overdue", "slow", "ok")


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
            steps = standards.setdefault(devices_of(run), run.config).get(keys.LOCAL_STEPS)
            nodes, batch_size = found.setdefault(devices_of(run), {}), run.config.get(keys.BATCH_SIZE)
            for node in run.finished:
                for task in run.usual_tasks(node)[:_TASKS_LOOKED_AT]:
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
    updates = np.array([run.updates_of[node] for node in known])
    middle = np.sort(seconds)[len(seconds) // 2]
    slower, level = seconds > middle, seconds == middle
    in_part = (len(seconds) / 2 - slower.sum()) * updates[level].mean()
    return float((updates[slower].sum() + in_part) / len(run.staleness))


def _rounded(seconds: float) -> float:
    """Durations are differences of times, so equal devices differ in the last digits."""
    return float(f"{seconds:.6g}")


class Health(NamedTuple):
    """`lines` is a table, worst node first."""

    heading: str
    lines: list[dict[str, str]]


def health(run: History) -> Health | None:
    """A simulation that has ended has no nodes to worry about."""
    if (run.is_simulated and run.has_ended) or not run.spans:
        return None
    (usual, step), state = _paces(run), states(run)
    lines = [
        {
            "Node": run.name_of(node),
            "State": state[node],
            "Now": _doing(run, node),
            "Usual task": format_seconds(usual[node]) if node in usual else "-",
            "Step": format_seconds(step[node]) if node in step else "-",
            "Replies": f"{len(run.finished.get(node, ())):,}",
            "Failures": f"{run.failures_of[node]:,}",
        }
        for node in sorted(state, key=lambda node: _WORST_FIRST.index(state[node]))[:_MAX_ROWS]
    ]
    counts = Counter(state.values())
    when = f"running for {format_seconds(run.seconds)}" if run.is_running else "at the end of its log"
    heading = f"Nodes of {run.label.strategy}, {when}, version {run.versions}: "
    return Health(heading + ", ".join(f"{counts[state]} {state}" for state in _WORST_FIRST if counts[state]), lines)


def states(run: History) -> dict[int, str]:
    """Return each node's state, as of the end of the log."""
    usual, step = _paces(run)
    typical = statistics.median_low(usual.values()) if usual else 0.0
    slow = _outliers(usual) | _outliers(step)
    # A first task also loads the app and the data, which may take a hundred times as long as the training.
    first = max((task.seconds for tasks in run.finished.values() for task in tasks if task.is_cold), default=0.0)
    expected = {node: max(usual.get(node) or typical, first * (node in run.cold)) for node in run.nodes_in_order()}
    return {node: _trouble(run, node, own) or ("slow" if node in slow else "ok") for node, own in expected.items()}


def _paces(run: History) -> tuple[dict[int, float], dict[int, float]]:
    """Return the seconds of each node's usual task and step. FedCompass and TimelyFL make tasks last alike."""
    usual, step = {}, {}
    for node in run.finished:
        tasks = run.usual_tasks(node)
        usual[node] = statistics.median(task.seconds for task in tasks)
        if paces := [task.compute_seconds / task.steps for task in tasks if task.compute_seconds and task.steps]:
            step[node] = statistics.median(paces)
    return usual, step


def _outliers(seconds: dict[int, float]) -> set[int]:
    limit = _SLOW * statistics.median_low(seconds.values()) if seconds else 0.0
    return {node for node, own in seconds.items() if own >= limit}


def _trouble(run: History, node: int, expected: float) -> str | None:
    if node in run.gone_since:
        return "gone"
    if node in run.failing:
        return "failing"
    if run.is_complete:  # the run did not wait for the tasks then in flight
        return None
    is_overdue = expected and run.seconds - run.working_since.get(node, run.seconds) > _OVERDUE * expected
    return "overdue" if is_overdue else None


def _doing(run: History, node: int) -> str:
    if node in run.gone_since:
        return f"offline for {format_seconds(run.seconds - run.gone_since[node])}"
    if node in run.failing:
        return run.failing[node]
    if run.is_complete:
        return "done"
    return (
        f"working for {format_seconds(run.seconds - run.working_since[node])}" if node in run.working_since else "idle"
    )
