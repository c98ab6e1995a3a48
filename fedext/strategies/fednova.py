"""FedNova: a node that takes more steps does not count for more.

Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization", NeurIPS 2020
(arXiv 2007.07481). With p_i a node's share of the round's examples:

    w -= (sum of p_i * a_i) * (sum of p_i * delta_i / a_i)

a_i is how far the node's S steps would move a weight whose gradient is 1, over the rate: S for plain SGD, more with
momentum, and less with a proximal term. With that term, the first sum is over S, as in the authors' code.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from fedext.core import checks, keys
from fedext.core.events import Receipt, Send, Update, Version
from fedext.core.machine import Run
from fedext.strategies.synchronous import RoundState, RoundStrategy
from fedext.wire.flower import log


@dataclass
class FedNovaState(RoundState):
    weight: float = 0.0
    weighted_steps: float = 0.0


@dataclass(eq=False)
class FedNova(RoundStrategy[FedNovaState]):
    """Rounds of normalised updates. A client must use SGD, and report its `local-steps`.

    Steps differ where a task is given in `local-epochs`. Where they do not, this is FedAvg.

    Parameters
    ----------
    concurrency
        Nodes in each round. The default is all of them.
    proximal_mu
        Clients add (mu / 2) * |x - w|^2 to their loss, and must confirm it.
    """

    concurrency: int | None = None
    _: KW_ONLY
    proximal_mu: float = 0.0

    takes_aggregator = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("proximal_mu", self.proximal_mu, at_least=0)

    def initial_state(self, run: Run) -> FedNovaState:
        return FedNovaState()

    def open_round(self, run: Run) -> Iterable[Send]:
        instructions = {keys.PROXIMAL_MU: float(self.proximal_mu)} if self.proximal_mu else {}
        for node in run.draw(run.concurrency):
            yield Send(node=node, instructions=instructions, config={keys.MEASURE_REACH: 1}, reports=[keys.LOCAL_STEPS])

    def delta_factor(self, update: Update) -> float:
        return 1 / (_reported_reach(update.receipt) or update.steps)

    def receive(self, run: Run, update: Update) -> None:
        if not (run.version or self.state.weight or _reported_reach(update.receipt)):
            log.warning("The clients report no %s, so FedNova takes their steps for plain SGD's.", keys.REACH)
        weight = update.examples if self.weight_by_examples else 1.0
        self.state.weight += weight
        self.state.weighted_steps += weight * (update.steps if self.proximal_mu else 1 / self.delta_factor(update))

    def close_round(self, run: Run) -> Version | None:
        state, steps = self.state, self.state.weighted_steps / (self.state.weight or 1)
        state.weight = state.weighted_steps = 0.0
        return state.step(run, self._optimizer, steps, effective_steps=steps)


def _reported_reach(receipt: Receipt) -> float | None:
    reach = receipt.metrics.get(keys.REACH)
    return reach if isinstance(reach, int | float) and 0 < reach < float("inf") else None
