"""The tasks that are out, and how each one ends."""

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
        self._devices: dict[int, dict[str, str]] = {}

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
        kind = "reject" if fault is Fault.REJECTED else "failure"
        self._log(kind, task, reason=fault.value, detail=cause_in(detail), bytes=size)
        if fault not in self._reported and fault not in (Fault.OFFLINE, Fault.DEADLINE):
            self._reported.add(fault)
            log.warning("A task failed (%s; later ones are only in the event log) on %s", fault, self.last_failure)
        if self.streak.is_hopeless_after(task, fault is Fault.OFFLINE, self._open.values()):
            raise ends_in(f"{len(self.streak)} tasks in a row have failed, the last on {self.last_failure}")

    def take_introduction(self, node: int, reply: Message) -> None:
        """Remove from a reply what a real node says of itself, and log that if it is news."""
        if (facts := about.take(reply)) and facts != self._devices.get(node):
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
