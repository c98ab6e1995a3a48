"""FedOpt: synchronous rounds whose mean update is a gradient for an optimiser on the server.

Reddi et al., "Adaptive Federated Optimization", ICLR 2021 (arXiv 2003.00295).
"""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from fedext.core import checks, keys
from fedext.core.events import Send, Update
from fedext.core.machine import Run
from fedext.core.optimizers import ServerOptimizer
from fedext.core.speed import FLOOR_TOLERANCE
from fedext.strategies.synchronous import RoundState, RoundStrategy


@dataclass
class FedOptState(RoundState):
    goal: int = 0


@dataclass(eq=False)
class FedOpt(RoundStrategy[FedOptState]):
    """Works in rounds, and takes their mean update as a gradient: FedAvg, FedAvgM, FedAdagrad, FedAdam or FedYogi.

    A node's delta is the model that it was sent minus the one that it trained. With n a node's examples and w the
    model:

        g = (sum of n * delta) / (sum of n)
        w = the step of server_optimizer from w along g, or w - g without one

    It asks nothing of a client.

    Examples
    --------
    FedAvg waits ten seconds for the slowest of three nodes. With over-selection, a round closes on the first two.

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import FedOpt
    >>> fleet, run = Fleet.scripted([1, 2, 10]), {"train_config": {"local-steps": 1}, "num_rounds": 2}
    >>> simulate_timing(FedOpt(), 1000, fleet, **run).times
    [0.0, 10.0, 20.0]
    >>> simulate_timing(FedOpt(concurrency=2, over_selection=0.5), 1000, fleet, **run).times
    [0.0, 2.0, 4.0]

    Parameters
    ----------
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers). Without one, this is FedAvg.
    concurrency
        How many updates are wanted in each round. The default is one from every node.
    deadline
        Seconds after which a round closes with the updates that it has. A round with none makes no
        [version](docs/concepts.md#versions).
    over_selection
        Start this share more nodes than are wanted, and close the round without the slowest. Where too few are idle for
        that, fewer updates are wanted. In a simulation, the seed decides between nodes that finish together.
    weight_by_examples
        With False, n is 1 for every node.

    Notes
    -----
    Flower cannot cancel a task, so a node that misses a round is not sampled again until it has answered.

    Departures from the paper
    -------------------------
    The paper is Reddi et al., "Adaptive Federated Optimization", ICLR 2021 (arXiv 2003.00295). We read its opening. The
    rules agree with its authors' code and with Flower's source.

    - The optimisers' steps, tau, the betas, the first v and the lack of a bias correction are the paper's. The authors'
      experiments start v at 0.
    - The default rates and the weighting by examples are ours. So are the deadline and over-selection, which make the
      baseline as strong as in production.
    - Batch-norm statistics are averaged. Flower's server optimisers step them too, which can make a variance negative.
    """

    server_optimizer: ServerOptimizer | None = None
    concurrency: int | None = None
    _: KW_ONLY
    deadline: float | None = None
    over_selection: float = 0.0

    takes_privacy = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.optional_positive("deadline", self.deadline)
        checks.number("over_selection", self.over_selection, at_least=0)

    def initial_state(self, run: Run) -> FedOptState:
        return FedOptState()

    def open_round(self, run: Run) -> Iterable[Send]:
        surplus = 1 + self.over_selection
        nodes = run.draw(math.ceil(run.concurrency * surplus - FLOOR_TOLERANCE))
        self.state.goal = min(run.concurrency, math.ceil(len(nodes) / surplus - FLOOR_TOLERANCE))
        race = {keys.DRAW_TIES: 1} if len(nodes) > self.state.goal else {}
        return [Send(node=node, time_limit=self.deadline, config=race) for node in nodes]

    def receive(self, run: Run, update: Update) -> None:
        if len(self.state.buffer) >= self.state.goal:
            self.state.awaited.clear()
