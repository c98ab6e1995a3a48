"""Delayed Nesterov: every arrival makes a version, but momentum moves only once for every N of them.

Liu et al., "Asynchronous Local-SGD Training for Language Modeling" (arXiv 2401.09135), Algorithm 3 and equation 6.

    every arrival:        D += delta,   share = c
    every N-th arrival:   m = beta * m + D / N,   D = 0,   share = 1 - c * N + c
    w -= server_lr * (delta / N + share * beta * m)

    a node's steps = floor(local-steps * its speed / the highest speed)

Our own choices: speeds are measured, and a node of unknown speed gets all the steps; a task has at least one; there is
no grace period; and batch-norm statistics go one N-th of the way to each arrival's.
"""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field

from fedext.core import checks, ranges
from fedext.core.arrays import Tensor, mix
from fedext.core.events import Send, Update, Version
from fedext.core.machine import Run
from fedext.core.speed import FLOOR_TOLERANCE, Speed
from fedext.strategies.base import EventStrategy


@dataclass
class DelayedNesterovState:
    momentum: dict[str, Tensor] = field(default_factory=dict)
    pending: dict[str, Tensor] = field(default_factory=dict)  # D / N
    arrivals: int = 0
    seconds_per_step: dict[int, float] = field(default_factory=dict)


@dataclass(eq=False)
class DelayedNesterov(EventStrategy[DelayedNesterovState]):
    """Asynchronous local SGD. Where the config has `local-steps`, a client must do exactly those that it is sent.

    Parameters
    ----------
    buffer_size
        Arrivals between two moves of the momentum, N. The default is the concurrency.
    concurrency
        Nodes that train at once. The default is all of them.
    server_lr, beta
        The rate and the momentum of the server's step.
    spread
        c * N: the share of the momentum that is applied evenly over the arrivals, and not all at the last.
    dynamic_steps
        Give slower nodes fewer steps, so that all tasks take about as long. Without it, nothing is asked of a client.
    """

    buffer_size: int | None = None
    concurrency: int | None = None
    server_lr: float = 0.7
    _: KW_ONLY
    beta: float = 0.9
    spread: float = 0.0
    dynamic_steps: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.optional_whole("buffer_size", self.buffer_size)
        checks.number("server_lr", self.server_lr, above=0)
        checks.number("beta", self.beta, at_least=0, below=1)
        checks.number("spread", self.spread, at_least=0, at_most=1)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"server_lr": ranges.rates(0.1, 5), "beta": ranges.MOMENTA}

    def initial_state(self, run: Run) -> DelayedNesterovState:
        return DelayedNesterovState()

    def assign(self, run: Run) -> Iterable[Send]:
        return [Send(node=node, steps=self._steps(run, node)) for node in run.draw(run.free_slots)]

    def on_update(self, run: Run, update: Update) -> Version:
        state, n = self.state, self.buffer_size or run.concurrency
        if self.dynamic_steps and update.task.steps:
            state.seconds_per_step[update.node] = Speed.of(update).seconds_per_step
        state.arrivals = 0 if state.arrivals + 1 >= n else state.arrivals + 1
        share = self.spread / n + (0 if state.arrivals else 1 - self.spread)
        others = {name: array for name, array in update.arrays.items() if not run.layout.is_weight(name)}
        arrays = {
            name: x if name in run.layout.carried else mix(run.model[name], x, 1 / n) for name, x in others.items()
        }
        for name, delta in update.delta().items():
            delta /= n
            state.pending[name] = state.pending.get(name, 0.0) + delta
            if not state.arrivals:
                state.momentum[name] = self.beta * state.momentum.get(name, 0.0) + state.pending.pop(name)
            if share:
                delta += share * self.beta * state.momentum.get(name, 0.0)
            arrays[name] = run.model[name] - self.server_lr * delta
        return Version(arrays, [update.receipt])

    def _steps(self, run: Run, node: int) -> int | None:
        full, seconds = run.configured_steps() if self.dynamic_steps else None, self.state.seconds_per_step
        if full is None or node not in seconds:
            return full
        return max(1, math.floor(full * min(seconds.values()) / seconds[node] + FLOOR_TOLERANCE))
