"""Each task begins with a `dispatch`, and ends in one `arrival`, `reject` or `failure`, unless the run ends first.

All these events have the `node`, the `task` as a number, and the `version` of the model that was sent.

- **`dispatch`**: a task is sent. It has `bytes` and `steps`, which is null if the request sets none. Where there are
  any, it has a `note`, and under `costs` the
  [work beyond plain steps](docs/reference/message-keys.md#the-cost-of-a-task).
- **`arrival`**: a valid reply has come, with its `steps`, `compute_seconds`, `examples` and `bytes`.
- **`reject`**: a bad reply has come. It has the `reason` "rejected", a `detail` and `bytes`.
- **`failure`**: the task has failed [for another `reason`](docs/reference/strategies.md#faults). It has a `detail` and
  `bytes`.
- **`late`**: the reply to a task that had been given up has come, so its node is free again. It has `bytes`, and unless
  it is an error, an arrival's measurements.
- **`drop`**: a valid reply will not be applied, for this `reason`.

An `arrival` has further fields where they apply:

- `metrics` holds the client's own numbers, with `log_train_metrics=True`.
- `queued` is the time for which the task was kept back before it was sent, or sent again.
- `clipped_from` is the norm that was too large for `max_update_norm`.
- `extra_examples` is work that the node reported beyond its steps.
- `download_seconds`, `download_bytes`, `upload_seconds` and `upload_bytes` are
  [what a warm node measured](docs/reference/message-keys.md#metrics-of-a-reply).
"""

# This module keeps the tasks that are out, and logs how each one ends.

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, TypeAlias

from flwr.app import Message

from fedext.core import keys
from fedext.core.errors import RunError, cause_in
from fedext.core.events import Task
from fedext.core.stored import Resumable
from fedext.runtime.progress import Progress
from fedext.runtime.streak import FailureStreak
from fedext.wire import about, flower, records
from fedext.wire.flower import log

Link: TypeAlias = Mapping[str, float]  # what a node measured of its transfers

MAX_DROPS_IN_ONE_VERSION = 10_000
_SUSPICIOUSLY_MANY_HELD = 10_000


class Fault(StrEnum):
    """A task that fails frees its slot for another, and the run goes on. The event log gives one of these reasons:

    - `error`: the client raised an exception.
    - `offline`: the node left or restarted.
    - `rejected`: the reply has wrong names or shapes, NaN, infinity or a negative example count. It is never applied.
    - `timeout`: no reply came within `timeout`. Flower cannot cancel a task, so the node gets no other until it answers
      or, in real time, until twice the timeout has passed.
    - `deadline`: the same, for a time limit that the strategy set for this task.
    - `withheld`: a subclass's `aggregate_train` did not pass the reply on.
    """

    ERROR = "error"
    REJECTED = "rejected"
    TIMEOUT = "timeout"
    DEADLINE = "deadline"
    WITHHELD = "withheld"
    OFFLINE = "offline"


def fault_of(reply: Message) -> Fault:
    if "'secaggplus_configs'" in (reply.error.reason or ""):
        raise RunError("The client insists on secure aggregation, which needs Flower's own synchronous workflow.")
    return Fault.OFFLINE if reply.error.code == flower.NODE_UNAVAILABLE else Fault.ERROR


