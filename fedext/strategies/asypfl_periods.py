"""How AsyPFL chooses a node's period: by the paper's Algorithm 1, or by its Theorems 3 and 4.

The theorems are offered as functions and steer nothing. They need constants of the problem that are seldom known.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fedext.core.speed import FLOOR_TOLERANCE, Speed

Rule: TypeAlias = Literal["cube_root", "linear"]

MAX_PERIOD = 8
_MAX_BASE_STEPS = 100
_LEAST_SECONDS = 1e-6


def choose_periods(
    speeds: Mapping[int, Speed], examples: Mapping[int, float], rule: Rule, max_period: int = MAX_PERIOD
) -> dict[int, int]:
    """A slow link raises a period. Slow computing or much data lowers it. The cheapest node gets 1."""
    costs = {
        node: max(speed.overhead, _LEAST_SECONDS) / (max(speed.seconds_per_step, _LEAST_SECONDS) * examples[node])
        for node, speed in speeds.items()
        if examples.get(node)
    }
    least = min(costs.values(), default=1.0)
    periods = {
        node: math.floor(cost / least + FLOOR_TOLERANCE if rule == "linear" else math.cbrt(cost / least) + 0.5)
        for node, cost in costs.items()
    }
    return {node: min(period, max_period) for node, period in periods.items()}


@dataclass(frozen=True)
class Constants:
    """A strongly convex problem, as AsyPFL's theorems see it.

    F is the loss over all nodes, F_k that of node k, and a star marks an optimum. The constants give `error_term`, the
    part of the theorems' bound that no period changes:

        N = sum of p_k^2 * sigma_k^2 + 2 * L * (3 * Gamma + mu * D)

    Attributes
    ----------
    shares
        p_k, each node's share of the examples.
    noise_variances
        sigma_k^2, the variance of each node's batch gradient.
    smoothness
        L, the most that the gradient changes for a unit of distance.
    convexity
        mu, the least that it does.
    gradient_gap
        chi, the largest distance of a node's gradient from the mean.
    optimum_gap
        Gamma, which is `F* - sum of p_k * F_k*`.
    squared_distance
        D, the squared distance from the first model to the optimum. The paper prints it unsquared, but its proof's
        recursion is in squared distance.
    """

    shares: Sequence[float]
    noise_variances: Sequence[float]
    smoothness: float
    convexity: float
    gradient_gap: float
    optimum_gap: float
    squared_distance: float

    @classmethod
    def estimate(
        cls,
        shares: ArrayLike,
        gradients: ArrayLike,
        second_gradients: ArrayLike,
        loss_drops: ArrayLike,
        smoothness: ArrayLike,
        convexity: float,
    ) -> "Constants":
        """Estimate the constants roughly from one task on each node, by rules of our own: the paper gives none.

        Each argument but the last has a row for each node k, which has trained the model w into w_k.

        Examples
        --------
        The mean of the gradients 4 and 0 is 2, and each is 2 away from it.

        >>> from fedext.strategies.asypfl_periods import Constants
        >>> Constants.estimate([0.5, 0.5], [[4], [0]], [[4], [0]], [1, 1], [3, 5], convexity=0.5).gradient_gap
        2.0

        Parameters
        ----------
        shares
            The node's share of the examples.
        gradients
            Its gradient at w on one batch, flattened.
        second_gradients
            The same on an independent batch.
        loss_drops
            F_k(w) - F_k(w_k).
        smoothness
            The distance between its gradients at w_k and at w, over the distance between those models.
        convexity
            The weight decay, which must be above 0.
        """
        p, g = np.asarray(shares, float), np.asarray(gradients, float)
        mean = p @ g
        return cls(
            shares=p.tolist(),
            noise_variances=(((g - np.asarray(second_gradients)) ** 2).sum(axis=1) / 2).tolist(),
            smoothness=float(np.max(smoothness)),
            convexity=convexity,
            gradient_gap=float(np.linalg.norm(g - mean, axis=1).max()),
            optimum_gap=float(p @ np.maximum(0, loss_drops)),
            squared_distance=float(mean @ mean) / convexity**2,
        )

    @property
    def error_term(self) -> float:
        """N, the part of the bound that no period changes."""
        noise = sum(p**2 * variance for p, variance in zip(self.shares, self.noise_variances, strict=True))
        return noise + 2 * self.smoothness * (3 * self.optimum_gap + self.convexity * self.squared_distance)


def ideal_base_steps(constants: Constants, periods: Sequence[float]) -> float:
    """Return the best steps in a period, E, by Theorem 3. It is infinite where the nodes' gradients agree.

    With pi_k the `periods`, and the other symbols as in `Constants`:

        E = sqrt(N / (8 * chi^2 * sum of p_k * pi_k^2))

    Examples
    --------
    Here N is 2 * 4 * 16 = 128, so E is sqrt(128 / 8).

    >>> from fedext.strategies.asypfl_periods import Constants, ideal_base_steps
    >>> problem = Constants([1], [0], smoothness=4, convexity=1, gradient_gap=1, optimum_gap=0, squared_distance=16)
    >>> ideal_base_steps(problem, periods=[1])
    4.0
    """
    drift = 8 * constants.gradient_gap**2 * sum(p * pi**2 for p, pi in zip(constants.shares, periods, strict=True))
    return math.sqrt(constants.error_term / drift) if drift else math.inf


def ideal_periods(
    constants: Constants, base_steps: float, link_costs: Sequence[float], periods: Sequence[float]
) -> list[float]:
    """Return better periods than `periods`, by one pass of Theorem 4's fixed-point equation.

    A node's entry c_k of `link_costs` is its seconds per exchange over its seconds per step. With E = `base_steps`,
    pi_j the `periods`, and the other symbols as in `Constants`:

        Z_k = N + sum over the other nodes j of 8 * chi^2 * E * p_j * (pi_j^2 * E - pi_j)
        pi_k = cube root of (Z_k * c_k / (16 * E^3 * chi^2 * p_k))

    This is derived from the supplement's equation 53, since the theorem as printed has a stray factor mu.

    Examples
    --------
    For a lone node Z is N, here 128. The period is the cube root of 128 * 64 / (16 * 4^3).

    >>> from fedext.strategies.asypfl_periods import Constants, ideal_periods
    >>> problem = Constants([1], [0], smoothness=4, convexity=1, gradient_gap=1, optimum_gap=0, squared_distance=16)
    >>> ideal_periods(problem, base_steps=4, link_costs=[64], periods=[1])
    [2.0]
    """
    gap, e = constants.gradient_gap**2, base_steps
    drifts = [8 * gap * e * p * (pi**2 * e - pi) for p, pi in zip(constants.shares, periods, strict=True)]
    return [
        math.cbrt((constants.error_term + sum(drifts) - own) * cost / (16 * e**3 * gap * p)) if gap else math.inf
        for p, own, cost in zip(constants.shares, drifts, link_costs, strict=True)
    ]


def recommend(
    constants: Constants, link_costs: Sequence[float], max_period: int = MAX_PERIOD, passes: int = 50
) -> tuple[int, list[int]]:
    """Return whole numbers for AsyPFL's `base_steps` and `periods`.

    It starts from periods of 1, and calls `ideal_base_steps` and `ideal_periods` in turn, `passes` times. The steps are
    kept between 1 and 100, and the periods between 1 and `max_period`.

    Examples
    --------
    One pass gives the results of the two functions' own examples.

    >>> from fedext.strategies.asypfl_periods import Constants, recommend
    >>> problem = Constants([1], [0], smoothness=4, convexity=1, gradient_gap=1, optimum_gap=0, squared_distance=16)
    >>> recommend(problem, link_costs=[64], passes=1)
    (4, [2])
    """
    periods, steps = [1.0] * len(link_costs), 1.0
    for _ in range(passes):
        steps = min(max(ideal_base_steps(constants, periods), 1), _MAX_BASE_STEPS)
        periods = [min(max(pi, 1), max_period) for pi in ideal_periods(constants, steps, link_costs, periods)]
    return round(steps), [round(pi) for pi in periods]
