"""`fedext run`, log and checkpoints included. The variant is the strategy, and perhaps more options."""

import csv
import math
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.speed import work
from fedext.cli import main
from fedext.store.folder import RunFolder

if __name__ == "__main__":
    model, strategy, *more = sys.argv[1:]
    stopwatch, append = work.Stopwatch(), RunFolder.append

    def watched(folder: RunFolder, event: Mapping[str, Any]) -> None:
        append(folder, event)
        if event["kind"] == "aggregate":
            stopwatch.applied(len(event["nodes"]))

    per_version = math.ceil(work.COHORT / 4) if strategy == "fedbuff" else work.COHORT
    options = {"dataset": "fashion-mnist", "data-dir": work.DATA_DIR, "partition": "iid", "evaluate-every": 0}
    options |= {"clients": work.CLIENTS, "concurrency": work.COHORT, "model": model, "strategy": strategy}
    options |= {"local-steps": work.STEPS, "batch-size": work.BATCH, "lr": work.RATE}
    options |= {"rounds": work.ROUNDS[model] * work.COHORT // per_version}
    with tempfile.TemporaryDirectory() as out, patch.object(RunFolder, "append", watched):
        (file := Path(out, "speed.toml")).write_text("parameters.fedbuff.server_lr = 1" * (strategy == "fedbuff"))
        if main(["run", str(file), "--out", out, *(f"--{name}={value}" for name, value in options.items()), *more]):
            sys.exit(1)
        with (Path(out) / "summary.csv").open() as summary:
            stopwatch.report(float(next(csv.DictReader(summary))["final_accuracy"]))
