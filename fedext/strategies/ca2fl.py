"""CA2FL: every step also speaks for the nodes that are not in its buffer, by their latest updates.

Wang et al., "Tackling the Data Heterogeneity in Asynchronous Federated Learning with Cached Update Calibration", ICLR
2024.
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
    """Steps once for every few updates, and lets the latest update of every other node count in that step too.

    A node's delta is the model that it was sent minus the one that it trained. The server caches each node's latest
    delta h, which is 0 at first. H is the mean of the h over all n nodes, as it was at the last step. With K =
    `buffer_size` and w the model:

        every arrival:       B += delta - h,   then h = delta
        every K-th arrival:  w -= server_lr * (H + B / K),   then H += B / n and B = 0

    It asks nothing of a client. The server's memory and its checkpoints hold one model for each node that has replied.

    Examples
    --------
    The fast one of two nodes adds 1 twice. The first step is 1. The second is the mean of the cache, which is 0.5,
    since the slow node has yet to reply.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import CA2FL
    >>> class AddsOne(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + 1], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: AddsOne().to_client()), ArrayRecord([np.zeros(1)])
    >>> simulate(CA2FL(buffer_size=1), app, model, Fleet.scripted([1, 10]), num_rounds=2).arrays["0"].numpy()
    array([1.5])

    Parameters
    ----------
    buffer_size
        K, the updates in one step. The default is 10, or the concurrency if that is less.
    concurrency
        How many nodes train at once. The default is all of them.
    server_lr
        The rate of the server's step. A cached update is applied again in every step, so lower this where nodes return
        seldom.

    Departures from the paper
    -------------------------
    The paper is Wang et al., "Tackling the Data Heterogeneity in Asynchronous Federated Learning with Cached Update
    Calibration", ICLR 2024. We read its abstract. The rule follows two implementations by others, and neither discounts
    staleness.

    - The default K is ours, and a node that comes twice counts twice towards it.
    - n counts the nodes that have been online so far.
    - Batch-norm statistics are averaged, and not stepped.
    - The paper's variant that keeps the cache in 8 or 4 bits is not implemented.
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
