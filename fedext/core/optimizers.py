"""Server optimisers: values that turn a pseudo-gradient g into a step.

Reddi et al., "Adaptive Federated Optimization", ICLR 2021 (arXiv 2003.00295).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from fedext.core import checks, ranges
from fedext.core.arrays import Arrays, Tensor
from fedext.core.errors import SettingError


@dataclass
class Moments:
    """An optimiser's memory. Steps are counted per array, as a step may leave some arrays out."""

    first: dict[str, Tensor] = field(default_factory=dict)
    second: dict[str, Tensor] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerOptimizer(ABC):
    lr: float

    def __post_init__(self) -> None:
        checks.number("lr", self.lr, above=0)

    def step(self, model: Arrays, gradient: Arrays, moments: Moments) -> dict[str, Tensor]:
        """Return the new value of each array in `gradient`, and advance its `moments`."""
        return {name: model[name] - self.lr * self._direction(name, g, moments) for name, g in gradient.items()}

    @abstractmethod
    def _direction(self, name: str, g: Tensor, moments: Moments) -> Tensor: ...


@dataclass(frozen=True)
class Momentum(ServerOptimizer):
    """SGD with momentum on the server, as in FedAvgM.

    With g the mean delta, w the model, and m starting at 0:

        m = beta * m + g
        w = w - lr * m

    This is the step of Flower's FedAvgM and of `torch.optim.SGD`.

    Examples
    --------
    A node adds 1 in each round. The server steps by 1, and then by 0.5 + 1.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedOpt, Momentum
    >>> class AddsOne(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + 1], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: AddsOne().to_client()), ArrayRecord([np.zeros(1)])
    >>> simulate(FedOpt(Momentum(beta=0.5)), app, model, Fleet.scripted([1]), num_rounds=2).arrays["0"].numpy()
    array([2.5])

    Parameters
    ----------
    lr
        The server's learning rate.
    beta
        The momentum, from 0 to below 1. With 0 it is a plain step.
    """

    lr: float = 1.0
    beta: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("beta", self.beta, at_least=0, below=1)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"beta": ranges.MOMENTA[1:]}

    def _direction(self, name: str, g: Tensor, moments: Moments) -> Tensor:
        if self.beta == 0:
            return g
        moments.first[name] = self.beta * moments.first.get(name, 0.0) + g
        return moments.first[name]


