"""A task as a simulation's host sees it, and what a ClientApp must offer to train several at once."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from flwr.app import Context, Message, RecordDict

from fedext.core import keys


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


class StackMember(Protocol):
    """A job that can train together with others of its `kind`, up to `stack_size` of them."""

    @property
    def job(self) -> Job: ...

    @property
    def kind(self) -> Hashable: ...

    @property
    def stack_size(self) -> int: ...


class Stacker(Protocol):
    def admit(self, job: Job) -> StackMember | None:
        """Return None for a job that must go through the app itself."""

    def train(self, members: Sequence[Any]) -> list[Message]:
        """It uses no global generator and no `context.state`, so threads may call it at once."""

    @property
    def gains_from_threads(self) -> bool: ...


@runtime_checkable
class Stackable(Protocol):
    def stacker(self) -> Stacker | None: ...


_IN_SIMULATE = ContextVar("fedext_in_simulate", default=False)


@contextmanager
def inside_simulate() -> Iterator[None]:
    token = _IN_SIMULATE.set(True)
    try:
        yield
    finally:
        _IN_SIMULATE.reset(token)


def is_virtual(config: Mapping[str, Any]) -> bool:
    return _IN_SIMULATE.get() or keys.VIRTUAL_SEED in config
