"""How much an update counts, given the number of versions made while its node trained.

The three families are those of Xie et al., "Asynchronous Federated Optimization" (arXiv 1903.03934).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from fedext.core import checks
from fedext.core.errors import SettingError

StalenessWeight: TypeAlias = Callable[[int], float]


@dataclass(frozen=True)
class Constant:
    """Counts every update fully, however stale it is.

    Examples
    --------
    >>> from fedext.strategies import Constant
    >>> Constant()(100)
    1.0
    """

    def __call__(self, staleness: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Polynomial:
    """Discounts an update by a power of its staleness.

        s(staleness) = (1 + staleness)^-exponent

    Examples
    --------
    >>> from fedext.strategies import Polynomial
    >>> [Polynomial(0.5)(staleness) for staleness in (0, 3, 15)]
    [1.0, 0.5, 0.25]

    Parameters
    ----------
    exponent
        How fast the weight falls. With 0 there is no discount.
    """

    exponent: float = 0.5

    def __post_init__(self) -> None:
        checks.number("exponent", self.exponent, at_least=0)

    def __call__(self, staleness: int) -> float:
        return float((1 + staleness) ** -self.exponent)


@dataclass(frozen=True)
class Hinge:
    """Counts an update fully up to some staleness, and discounts it steeply after that.

        s(staleness) = 1 / (slope * max(0, staleness - grace) + 1)

    Examples
    --------
    >>> from fedext.strategies import Hinge
    >>> [Hinge(slope=1, grace=4)(staleness) for staleness in (4, 5, 7)]
    [1.0, 0.5, 0.25]

    Parameters
    ----------
    slope
        How fast the weight falls after `grace`.
    grace
        The largest staleness that still counts fully.
    """

    slope: float = 10.0
    grace: float = 4

    def __post_init__(self) -> None:
        checks.number("slope", self.slope, at_least=0)
        checks.number("grace", self.grace, at_least=0)

    def __call__(self, staleness: int) -> float:
        return 1 / (self.slope * max(0, staleness - self.grace) + 1)


INVERSE_SQRT = Polynomial(0.5)


def checked(weight: StalenessWeight) -> StalenessWeight:
    if not callable(weight) or isinstance(weight, type):
        raise SettingError(
            f"staleness_weight must map a staleness to a weight, as Polynomial(0.5) does, not be {weight!r}."
        )
    return weight


def discount(weight: StalenessWeight, staleness: int, at_most: float | None = None) -> float:
    """Call a user's weight function, whose answer must not corrupt the model."""
    return checks.number(f"staleness_weight({staleness})", weight(staleness), at_least=0, at_most=at_most)
