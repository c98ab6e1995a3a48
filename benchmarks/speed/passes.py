"""Gradient passes a second in `fedext run`, as the virtual clock charges them. The variant is the strategy."""

import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.speed.on_fedext_run import run
from benchmarks.speed.stopwatch import Stopwatch
from benchmarks.speed.work import WORKS
from fedext.grids.timeline import Timeline

_MOST_SECONDS = 4
# By its own rule, FedADM takes one step in a task here. A tiny phi makes it take as many as it may.
_VARIANTS = {"fedadm-20": 'parameters.fedadm-20 = { strategy = "fedadm", phi = 1e-12, max_steps = 20 }'}


class Enough(BaseException):
    pass


if __name__ == "__main__":
    work, compute, upload = WORKS[sys.argv[1]], Timeline._compute, Timeline._upload
    stopwatch, charged, done = Stopwatch(work.cohort * work.steps), dict[int, float](), list[float]()

    counted = 0

    def charge(timeline: Timeline, task: Any, cost: Any) -> None:
        charged[task.device] = cost.steps
        compute(timeline, task, cost)

    def count(timeline: Timeline, task: Any) -> None:
        upload(timeline, task)
        done.append(charged[task.device])

    def on_version(updates: int) -> None:
        global counted
        stopwatch.applied(sum(done[counted:]))
        counted = len(done)
        if stopwatch.count >= work.rounds * work.cohort * work.steps or stopwatch.seconds > _MOST_SECONDS:
            raise Enough

    with patch.multiple(Timeline, _compute=charge, _upload=count), suppress(Enough), TemporaryDirectory() as folder:
        (file := Path(folder, "speed.toml")).write_text(_VARIANTS.get(sys.argv[2], ""))
        run(work, on_version, str(file), f"--strategy={sys.argv[2]}", "--max-seconds=100000", "--fraction-evaluate=0")
    stopwatch.report(per_task=stopwatch.count / counted)
