"""FedADM's choice of the number of local steps: the one that minimises a bound on the final loss, within a budget.

With a_i = beta + mu_i, the drift after x local steps is bounded by (the paper's Lemma 4.1)

    h(x) = (delta / n) * sum of ((beta + mean mu) / a_i) * (((1 + eta * a_i)^x - 1) / a_i - eta * x)

The "printed" rule is its Theorem 1. The "corrected" rule solves its equation 44 again. With every mu at 0, that is
the rule of Wang et al., "Adaptive Federated Learning in Resource Constrained Edge Computing Systems" (arXiv
1804.05271), on which the paper builds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, TypeAlias

from fedext.core import checks, keys
from fedext.core.arrays import Arrays, Tensor, norm, widen
from fedext.core.errors import SettingError
from fedext.core.events import Update
from fedext.core.speed import FLOOR_TOLERANCE

Rule: TypeAlias = Literal["corrected", "printed"]

_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Resource:
    """Something that a run of FedADM spends, such as time or energy, and how much of it there is.

    A round of S steps costs:

        step_cost * S + round_cost

    FedADM keeps back the cost of a round of one step, for a closing evaluation. Without the two costs, the budget is in
    seconds, and they are measured: `FedADM([Resource(3600), Resource(500, step_cost=0.2, round_cost=5)])` has an hour
    and 500 units of energy.

    Examples
    --------
    A round of one step costs 6, and 6 is kept back. So a budget of 20 buys two rounds.

    >>> import torch
    >>> from flwr.app import ConfigRecord
    >>> from fedext import Fleet, simulate
    >>> from fedext.clients import TorchClient
    >>> from fedext.strategies import FedADM, Resource
    >>> app = TorchClient(torch.nn.Linear(2, 2), [torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2))])
    >>> strategy = FedADM(Resource(20, step_cost=1, round_cost=5), max_steps=1)
    >>> config = ConfigRecord({"lr": 0.1, "batch-size": 2})
    >>> result = simulate(strategy, app, app.initial_arrays(), Fleet.scripted([1]), num_rounds=9, train_config=config)
    >>> result.updates, result.stop_reason
    (2, 'budget')

    Parameters
    ----------
    budget
        How much the whole run may spend. It must be above the cost of a round of one step.
    step_cost
        What one local step costs, however many nodes take it. Give both costs, or neither.
    round_cost
        What a round costs apart from its steps.
    """

    budget: float
    step_cost: float | None = None
    round_cost: float | None = None

    def __post_init__(self) -> None:
        checks.number("budget", self.budget, above=0)
        if (self.step_cost is None) != (self.round_cost is None):
            raise SettingError("Give a Resource both step_cost and round_cost, or neither.")
        if self.step_cost is not None:
            least = checks.number("step_cost", self.step_cost, above=0)
            least += checks.number("round_cost", self.round_cost, at_least=0)
            if self.budget <= least:
                raise SettingError(f"A budget of {self.budget:g} buys no round: it must be above {least:g}.")


@dataclass(frozen=True)
class Account:
    """A resource with its costs known."""

    budget: float
    step_cost: float
    round_cost: float
    used: float = 0.0

    @property
    def steps_left(self) -> int:
        """Return the steps that leave enough for their round and for a closing evaluation."""
        left = self.budget - self.used - 2 * self.round_cost - self.step_cost
        return math.floor(left / self.step_cost + FLOOR_TOLERANCE)

    def total_steps(self, steps: int, reserve: bool) -> float:
        """Return T, the local steps that the whole budget buys in rounds of this size."""
        budget = self.budget - (self.step_cost + self.round_cost if reserve else 0)
        return budget * steps / (self.step_cost * steps + self.round_cost)


@dataclass(frozen=True)
class Estimates:
    """rho, beta and delta: how steep the loss is, how fast its gradient turns, and how far the nodes' differ."""

    lipschitz: float
    smoothness: float
    divergence: float


