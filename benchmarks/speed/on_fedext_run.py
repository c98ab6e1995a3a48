"""`fedext run` with FedAvg, log and checkpoints included. Any further arguments are options."""

import csv
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.speed.stopwatch import Stopwatch
from benchmarks.speed.work import BATCH, DEVICE, WORKS, Work
from fedext.cli import main
from fedext.store.folder import RunFolder


def run(work: Work, on_version: Callable[[int], None], *more: str) -> float:
    """Return the final accuracy. `on_version` is told each version's number of updates."""
    append = RunFolder.append

    def watched(folder: RunFolder, event: Mapping[str, Any]) -> None:
        append(folder, event)
        if event["kind"] == "aggregate":
            on_version(len(event["nodes"]))

    options = {**work.options, "partition": "iid", "evaluate-every": 0, "clients": work.clients, "device": DEVICE}
    options |= {"concurrency": work.cohort, "local-steps": work.steps, "batch-size": BATCH, "lr": work.rate}
    with tempfile.TemporaryDirectory() as out, patch.object(RunFolder, "append", watched):
        if main(["run", "--out", out, *(f"--{name}={value}" for name, value in options.items()), *more]):
            sys.exit(1)
        with (Path(out) / "summary.csv").open() as summary:
            return float(next(csv.DictReader(summary))["final_accuracy"])


if __name__ == "__main__":
    stopwatch = Stopwatch((work := WORKS[sys.argv[1]]).cohort)
    stopwatch.report(
        accuracy=run(work, stopwatch.applied, "--strategy=fedavg", f"--rounds={work.rounds}", *sys.argv[2:])
    )
