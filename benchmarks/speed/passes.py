"""Gradient passes a second in `fedext run`, as the virtual clock charges them. The variant is the strategy."""

import sys
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from benchmarks.speed.on_fedext_run import run
from benchmarks.speed.stopwatch import Stopwatch
from benchmarks.speed.work import WORKS
from fedext.grids.timeline import Timeline


class Enough(BaseException):
    pass


if __name__ == "__main__":
    work, compute, upload = WORKS[sys.argv[1]], Timeline._compute, Timeline._upload
    stopwatch, charged, done = Stopwatch(work.cohort * work.steps), dict[int, float](), list[float]()

    def charge(timeline: Timeline, task: Any, cost: Any) -> None:
        charged[task.device] = cost.steps
        compute(timeline, task, cost)

    def count(timeline: Timeline, task: Any) -> None:
        upload(timeline, task)
        done.append(charged[task.device])

    def on_version(updates: int) -> None:
        stopwatch.applied(sum(done))
        done.clear()
        if stopwatch.count >= work.rounds * work.cohort * work.steps:
            raise Enough

    with patch.multiple(Timeline, _compute=charge, _upload=count), suppress(Enough):
        run(work, on_version, f"--strategy={sys.argv[2]}", "--max-seconds=100000")
    stopwatch.report()
