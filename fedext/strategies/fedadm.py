"""FedADM: FedProx with a mu for each node, and a number of local steps that makes the most of a budget.

"FedADM: Adaptive Federated Learning via Dissimilarity Measure" (OpenReview IsHWcsk4Fz).
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fedext.core import checks, keys, ranges
from fedext.core.arrays import Arrays, norm, widen
from fedext.core.errors import SettingError
from fedext.core.events import Send, Stop, Update, Version
from fedext.core.machine import Run
from fedext.strategies.fedadm_budget import (
    MEASURING_STEPS,
    REPORTS,
    Account,
    Bound,
    Estimates,
    Resource,
    Rule,
    dissimilarity,
    estimate,
    measure_costs,
    smoothed,
)
from fedext.strategies.synchronous import RoundState, RoundStrategy
from fedext.wire.flower import log


@dataclass
class FedADMState(RoundState):
    steps: int = 1
    mus: dict[int, float] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)
    sampled: int = 0
    rounds_spent: int = 0
    steps_spent: int = 0
    estimates: Estimates | None = None
    seconds: tuple[float, float] | None = None  # of one step, and of one round apart from its steps
    best: tuple[float, int, Arrays] | None = None  # loss, version, model
    warned: bool = False


@dataclass(eq=False)
class FedADM(RoundStrategy[FedADMState]):
    """FedProx with a mu for each node, and with the number of local steps that makes the most of a budget.

    It works in rounds. Node i adds (mu_i / 2) * |x_i - w|^2 to its loss, which ties its model x_i to the global one.
    Its mu_i grows while x_i ends far from the new mean. With p_i its share of the round's examples, and lr the clients'
    learning rate:

        w = sum of p_i * x_i
        mu_i = mu_i + mu_rate * (|x_i - w| - tolerated_drift)        clipped to [0, 0.5 / lr]

    Under a `budget`, each round also gets the number of steps that minimises a bound on the final loss, given what
    steps and rounds cost. The bound's constants are estimated from the loss and gradient on one batch at both ends of a
    task.

    A client must follow [`proximal-mu`](docs/reference/message-keys.md). Under a budget it must also follow
    `local-steps` and `measure-ends`, which costs two gradients, and under one of seconds, report `compute-seconds`.

    Examples
    --------
    Two nodes move by 1 in opposite directions. Each ends 1 from their mean, so its next mu is 0.1 * (1 - 0.1).

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedADM
    >>> class Walks(NumPyClient):
    ...     def __init__(self, context):
    ...         self.move = [1, -1][context.node_config["partition-id"]]
    ...     def fit(self, arrays, config):
    ...         return [arrays[0] + self.move], 1, {"local-steps": 1, "proximal-mu": config["proximal-mu"]}
    >>> app, model = ClientApp(lambda context: Walks(context).to_client()), ArrayRecord([np.zeros(1)])
    >>> result = simulate(FedADM(client_lr=0.1), app, model, Fleet.scripted([1, 1]), num_rounds=2)
    >>> round(result.train_metrics_clientapp[2]["proximal-mu"], 6)
    0.09

    Parameters
    ----------
    budget
        Seconds for the whole run, a `Resource`, or a list of them. The last round is cut to fit, a task that would
        overspend is given up, and the run then stops. Give `num_rounds` or `max_seconds` as well. Without a budget,
        tasks keep the size that the config gives them.
    concurrency
        How many nodes train in each round. The default is all of them. An absent node keeps its mu.
    mu
        Each node's first mu.
    mu_rate
        How fast mu moves, the paper's alpha. With 0 it stays fixed.
    tolerated_drift
        The distance from the mean above which mu grows, the paper's xi. It depends on the model, and needs tuning.
    phi
        The bound's control parameter: a smaller one gives more steps. It needs tuning too. The paper has 5e-5 for a CNN
        and 0.025 for an SVM.
    rule
        Which bound is minimised. "printed" is the paper's Theorem 1, and "corrected" is explained below.
    max_steps
        The most steps in a round.
    growth
        The first round has one step, and each later one at most this many times as many as the one before.
    smoothing
        The weight of the old value in each running estimate.
    upload_gradients
        Estimate how far the nodes' gradients differ from the gradients themselves, and not from the nodes' changes to
        the model. This doubles the upload.
    client_lr
        The clients' learning rate, which the strategy must know. The default is the config's `lr`.
    best_metric
        A metric of `evaluate_fn`, lower being better, by which to pick the result's `best_arrays`. Without it, the
        nodes' own noisy loss does that under a budget. The result's `arrays` is always the latest model.
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers), in place of the plain mean. This is outside
        the paper's theory.
    weight_by_examples
        With False, all models count alike in the mean. This is outside the theory too.

    Notes
    -----
    In the event log, the notes give each mu, and under a budget, the estimates and the paper's loss dissimilarity B. A
    warning comes once if the clients' rate is too large for the bound to hold.

    Departures from the paper
    -------------------------
    The paper is "FedADM: Adaptive Federated Learning via Dissimilarity Measure" (OpenReview IsHWcsk4Fz). It builds on
    Wang et al., "Adaptive Federated Learning in Resource Constrained Edge Computing Systems" (arXiv 1804.05271). We
    read the paper, its appendix and its reviews, and Wang et al.'s code. We found no code by the paper's authors.

    - The rule for mu, the bound on the drift, the printed rule, and the defaults of `tolerated_drift`, `phi`,
      `max_steps` and `growth` are the paper's.
    - The first mu and its rate are ours. So are the clip, without which mu turns negative, the points between which the
      estimates are taken, and the sampling. We count the two extra gradients as a cost of the round, not of its steps.
    - Theorem 1 disagrees with its own appendix, so the corrected rule solves equation 44 again. It has the mean mu less
      the first in place of that equation's sum of mu over the rounds. With every mu at 0, it is Wang et al.'s rule.
    - Models are averaged by examples once per round, as the paper's prose says and its Algorithm 1 does not.
    - In the paper, B and H govern how often the model is updated. Here B steers nothing, and there is no H.
    - The paper adopts a model only if it lowers the loss. We train on and keep the best aside, as Wang et al.'s code
      does.
    """

    budget: float | Resource | Sequence[Resource] | None = None
    concurrency: int | None = None
    _: KW_ONLY
    mu: float = 0.0
    mu_rate: float = 0.1
    tolerated_drift: float = 0.1
    phi: float = 5e-5
    rule: Rule = "corrected"
    max_steps: int = 100
    growth: int = 10
    smoothing: float = 0.0
    upload_gradients: bool = False
    client_lr: float | None = None
    best_metric: str | None = None

    takes_aggregator = False  # its bound holds for the weighted mean

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("mu", "mu_rate", "tolerated_drift"):
            checks.number(name, getattr(self, name), at_least=0)
        checks.number("phi", self.phi, above=0)
        checks.one_of("rule", self.rule, ["corrected", "printed"])
        checks.whole("max_steps", self.max_steps)
        checks.whole("growth", self.growth)
        checks.number("smoothing", self.smoothing, at_least=0, below=1)
        checks.optional_positive("client_lr", self.client_lr)
        given = self.budget if isinstance(self.budget, Sequence) else [] if self.budget is None else [self.budget]
        self._resources = [entry if isinstance(entry, Resource) else Resource(entry) for entry in given]

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"phi": (5e-5, 2e-4, 1e-3, 5e-3, 0.025, 0.1), "tolerated_drift": (0.01, 0.1), "local_steps": ()}

    def initial_state(self, run: Run) -> FedADMState:
        return FedADMState()

    def open_round(self, run: Run) -> Iterable[Send | Stop]:
        state = self.state
        self._lr(run)  # a missing rate is refused before anyone trains
        if state.rounds_spent:
            state.steps = min([state.steps, *(account.steps_left for account in self._accounts(run))])
            if state.steps < 1:
                return [Stop("budget")]
        nodes = run.draw(run.concurrency)
        state.sampled = len(nodes)
        return [self._task(run, node) for node in nodes]

    def receive(self, run: Run, update: Update) -> None:
        self.state.updates.append(update)

    def close_round(self, run: Run) -> Version | None:
        state = self.state
        updates, state.updates = state.updates, []
        state.rounds_spent += 1
        state.steps_spent += state.steps
        version = state.step(run, self._optimizer)
        if version is None:
            return None
        weights = [name for name in run.model if run.layout.is_weight(name)]
        drifts = {u.node: norm(widen(u.arrays[name]) - version.arrays[name] for name in weights) for u in updates}
        if not all(map(math.isfinite, drifts.values())):  # the step has overflowed: keep the model, and go carefully
            state.steps = 1
            return Version({}, version.receipts)
        for node, drift in drifts.items():
            moved = state.mus.get(node, self.mu) + self.mu_rate * (drift - self.tolerated_drift)
            state.mus[node] = min(max(moved, 0.0), 0.5 / self._lr(run)) if self.mu_rate else moved
        mus = [state.mus[node] for node in drifts]
        note = {"mu": sum(mus) / len(mus)} | (self._choose_steps(run, updates, mus) if self._resources else {})
        return dataclasses.replace(version, note=note)

    def on_evaluation(self, version: int, model: Arrays, metrics: Mapping[str, Any]) -> None:
        if self.best_metric is not None:
            if self.best_metric not in metrics:
                raise SettingError(f"best_metric is {self.best_metric!r}, but evaluate_fn returned {list(metrics)}.")
            self._keep_if_best(metrics[self.best_metric], version, model)

    def best(self) -> tuple[int, Arrays] | None:
        return self.state.best[1:] if self.state.best else None

    def _task(self, run: Run, node: int) -> Send:
        instructions = {keys.PROXIMAL_MU: float(self.state.mus.get(node, self.mu))}
        note = {"mu": instructions[keys.PROXIMAL_MU]}
        if not self._resources:
            return Send(node=node, instructions=instructions, note=note)
        seconds = [resource.budget for resource in self._resources if resource.step_cost is None]
        return Send(
            node=node,
            steps=self.state.steps,
            instructions=instructions
            | {keys.MEASURE_ENDS: 1}
            | ({keys.SEND_GRADIENT: 1} if self.upload_gradients else {}),
            config={keys.EXTRA_STEPS: MEASURING_STEPS},
            reports=[*REPORTS, *([keys.COMPUTE_SECONDS] if seconds else [])],
            time_limit=min(seconds) - run.now if seconds else None,  # this cohort may be slower than the last
            note=note,
        )

    def _choose_steps(self, run: Run, updates: list[Update], mus: list[float]) -> dict[str, float]:
        """Renew the estimates and set the next round's steps. Return what the log should say of them."""
        state, lr = self.state, self._lr(run)
        loss, loss_dissimilarity = dissimilarity(updates)
        if self.best_metric is None:
            self._keep_if_best(loss, run.version, run.model)
        fresh = estimate(updates, lr)
        if state.estimates and len(updates) == 1 < state.sampled:  # one reply shows no divergence
            fresh = dataclasses.replace(fresh, divergence=state.estimates.divergence)
        old = dataclasses.astuple(state.estimates) if state.estimates else None
        state.estimates = Estimates(*smoothed(old, dataclasses.astuple(fresh), self.smoothing))
        step, rest = smoothed(state.seconds, measure_costs(updates), self.smoothing)
        state.seconds = (step, rest)
        if not state.warned and lr * (state.estimates.smoothness + max(mus)) > 1:
            state.warned = True
            log.warning("FedADM's bound assumes lr <= 1 / (beta + mu), which %g is not: trust it less.", lr)
        accounts = self._accounts(run)
        if all(account.steps_left >= 1 for account in accounts):
            bound = Bound(state.estimates, mus, self.mu, lr, self.tolerated_drift, self.phi, accounts, self.rule)
            state.steps = bound.best_steps(min(self.growth * state.steps, self.max_steps))
        return {"loss": loss, "dissimilarity": loss_dissimilarity, **dataclasses.asdict(state.estimates)}

    def _accounts(self, run: Run) -> list[Account]:
        state, accounts = self.state, []
        for resource in self._resources:
            step, rest = resource.step_cost, resource.round_cost
            if step is not None and rest is not None:
                accounts.append(
                    Account(resource.budget, step, rest, step * state.steps_spent + rest * state.rounds_spent)
                )
            else:  # until a round has been timed, only the clock can end the budget
                accounts.append(Account(resource.budget, *(state.seconds or (1e-8, 0.0)), used=run.now))
        return accounts

    def _keep_if_best(self, loss: float, version: int, model: Arrays) -> None:
        if loss < (self.state.best[0] if self.state.best else math.inf):
            self.state.best = (loss, version, model)

    def _lr(self, run: Run) -> float:
        lr = self.client_lr or run.config.get(keys.LEARNING_RATE)
        if lr is None:
            raise SettingError("FedADM needs the clients' learning rate: put 'lr' in train_config, or give client_lr.")
        return checks.number(keys.LEARNING_RATE, lr, above=0)
