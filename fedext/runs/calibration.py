"""`fedext calibrate FOLDER` turns a run's log into a [fleet file](docs/reference/fleets.md) of devices like its nodes.

It writes `FOLDER/fleet.csv`, or `--out`, and replaces no file. Each node that finished a task gets a row. That has its
time per step, its overhead per task, the variation of both, its share of lost tasks, and its mean spells online and
offline. The times are fitted to

    a task's time = overhead + bytes / rate + steps * seconds per step

The client's `compute-seconds` gives the last term. Means are used, since a node's mean time sets its share of the
updates. Any strategy's run will do, but one whose step counts vary, such as FedCompass's, also shows the part of the
computing that is fixed. The command names the nodes whose figures are rough, such as those with under five tasks.

The rows are in order of name, but those of an app's run in order of `partition-id`, as `fedext compare --app` takes
them. Only a warm node names its `partition-id`. If the rows' are not known to be 0, 1, 2 and so on, the command asks
you to put the rows in order.

Some predictions need further columns, which not every run can give.

- **Another size of message, or compression,** needs `down_mbps` and `up_mbps`. They come from warm nodes, which time
  their transfers. Messages under 100 kB give rough rates or none. Without rates, as with Flower's own nodes, the
  overhead includes the transfers, and holds only for a model of the same size.
- **Another model** needs `step_gflop`, and `--step-time counted`. It comes from the run of an experiment, but not of an
  app. To count it, `calibrate` builds the run's model, so work in the folder that has any code of yours.
- **A short run** needs `startup_seconds`, which is what a warm node's first task took beyond a usual one. That task,
  and the first after an absence or a resume, count towards no other time.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.runs.formats import as_text, format_seconds
from fedext.runs.history import Activity, Finished, History
from fedext.runs.reading import read_history
from fedext.runtime.work import WorkMeter

_FEW_TASKS = 5
_LEAST_SECONDS = 1e-6
_WORK_RANGE_FOR_A_LINE = 2  # the largest task over the smallest
_SMALL_BYTES = 100_000
_RATES = {"download": "down_mbps", "upload": "up_mbps"}


class MeasuredFleet(NamedTuple):
    rows: list[dict[str, Any]]
    remarks: list[str]
    is_of_app: bool = False

    def table(self) -> list[dict[str, str]]:
        return [
            {
                "Node": row["name"],
                "Tasks": f"{row['tasks']:,}",
                "Step": f"{format_seconds(row['seconds_per_step'])} ±{row['compute_sd']:.0%}",
                "Overhead": f"{format_seconds(row['overhead_seconds'])} ±{row['overhead_sd']:.0%}",
                **_link_in(row),
                "Tasks lost": f"{row['dropout']:.0%}",
                "Offline": f"{row['offline_seconds'] / (row['online_seconds'] + row['offline_seconds']):.0%}",
            }
            for row in self.rows
        ]


def _link_in(row: Mapping[str, Any]) -> dict[str, str]:
    if "startup_seconds" not in row:
        return {}
    rates = ", ".join(f"{float(f'{row[name]:.3g}'):g}" if row[name] < math.inf else "-" for name in _RATES.values())
    return {"Mbit/s down, up": rates, "Start-up": format_seconds(row["startup_seconds"])}


def measure_fleet(folder: Path) -> MeasuredFleet:
    run = read_history(folder)
    if not run.finished:
        raise SettingError(f"No node has finished a task in {folder}, so there is nothing to measure yet.")
    meter, nodes = WorkMeter(run.config), run.nodes_in_order()
    is_of_app = "dataset" not in run.label.task
    in_order = _by_partition(run) if is_of_app else None
    tasks = {node: run.finished[node] for node in in_order or nodes if node in run.finished}
    warm = {node: own for node, own in tasks.items() if run.is_warm(node)}
    rows = [_row(run, node, meter, with_link=bool(warm)) for node in tasks]
    samples = {node: [_samples(own, way) for way in _RATES] for node, own in tasks.items()}
    doubts = {
        "Left out, as they finished no task": [node for node in nodes if node not in tasks],
        f"Rough, from under {_FEW_TASKS} tasks": [node for node in tasks if len(tasks[node]) < _FEW_TASKS],
        "No compute-seconds reported, so overhead may count as steps": [
            node for node in tasks if any(task.compute_seconds is None for task in tasks[node])
        ],
        "Only first tasks, so loading the app counts as overhead": [
            node for node in warm if all(task.is_cold for task in warm[node])
        ],
        "Transfers were not timed, so the overhead includes them, and holds only for a model of this size": [
            node for node in tasks if not all(samples[node])
        ],
        f"Rates are rough, from messages under {_SMALL_BYTES // 1000} kB, so measure again for a much larger model": [
            node for node in warm if any(map(_is_small, filter(None, samples[node])))
        ],
    }
    remarks = [
        f"{doubt}: {'all nodes' if len(some) == len(nodes) > 1 else ', '.join(map(run.name_of, some))}."
        for doubt, some in doubts.items()
        if some
    ]
    if is_of_app and not in_order:
        remarks.append(
            "The rows are in order of name, but 'fedext compare --app' takes the first for partition-id 0, the next "
            "for 1, and so on. Put them into that order, with one row for each partition."
        )
    return MeasuredFleet(rows, remarks, is_of_app)


def _by_partition(run: History) -> list[int] | None:
    """Return the nodes that get a row, if those are of the partitions 0 to n - 1. A simulated node's id is that."""
    node_of = {node if run.is_simulated else run.partitions.get(node): node for node in run.finished}
    wanted = range(len(run.finished))
    return [node_of[partition] for partition in wanted] if node_of.keys() == set(wanted) else None


