"""A run in which nothing succeeds ends with the client's own error.

That happens when 30 tasks that were sent since the last success have failed, or three times the concurrency if that is
more. The tasks then running on other nodes must fail too, so that one fast, broken node cannot end the run while slow,
healthy ones are at work. For nodes that go offline the limit is 10,000 tasks.
"""

from collections.abc import Collection

from fedext.core.events import Task
from fedext.core.stored import Resumable

MAX_FAILURES_IN_A_ROW = 30
MAX_OUTAGES_IN_A_ROW = 10_000
_ROUNDS_OF_GRACE = 3


class FailureStreak(Resumable):
    """Counts the failures of tasks sent since the last success. A round's stragglers were sent before it."""

    _saved = (
        *("any_success", "_failures", "_outages", "_failing_nodes"),
        *("_last_hopes", "_last_sent", "_counts_after", "_limit"),
    )

    def __init__(self) -> None:
        self.any_success = False
        self._failures = self._outages = 0
        self._failing_nodes: set[int] = set()
        self._last_hopes: set[int] | None = None
        self._last_sent = self._counts_after = -1
        self._limit = MAX_FAILURES_IN_A_ROW

    def __len__(self) -> int:
        return self._failures + self._outages

    def sent(self, task: Task, now_open: int) -> None:
        self._last_sent, self._limit = task.id, max(self._limit, _ROUNDS_OF_GRACE * now_open)

    def succeeded(self, is_update: bool) -> None:
        """A probe shows that its node is alive, but not that any can train."""
        self.any_success, self._counts_after, self._last_hopes = True, self._last_sent, None
        if is_update:
            self.forgive()

    def forgive(self) -> None:
        self._failures, self._outages, self._last_hopes = 0, 0, None
        self._failing_nodes.clear()

    def is_hopeless_after(self, task: Task, is_outage: bool, still_open: Collection[Task]) -> bool:
        if task.id <= self._counts_after:
            if self._last_hopes is None:
                return False
        elif is_outage:
            self._outages += 1
        else:
            self._failures += 1
            self._failing_nodes.add(task.node)
        if self._failures < self._limit and self._outages < MAX_OUTAGES_IN_A_ROW:
            return False
        if self._last_hopes is None:
            self._last_hopes = {other.id for other in still_open if other.node not in self._failing_nodes}
        self._last_hopes.discard(task.id)
        return not self._last_hopes
