"""Keeps a node that fails every task from taking one after another."""

from fedext.core.machine import Run
from fedext.runtime.alarms import Alarms, Retry
from fedext.runtime.pool import Pool
from fedext.runtime.recorder import Recorder
from fedext.store.resumable import Resumable

_MAX_DOUBLINGS = 6
_MAX_REAL_SECONDS = 600.0


class Backoff(Resumable):
    """From its second failure in a row, a node pauses for 2, 4, ... 64 times as long as that task took.

    Pauses have no unit of their own, so that a simulation with all durations doubled stays the same run.
    """

    _saved = ("_failures", "_paused")

    def __init__(self, run: Run, pool: Pool, alarms: Alarms, recorder: Recorder, is_real: bool) -> None:
        self._run, self._pool, self._alarms, self._recorder, self._is_real = run, pool, alarms, recorder, is_real
        self._failures: dict[int, int] = {}
        self._paused: set[int] = set()

    def succeeded(self, node: int) -> None:
        self._failures.pop(node, None)

    def failed(self, node: int, task_seconds: float) -> None:
        failures = self._failures[node] = self._failures.get(node, 0) + 1
        # If all nodes fail, the fault is not theirs, and the run had better end soon with the error.
        if failures < 2 or len(self._failures) >= self._run.seen:
            return
        seconds = task_seconds * 2 ** min(failures - 1, _MAX_DOUBLINGS)
        seconds = min(seconds, _MAX_REAL_SECONDS) if self._is_real else seconds
        self._paused.add(node)
        self._pool.hold(node)
        self._alarms.set(self._run.now + seconds, Retry(node), name=f"retry {node}")
        self._recorder.log("pause", node=node, failures=failures, seconds=seconds)

    def retry(self, node: int) -> None:
        self._paused.remove(node)
        self._alarms.cancel(f"retry {node}")
        self._pool.release(node)

    def retry_if_awaited(self) -> bool:
        """End the pauses if the others stand idle, as for a round that needs every node. Say whether any ended."""
        paused = sorted(self._paused) if self._run.idle and not self._run.running else []
        for node in paused:
            self.retry(node)
        return bool(paused)
