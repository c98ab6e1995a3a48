"""FedOpt: synchronous rounds whose mean update is a gradient for an optimiser on the server.

Reddi et al., "Adaptive Federated Optimization", ICLR 2021 (arXiv 2003.00295).

    g = sum of n_i * delta_i / sum of n_i        over the round's updates, n_i being a node's examples
    w = the server optimiser's step from w along g

Our own additions, for a baseline as strong as in production: a deadline and over-selection.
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
    """FedAvg, FedAvgM, FedAdagrad, FedAdam and FedYogi. It asks nothing of a client.

    Parameters
    ----------
    server_optimizer
        `Momentum`, `Adagrad`, `Adam` or `Yogi`. None is FedAvg.
    concurrency
        Updates wanted in each round. The default is one from every node.
    deadline
        Seconds after which a round closes with the updates that it has.
    over_selection
        Start this share more nodes than are wanted, and close the round without the slowest. Where too few are
        idle for that, fewer updates are wanted.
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