class Ledger(Resumable):
    """Every task that is opened here ends exactly once: by `arrive` or by `fail`."""

    _saved = ("_opened", "streak", "_open", "_reported", "_drops", "last_failure")

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._opened = 0
        self.streak = FailureStreak()
        self._open: dict[int, Task] = {}
        self._reported: set[Fault] = set()
        self._drops = (0, 0)  # a version, and the updates dropped since it was made
        self.last_failure = ""
        self._devices: dict[int, dict[str, Any]] = {}

    def open(self, request: Message, version: int, note: Mapping[str, Any] | None = None) -> Task:
        config = records.config_of(request.content)
        steps = config.get(keys.LOCAL_STEPS)
        task = Task(self._opened, request.metadata.dst_node_id, version, self._progress.now, steps)
        self._opened += 1
        self._open[task.id] = task
        self.streak.sent(task, len(self._open))
        costs = {key: config[key] for key in keys.COSTS if key in config}
        optional = {name: value for name, value in (("costs", costs), ("note", note)) if value}
        self._log("dispatch", task, steps=steps, bytes=records.payload_bytes(request.content), **optional)
        return task

    def arrive(
        self,
        task: Task,
        reply: Message,
        size: int,
        link: Link,
        is_update: bool = True,
        has_examples: bool = True,
        **remarks: float,
    ) -> None:
        """A probe's reply is no update, and one from no examples shows nothing about the other nodes.

        `size` is the bytes that travelled, whatever an override has made of the reply since.
        """
        del self._open[task.id]
        self._progress.result.unapplied += is_update
        if has_examples:
            self.streak.succeeded(is_update)
        if self._progress.result.unapplied == _SUSPICIOUSLY_MANY_HELD:
            log.warning("The strategy holds %d updates that no version has used.", _SUSPICIOUSLY_MANY_HELD)
        fields = _measurements(task, reply, size, link, remarks)
        if is_update and self._progress.logs_train_metrics and (scores := records.scores_in(reply.content)):
            fields["metrics"] = scores
        self._log("arrival", task, **fields)

    def fail(self, task: Task, fault: Fault, detail: str, size: int = 0, ends_in: type[RunError] = RunError) -> None:
        """End a task without an update, and end the run if none is ever likely to succeed."""
        del self._open[task.id]
        self.last_failure = f"node {self._progress.name_of(task.node)}: {detail}"
        fields = {"reason": fault.value, "detail": cause_in(detail), "bytes": size}
        self._log("reject" if fault is Fault.REJECTED else "failure", task, **fields)
        if fault not in self._reported and fault not in (Fault.OFFLINE, Fault.DEADLINE):
            self._reported.add(fault)
            log.warning("A task failed (%s; later ones are only in the event log) on %s", fault, self.last_failure)
        if self.streak.is_hopeless_after(task, fault is Fault.OFFLINE, self._open.values()):
            raise ends_in(f"{len(self.streak)} tasks in a row have failed, the last on {self.last_failure}")

    def take_introduction(self, node: int, reply: Message) -> None:
        """Remove from a reply what a real node says of itself, and log that if it is news."""
        if (facts := about.take(reply)) and not facts.items() <= self._devices.get(node, {}).items():
            self._devices[node] = facts
            self._progress.log("device", node=node, **facts)

    def finish(self) -> None:
        """A run too short to reach the limit on failures must not pass for a success either."""
        if not self.streak.any_success and Fault.ERROR in self._reported and not self._open:
            raise RunError(f"Every task has failed, the last on {self.last_failure}")

    def late(self, task: Task, reply: Message, link: Link, **remarks: float) -> None:
        """Note the reply to a task that had been given up: its node is free again."""
        size = records.size_of(reply)
        fields = _measurements(task, reply, size, link, remarks) if reply.has_content() else {"bytes": 0}
        self._log("late", task, **fields)

    def drop(self, task: Task, reason: str) -> None:
        self._progress.result.unapplied -= 1
        self._log("drop", task, reason=reason)
        version, dropped = self._drops
        self._drops = (self._progress.version, dropped + 1 if version == self._progress.version else 1)
        if self._drops[1] >= MAX_DROPS_IN_ONE_VERSION + 10 * len(self._open):
            raise RunError(f"{self._drops[1]} updates were dropped and no version made, the last because {reason}.")

    def _log(self, kind: str, task: Task, **fields: Any) -> None:
        self._progress.log(kind, node=task.node, version=task.version, task=task.id, **fields)


def _measurements(task: Task, reply: Message, size: int, link: Link, remarks: Mapping[str, float]) -> dict[str, Any]:
    numbers = {key: value for key, value in records.metrics_of(reply.content).items() if not isinstance(value, list)}
    remarks = {**remarks, "extra_examples": numbers.get(keys.EXTRA_EXAMPLES, 0)}
    return {
        "steps": numbers.get(keys.LOCAL_STEPS, task.steps),
        "compute_seconds": numbers.get(keys.COMPUTE_SECONDS),
        "examples": numbers.get(keys.NUM_EXAMPLES),
        "bytes": size,
        **{key.replace("-", "_"): value for key, value in link.items()},
    } | {name: value for name, value in remarks.items() if value}
