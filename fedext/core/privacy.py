"""Central differential privacy for buffered updates, with no credit for sampling.

With S the clipping norm, z the noise multiplier, s <= 1 a staleness weight and K the size of the buffer:

    clipped = delta * min(1, S / |delta|)
    g = (sum of s * clipped + Normal(0, (z * S)^2) in each coordinate) / K

A node is in a buffer at most once, so to replace its update by zeros moves the sum by at most S. It is in at most P
buffers, and the others do not depend on it. P such Gaussian mechanisms compose into exactly one with the multiplier
z / sqrt(P): Dong, Roth and Su, "Gaussian Differential Privacy" (arXiv 1905.02383). docs/privacy.md has the limits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fedext.core import checks
from fedext.core.arrays import Tensor
from fedext.core.buffer import Buffer
from fedext.core.errors import RunError, SettingError
from fedext.core.events import Update


@dataclass(frozen=True)
class Privacy:
    """Makes all the versions of a run together (epsilon, delta)-private for each node.

    Parameters
    ----------
    epsilon, delta
        What the whole run may spend. `delta` must be below one over the number of nodes.
    clip_norm
        The L2 norm to which the server shortens an update.
    participations
        The most updates that a node may give. The run ends when too few nodes have any left.
    """

    epsilon: float
    clip_norm: float
    participations: int
    delta: float = 1e-5

    def __post_init__(self) -> None:
        checks.number("epsilon", self.epsilon, above=0)
        checks.number("clip_norm", self.clip_norm, above=0)
        checks.whole("participations", self.participations)
        checks.number("delta", self.delta, above=0, below=1)

    @property
    def noise_multiplier(self) -> float:
        """The least z that keeps within the budget."""
        return math.sqrt(self.participations) * _sigma_for(self.epsilon, self.delta)

    def epsilon_after(self, participations: int) -> float:
        """Return what a node has spent once it is in this many versions."""
        if participations in (0, self.participations):
            return float(participations and self.epsilon)
        return _epsilon_of(self.noise_multiplier / math.sqrt(participations), self.delta)

    def new_buffer(self) -> Buffer:
        return PrivateBuffer(clip_norm=self.clip_norm, deviation=self.noise_multiplier * self.clip_norm)


@dataclass(kw_only=True)
class PrivateBuffer(Buffer):
    """Counts each update as one, whatever its examples. What is no weight stays as it began."""

    clip_norm: float
    deviation: float
    is_sealed: bool = False

    def add(self, update: Update, weight: float = 1.0, discount: float = 1.0) -> None:
        if discount > 1:
            raise SettingError(
                f"Under privacy no update may count more than once, and a staleness weight is {discount}."
            )
        self.receipts.append(update.receipt)
        with np.errstate(over="ignore", invalid="ignore"):
            length, deltas = update.delta_norm(), update.delta()
        for name, delta in deltas.items():
            if delta.dtype.kind == "c":
                raise SettingError(f"Privacy adds real noise, so it cannot hide {name!r}, which is complex.")
            share = discount * self.clip_norm / max(length, self.clip_norm)
            self._accumulate(self.deltas, name, delta * share if math.isfinite(length) else np.zeros_like(delta), 1.0)

    def seal(self, secret: Callable[[], int], size: int) -> None:
        rng = np.random.default_rng(secret())
        for name, total in self.deltas.items():
            self.deltas[name] = total + rng.normal(0, self.deviation, total.shape)
            self.weights[name] = max(size, len(self))
        self.is_sealed = True

    def mean_delta(self, scale: float = 1.0) -> dict[str, Tensor]:
        if not self.is_sealed:
            raise RunError("A strategy that takes privacy must call buffer.seal(run.secret, size) before it steps.")
        return super().mean_delta(scale)


# dp-accounting takes a second to import, which a run without privacy should not pay.
@lru_cache
def _sigma_for(epsilon: float, delta: float) -> float:
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(epsilon, delta))


@lru_cache
def _epsilon_of(sigma: float, delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(sigma, delta))
