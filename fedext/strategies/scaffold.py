"""SCAFFOLD: control variates cancel each node's drift towards its own data.

Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", ICML 2020 (arXiv 1910.06378).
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
    """Works in rounds, and corrects each node's gradients so that it does not drift towards its own data.

    The control variate c_i estimates node i's usual gradient, and is 0 at first. c is the mean over all nodes. A node
    trains its copy x of the model w for S steps at the rate lr, and its delta is w - x:

        a node, S times:  x -= lr * (gradient + c - c_i)
        after its task:   c_i = delta / (S * lr) - (c - c_i)
        the server:       w -= server_lr * the mean of the deltas

    A client must use plain SGD, follow [`add-correction`](docs/reference/message-keys.md), and report `local-steps` and
    `step-rate`. fedext's clients do, and refuse momentum and Adam. A `NumPyClient` cannot get the correction.

    Examples
    --------
    The model has 800 bytes. Each of two nodes downloads it with a correction of the same size, and uploads it alone.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import Scaffold
    >>> model, fleet = ArrayRecord([np.zeros(100)]), Fleet.scripted([1, 1])
    >>> timing = simulate_timing(Scaffold(), model, fleet, train_config={"local-steps": 1}, num_rounds=1)
    >>> timing.bytes_down, timing.bytes_up
    (3200, 1600)

    Parameters
    ----------
    concurrency
        How many nodes train in each round. The default is all of them.
    server_lr
        The rate of the server's step.
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers), with its own rate, in place of the plain
        step. This is outside the paper's theory.
    weight_by_examples
        Weigh each delta by its node's examples. This is outside the theory too.

    Departures from the paper
    -------------------------
    The paper is Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", ICML 2020
    (arXiv 1910.06378). We read its abstract. The rule is its option II, and follows FLGo's implementation.

    The server keeps every c_i, at one model's memory each, and sends the one correction c - c_i. So a lost reply cannot
    make c differ from their mean, and a node keeps nothing. Only the download doubles, where the paper's algorithm
    doubles the upload too.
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
