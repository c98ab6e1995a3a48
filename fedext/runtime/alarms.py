"""Things for the loop to do at a later time."""

import heapq
import math
from dataclasses import dataclass
from typing import TypeAlias

from fedext.core.errors import RunError
from fedext.core.events import Task, Timer
from fedext.core.stored import Resumable
from fedext.runtime.ledger import Fault

_MAX_AT_ONE_INSTANT = 10_000


@dataclass(frozen=True, slots=True)
class TimeLimit:
    message_id: str
    fault: Fault
    seconds: float


@dataclass(frozen=True, slots=True)
class Unsent:
    """A subclass took this task out, which the strategy has yet to be told."""

    task: Task


@dataclass(frozen=True, slots=True)
class Retry:
    """A failing node has waited long enough."""

    node: int


Alarm: TypeAlias = Timer | TimeLimit | Unsent | Retry


class Alarms(Resumable):
    """A queue ordered by time, and then by order of creation."""

    _saved = ("_made", "_rung", "_most_set", "_heap", "_alarms")

    def __init__(self) -> None:
        self._made = 0
        self._rung = (-math.inf, 0)  # an instant, and how many have rung at it
        self._most_set = 0
        self._heap: list[tuple[float, int, int | str]] = []
        self._alarms: dict[int | str, tuple[int, Alarm]] = {}

    def __bool__(self) -> bool:
        return bool(self._alarms)

    def set(self, at: float, alarm: Alarm, name: str | None = None) -> None:
        """One with a `name` can be cancelled."""
        if at < math.inf:
            self._made += 1
            key = self._made if name is None else name
            self._alarms[key] = (self._made, alarm)
            self._most_set = max(self._most_set, len(self._alarms))
            heapq.heappush(self._heap, (at, self._made, key))

    def cancel(self, name: str) -> None:
        self._alarms.pop(name, None)
        if len(self._heap) > 2 * len(self._alarms) + 64:
            self._heap = sorted(filter(self._is_set, self._heap))

    @property
    def next_time(self) -> float:
        while self._heap and not self._is_set(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop(self) -> Alarm:
        """Take the alarm that `next_time` announced."""
        at, _, key = heapq.heappop(self._heap)
        self._rung = (at, self._rung[1] + 1 if at == self._rung[0] else 0)
        if self._rung[1] > _MAX_AT_ONE_INSTANT + self._most_set:
            raise RunError(f"Time stands still at {at:g} s: the strategy keeps setting a Timer for that instant.")
        return self._alarms.pop(key)[1]

    def _is_set(self, entry: tuple[float, int, int | str]) -> bool:
        return entry[2] in self._alarms and self._alarms[entry[2]][0] == entry[1]
