"""FedAsync: mix every update into the model as it arrives.

Xie et al., "Asynchronous Federated Optimization" (arXiv 1903.03934).

With x the model that a node trained, and s the staleness weight:

    a = alpha * s(staleness)
    w = (1 - a) * w + a * x

A mix stays between its two ends, so batch-norm statistics are mixed like weights.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from fedext.core import checks, keys, ranges, staleness
from fedext.core.arrays import mix
from fedext.core.events import Drop, Send, Update, Version
from fedext.core.machine import Run
from fedext.core.staleness import StalenessWeight
from fedext.strategies.base import EventStrategy


@dataclass(eq=False)
class FedAsync(EventStrategy[None]):
    """Fully asynchronous mixing. Without `proximal_mu` it asks nothing of a client.

    Parameters
    ----------
    alpha
        The share of a fresh update in the next model.
    concurrency
        Nodes that train at once. The default is all of them.
    staleness_weight
        Any function from a staleness to a weight.
    max_staleness
        Drop updates that are staler than this.
    proximal_mu
        The paper's rho: clients add (mu / 2) * |x - w|^2 to their loss, and must confirm it.
    """

    alpha: float = 0.6
    concurrency: int | None = None
    staleness_weight: StalenessWeight = staleness.INVERSE_SQRT
    _: KW_ONLY
    max_staleness: int | None = None
    proximal_mu: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("alpha", self.alpha, above=0, at_most=1)
        checks.number("proximal_mu", self.proximal_mu, at_least=0)
        checks.optional_whole("max_staleness", self.max_staleness, at_least=0)
        staleness.checked(self.staleness_weight)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"alpha": ranges.rates(0.1, 0.9)}

    def initial_state(self, run: Run) -> None:
        return None

    def assign(self, run: Run) -> Iterable[Send]:
        instructions = {keys.PROXIMAL_MU: float(self.proximal_mu)} if self.proximal_mu else {}
        return [Send(node=node, instructions=instructions) for node in run.draw(run.free_slots)]

    def on_update(self, run: Run, update: Update) -> Version | Drop:
        if self.max_staleness is not None and update.staleness > self.max_staleness:
            return Drop(f"staleness {update.staleness} is above max_staleness")
        a = self.alpha * staleness.discount(self.staleness_weight, update.staleness, at_most=1 / self.alpha)
        mixed = {n: x if n in run.layout.carried else mix(run.model[n], x, a) for n, x in update.arrays.items()}
        return Version(mixed, [update.receipt])
