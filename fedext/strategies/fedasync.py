"""FedAsync: mix every update into the model as it arrives.

Xie et al., "Asynchronous Federated Optimization" (arXiv 1903.03934).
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
    """Mixes each trained model into the global one as it arrives, so that every update makes a version.

    With w the global model, x the one that a node trained, and s the `staleness_weight` of its
    [staleness](docs/concepts.md#staleness):

        a = alpha * s(staleness)
        w = (1 - a) * w + a * x

    It asks nothing of a client, unless `proximal_mu` is set.

    Examples
    --------
    Two nodes each train the model from 0 to 1. The first is mixed in by a half. The second is then one version stale,
    and is mixed in by a quarter: 0.75 * 0.5 + 0.25 * 1.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedAsync, Polynomial
    >>> class AddsOne(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + 1], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: AddsOne().to_client()), ArrayRecord([np.zeros(1)])
    >>> strategy = FedAsync(alpha=0.5, staleness_weight=Polynomial(1))
    >>> simulate(strategy, app, model, Fleet.scripted([1, 1]), num_rounds=2).arrays["0"].numpy()
    array([0.625])

    Parameters
    ----------
    alpha
        The share of a fresh update in the next model, above 0 and at most 1.
    concurrency
        How many nodes train at once. The default is all of them.
    staleness_weight
        A [staleness weight](docs/algorithms/fedbuff.md#staleness-weights), by default `Polynomial(0.5)`. A value that
        would make a exceed 1 stops the run.
    max_staleness
        Updates that are staler than this are dropped. The default keeps all.
    proximal_mu
        The paper's rho, sent as `proximal-mu`. Clients must add (mu / 2) * |x - w|^2 to their loss, and confirm it.

    Departures from the paper
    -------------------------
    The paper is Xie et al., "Asynchronous Federated Optimization" (arXiv 1903.03934). We read its abstract. The rule
    and the three staleness weights follow its authors' code.

    - The defaults are ours. The authors' example has an alpha of 0.8.
    - Staleness comes from the clock, whereas their code draws it at random.
    - Batch-norm statistics are mixed like weights, since a mix stays between its two ends. Integer arrays take the
      values of the latest arrival.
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
