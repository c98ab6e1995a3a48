"""A task is one request to train. Its reply arrives once the device has downloaded, computed and uploaded:

    arrival  = dispatch + download + compute + upload
    transfer = latency + 8 * bytes / bits per second
    compute  = seconds per task + work * seconds per step
    work     = steps * step-cost + extra-steps + extra-examples / batch-size

The latency, the link speeds and both kinds of seconds are [the device's](docs/reference/fleets.md). If it names a
`batch_size`, its seconds per step are scaled to the task's. Its first download also takes its `startup_seconds`.

The **bytes** are the values of a message's arrays. Byte strings in its config or metrics count too, and so do lists of
numbers, at 8 bytes a number. Names, headers, text and single settings are free. A compressed upload counts as encoded.

A **step** is one gradient pass over one batch. A task is charged for at least one, and their number is the first of
these that is known:

1. The request's `local-steps`.
2. The `local-steps` that the node last reported, for a request with the same `local-epochs` and `batch-size`.
3. `local-epochs * ceil(num-examples / batch-size)`. Both settings come from the request or the run config. If they are
   absent, 1 and 32 are assumed, with a warning.

The **work** is usually just the steps. A strategy sets the three other [keys](docs/reference/message-keys.md) when it
asks for more, such as a second gradient in each step. For `measure-start`, a node is charged the `extra-examples` that
it last reported.
"""

# A task passes through start, the end of its computing, and arrival. The end of computing is known at the start, so the
# reply is not needed until then: all tasks in flight can train in parallel. The upload is timed from the reply's real
# size.

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from itertools import islice
from typing import Any, TypeAlias

from flwr.app import Message, MessageType

from fedext.core import keys
from fedext.core.draws import derive_seed
from fedext.core.errors import SettingError
from fedext.core.stored import Resumable
from fedext.fleet import Fleet
from fedext.fleet.device import Conditions
from fedext.grids.jobs import Host, Outcome, is_training
from fedext.runtime.clock import GridEvent, Joined, Left, Replied
from fedext.runtime.work import PLACES, Work, WorkMeter, next_occasion, place_among_ties
from fedext.wire import flower, records


class _Rank(IntEnum):
    """The order of events at one instant. Within a rank, they go by place, which is usually the device."""

    ANSWER = 0  # evaluation takes no time, so nothing comes between its request and its reply
    PREPARE = 1  # unseen from outside: works out arrivals, which may fall on this same instant
    LEAVE = 2  # before any arrival, or a freed slot could go to a node that is just leaving
    ARRIVE = 3
    JOIN = 4


class _Step(Enum):
    ANSWER = auto()
    REFUSE = auto()
    JOIN = auto()
    LEAVE = auto()
    # Those of a task:
    MEASURE = auto()
    UPLOAD = auto()
    ARRIVE = auto()
    DROP_OUT = auto()
    CUT_OFF = auto()


_TASK_STEPS = {_Step.MEASURE, _Step.UPLOAD, _Step.ARRIVE, _Step.DROP_OUT, _Step.CUT_OFF}
_OF_HOST_TIME = [key for key, declared in keys.DECLARED.items() if declared.is_host_time]
_Entry: TypeAlias = tuple[float, _Rank, int, int, _Step, Message | None]  # time, rank, place, number, step, request


@dataclass(slots=True)
class _Task:
    request: Message
    device: int
    config: Mapping[str, Any]
    conditions: Conditions
    downloaded: float
    compute_seconds: float = 0.0
    reply: Message | None = None
    arrival: float = math.inf
    next_entry: int = 0  # any other of its entries in the queue is void


SAVED_CLASSES = (_Rank, _Step, _Task, Outcome)


