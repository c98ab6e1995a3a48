"""`summary.csv` has a row for each run. These are its main columns, which the page's table shows too.

| Column | Meaning |
|---|---|
| `time_to_target_s` | When the first evaluated version that met the target was made. Empty if it was missed |
| `time_to_LEVEL_s` | The same, for each `--target` but the last |
| `speedup_over_fedavg` | FedAvg's time to the target over this run's, with the same seed |
| `updates_to_target` | The updates in the model by then |
| `bytes_to_target` | The arrays of all training tasks by then, down and up, lost ones included |
| `final_metric`, `final_NAME` | The last value of the metric, and of each `--also-metric`. Accuracies are fractions |
| `participation` | The share of the versions that hold a device's update, as a mean over the devices |
| `joules_to_target`, `joules` | The [energy](docs/reference/metrics.md#energy), if the fleet gives watts |
| `epsilon` | What the run has spent of its privacy budget, if it has one |
| `chosen`, `tried` | The values that won the tuning, and how many settings it tried |

`report-table.csv` has the unrounded `_median`, `_min`, `_max`, `_mean` and `_sd` of each measure over a strategy's
runs, and `is_winner`. Its speed-up is the ratio of the median times. If only FedAvg missed, that is empty, and the page
shows a lower bound.

`curves.csv` has the columns `strategy`, `seed`, `metric`, `seconds`, `updates`, `bytes`, `version` and `value`.

Participation is TimelyFL's participation rate. It grows with the number of updates in a version, so FedAsync's is
always one over the number of devices. To see who is left out, read the `participation` figure instead.

The column `strategy` keeps the name of the command line, and `method` in `report-table.csv` has it as papers write it.
A text that starts with `=`, `+`, `-` or `@` gets a leading `'`, so that no spreadsheet runs it as a formula.
"""

import csv
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedext.core.target import is_accuracy
from fedext.runs.formats import as_text, format_setting
from fedext.runs.ranking import Ranking, Row
from fedext.store.files import replacing


def client_lines(ranking: Ranking) -> list[dict[str, Any]]:
    """Return each node's metrics in each run's last federated evaluation."""
    return [
        {"strategy": row.run.label.strategy, "seed": row.run.seed, "node": node}
        | {name.replace("-", "_"): value for name, value in metrics.items() if name not in ("strategy", "seed", "node")}
        | ({"name": row.run.names[int(node)]} if int(node) in row.run.names else {})
        for row in ranking.rows
        for node, metrics in row.run.by_node.items()
    ]


def write_csv(lines: Sequence[Mapping[str, Any]], path: Path) -> None:
    columns = list(dict.fromkeys(name for line in lines for name in line))
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, columns))
        writer.writerows([as_text(line.get(name)) for name in columns] for line in lines)


def curve_lines(ranking: Ranking) -> Iterator[dict[str, Any]]:
    for run in (row.run for row in ranking.rows):
        for metric in dict.fromkeys([*run.curves, *run.label.also]):
            for score in run.scores_of(metric):
                value = score.value if math.isfinite(score.value) else None
                line = {"strategy": run.label.strategy, "seed": run.seed, "metric": metric}
                yield line | score._asdict() | {"value": value}


def level_column(level: float) -> str:
    return f"time_to_{level:g}_s"


def metric_column(metric: str) -> str:
    return f"final_{metric.replace('-', '_')}"


def run_lines(ranking: Ranking) -> list[dict[str, Any]]:
    return list(map(_run_line, ranking.rows))


def _run_line(row: Row) -> dict[str, Any]:
    run, reached = row.run, row.run.at_target
    energy = {"joules_to_target": run.joules_to_target if reached else None, "joules": run.joules} if run.watts else {}
    return {
        "strategy": run.label.strategy,
        "seed": run.seed,
        "time_to_target_s": run.time_to_target,
        "speedup_over_fedavg": row.speedup,
        "final_accuracy": run.final(next(filter(is_accuracy, run.curves), None)),
        "final_metric": run.final(run.metric),
        "final_loss": run.final("loss") if "loss" in run.curves else None,
        "client_accuracy": run.federated.get("accuracy"),
        "personal_accuracy": run.federated.get("personal-accuracy"),
        "metric": run.metric,
        "target": run.label.target and run.label.target.level,
        "seconds": run.seconds,
        "versions": run.versions,
        "updates": len(run.staleness),
        "mean_staleness": statistics.fmean(run.staleness) if run.staleness else None,
        "failures": run.failures,
        "dropped": run.dropped,
        "bytes_down": run.bytes_down,
        "bytes_up": run.bytes_up,
        "stop_reason": run.stop_reason,
        "folder": run.folder.name,
        "updates_to_target": reached and reached.updates,
        "bytes_to_target": reached and reached.bytes,
        "participation": run.participation,
        "chosen": format_setting(run.label.chosen),
        "tried": run.label.tried,
        **{level_column(level): run.time_to(level) for level in run.label.other_levels},
        **{metric_column(name): run.final(name) for name in run.label.also},
        **energy,
        **({} if run.epsilon is None else {"epsilon": run.epsilon}),
    }
