"""From a run's log to a fleet whose devices behave as its nodes did.

    a task's time = overhead + work * seconds per step

The client's `compute-seconds` separates the two terms. The overhead holds the transfers, so it is right for a model
of the same size. Means are used throughout, since a node's mean time is what sets its share of the updates.
"""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.runs.formats import as_text, format_seconds
from fedext.runs.history import Activity, Finished, History, read_history
from fedext.runtime.work import WorkMeter

_FEW_TASKS = 5
_LEAST_SECONDS = 1e-6
_WORK_RANGE_FOR_A_LINE = 2  # the largest task over the smallest


class MeasuredFleet(NamedTuple):
    rows: list[dict[str, Any]]
    remarks: list[str]

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "Node": row["name"],
                "Tasks": f"{row['tasks']:,}",
                "Step": f"{format_seconds(row['seconds_per_step'])} ±{row['compute_sd']:.0%}",
                "Overhead": f"{format_seconds(row['overhead_seconds'])} ±{row['overhead_sd']:.0%}",
                "Tasks lost": f"{row['dropout']:.0%}",
                "Offline": f"{row['offline_seconds'] / (row['online_seconds'] + row['offline_seconds']):.0%}",
            }
            for row in self.rows
        ]


def measure_fleet(folder: Path) -> MeasuredFleet:
    run = read_history(folder)
    if not run.finished:
        raise SettingError(f"No node has finished a task in {folder}, so there is nothing to measure yet.")
    meter, nodes = WorkMeter(run.config), run.nodes_in_order()
    rows = [_row(run, node, meter) for node in nodes if node in run.finished]
    doubts = {
        "Left out, as they finished no task": [node for node in nodes if node not in run.finished],
        f"Rough, from under {_FEW_TASKS} tasks": [
            node for node in nodes if 0 < len(run.finished.get(node, ())) < _FEW_TASKS
        ],
        "No compute-seconds reported, so overhead may count as steps": [
            node for node in nodes if any(task.compute_seconds is None for task in run.finished.get(node, ()))
        ],
    }
    remarks = [f"{doubt}: {', '.join(map(run.name_of, some))}." for doubt, some in doubts.items() if some]
    return MeasuredFleet(rows, remarks)


def _row(run: History, node: int, meter: WorkMeter) -> dict[str, Any]:
    tasks, config = run.finished[node], run.config
    work, compute = [_work(task, meter, config) for task in tasks], [task.computing for task in tasks]
    fixed, per_step = _fit(work, compute)
    residues = [seconds - fixed for seconds in compute]
    overheads = [task.seconds - residue for task, residue in zip(tasks, residues, strict=True)]
    row = {"name": as_text(run.name_of(node)), "tasks": len(tasks), "seconds_per_step": per_step}
    if keys.BATCH_SIZE in config:
        row["batch_size"] = config[keys.BATCH_SIZE]
    return row | {
        "compute_sd": _relative_sd([r / w for r, w in zip(residues, work, strict=True)], weights=work),
        "overhead_seconds": statistics.fmean(overheads),
        "overhead_sd": _relative_sd(overheads),
        **_reliability(run, node),
    }


def _work(task: Finished, meter: WorkMeter, config: Mapping[str, Any]) -> float:
    """Count it as the virtual clock will."""
    own = {**config, **task.costs} | ({} if task.steps is None else {keys.LOCAL_STEPS: task.steps})
    return meter.measure(0, own, {keys.NUM_EXAMPLES: task.examples}, needs_batch_size=False).steps


def _fit(work: Sequence[float], seconds: Sequence[float]) -> tuple[float, float]:
    """Return a fixed part, such as a GPU's warm-up, and the time of a step. Tasks of one size show no fixed part."""
    if max(work) >= _WORK_RANGE_FOR_A_LINE * min(work):
        slope, intercept = statistics.linear_regression(work, seconds)
        if slope > 0 and intercept > 0:
            return intercept, slope
    return 0.0, max(sum(seconds) / sum(work), _LEAST_SECONDS)


def _relative_sd(values: Sequence[float], weights: Sequence[float] | None = None) -> float:
    mean = statistics.fmean(values, weights)
    if len(values) < 2 or mean < _LEAST_SECONDS:
        return 0.0
    variance = statistics.fmean([(value - mean) ** 2 for value in values], weights) * len(values) / (len(values) - 1)
    return round(float(variance**0.5) / mean, 4)


def _reliability(run: History, node: int) -> dict[str, float]:
    """The time before a node first joined is no outage, and a task that an outage took is no dropout."""
    absences = [span for span in run.spans[node] if span.activity is Activity.OFFLINE]
    joined = max((span.end for span in absences if span.start == 0), default=0.0)
    outages = [span.end - span.start for span in absences if span.start > 0]
    online = max(run.seconds - joined - sum(outages), _LEAST_SECONDS)
    lost = run.lost[node]
    return {
        "dropout": lost / (lost + len(run.finished[node])),
        "online_seconds": online / max(1, len(outages)),
        "offline_seconds": statistics.fmean(outages) if outages else 0.0,
    }
