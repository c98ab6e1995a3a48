"""SCAFFOLD: control variates cancel each node's drift towards its own data.

Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", ICML 2020 (arXiv 1910.06378),
option II. With c the mean of all nodes' c_i, which are zero at first:

    a node, S times:   x -= lr * (gradient + c - c_i)
    after its task:    c_i = delta / (S * lr) - (c - c_i)
    the server:        w -= server_lr * the mean of the deltas

Our own choice: the server keeps every c_i, and sends the one correction c - c_i. So a lost reply cannot make c differ
from their mean, a node keeps nothing, and only the download doubles.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fedext.core import keys, optimizers, ranges
from fedext.core.arrays import Tensor, narrow, widen
from fedext.core.errors import RunError
from fedext.core.events import Send, Update
from fedext.core.machine import Run
from fedext.strategies.synchronous import RoundState, RoundStrategy


@dataclass
class ScaffoldState(RoundState):
    variates: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    total: dict[str, Tensor] = field(default_factory=dict)  # of those
    control: dict[str, Tensor] = field(default_factory=dict)  # c, as the round began


@dataclass(eq=False)
class Scaffold(RoundStrategy[ScaffoldState]):
    """Rounds with corrected gradients. A client must use plain SGD, add the correction, and report its rate and steps.

    The server keeps one model's worth for each node.

    Parameters
    ----------
    concurrency
        Nodes in each round. The default is all of them.
    server_lr
        The rate of the plain server step.
    """

    concurrency: int | None = None
    server_lr: float = 1.0
    weight_by_examples: bool = field(default=False, kw_only=True)

    takes_aggregator = False  # a bad update would stay in c

    def __post_init__(self) -> None:
        super().__post_init__()
        self._optimizer = optimizers.choose(self.server_optimizer, self.server_lr)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"server_lr": ranges.rates(0.5, 5)}

    def initial_state(self, run: Run) -> ScaffoldState:
        weights = {name: array for name, array in run.model.items() if run.layout.is_weight(name)}
        return ScaffoldState(total={name: widen(np.zeros_like(array)) for name, array in weights.items()})

    def open_round(self, run: Run) -> Iterable[Send]:
        self.state.control = {name: total / max(1, run.seen) for name, total in self.state.total.items()}
        for node in run.draw(run.concurrency):
            yield Send(
                node=node,
                instructions={keys.ADD_CORRECTION: 1},
                attachments={keys.CORRECTION: self._correction(run, node)},
                reports=[keys.LOCAL_STEPS, keys.STEP_RATE],
            )

    def receive(self, run: Run, update: Update) -> None:
        if (distance := update.steps * update.metric(keys.STEP_RATE)) <= 0:
            raise RunError(f"Scaffold divides by the clients' rate, and that of node {update.node} is not above 0.")
        state, correction = self.state, self._correction(run, update.node)
        own = state.variates.setdefault(update.node, {})
        for name, delta in update.delta().items():
            variate = narrow(delta / distance - correction[name], np.promote_types(run.model[name].dtype, np.float32))
            state.total[name] += widen(variate) - own.get(name, 0.0)
            own[name] = variate

    def _correction(self, run: Run, node: int) -> dict[str, Tensor]:
        own = self.state.variates.get(node, {})
        return {name: narrow(c - own.get(name, 0.0), run.model[name].dtype) for name, c in self.state.control.items()}
