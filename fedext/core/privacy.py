"""Central differential privacy for buffered updates, with no credit for sampling.

Dong, Roth and Su, "Gaussian Differential Privacy" (arXiv 1905.02383).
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
    """Makes all the versions of a run's model, taken together, (epsilon, delta)-differentially private for each node.

    Give it to FedBuff, FADAS or FedOpt as `privacy`. The server then shortens each node's change d to the model to the
    length S = `clip_norm`, and adds Gaussian noise to the sum of each K changes:

        clipped = d * min(1, S / |d|)
        g = (sum of s * clipped + Normal(0, (z * S)^2) in each coordinate) / K

    K is the size of the buffer, or for FedOpt the full size of a round. s is the [staleness
    weight](docs/algorithms/fedbuff.md#staleness-weights), where the strategy has one. z is `noise_multiplier`, the
    least that keeps within the budget. The noise in each weight is z * S / K, so a useful model needs a K in the
    hundreds. A run warns at its start if K is below z times the root of the number of weights, since the noise is then
    longer than any update. It asks nothing of a client.

    Examples
    --------
    Each of ten nodes may give two updates, so a buffer of ten is filled twice. The result, the report and each
    `aggregate` event give the epsilon that has been spent.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord, ConfigRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedBuff, Privacy
    >>> class AddsOne(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + 1], 1, {"local-steps": 1}
    >>> app, model = ClientApp(lambda context: AddsOne().to_client()), ArrayRecord([np.zeros(1)])
    >>> strategy = FedBuff(buffer_size=10, privacy=Privacy(epsilon=4, clip_norm=1, participations=2))
    >>> config = ConfigRecord({"local-steps": 1})
    >>> result = simulate(strategy, app, model, Fleet.scripted([1] * 10), num_rounds=99, train_config=config)
    >>> result.updates, result.epsilon, result.stop_reason
    (20, 4.0, 'privacy')

    Parameters
    ----------
    epsilon
        What the whole run may spend. A smaller one is more private, and needs more noise.
    clip_norm
        S, the L2 norm to which the server shortens an update.
    participations
        P, the most updates that a node may give. The run ends when too few nodes have any left.
    delta
        The guarantee's delta. It must be below one over the number of nodes, since a larger one would allow a node's
        data to be published.

    The guarantee
    -------------
    Two runs are neighbours if one node's updates are all replaced by zeros, and the schedule is the same: who is in
    which buffer, and how stale.

    A node is in a buffer at most once, and no staleness weight is above 1. So it moves a sum by at most S, and the
    noise has the deviation z * S. Given the earlier versions, a version without that node does not depend on it. Its P
    versions therefore compose to one Gaussian mechanism with mu = sqrt(P) / z. With Phi the standard normal
    distribution function:

        delta = Phi(mu / 2 - epsilon / mu) - exp(epsilon) * Phi(-mu / 2 - epsilon / mu)

    This is from Dong, Roth and Su, "Gaussian Differential Privacy" (arXiv 1905.02383). Google's dp-accounting solves it
    for z, and for the epsilon of the node that has given the most updates. With z = 2, delta = 1e-5 and P = 1, 4 and
    16, epsilon is 1.99, 4.38 and 10.0.

    **No credit is taken for sampling**, because who arrives is a matter of speed and not a secret draw. The server's
    optimiser and `evaluate_fn` use only the noisy sums, and cost nothing more.

    On real nodes, a checkpoint is written before each version is sent, evaluated or announced. So a resume after a
    crash spends nothing twice, and it refuses another `Privacy`.

    Limits of the guarantee
    -----------------------
    - **The server is trusted.** It sees every update. Its run folder is not private: the log has each node's examples
      and times, and the checkpoint holds an open buffer without noise. Publish the model, and not the folder or the
      report.
    - **Who took part, and when, is not hidden.** The schedule must not depend on private data. For that reason, an
      update with NaN or infinity counts as zeros. But the schedule does show a node that has no examples, that fails
      because of its data, or whose steps take longer because of it.
    - **To replace a node's data by any other data** can move a sum twice as far. That doubles mu, so an epsilon of 4.38
      becomes 10.0.
    - **The unit is a node.** A person with data on two nodes has a weaker guarantee. So has a device that comes back
      under a new identity, as an unauthenticated SuperNode does after a restart. The nodes of a [`fedext
      deploy`](docs/how-to/deploy.md) bundle keep theirs.
    - **Each run spends the budget anew.** That goes for each seed, each tuning run, and a run that you resume from a
      copy of an older checkpoint.
    - **A simulation protects nothing**, since its seed gives the noise. On real nodes, each version's noise is seeded
      with 128 fresh bits from the operating system, which are stored nowhere. The noise is NumPy's, in floating point.
      It is not hardened against attacks on the last bits, nor is its generator a cryptographic one.
    - **Some things count as public:** the first model, the data behind `evaluate_fn`, and what a deployment works out
      from the server's copy of a table, such as its means. Code of your own that reads replies, as an override of
      `aggregate_train` can, is outside the guarantee.

    What is refused or withheld
    ---------------------------
    - Any other strategy, an `aggregator`, FedBuff's `weight_by_examples`, and a staleness weight above 1 are refused.
      With them, one node could move the result by more than the noise hides. FedOpt counts each update as one.
    - A `selector` is refused, since the schedule could depend on what nodes report.
    - `local-epochs` without `local-steps` is refused, since a task's time would tell how much data its node has. With
      neither, there is a warning.
    - Batch norm is refused, since its running statistics would have no noise. Use group norm or layer norm. Complex
      weights are refused too. Counters and other integer arrays keep their first values.
    - `fraction_evaluate`, `train_metrics_aggr_fn` and `log_train_metrics` are refused. The clients' metrics have no
      noise, so the result has none of them.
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
