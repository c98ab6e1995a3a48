"""FedProx, with its own heuristic for one shared mu.

Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020 (arXiv 1812.06127).
"""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeAlias, cast

from fedext.core import checks, keys, ranges
from fedext.core.errors import SettingError
from fedext.core.events import Send, Update, Version
from fedext.core.machine import Run
from fedext.core.speed import Speed
from fedext.core.stored import FORMERLY
from fedext.strategies.synchronous import RoundState, RoundStrategy

_FIRST_TASK_SHARE = 5
_SPEED_NEW_WEIGHT = 0.5

Reports: TypeAlias = Mapping[int, Mapping[str, float]]  # each node's metrics


@dataclass
class AdaptiveFedProxState(RoundState):
    mu: float
    last_loss: float | None = None
    falls: int = 0
    speeds: dict[int, Speed] = field(default_factory=dict)
    measures_start: bool = field(default=True, metadata={FORMERLY: False})
    start_losses: dict[int, float] = field(default_factory=dict)


@dataclass(eq=False)
class AdaptiveFedProx(RoundStrategy[AdaptiveFedProxState]):
    """Works in rounds, and ties each node's training to the global model, more firmly when the loss rises.

    Each node adds the proximal term (mu / 2) * |x - w|^2 to its loss, where x is its own model and w the one that it
    was sent. All nodes share one mu, which changes after each round:

        the loss rose:                       mu += mu_step
        it fell patience times in a row:     mu -= mu_step, but not below 0

    A client must follow [`proximal-mu`](docs/reference/message-keys.md), and unless `mu_step` is 0, report its loss.
    With `round_seconds`, it must also do its `local-steps`, or report that it did fewer.

    Examples
    --------
    Two nodes need 1 and 4 seconds for a step. Each first gets a fifth of the ten steps. After that the slow one gets
    the three that fit into twelve seconds.

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import AdaptiveFedProx
    >>> fleet, config = Fleet.scripted([1, 4]), {"local-steps": 10}
    >>> simulate_timing(AdaptiveFedProx(round_seconds=12), 1000, fleet, train_config=config, num_rounds=3).times
    [0.0, 8.0, 20.0, 32.0]

    Parameters
    ----------
    mu
        The first mu. The paper starts at 0 on skewed data, and at 1 on IID data.
    concurrency
        How many nodes train in each round. The default is all of them.
    mu_step
        How far mu moves at a time. With 0, this is plain FedProx.
    patience
        How many times in a row the loss must fall before mu is lowered.
    round_seconds
        Give each node as many of the config's `local-steps` as fit into this time at its measured speed, and at least
        one. A node of unknown speed gets a fifth of them. The round still waits for all, so no work is lost.
    loss_key
        The metric that holds the loss during the steps, by default `train-loss`. If you name another, it alone steers
        mu, and nothing is measured before the steps.
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers), in place of the plain mean.
    weight_by_examples
        With False, all updates count alike.

    Notes
    -----
    **The loss that steers mu is that of the model sent**, since mu itself raises the loss during the steps. fedext's
    clients measure it on all of a node's data before the first step, and the [virtual
    clock](docs/concepts.md#the-virtual-clock) charges that as a third of an epoch. Where a client does not follow
    `measure-start`, the loss during the steps is used instead.

    **mu climbs when nodes are sampled.** The loss then often rises by chance. One rise raises mu, but it takes five
    falls to lower it, so mu [climbs by about 0.01 a round](docs/results.md#adaptive-mu) and training slows. For a long
    run, use all nodes, or fix mu with `mu_step=0`.

    Departures from the paper
    -------------------------
    The paper is Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020 (arXiv 1812.06127). The step
    of 0.1 and the five falls are the paper's, as others quote it. Keeping partial work follows its authors' code.

    - mu stops at 0. A rise, a tie or a cut of mu restarts the count of falls.
    - Each node's loss is compared with its own last one, and the changes are summed by examples. With all nodes in each
      round, that follows the global training loss.
    - A slow node's work is sized by its speed, whereas the authors' stragglers draw theirs at random.
    """

    mu: float = 0.0
    concurrency: int | None = None
    _: KW_ONLY
    mu_step: float = 0.1
    patience: int = 5
    round_seconds: float | None = None
    loss_key: str = keys.TRAIN_LOSS

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("mu", self.mu, at_least=0)
        checks.number("mu_step", self.mu_step, at_least=0)
        checks.whole("patience", self.patience)
        checks.optional_positive("round_seconds", self.round_seconds)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"mu": (0.0, 0.01, 0.1, 1.0), "mu_step": (0.01, 0.03, 0.1)}

    def initial_state(self, run: Run) -> AdaptiveFedProxState:
        return AdaptiveFedProxState(float(self.mu), measures_start=self.loss_key == keys.TRAIN_LOSS)

    def open_round(self, run: Run) -> Iterable[Send]:
        for node in run.draw(run.concurrency):
            yield Send(
                node=node,
                steps=self._steps(run, node),
                allow_fewer_steps=True,
                instructions={keys.PROXIMAL_MU: self.state.mu},
                config={keys.MEASURE_START: 1} if self.mu_step and self.state.measures_start else {},
                reports=[self.loss_key] if self.mu_step else [],
            )

    def receive(self, run: Run, update: Update) -> None:
        if self.round_seconds is not None:
            speeds = self.state.speeds
            speeds[update.node] = Speed.of(update).after(speeds.get(update.node), _SPEED_NEW_WEIGHT)

    def close_round(self, run: Run) -> Version | None:
        state, used = self.state, self.state.mu
        reports = {receipt.task.node: cast(dict[str, float], receipt.metrics) for receipt in state.buffer.receipts}
        if self.mu_step and reports:
            is_measured = state.measures_start and all(keys.START_LOSS in metrics for metrics in reports.values())
            if (rise := self._rise_at_start(reports) if is_measured else self._rise_in_training(reports)) is not None:
                self._adapt(rise)
        return state.step(run, self._optimizer, mu=used)

    def _rise_at_start(self, reports: Reports) -> float | None:
        """Nodes differ more than rounds do, so the means of two samples of them would tell little."""
        last = self.state.start_losses
        rises = [m[self.weighted_by_key] * (m[keys.START_LOSS] - last[n]) for n, m in reports.items() if n in last]
        last.update({node: metrics[keys.START_LOSS] for node, metrics in reports.items()})
        return sum(rises) if rises else None

    def _rise_in_training(self, reports: Reports) -> float | None:
        examples = sum(metrics[self.weighted_by_key] for metrics in reports.values())
        loss = sum(metrics[self.weighted_by_key] * metrics[self.loss_key] for metrics in reports.values()) / examples
        last, self.state.last_loss = self.state.last_loss, loss
        return None if last is None else loss - last

    def _adapt(self, rise: float) -> None:
        state = self.state
        state.falls = state.falls + 1 if rise < 0 else 0
        # Rounded, so that three steps up and three down end at exactly 0.
        if rise > 0:
            state.mu = round(state.mu + self.mu_step, 12)
        elif state.falls == self.patience:
            state.mu, state.falls = max(0.0, round(state.mu - self.mu_step, 12)), 0

    def _steps(self, run: Run, node: int) -> int | None:
        if self.round_seconds is None:
            return None
        if (full := run.configured_steps()) is None:
            raise SettingError("round_seconds cuts a task down from its full size: put 'local-steps' in train_config.")
        speed = self.state.speeds.get(node)
        return max(1, min(full, speed.steps_within(self.round_seconds) if speed else full // _FIRST_TASK_SHARE))
