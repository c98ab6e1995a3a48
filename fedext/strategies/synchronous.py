"""What the strategies that work in rounds share."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fedext.core import optimizers, stepping
from fedext.core.buffer import Buffer
from fedext.core.events import Drop, Send, Stop, Task, Update, Version
from fedext.core.machine import Run
from fedext.core.optimizers import Moments, ServerOptimizer
from fedext.strategies.base import EventStrategy


@dataclass(kw_only=True)
class RoundState:
    awaited: set[int] = field(default_factory=set)
    buffer: Buffer = field(default_factory=Buffer)
    moments: Moments = field(default_factory=Moments)

    def step(self, run: Run, optimizer: ServerOptimizer, scale: float = 1.0, /, **note: Any) -> Version | None:
        """End the round with a step along the mean delta. A round without updates makes no version."""
        buffer, self.buffer, self.awaited = self.buffer, Buffer(), set()
        if not buffer:
            return None
        buffer.seal(run.secret, min(run.concurrency, run.seen))
        return Version(stepping.along_mean(buffer, run.model, optimizer, self.moments, scale), buffer.receipts, note)


State = TypeVar("State", bound=RoundState)


@dataclass(eq=False, kw_only=True)
class RoundStrategy(EventStrategy[State]):
    """Opens a round once `min_train_nodes` are idle, and closes it when each of its nodes has replied or failed.

    Parameters
    ----------
    server_optimizer
        `Momentum`, `Adagrad`, `Adam` or `Yogi`. None takes the mean of the models, as FedAvg does.
    weight_by_examples
        Weigh each update by its node's examples. False weighs all alike.
    """

    server_optimizer: ServerOptimizer | None = None
    weight_by_examples: bool = True

    takes_aggregator = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._optimizer = optimizers.choose(self.server_optimizer)

    @abstractmethod
    def open_round(self, run: Run) -> Iterable[Send | Stop]: ...

    def delta_factor(self, update: Update) -> float:
        """Return a factor on the update's delta, which the mean does not divide out."""
        return 1.0

    def receive(self, run: Run, update: Update) -> None:
        """Take note of an update, which is in the buffer already."""

    def close_round(self, run: Run) -> Version | None:
        return self.state.step(run, self._optimizer)

    def assign(self, run: Run) -> Iterable[Send | Stop]:
        if self.state.awaited or not run.has_quorum(self.min_train_nodes):
            return []
        decisions = list(self.open_round(run))
        self.state.awaited = {decision.node for decision in decisions if isinstance(decision, Send)}
        return decisions

    def on_update(self, run: Run, update: Update) -> Version | Drop | None:
        if update.node not in self.state.awaited:
            return Drop("its round had closed")
        self.state.buffer = self.state.buffer or self.new_buffer()
        self.state.buffer.add(update, update.examples if self.weight_by_examples else 1.0, self.delta_factor(update))
        self.receive(run, update)
        return self._stop_awaiting(run, update.node)

    def on_failure(self, run: Run, task: Task) -> Version | None:
        return self._stop_awaiting(run, task.node) if task.node in self.state.awaited else None

    def _stop_awaiting(self, run: Run, node: int) -> Version | None:
        self.state.awaited.discard(node)
        return None if self.state.awaited else self.close_round(run)
