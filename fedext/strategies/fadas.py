"""FADAS: AMSGrad on the server, with a smaller step after stale updates.

Wang et al., "FADAS: Towards Federated Adaptive Asynchronous Optimization", ICML 2024 (arXiv 2407.18365).
"""

from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from fedext.core import checks, ranges
from fedext.core.arrays import Tensor
from fedext.core.buffer import Buffer
from fedext.core.events import Version
from fedext.core.machine import Run
from fedext.strategies.buffered import BufferedState, BufferedStrategy


@dataclass
class FADASState(BufferedState):
    m: dict[str, Tensor] = field(default_factory=dict)
    u: dict[str, Tensor] = field(default_factory=dict)
    largest_u: dict[str, Tensor] = field(default_factory=dict)
    steps: int = 0


@dataclass(eq=False)
class FADAS(BufferedStrategy[FADASState]):
    """Takes a step of AMSGrad, a variant of Adam, for every few updates, and a smaller one if they are stale.

    A node's delta is the model that it was sent minus the one that it trained. With g the mean of `buffer_size` deltas,
    T their largest [staleness](docs/concepts.md#staleness), t the number of the step, and w the model:

        m = beta1 * m + (1 - beta1) * g
        u = beta2 * u + (1 - beta2) * g^2,   U = max(U, u)
        rate = server_lr / T if T > delay_threshold, else server_lr
        w -= rate * (m / (1 - beta1^t)) / (sqrt(U / (1 - beta2^t)) + eps)

    It asks nothing of a client.

    Examples
    --------
    Three nodes each add 1, with a staleness of 0, 1 and 2. The steps are 0.1, 0.1 and 0.1 / 2.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FADAS
    >>> class AddsOne(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + 1], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: AddsOne().to_client()), ArrayRecord([np.zeros(1)])
    >>> strategy = FADAS(buffer_size=1, server_lr=0.1)
    >>> simulate(strategy, app, model, Fleet.scripted([1, 1, 1]), num_rounds=3).arrays["0"].numpy().round(6)
    array([0.25])

    Parameters
    ----------
    buffer_size
        The updates in one step. The default is 5, or the concurrency if that is less.
    concurrency
        How many nodes train at once. The default is all of them.
    server_lr
        About how far a step of fresh updates moves each weight.
    delay_threshold
        The staleness above which the rate is divided by it. None switches that off.
    beta1
        How much of m is kept in each step.
    beta2
        The same for u.
    eps
        Keeps the divisor above 0.

    Departures from the paper
    -------------------------
    The paper is Wang et al., "FADAS: Towards Federated Adaptive Asynchronous Optimization", ICML 2024 (arXiv
    2407.18365). We read its abstract. The rule is that of its authors' code. Others give the paper's rate as
    min(`server_lr`, 1 / T), without the bias correction. At usual rates, that would hardly ever act.

    - The default rate is ours. The authors use 0.001 for CIFAR-10.
    - Batch-norm statistics are averaged, and not stepped.
    """

    server_lr: float = 0.01
    delay_threshold: int | None = 1
    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-8

    usual_size = 5
    takes_aggregator = takes_privacy = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.optional_whole("delay_threshold", self.delay_threshold, at_least=0)
        checks.number("beta1", self.beta1, at_least=0, below=1)
        checks.number("beta2", self.beta2, at_least=0, below=1)
        checks.number("eps", self.eps, above=0)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"buffer_size": ranges.counts(1, concurrency), "server_lr": ranges.rates(0.002, 0.2)}

    def initial_state(self, run: Run) -> FADASState:
        return FADASState()

    def step(self, run: Run, buffer: Buffer) -> Version:
        state, stepped = self.state, {}
        delay = max(run.version - receipt.task.version for receipt in buffer.receipts)
        is_late = self.delay_threshold is not None and delay > self.delay_threshold
        rate = self.server_lr / delay if is_late else self.server_lr
        t = state.steps = state.steps + 1
        for name, g in buffer.mean_delta().items():
            m = state.m[name] = self.beta1 * state.m.get(name, 0.0) + (1 - self.beta1) * g
            u = state.u[name] = self.beta2 * state.u.get(name, 0.0) + (1 - self.beta2) * np.abs(g) ** 2
            largest = state.largest_u[name] = np.maximum(state.largest_u.get(name, 0.0), u)
            direction = (m / (1 - self.beta1**t)) / (np.sqrt(largest / (1 - self.beta2**t)) + self.eps)
            stepped[name] = run.model[name] - rate * direction
        return Version(stepped | buffer.unstepped(), buffer.receipts, {"server_lr": rate})