def _row(run: History, node: int, meter: WorkMeter, with_link: bool) -> dict[str, Any]:
    everything, tasks, config = run.finished[node], run.usual_tasks(node), run.config
    work, compute = [_work(task, meter, config) for task in tasks], [task.computing for task in tasks]
    fixed, per_step = _fit(work, compute)
    residues = [seconds - fixed for seconds in compute]
    beyond = [task.seconds - residue for task, residue in zip(tasks, residues, strict=True)]
    paces = _paces(tasks, statistics.fmean(beyond))
    overheads = [seconds - _transfers(task, paces) for task, seconds in zip(tasks, beyond, strict=True)]
    overhead = max(statistics.fmean(overheads), 0.0)
    row = {"name": as_text(run.name_of(node)), "tasks": len(everything), "seconds_per_step": per_step}
    if keys.BATCH_SIZE in config:
        row["batch_size"] = config[keys.BATCH_SIZE]
    row |= {
        "compute_sd": _relative_sd([r / w for r, w in zip(residues, work, strict=True)], weights=work),
        "overhead_seconds": overhead,
        "overhead_sd": _relative_sd(overheads),
    }
    if with_link:
        first = everything[0]
        usual = overhead + _transfers(first, paces) + _work(first, meter, config) * per_step
        row |= {name: 8 / paces[way] / 1e6 if paces[way] else math.inf for way, name in _RATES.items()}
        row["startup_seconds"] = 0.0 if first is tasks[0] else max(first.seconds - usual, 0.0)
    return row | _reliability(run, node)


def _paces(tasks: Sequence[Finished], beyond_steps: float) -> dict[str, float]:
    """Return the seconds for a byte, each way. Noisy timings may not claim more than a task took beyond its steps."""
    paces = {way: _pace(_samples(tasks, way)) for way in _RATES}
    claimed = statistics.fmean(_transfers(task, paces) for task in tasks)
    share = beyond_steps / claimed if claimed > beyond_steps > 0 else float(beyond_steps > 0)
    return {way: share * pace for way, pace in paces.items()}


def _samples(tasks: Sequence[Finished], way: str) -> list[tuple[float, float]]:
    """A node gives 0 bytes for a message too small to time.

    It repeats an upload's timing until it has a new one. The first is of its first task, which goes in small pieces.
    """
    timed = [task.timed[way] for task in tasks if way in task.timed and task.timed[way][0]]
    uploads = [sample for sample, _ in groupby(timed)]
    return uploads[1:] or uploads if way == "upload" else timed


def _pace(samples: Sequence[tuple[float, float]]) -> float:
    if _is_small(samples):  # one lost packet would pass for a slow link. What it cost stays in the overhead
        return statistics.median([seconds / size for size, seconds in samples] or [0.0])
    return sum(seconds for _, seconds in samples) / sum(size for size, _ in samples)


def _is_small(samples: Sequence[tuple[float, float]]) -> bool:
    return all(size < _SMALL_BYTES for size, _ in samples)


def _transfers(task: Finished, paces: Mapping[str, float]) -> float:
    return sum(task.sizes[way] * pace for way, pace in paces.items())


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
