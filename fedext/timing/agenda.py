"""What will happen on a fleet when no reply has to be computed: each task's end is known as it is sent."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

from fedext.core import keys
from fedext.core.events import Send, Task
from fedext.fleet import Fleet
from fedext.runtime.work import PLACES, Work, WorkMeter, next_occasion, place_among_ties


class Kind(IntEnum):
    """In the order that `simulate` has at one instant."""

    LEAVE = 0
    END = 1
    JOIN = 2
    ALARM = 3


@dataclass(slots=True)
class Errand:
    task: Task
    send: Send
    upload_bytes: int
    leaves: float = 0.0  # the server, whose queue a time limit does not count
    compute_seconds: float = 0.0
    ends: float = math.inf
    is_lost: bool = False
    is_given_up: bool = False


class Agenda:
    """Entries are (time, kind, place, number, subject). An alarm's subject is a timer's key or an errand to give up."""

    def __init__(self, fleet: Fleet, seed: int, config: Mapping[str, Any]) -> None:
        self._devices, self._seed, self._config = fleet.devices, seed, config
        self._meter, self._work = WorkMeter(config), lru_cache(maxsize=4096)(self._measure)
        self._heap: list[tuple[float, Kind, int, int, Any]] = []
        self._entries = 0
        self.errands: dict[int, Errand] = {}
        self._sent: Counter[int] = Counter()
        self._occasions: Counter[int] = Counter()
        self._just_probed: set[int] = set()
        self._changes: dict[int, Iterator[float]] = {}

    def first_nodes(self) -> Iterator[int]:
        for node, device in enumerate(self._devices):
            if device.availability is None:
                yield node
                continue
            self._changes[node] = device.availability.changes()
            if first := next(self._changes[node], math.inf):
                self.add(first, Kind.JOIN, node)
            else:
                self.add(next(self._changes[node], math.inf), Kind.LEAVE, node)
                yield node

    def add(self, time: float, kind: Kind, place: int = 0, subject: Any = None) -> None:
        if time < math.inf:
            self._entries += 1
            heapq.heappush(self._heap, (time, kind, place, self._entries, subject))

    def start(self, errand: Errand, download_bytes: int) -> None:
        task, send, node, now = errand.task, errand.send, errand.task.node, errand.leaves
        told = {**send.config, **send.instructions}
        occasion = next_occasion(self._occasions, self._just_probed, node, keys.is_probe(told))
        conditions = self._devices[node].conditions(self._seed, node, occasion, now, self._sent[node])
        self._sent[node] += 1
        costs = tuple((key, told[key]) for key in keys.COSTS if key in told) if told else ()
        work = self._work(task.steps, costs, conditions.batch_size is not None)
        errand.compute_seconds = conditions.compute_seconds(work.steps, work.batch_size)
        computed = now + conditions.download_seconds(download_bytes) + errand.compute_seconds
        if conditions.drops_after is None:
            errand.ends = computed + conditions.upload_seconds(errand.upload_bytes)
        else:
            errand.ends, errand.is_lost = now + conditions.drops_after * (computed - now), True
        self.errands[node] = errand
        place = place_among_ties(self._seed, node, self._sent[node], told) if told and not errand.is_lost else node
        self.add(errand.ends, Kind.END, place, errand)

    def next(self, until: float) -> tuple[float, Kind, int, Any] | None:
        while self._heap and self._heap[0][0] <= until:
            time, kind, place, _, subject = heapq.heappop(self._heap)
            node = place % PLACES
            if kind is Kind.END:
                if self.errands.get(node) is not subject:
                    continue
                del self.errands[node]
            elif kind is not Kind.ALARM:
                following = max(next(self._changes[node], math.inf), time)
                self.add(following, Kind.JOIN if kind is Kind.LEAVE else Kind.LEAVE, node)
                if kind is Kind.LEAVE and (errand := self.errands.get(node)) and errand.ends > time:
                    errand.is_lost = True
                    self.add(time, Kind.END, node, errand)
            elif isinstance(subject, Errand) and self.errands.get(subject.task.node) is not subject:
                continue
            return time, kind, node, subject
        return None

    @property
    def is_empty(self) -> bool:
        return not self._heap

    def _measure(self, steps: int, costs: tuple[tuple[str, float], ...], scales: bool) -> Work:
        return self._meter.measure(0, {**self._config, **dict(costs), keys.LOCAL_STEPS: steps}, {}, scales)