@dataclass(frozen=True, kw_only=True)
class _Adaptive(ServerOptimizer):
    beta1: float = 0.9
    tau: float = 1e-3
    initial_variance: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("beta1", self.beta1, at_least=0, below=1)
        checks.number("tau", self.tau, above=0)
        if self.initial_variance is not None:
            checks.number("initial_variance", self.initial_variance, at_least=0)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"lr": ranges.rates(0.002, 0.5), "tau": (1e-5, 1e-4, 1e-3, 1e-2)}

    def _direction(self, name: str, g: Tensor, moments: Moments) -> Tensor:
        initial = self.tau**2 if self.initial_variance is None else self.initial_variance
        m = moments.first[name] = self.beta1 * moments.first.get(name, 0.0) + (1 - self.beta1) * g
        v = moments.second[name] = self._variance(moments.second.get(name, initial), np.abs(g) ** 2)
        t = moments.steps[name] = moments.steps.get(name, 0) + 1
        direction: Tensor = self._correction(t) * m / (np.sqrt(v) + self.tau)
        return direction

    @abstractmethod
    def _variance(self, v: Tensor | float, square: Tensor) -> Tensor: ...

    def _correction(self, t: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Adagrad(_Adaptive):
    """FedAdagrad's server step, which shrinks for each weight as that weight's gradients add up.

    With g the mean delta, w the model, and m starting at 0, in each coordinate:

        m = beta1 * m + (1 - beta1) * g
        v = v + g^2
        w = w - lr * m / (sqrt(v) + tau)

    With `initial_variance=0`, this is Flower's FedAdagrad. It equals `torch.optim.Adagrad` with `tau` as its `eps`, if
    both start from the same v.

    Examples
    --------
    A node adds 1 in each round. The server steps by about 0.1, and then by 0.1 / sqrt(2).

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import Adagrad, FedOpt
    >>> class AddsOne(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + 1], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: AddsOne().to_client()), ArrayRecord([np.zeros(1)])
    >>> simulate(FedOpt(Adagrad()), app, model, Fleet.scripted([1]), num_rounds=2).arrays["0"].numpy().round(2)
    array([0.17])

    Parameters
    ----------
    lr
        The server's learning rate. Tune it together with the clients'.
    beta1
        The momentum, from 0 to below 1.
    tau
        Keeps the divisor above 0. The smaller it is, the more the step adapts.
    initial_variance
        The first v. The default is the square of `tau`.
    """

    lr: float = 0.1
    beta1: float = field(default=0.0, kw_only=True)

    def _variance(self, v: Tensor | float, square: Tensor) -> Tensor:
        return v + square


@dataclass(frozen=True)
class Adam(_Adaptive):
    """FedAdam's server step, which moves each weight by about `lr`, however large its gradient is.

    With g the mean delta, w the model, and m starting at 0, in each coordinate:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        w = w - lr * m / (sqrt(v) + tau)

    Flower's FedAdam starts v at 0, and corrects the bias with a step count that is one too high. `torch.optim.Adam`
    differs too, as it adds its epsilon after correcting v.

    Examples
    --------
    A node adds 1. So m is -0.1 and v about 0.01, and the server steps by 0.01 * 0.1 / 0.101.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import Adam, FedOpt
    >>> class AddsOne(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + 1], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: AddsOne().to_client()), ArrayRecord([np.zeros(1)])
    >>> simulate(FedOpt(Adam()), app, model, Fleet.scripted([1]), num_rounds=1).arrays["0"].numpy().round(4)
    array([0.0099])

    Parameters
    ----------
    lr
        The server's learning rate. Tune it together with the clients'.
    beta1
        How much of m is kept in each step, from 0 to below 1.
    beta2
        The same for v.
    tau
        Keeps the divisor above 0. The smaller it is, the more the step adapts.
    initial_variance
        The first v. The default is the square of `tau`.
    bias_correction
        In step t, multiply `lr` by sqrt(1 - beta2^t) / (1 - beta1^t).
    """

    lr: float = 0.01
    beta2: float = field(default=0.99, kw_only=True)
    bias_correction: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("beta2", self.beta2, at_least=0, below=1)

    def _variance(self, v: Tensor | float, square: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * square

    def _correction(self, t: int) -> float:
        return float(np.sqrt(1 - self.beta2**t) / (1 - self.beta1**t)) if self.bias_correction else 1.0


@dataclass(frozen=True)
class Yogi(Adam):
    """FedYogi's server step: Adam, with a v that changes additively.

    It has the parameters of `Adam`, and its rules for m and w. Only that for v differs:

        v = v - (1 - beta2) * g^2 * sign(v - g^2)

    With `initial_variance=0`, this is Flower's FedYogi.

    Examples
    --------
    A node adds 1. So v falls from 4.5 by 0.5, and the server steps by 3 * 1 / (2 + 1).

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedOpt, Yogi
    >>> class AddsOne(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + 1], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: AddsOne().to_client()), ArrayRecord([np.zeros(1)])
    >>> yogi = Yogi(lr=3, beta1=0, beta2=0.5, tau=1, initial_variance=4.5)
    >>> simulate(FedOpt(yogi), app, model, Fleet.scripted([1]), num_rounds=1).arrays["0"].numpy()
    array([1.])
    """

    def _variance(self, v: Tensor | float, square: Tensor) -> Tensor:
        variance: Tensor = v - (1 - self.beta2) * square * np.sign(v - square)
        return variance


def choose(server_optimizer: ServerOptimizer | None, server_lr: float = 1.0) -> ServerOptimizer:
    """Resolve a strategy's two arguments: `server_lr` is the rate of the plain step."""
    if server_optimizer is None:
        return Momentum(checks.number("server_lr", server_lr, above=0), beta=0.0)
    if not isinstance(server_optimizer, ServerOptimizer):
        raise SettingError(
            f"server_optimizer must be Momentum(), Adagrad(), Adam() or Yogi() from fedext.strategies, "
            f"not {server_optimizer!r}."
        )
    if server_lr != 1.0:
        name = type(server_optimizer).__name__
        raise SettingError(f"Give the rate once: leave out server_lr, and pass {name}(lr={server_lr!r}).")
    return server_optimizer
