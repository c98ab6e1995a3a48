"""FedNova: a node that takes more steps does not count for more.

Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization", NeurIPS 2020 (arXiv
2007.07481).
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
    """Works in rounds, and divides each update by its number of steps, so that more steps do not count for more.

    A node's delta is the model that it was sent minus the one that it trained. With p a node's share of the round's
    examples, and w the model:

        w -= (sum of p * a) * (sum of p * delta / a)

    a is how far the node's steps would move a weight whose gradient is 1, in units of the learning rate. That is the
    number of steps for plain SGD, more with momentum, and less with a proximal term. With that term, the first sum is
    over the steps. Without it, and with equal steps, this is FedAvg.

    A client must use SGD, and report its `local-steps`. fedext's clients also report a as
    [`reach`](docs/reference/message-keys.md). For any other, the steps stand in, and there is a warning.

    Examples
    --------
    One node takes one step up, and the other three steps down. FedAvg would end at -1.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedNova
    >>> class Walks(NumPyClient):
    ...     def __init__(self, context):
    ...         self.move = [1, -3][context.node_config["partition-id"]]
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + self.move], 1, {"local-steps": abs(self.move), "reach": abs(self.move)}
    >>> app, model = ClientApp(lambda context: Walks(context).to_client()), ArrayRecord([np.zeros(1)])
    >>> simulate(FedNova(), app, model, Fleet.scripted([1, 1]), num_rounds=1).arrays["0"].numpy()
    array([0.])

    Parameters
    ----------
    concurrency
        How many nodes train in each round. The default is all of them.
    proximal_mu
        Sent as `proximal-mu`. Clients must add (mu / 2) * |x - w|^2 to their loss, x being their model, and confirm it.
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers), in place of the plain step.
    weight_by_examples
        With False, all nodes have the same p.

    Departures from the paper
    -------------------------
    The paper is Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization",
    NeurIPS 2020 (arXiv 2007.07481). We read its abstract. The rule follows its authors' code.

    - The shares p are taken among the nodes that replied.
    - a also covers Nesterov's momentum and dampening.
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
