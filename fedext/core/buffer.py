"""How a strategy's updates become one step."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fedext.core.arrays import BLOCK_SIZE, Tensor, blocks, difference, widen
from fedext.core.events import Receipt, Update


@dataclass
class Buffer:
    """Running sums of updates, which take one model's memory however many are added.

    Sums are kept for each array and in double precision, so updates may cover different arrays. With the `weight` and
    `discount` that were given to `add`, and each update's `delta()`, `mean_delta(scale)` is:

        scale * sum(weight * discount * delta) / sum(weight)

    Attributes
    ----------
    receipts
        Those of the updates that have been added, for a `Version`. `len(buffer)` is their number.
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
        """Add an update to the sums. Its running statistics get the `weight`, but not the `discount`."""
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
        """Return the step to subtract from each weight of the model. Discounts are not divided out."""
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
    """The rule by which several updates become one step. This class is the mean.

    For another rule, derive a frozen dataclass from it, and have `new_buffer` return a `Buffer` of your own kind. That
    must be a dataclass of plain data, so that checkpoints can hold it. Its `mean_delta()` is the step, and its
    `unstepped()` gives the [other arrays](docs/reference/strategies.md#arrays-that-are-not-weights). FedBuff and FADAS
    also wait until its `is_ready` is true, while a round closes with what it has.

    FedBuff, FADAS, FedOpt, AdaptiveFedProx and TimelyFL take an `aggregator`. The other strategies weigh each update by
    a rule of their own, and refuse one.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from fedext.strategies import Aggregator, Buffer, FedOpt
    >>> @dataclass
    ... class Halving(Buffer):
    ...     def mean_delta(self, scale=1.0):
    ...         return super().mean_delta(scale / 2)
    >>> @dataclass(frozen=True)
    ... class HalfSteps(Aggregator):
    ...     def new_buffer(self):
    ...         return Halving()
    >>> type(FedOpt(aggregator=HalfSteps()).new_buffer()).__name__
    'Halving'

    Notes
    -----
    To take an aggregator in a strategy of your own, set `takes_aggregator = True` in its class, and get each buffer
    from `self.new_buffer()`. One that steps only along `mean_delta()` may set `takes_privacy = True` too, if it calls
    `buffer.seal(run.secret, size)` first.
    """

    @property
    def nodes_needed(self) -> int:
        """How many nodes must be online before the run starts."""
        return 1

    def new_buffer(self) -> Buffer:
        """Return an empty buffer."""
        return Buffer()