class Timeline(Resumable):
    """The simulation moves from one event to the next, by these rules:

    - A device runs one task at a time. If it goes offline, its task fails at that instant.
    - The server and evaluation take no time, and one device's link does not slow another's.
    - At one instant, departures come first, then arrivals and failures in the order of the devices, then joins, and
      then a strategy's timers. Each event is handled fully, with any new tasks that it causes, before the next. Where a
      round selects more nodes than it waits for, the seed orders the arrivals that tie.
    - The real machine's speed never shows. A reply's `compute-seconds` is replaced by the device's figure, and
      `stop-seconds` is kept from the client.
    - Under `simulate`, what a task writes to `context.state` takes effect when its reply arrives, so a lost task leaves
      no trace. What an evaluation writes there is dropped.
    """

    _saved = (
        *("now", "_meter", "_entries", "_heap", "_queues", "_tasks", "_unfetched"),
        *("_started", "_occasions", "_just_probed", "_offline", "_changes_taken"),
    )

    def __init__(self, host: Host, fleet: Fleet, seed: int, run_config: Mapping[str, Any]) -> None:
        self.now = 0.0
        self._host, self._fleet, self._seed = host, fleet, seed
        self._meter = WorkMeter(run_config)
        self.nodes = host.node_ids(len(fleet))
        self._devices = {node: device for device, node in enumerate(self.nodes)}
        self._entries = 0
        self._heap: list[_Entry] = []
        self._unfetched: dict[str, tuple[Message, int]] = {}  # what the host holds, with its seed
        self._queues: dict[int, deque[Message]] = {}  # by device; the first message is running
        self._tasks: dict[int, _Task] = {}
        self._started: Counter[tuple[int, bool]] = Counter()
        self._occasions: Counter[int] = Counter()
        self._just_probed: set[int] = set()
        self._offline: set[int] = set()
        self._changes: dict[int, Iterator[float]] = {}
        self._changes_taken: Counter[int] = Counter()
        for index, device in enumerate(fleet):
            if device.availability is not None:
                self._follow(index, device.availability.changes())

    @property
    def exhausted(self) -> bool:
        while self._heap and self._is_void(self._heap[0]):
            heapq.heappop(self._heap)
        return not self._heap

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"nodes": sum(self.nodes)}

    def restore(self, saved: Mapping[str, Any]) -> None:
        if saved["nodes"] != sum(self.nodes):
            raise SettingError("The wrapped Grid's nodes are not those of the checkpoint. To resume, use simulate.")
        super().restore(saved)
        for index, taken in self._changes_taken.items():
            availability = self._fleet[index].availability
            assert availability is not None
            self._changes[index] = islice(availability.changes(), taken, None)
        for request, seed in self._unfetched.values():
            self._host.submit(flower.copy_message(request, request.content), seed)

    def online_nodes(self) -> list[int]:
        return [node for device, node in enumerate(self.nodes) if device not in self._offline]

    def send(self, request: Message) -> None:
        device = self._devices.get(request.metadata.dst_node_id)
        if device is None or device in self._offline:
            self._refuse(request, -1 if device is None else device)
        elif not is_training(request):
            self._submit(request, device)
            self._at(self.now, _Rank.ANSWER, device, _Step.ANSWER, request)
        else:
            queue = self._queues.setdefault(device, deque())
            queue.append(request)
            if len(queue) == 1:
                self._start(request, device)

    def withdraw(self, request: Message) -> bool:
        """Take back a message that is still queued behind another, and say whether it was."""
        queue = self._queues.get(self._devices.get(request.metadata.dst_node_id, -1), deque())
        for position, queued in enumerate(queue):
            if position and queued is request:
                del queue[position]
                return True
        return False

    def advance(self, until: float) -> GridEvent | None:
        while not self.exhausted and self._heap[0][0] <= until:
            self.now, _, place, _, step, request = heapq.heappop(self._heap)
            if event := self._take(step, place % PLACES, request):
                return event
        if until < math.inf:
            self.now = max(self.now, until)
        return None

    def _at(self, time: float, rank: _Rank, place: int, step: _Step, request: Message | None = None) -> int:
        self._entries += 1
        heapq.heappush(self._heap, (time, rank, place, self._entries, step, request))
        return self._entries

    def _is_void(self, entry: _Entry) -> bool:
        device, number, step = entry[2] % PLACES, entry[3], entry[4]
        return step in _TASK_STEPS and (device not in self._tasks or self._tasks[device].next_entry != number)

    def _take(self, step: _Step, device: int, request: Message | None) -> GridEvent | None:
        match step:
            case _Step.MEASURE:
                self._measure(self._tasks[device])
            case _Step.UPLOAD:
                self._upload(self._tasks[device])
            case _Step.ARRIVE:
                return self._end(self._tasks[device], self._reply_to(self._tasks[device]), keep_state=True)
            case _Step.DROP_OUT:
                return self._lose(self._tasks[device], "the node dropped out")
            case _Step.CUT_OFF:
                return self._lose(self._tasks[device], "the node went offline")
            case _Step.ANSWER if request:
                return self._answer(request)
            case _Step.REFUSE if request:
                return Replied(self.now, flower.error_reply(request, flower.NODE_UNAVAILABLE, "the node is offline"))
            case _Step.JOIN:
                return self._join(device)
            case _Step.LEAVE:
                return self._leave(device)
        return None

    def _submit(self, request: Message, device: int) -> int:
        """Hand a request to the host. Training has its own count, so evaluation shifts none of its draws."""
        kind = (device, is_training(request))
        number = self._started[kind]
        self._started[kind] += 1
        seed = derive_seed(self._seed, device, number, "train" if kind[1] else "other")
        self._unfetched[request.metadata.message_id] = (request, seed)
        self._host.submit(flower.copy_message(request, request.content), seed)
        return number

    def _fetch(self, request: Message) -> Message:
        del self._unfetched[request.metadata.message_id]
        return self._host.fetch(request.metadata.message_id)

    def _refuse(self, request: Message, device: int) -> None:
        self._at(self.now, _Rank.ARRIVE if is_training(request) else _Rank.ANSWER, device, _Step.REFUSE, request)

    def _answer(self, request: Message) -> Replied:
        reply = self._fetch(request)
        is_evaluation = request.metadata.message_type.partition(".")[0] == MessageType.EVALUATE
        self._host.settle(request.metadata.message_id, keep_state=not is_evaluation)
        _set_compute_seconds(reply, 0.0)
        return Replied(self.now, reply)

    def _start(self, request: Message, device: int) -> None:
        config, size = keys.with_hyphens(records.config_of(request.content)), records.payload_bytes(request.content)
        for record in records.config_records(request.content).values():
            for key in _OF_HOST_TIME:
                record.pop(key, None)
        number = self._submit(request, device)
        occasion = next_occasion(self._occasions, self._just_probed, device, keys.is_probe(config))
        conditions = self._fleet[device].conditions(self._seed, device, occasion, self.now, number)
        task = _Task(request, device, config, conditions, downloaded=self.now + conditions.download_seconds(size))
        self._tasks[device] = task
        if work := self._meter.predict(device, config, conditions.batch_size is not None):
            self._compute(task, work)
        else:
            self._next_step(task, self.now, _Rank.PREPARE, _Step.MEASURE)

    def _next_step(self, task: _Task, time: float, rank: _Rank, step: _Step) -> None:
        """Schedule a task's one next step, in place of any that it had."""
        task.next_entry = self._at(time, rank, task.device, step)

    def _measure(self, task: _Task) -> None:
        scales = task.conditions.batch_size is not None
        self._compute(task, self._meter.measure(task.device, task.config, _metrics(self._reply_to(task)), scales))

    def _compute(self, task: _Task, work: Work) -> None:
        task.compute_seconds = task.conditions.compute_seconds(work.steps, work.batch_size)
        computed = task.downloaded + task.compute_seconds
        if task.conditions.drops_after is None:
            self._next_step(task, computed, _Rank.PREPARE, _Step.UPLOAD)
        else:
            lost = self.now + task.conditions.drops_after * (computed - self.now)
            self._next_step(task, lost, _Rank.ARRIVE, _Step.DROP_OUT)

    def _reply_to(self, task: _Task) -> Message:
        if task.reply is None:
            task.reply = self._fetch(task.request)
            self._meter.learn(task.device, task.config, _metrics(task.reply))
        return task.reply

    def _upload(self, task: _Task) -> None:
        reply = self._reply_to(task)
        _set_compute_seconds(reply, task.compute_seconds)
        task.arrival = self.now + task.conditions.upload_seconds(records.size_of(reply))
        place = place_among_ties(self._seed, task.device, self._started[task.device, True], task.config)
        task.next_entry = self._at(task.arrival, _Rank.ARRIVE, place, _Step.ARRIVE)

    def _lose(self, task: _Task, reason: str) -> Replied:
        return self._end(task, flower.error_reply(task.request, flower.NODE_UNAVAILABLE, reason), keep_state=False)

    def _end(self, task: _Task, reply: Message, keep_state: bool) -> Replied:
        del self._tasks[task.device]
        self._unfetched.pop(task.request.metadata.message_id, None)
        self._host.settle(task.request.metadata.message_id, keep_state)
        _, *queued = self._queues.pop(task.device)
        for request in queued:
            self.send(request)
        return Replied(self.now, reply)

    def _follow(self, device: int, changes: Iterator[float]) -> None:
        self._changes[device] = changes
        self._offline.add(device)
        first = self._next_change(device)
        if first == 0:
            self._join(device)
        elif first < math.inf:
            self._at(first, _Rank.JOIN, device, _Step.JOIN)

    def _join(self, device: int) -> Joined:
        self._offline.remove(device)
        self._schedule_change(device, _Rank.LEAVE, _Step.LEAVE)
        return Joined(self.now, self.nodes[device])

    def _leave(self, device: int) -> Left:
        self._offline.add(device)
        self._schedule_change(device, _Rank.JOIN, _Step.JOIN)
        if (task := self._tasks.get(device)) and task.arrival > self.now:
            self._next_step(task, self.now, _Rank.ARRIVE, _Step.CUT_OFF)
        return Left(self.now, self.nodes[device])

    def _schedule_change(self, device: int, rank: _Rank, step: _Step) -> None:
        if (time := self._next_change(device)) < math.inf:
            self._at(max(time, self.now), rank, device, step)

    def _next_change(self, device: int) -> float:
        self._changes_taken[device] += 1
        return next(self._changes[device], math.inf)


def _metrics(reply: Message) -> dict[str, Any]:
    return records.metrics_of(reply.content) if reply.has_content() else {}


def _set_compute_seconds(reply: Message, seconds: float) -> None:
    """Replace the host's timing, which must never reach a strategy."""
    for record in records.metric_records(reply.content).values() if reply.has_content() else ():
        if keys.COMPUTE_SECONDS in record:
            record[keys.COMPUTE_SECONDS] = float(seconds)
