"""Delayed Nesterov: every arrival makes a version, but momentum moves only once for every N of them.

Liu et al., "Asynchronous Local-SGD Training for Language Modeling" (arXiv 2401.09135).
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
    """Applies each update as it arrives, but moves the server's momentum only once for every few of them.

    Momentum that moves at every arrival repeats stale directions. A node's delta is the model that it was sent minus
    the one that it trained. With N = `buffer_size`, c = `spread` / N, m the momentum and w the model:

        every arrival:       D += delta,   share = c
        every N-th arrival:  m = beta * m + D / N,   D = 0,   share = 1 - c * N + c
        w -= server_lr * (delta / N + share * beta * m)

    With `spread=0`, N arrivals add up to one Nesterov step along their mean. Slower nodes also get fewer steps, so that
    all updates have about the same [staleness](docs/concepts.md#staleness). So where the config has `local-steps`, a
    client must do exactly the number that it is sent, unless `dynamic_steps` is off.

    Examples
    --------
    Two nodes need 1 and 2 seconds for a step, and first get four steps each. Once its speed is known, the slow one gets
    two, so both finish together.

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import DelayedNesterov
    >>> fleet, config = Fleet.scripted([1, 2]), {"local-steps": 4}
    >>> simulate_timing(DelayedNesterov(), 1000, fleet, train_config=config, num_rounds=5).times
    [0.0, 4.0, 8.0, 8.0, 12.0, 12.0]

    Parameters
    ----------
    buffer_size
        N, the arrivals between two moves of the momentum. The default is the concurrency.
    concurrency
        How many nodes train at once. The default is all of them.
    server_lr
        The rate of the server's step.
    beta
        The server's momentum. This default and that of `server_lr` are the paper's, for AdamW on the clients. Tune both
        where the clients have a momentum of their own.
    spread
        The share of the momentum, from 0 to 1, that is applied evenly over the N arrivals, and not all at the last.
    dynamic_steps
        Give a node `local-steps` times its speed over the highest speed, rounded down.

    Departures from the paper
    -------------------------
    The paper is Liu et al., "Asynchronous Local-SGD Training for Language Modeling" (arXiv 2401.09135). The rules are
    its Algorithm 3 and equation 6.

    - Speeds are measured, so a node's first task has all the steps. A task has at least one.
    - There is no grace period: nodes that finish close together do not wait for one another.
    - Batch-norm statistics go one N-th of the way to each arrival's.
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
