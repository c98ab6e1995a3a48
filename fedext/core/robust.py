"""Aggregators that a few bad nodes cannot steer.

The median and the trimmed mean are those of Yin et al., ICML 2018 (arXiv 1803.01498), and the buckets those of Yang and
Li, "BASGD", ICML 2021 (arXiv 2003.00937).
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
    """An `aggregator` that steps along the median of the updates, so that a few bad nodes cannot steer the model.

    A median over a plain buffer is not safe, because one fast node can fill most of it. So the nodes are split into B =
    `buckets` groups. A node's delta is the model that it was sent minus the one that it trained:

        bucket b = the mean of the deltas of the nodes whose id mod B is b
        g = the median of the buckets, in each coordinate

    The strategy uses g in place of the mean delta. That withstands (B - 1) / 2 bad nodes, rounded down, whatever they
    send and however often. It asks nothing of a client.

    Examples
    --------
    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedBuff, Median
    >>> class Walks(NumPyClient):
    ...     def __init__(self, context):
    ...         self.move = [1, 2, 1000][context.node_config["partition-id"]]
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + self.move], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: Walks(context).to_client()), ArrayRecord([np.zeros(1)])
    >>> strategy = FedBuff(buffer_size=3, aggregator=Median())
    >>> simulate(strategy, app, model, Fleet.scripted([1] * 3), num_rounds=1).arrays["0"].numpy()
    array([2.])

    Parameters
    ----------
    buckets
        B, at least 3. A run needs at least that many nodes.

    Notes
    -----
    - An asynchronous step waits until no bucket is empty. If one still is after 4 * B updates, and B nodes have been
      heard, they are dealt out to the buckets in turn. The run stops with an error if 10,000 updates come from fewer
      than B nodes.
    - A synchronous round that closes with fewer than B nodes uses those that it has, and withstands fewer.
    - An attack that is made to stay within the honest nodes' spread can still bias a median.
    - Batch-norm statistics get the same rule. Counters take the values of the latest arrival, and are not protected. An
      update with NaN or infinity is rejected before it gets here.
    - The server holds one model's memory for each node in the open buffer.

    Departures from the paper
    -------------------------
    The median and the trimmed mean are those of Yin et al., ICML 2018 (arXiv 1803.01498), and the buckets those of Yang
    and Li, "BASGD", ICML 2021 (arXiv 2003.00937). We follow others' implementations, and did not read the papers'
    bodies.

    - Example counts are ignored, since a node can invent them.
    - Deltas are ranked without a discount for [staleness](docs/concepts.md#staleness). The step then gets the buckets'
      median staleness weight.
    - Dealing the nodes out when a bucket stays empty is our own rule.
    """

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
    """An `aggregator` that steps along the mean of the updates without their extremes.

    It has the buckets of `Median`, and its notes, sources and departures. Only the rule for g differs:

        q = beta * buckets, rounded down
        g = the mean of the buckets without the q largest and the q smallest, in each coordinate

    That withstands q bad nodes. It asks nothing of a client.

    Examples
    --------
    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedOpt, TrimmedMean
    >>> class Walks(NumPyClient):
    ...     def __init__(self, context):
    ...         self.move = [-50, 1, 2, 6, 1000][context.node_config["partition-id"]]
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + self.move], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: Walks(context).to_client()), ArrayRecord([np.zeros(1)])
    >>> strategy = FedOpt(aggregator=TrimmedMean(buckets=5, beta=0.2))
    >>> simulate(strategy, app, model, Fleet.scripted([1] * 5), num_rounds=1).arrays["0"].numpy()
    array([3.])

    Parameters
    ----------
    buckets
        How many buckets there are, at least 3. A run needs at least that many nodes.
    beta
        The share of the buckets that is dropped at each end. It must be below 0.5, and large enough to drop one.
    """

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
