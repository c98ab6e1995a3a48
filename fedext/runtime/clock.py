"""What the loop needs beyond Flower's Grid: the time, and a wait for whatever happens next."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from flwr.app import Message

RESTARTED = "the node went offline or restarted"
AWAY = "the node plays a device that is offline for {:.3f} s"  # a mod cannot cut its node's link, so it says this
_AWAY = re.compile(r"the node plays a device that is offline for (\d+\.\d+|inf) s")


@dataclass(frozen=True, slots=True)
class Replied:
    """`queued` is how long the request was kept back while its node had another."""

    time: float
    message: Message
    queued: float = 0.0


@dataclass(frozen=True, slots=True)
class Joined:
    time: float
    node: int


@dataclass(frozen=True, slots=True)
class Left:
    """A node has gone. If it had a task, an error reply follows."""

    time: float
    node: int


GridEvent: TypeAlias = Replied | Joined | Left


@runtime_checkable
class ClockedGrid(Protocol):
    """Every pushed message gets an id and, in the end, exactly one reply."""

    @property
    def seed(self) -> int | None:
        """The seed of a simulation. None where time is real."""

    @property
    def now(self) -> float: ...

    @property
    def exhausted(self) -> bool:
        """Whether it is certain that nothing more will happen."""

    @property
    def run_config(self) -> Mapping[str, Any]: ...

    @property
    def node_names(self) -> Mapping[int, str]:
        """The names under which nodes are registered, where they have any."""

    @property
    def saved_classes(self) -> Iterable[type]:
        """The dataclasses and enums in a snapshot."""

    def snapshot(self) -> dict[str, Any]: ...

    def restore(self, saved: Mapping[str, Any]) -> None: ...

    def describe(self) -> dict[str, Any]:
        """Return what a run folder should record about this Grid."""

    def get_node_ids(self) -> Iterable[int]: ...

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]: ...

    def queued_seconds(self, message_id: str) -> float:
        """Return how long a request has been kept back, in real time."""

    def wait(self, until: float) -> GridEvent | None:
        """Return the next event up to and including `until`, or None once that time has come."""


def is_real(clock: ClockedGrid) -> bool:
    """Say whether time passes by itself, rather than from event to event."""
    return clock.seed is None


def seconds_away(error_reply: Message) -> float:
    """Return how long a reply's node wants to count as offline."""
    return float(said[1]) if (said := _AWAY.search(error_reply.error.reason or "")) else 0.0
