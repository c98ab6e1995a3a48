"""Aggregators that a few bad nodes cannot steer.

The median and the trimmed mean are those of Yin et al., ICML 2018 (arXiv 1803.01498). They are taken over buckets, as
in Yang and Li, "BASGD", ICML 2021 (arXiv 2003.00937), since one fast node could fill a plain buffer:

    node i is in bucket i mod B, and a bucket is the mean of its updates
    g = in each coordinate, the mean of the buckets without the q largest and the q smallest

So q bad nodes are outvoted, however many updates they send. Our own choices: example counts, which a node can invent,
are ignored; deltas are ranked undiscounted, and the result gets the buckets' median staleness weight; and where a
bucket stays empty, the nodes that were heard are dealt out in turn.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from fedext.core import checks
from fedext.core.arrays import Tensor
from fedext.core.buffer import Aggregator, Buffer
from fedext.core.errors import RunError, SettingError
from fedext.core.events import Update
from fedext.core.speed import FLOOR_TOLERANCE

_PATIENCE = 4  # updates for each bucket, after which an empty one is no longer waited for
_MOST_HELD = 10_000


@dataclass(kw_only=True)
class Buckets(Buffer):
    """Keeps a sum for each node that it has heard, so that they can be dealt out again."""

    count: int
    trim: int
    by_node: dict[int, Buffer] = field(default_factory=dict)
    discounts: dict[int, float] = field(default_factory=dict)  # summed

    @property
    def is_ready(self) -> bool:
        return self._fills_all() or (len(self.by_node) >= self.count and len(self) >= _PATIENCE * self.count)

    def add(self, update: Update, weight: float = 1.0, discount: float = 1.0) -> None:
        self.receipts.append(update.receipt)
        (own := self.by_node.setdefault(update.node, Buffer())).add(update)
        self.discounts[update.node] = self.discounts.get(update.node, 0.0) + discount
        self.carried |= own.carried
        if len(self) >= _MOST_HELD and len(self.by_node) < self.count:
            raise RunError(
                f"{len(self)} updates have come from only {len(self.by_node)} nodes, too few for {self.count} buckets. "
                "Lower buckets, or bring the other nodes back."
            )

    def mean_delta(self, scale: float = 1.0) -> dict[str, Tensor]:
        updates = Counter(receipt.task.node for receipt in self.receipts)
        discounts = [sum(self.discounts[n] for n in nodes) / sum(updates[n] for n in nodes) for nodes in self._dealt()]
        return {name: scale * float(np.median(discounts)) * g for name, g in self._middle("deltas").items()}

    def unstepped(self) -> dict[str, Tensor]:
        return self._middle("statistics") | self.carried

    def _fills_all(self) -> bool:
        return len({node % self.count for node in self.by_node}) == self.count

    def _dealt(self) -> list[list[int]]:
        nodes = sorted(self.by_node)
        if self._fills_all():
            return [[node for node in nodes if node % self.count == bucket] for bucket in range(self.count)]
        return [nodes[bucket :: self.count] for bucket in range(min(self.count, len(nodes)))]

    def _middle(self, kind: str) -> dict[str, Tensor]:
        """An update may lack some arrays, and a round may close with fewer nodes than buckets."""
        middle, buckets = {}, [[self.by_node[node] for node in nodes] for nodes in self._dealt()]
        for name in dict.fromkeys(name for own in self.by_node.values() for name in getattr(own, kind)):
            holders = filter(None, ([own for own in bucket if name in own.weights] for bucket in buckets))
            means = [sum(getattr(o, kind)[name] for o in own) / sum(o.weights[name] for o in own) for own in holders]
            trim = min(self.trim, (len(means) - 1) // 2)
            middle[name] = np.sort(means, axis=0)[trim : len(means) - trim].mean(axis=0)
        return middle


@dataclass(frozen=True)
class Median(Aggregator):
    """The median of `buckets` means. With 2r + 1 of them, it withstands r bad nodes."""

    buckets: int = 3

    def __post_init__(self) -> None:
        checks.whole("buckets", self.buckets, at_least=3)

    @property
    def nodes_needed(self) -> int:
        return self.buckets

    @property
    def _trim(self) -> int:
        return (self.buckets - 1) // 2

    def new_buffer(self) -> Buffer:
        return Buckets(count=self.buckets, trim=self._trim)


@dataclass(frozen=True)
class TrimmedMean(Median):
    """The mean of the buckets without the share `beta` at each end. It withstands floor(beta * buckets) bad nodes."""

    buckets: int = 5
    beta: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("beta", self.beta, above=0, below=0.5)
        if not self._trim:
            raise SettingError(f"A beta of {self.beta:g} trims none of {self.buckets} buckets. Raise one of them.")

    @property
    def _trim(self) -> int:
        return math.floor(self.beta * self.buckets + FLOOR_TOLERANCE)
