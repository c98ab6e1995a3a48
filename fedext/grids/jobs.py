"""Where a simulation's tasks really train: a host, the job that it is given, and what a ClientApp can offer it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from flwr.app import Context, Message, MessageType, RecordDict

from fedext.core import keys
from fedext.core.stored import Resumable
from fedext.wire.flower import FlowerRun


@dataclass(frozen=True)
class Job:
    """All that a task's outcome may depend on, so that it is the same wherever and whenever it runs."""

    request: Message
    context: Context
    seed: int


@dataclass(frozen=True)
class Outcome:
    """`state` is None if it is to stay as it was, as in Flower's simulation when the client raises."""

    reply: Message
    state: RecordDict | None


@dataclass(frozen=True)
class StackMember:
    """A job that can train together with others of its `kind`, up to `stack_size` of them."""

    job: Job
    kind: Hashable
    stack_size: int


class Stacker(Protocol):
    gains_from_threads: bool

    def admit(self, job: Job) -> StackMember | None:
        """Return None for a job that must go through the app itself."""

    def train(self, members: Sequence[Any]) -> list[Outcome]:
        """It uses no global generator and changes no job, so threads may call it at once."""


@runtime_checkable
class OwnClient(Protocol):
    """What a `TorchClient` offers beyond a ClientApp, said here without PyTorch."""

    def following(self, parts: Sequence[Any]) -> AbstractContextManager[object]:
        """Follow a strategy's own instructions too, within the block."""

    def stacker(self) -> Stacker | None: ...

    def device_name(self) -> str:
        """Return the device as it was given."""


_IN_SIMULATE = ContextVar("fedext_in_simulate", default=False)


@contextmanager
def inside_simulate() -> Iterator[None]:
    token = _IN_SIMULATE.set(True)
    try:
        yield
    finally:
        _IN_SIMULATE.reset(token)


def is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def is_virtual(config: Mapping[str, Any]) -> bool:
    return _IN_SIMULATE.get() or keys.VIRTUAL_SEED in config


class Host(Resumable, ABC):
    """Runs a request at any moment between `submit` and `fetch`, and knows nothing of virtual time.

    Its snapshot holds the nodes' state. Requests that were not fetched are submitted again after a restore.
    """

    @property
    @abstractmethod
    def run(self) -> FlowerRun: ...

    @abstractmethod
    def node_ids(self, count: int) -> list[int]:
        """Return the node that plays each of `count` devices."""

    @abstractmethod
    def submit(self, request: Message, seed: int) -> None: ...

    @abstractmethod
    def fetch(self, message_id: str) -> Message:
        """Wait for the reply. It is asked for at most once."""

    @abstractmethod
    def settle(self, message_id: str, keep_state: bool) -> None:
        """Forget a request, fetched or not. `keep_state` commits what it wrote to `context.state`."""
