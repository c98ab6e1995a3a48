"""What the strategies that step once for every few arrivals share."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from fedext.core import checks
from fedext.core.buffer import Buffer
from fedext.core.events import Update, Version
from fedext.core.machine import Run
from fedext.strategies.base import EventStrategy


@dataclass(kw_only=True)
class BufferedState:
    buffer: Buffer = field(default_factory=Buffer)


State = TypeVar("State", bound=BufferedState)


@dataclass(eq=False)
class BufferedStrategy(EventStrategy[State]):
    """Keeps every slot busy, and calls `step` with each full buffer. Without a size, that is `usual_size` at most."""

    buffer_size: int | None = None
    concurrency: int | None = None
    server_lr: float = 1.0

    usual_size: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.optional_whole("buffer_size", self.buffer_size)
        checks.number("server_lr", self.server_lr, above=0)

    @abstractmethod
    def step(self, run: Run, buffer: Buffer) -> Version: ...

    def on_update(self, run: Run, update: Update) -> Version | None:
        buffer = self.state.buffer = self.state.buffer or self.new_buffer()
        buffer.add(update)
        if len(buffer) < self._size(run) or not buffer.is_ready:
            return None
        self.state.buffer = Buffer()
        buffer.seal(run.secret, len(buffer))
        return self.step(run, buffer)

    def _size(self, run: Run) -> int:
        return self.buffer_size or max(1, min(self.usual_size, run.concurrency))
