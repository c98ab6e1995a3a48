"""CA2FL: every step also speaks for the nodes that are not in its buffer, by their latest updates.

Wang et al., "Tackling the Data Heterogeneity in Asynchronous Federated Learning with Cached Update Calibration",
ICLR 2024.

The server keeps each node's latest delta h_i, zero at first. With n nodes and H the mean of the h_i at the last step:

    an arrival from i:   B += delta - h_i,   then h_i = delta
    the K-th arrival:    w -= server_lr * (H + B / K),   then H += B / n and B = 0

Our own choices: n counts the nodes that have been online so far; a node that comes twice counts twice towards K; and
the mean in place of a step for batch-norm statistics.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fedext.core import ranges
from fedext.core.arrays import Tensor, narrow, widen
from fedext.core.buffer import Buffer
from fedext.core.events import Update, Version
from fedext.core.machine import Run
from fedext.strategies.buffered import BufferedState, BufferedStrategy


@dataclass
class CA2FLState(BufferedState):
    latest: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    total: dict[str, Tensor] = field(default_factory=dict)  # n * H


@dataclass(eq=False)
class CA2FL(BufferedStrategy[CA2FLState]):
    """Buffered steps with cached updates. It asks nothing of a client, and keeps one model's worth for each node.

    Parameters
    ----------
    buffer_size
        Updates per step, K. The default is 10, or the concurrency if that is less.
    concurrency
        Nodes that train at once. The default is all of them.
    server_lr
        The rate of the server's step.
    """

    usual_size = 10

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"buffer_size": ranges.counts(1, concurrency), "server_lr": ranges.rates(0.05, 2)}

    def initial_state(self, run: Run) -> CA2FLState:
        return CA2FLState()

    def on_update(self, run: Run, update: Update) -> Version | None:
        kept = {
            name: narrow(delta, np.promote_types(update.base[name].dtype, np.float32))
            for name, delta in update.delta().items()
        }
        before, self.state.latest[update.node] = self.state.latest.get(update.node, {}), kept
        # A buffer sums base - arrays. Both are as the cache has them, so that no rounding piles up in H.
        cached = {name: before.get(name, np.zeros_like(delta)) for name, delta in kept.items()}
        return super().on_update(run, replace(update, base=kept, arrays={**update.arrays, **cached}))

    def step(self, run: Run, buffer: Buffer) -> Version:
        total, stepped = self.state.total, {}
        for name, change in buffer.mean_delta().items():
            before = total.get(name, 0.0)
            stepped[name] = widen(run.model[name]) - self.server_lr * (before / run.seen + change)
            total[name] = before + buffer.deltas[name]
        return Version(stepped | buffer.unstepped(), buffer.receipts)