@dataclass(frozen=True)
class Bound:
    """The bound G as a function of the number of local steps."""

    estimates: Estimates
    mus: Sequence[float]
    first_mu: float
    lr: float
    tolerated_drift: float
    phi: float
    accounts: Sequence[Account]
    rule: Rule

    def drift(self, steps: int) -> float:
        """Return h, the bound on how far the nodes drift apart in this many steps."""
        beta, delta, mean_mu = self.estimates.smoothness, self.estimates.divergence, fmean(self.mus)
        if steps <= 1 or delta == 0:
            return 0.0
        terms = []
        for a in (beta + mu for mu in self.mus):
            if (exponent := steps * math.log1p(self.lr * a)) > _LARGEST_EXPONENT:
                return math.inf
            terms.append((beta + mean_mu) / a * (math.expm1(exponent) / a - self.lr * steps))
        return max(0.0, delta * sum(terms) / len(terms))

    def __call__(self, steps: int) -> float:
        if math.isinf(h := self.drift(steps)):
            return math.inf
        rho, xi, mean_mu = self.estimates.lipschitz, self.tolerated_drift, fmean(self.mus)
        total = min(account.total_steps(steps, reserve=self.rule == "corrected") for account in self.accounts)
        u = self.lr * self.phi * total
        if self.rule == "printed":
            radicand = 2 * total * rho * h + 2 * steps * mean_mu * xi * h + steps * (mean_mu - self.first_mu)
            return 1 / (4 * u) + math.sqrt(max(0.0, radicand) / (u * total)) + (rho + mean_mu * xi) * rho * h
        q = total * rho * h / steps + mean_mu * xi * h + xi**2 / 2 * max(0.0, mean_mu - self.first_mu)
        return (1 + math.sqrt(1 + 4 * u * q)) / (2 * u) + (rho + mean_mu * xi) * h

    def best_steps(self, most: int) -> int:
        """Return the smallest count with the least bound. At 1 the bound is always finite."""
        return min(range(1, most + 1), key=self)


REPORTS = (keys.START_LOSS, keys.LOSS_CHANGE, keys.GRADIENT_CHANGE)
MEASURING_STEPS = 2  # one gradient at each end of a task

_LEAST_DISTANCE, _LEAST_SMOOTHNESS, _LEAST_STEP_SECONDS = 1e-10, 1e-5, 1e-8


def estimate(updates: Sequence[Update], lr: float) -> Estimates:
    """Take rho and beta from secants along each task, and delta from the spread of the nodes' gradients."""
    shares = _shares(updates)
    lipschitz = smoothness = 0.0
    mean: dict[str, Tensor] = {}
    for share, update in zip(shares, updates, strict=True):
        distance = update.delta_norm()
        per_distance = 1 / distance if distance > _LEAST_DISTANCE else 0.0
        lipschitz += share * abs(update.metric(keys.LOSS_CHANGE)) * per_distance
        smoothness += share * max(update.metric(keys.GRADIENT_CHANGE) * per_distance, _LEAST_SMOOTHNESS)
        for name, slope in _gradient(update, lr).items():
            mean[name] = mean.get(name, 0.0) + share * slope
    gaps = (norm(slope - mean[name] for name, slope in _gradient(update, lr).items()) for update in updates)
    return Estimates(lipschitz, smoothness, sum(share * gap for share, gap in zip(shares, gaps, strict=True)))


def dissimilarity(updates: Sequence[Update]) -> tuple[float, float]:
    """Return the loss F of the model that was sent, and B = sqrt(mean of F_i^2) / |F|, which steers nothing."""
    losses = [update.metric(keys.START_LOSS) for update in updates]
    loss = sum(share * own for share, own in zip(_shares(updates), losses, strict=True))
    return loss, math.hypot(*losses) / math.sqrt(len(losses)) / abs(loss) if loss else 1.0


def measure_costs(updates: Sequence[Update]) -> tuple[float, float]:
    """Return the seconds of one step on the slowest node, and the rest of the round's, measuring included."""
    steps = updates[0].steps
    slowest = max(update.compute_seconds or update.seconds for update in updates)
    step = max(slowest / (steps + MEASURING_STEPS), _LEAST_STEP_SECONDS)
    return step, max(0.0, max(update.seconds for update in updates) - step * steps)


def smoothed(old: Sequence[float] | None, new: Sequence[float], old_weight: float) -> list[float]:
    return [old_weight * a + (1 - old_weight) * b for a, b in zip(old or new, new, strict=True)]


def _shares(updates: Sequence[Update]) -> list[float]:
    total = sum(update.examples for update in updates)
    return [update.examples / total for update in updates]


def _gradient(update: Update, lr: float) -> Arrays:
    """Without an upload, a task's mean step stands in for its first gradient."""
    if update.gradient:
        return {name: widen(slope) for name, slope in update.gradient.items() if update.layout.is_weight(name)}
    return {name: delta / (lr * update.steps) for name, delta in update.delta().items()}
