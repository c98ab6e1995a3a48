"""How a strategy's updates become one step."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fedext.core.arrays import BLOCK_SIZE, Tensor, blocks, difference, widen
from fedext.core.events import Receipt, Update


@dataclass
class Buffer:
    """Running sums of updates, which take one model's memory however many are added.

    Sums are kept per array and in double precision, so updates may cover different arrays.
    """

    receipts: list[Receipt] = field(default_factory=list)
    deltas: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.receipts)

    @property
    def is_ready(self) -> bool:
        """Whether a strategy that can wait should step once it has enough updates. A mean needs no particular ones."""
        return True

    def add(self, update: Update, weight: float = 1.0, discount: float = 1.0) -> None:
        """Add weight * discount * delta."""
        self.receipts.append(update.receipt)
        if weight == 0:
            return
        for name, value in update.arrays.items():
            if update.layout.is_weight(name):
                self._add_delta(name, update.base[name], value, weight, discount)
            elif name in update.layout.statistics:
                self._accumulate(self.statistics, name, weight * widen(value), weight)
            else:
                self.carried[name] = value

    def seal(self, secret: Callable[[], int], size: int) -> None:
        """No more updates will come, of the `size` that were wanted. A private buffer now adds its noise."""

    def mean_delta(self, scale: float = 1.0) -> dict[str, Tensor]:
        """Return the summed deltas over the summed weights. Discounts are not divided out."""
        return {name: total * (scale / self.weights[name]) for name, total in self.deltas.items()}

    def unstepped(self) -> dict[str, Tensor]:
        """Return new values for the arrays that are not weights: mean statistics, latest counters."""
        return {name: total / self.weights[name] for name, total in self.statistics.items()} | self.carried

    def _add_delta(self, name: str, base: Tensor, trained: Tensor, weight: float, discount: float) -> None:
        if name in self.deltas and base.size > BLOCK_SIZE:
            for block in blocks(base.shape):
                self.deltas[name][block] += difference(base[block], trained[block]) * (weight * discount)
            self.weights[name] += weight
        else:
            delta = difference(base, trained)
            delta *= weight * discount
            self._accumulate(self.deltas, name, delta, weight)

    def _accumulate(self, sums: dict[str, Tensor], name: str, term: Tensor, weight: float) -> None:
        if name in sums:
            sums[name] += term
        else:
            sums[name] = term
        self.weights[name] = self.weights.get(name, 0.0) + weight


@dataclass(frozen=True)
class Aggregator:
    """The mean. Another rule derives from this, and makes a `Buffer` of its own kind: a dataclass of plain data."""

    @property
    def nodes_needed(self) -> int:
        return 1

    def new_buffer(self) -> Buffer:
        return Buffer()
