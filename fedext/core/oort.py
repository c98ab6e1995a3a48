"""Oort: prefers the nodes whose data the model fits worst, unless they are slow.

Lai et al., "Oort: Efficient Federated Learning via Guided Participant Selection", OSDI 2021 (arXiv 2010.06081).
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from fedext.core import checks, keys
from fedext.core.errors import RunError
from fedext.core.events import Send, Update
from fedext.core.machine import Run
from fedext.core.ranges import Ranges
from fedext.core.selection import NodeSet, Selector

_CAP_PERCENTILE, _LOW_SHARE, _RECENCY, _CUT_OFF = 98, 0.999, 0.1, 0.7
_PACE_ROUNDS, _PACE_STEP, _FLAT, _SHARP = 20, 5, 0.1, 5.0


@dataclass
class OortState:
    percentile: float
    records: dict[int, tuple[float, int, float]] = field(default_factory=dict)  # U, L and d
    period: int = 0
    utility: float = 0.0  # collected in this period of rounds
    utility_before: float | None = None


@dataclass(frozen=True)
class Oort(Selector):
    """A `selector` that prefers the nodes whose data the model fits worst, unless they are slow.

    Some places go to nodes that have not been tried. The others go by a score. In round R, for a node whose last task,
    in round L, took d seconds, the utility U and the score are:

        U = the examples trained on * sqrt(the mean of their squared losses)
        score = (min(U, cap) - low) / (the largest U - low) + sqrt(0.1 * ln(R) / L)
        if d > T:   score *= (T / d)^alpha

    cap is the 98th percentile of the candidates' U, and low is 0.999 times the least. T is a `percentile` of the nodes'
    durations. Nodes are drawn in proportion to their scores, among those with at least 0.7 of the best score that a
    plain ranking would leave out.

    fedext's clients report U as [`utility`](docs/reference/message-keys.md). Any other client must report `train-loss`,
    and its examples times that stand in.

    Examples
    --------
    Each of three nodes is tried once, which takes 102 seconds. The slow one then gets none of the other seven rounds.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord
    >>> from flwr.client import ClientApp, NumPyClient
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedOpt, Oort
    >>> class Reports(NumPyClient):
    ...     def fit(self, arrays, config):
    ...         return arrays, 1, {"local-steps": 1, "train-loss": 1.0}
    >>> app, model = ClientApp(lambda context: Reports().to_client()), ArrayRecord([np.zeros(1)])
    >>> strategy = FedOpt(concurrency=1, selector=Oort(min_exploration=1))
    >>> simulate(strategy, app, model, Fleet.scripted([1, 1, 100]), num_rounds=10).seconds
    109.0

    Parameters
    ----------
    percentile
        The percentile that gives the first T. Every 20 rounds, the utility collected is compared with that of the 20
        before. The percentile rises by 5 if it has changed by a tenth or less, and falls by 5, to no less than 5, if it
        has grown sixfold.
    alpha
        How hard a node is penalised for taking longer than T.
    exploration
        The share of the places that go to untried nodes at first.
    exploration_decay
        The factor by which that share shrinks in each round.
    min_exploration
        The least that the share may be.

    Departures from the paper
    -------------------------
    The paper is Lai et al., "Oort: Efficient Federated Learning via Guided Participant Selection", OSDI 2021 (arXiv
    2010.06081). We read its abstract. The rules and the defaults follow its authors' code.

    - A round is a [version](docs/concepts.md#versions), so that any strategy can use it.
    - Untried nodes are drawn uniformly, whereas the authors favour those that they know to be large and fast.
    - A single free place goes to an untried node with the probability that is otherwise their share.
    - No node is blacklisted.
    """

    percentile: float = 10.0
    alpha: float = 2.0
    exploration: float = 0.9
    exploration_decay: float = 0.95
    min_exploration: float = 0.2

    def __post_init__(self) -> None:
        checks.number("percentile", self.percentile, above=0, at_most=100)
        checks.number("alpha", self.alpha, at_least=0)
        for name in ("exploration", "exploration_decay", "min_exploration"):
            checks.number(name, getattr(self, name), at_least=0, at_most=1)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> Ranges:
        return {"percentile": (5.0, 10.0, 20.0, 30.0, 50.0, 70.0)}

    def initial_state(self) -> OortState:
        return OortState(self.percentile)

    def prepare(self, send: Send) -> Send:
        return replace(send, config={**send.config, keys.MEASURE_UTILITY: 1})

    def observe(self, run: Run, update: Update) -> None:
        if not update.arrays:  # a probe
            return
        state: OortState = run.selection
        if run.version // _PACE_ROUNDS > state.period:
            _pace(state, run.version // _PACE_ROUNDS)
        state.records[update.node] = (utility := _utility(update), run.version + 1, update.seconds)
        state.utility += utility

    def select(self, run: Run, count: int, excluding: Collection[int]) -> list[int]:
        state: OortState = run.selection
        idle = sorted(node for node in run.idle if node not in excluding)
        tried, untried = [n for n in idle if n in state.records], [n for n in idle if n not in state.records]
        share = max(self.min_exploration, self.exploration * self.exploration_decay**run.version)
        places = math.floor(count * (1 - share)) if count > 1 else int(run.rng.random() >= share)
        chosen = self._exploit(run, tried, min(len(tried), max(places, count - len(untried))))
        return sorted(chosen + NodeSet(untried).sample(count - len(chosen), run.rng))

    def scores(self, state: OortState, nodes: list[int], round_number: int) -> list[float]:
        utility, last_round, seconds = np.array([state.records[node] for node in nodes]).T
        durations = sorted(record[-1] for record in state.records.values())
        limit = durations[min(int(len(durations) * state.percentile / 100), len(durations) - 1)]
        cap, low = np.sort(utility)[len(nodes) * _CAP_PERCENTILE // 100], _LOW_SHARE * utility.min()
        score = (np.minimum(utility, cap) - low) / (utility.max() - low or 1)
        score += np.sqrt(_RECENCY * math.log(round_number) / last_round)
        return [s * (limit / d) ** self.alpha if d > limit else s for s, d in zip(score, seconds, strict=True)]

    def _exploit(self, run: Run, nodes: list[int], count: int) -> list[int]:
        if count in (0, len(nodes)):
            return nodes[:count]
        scores = self.scores(run.selection, nodes, run.version + 1)
        least = _CUT_OFF * sorted(scores, reverse=True)[count]
        # The first to finish a race at these speeds are a draw in proportion to them, without replacement.
        times = {n: run.rng.expovariate(s) if s else math.inf for n, s in zip(nodes, scores, strict=True) if s >= least}
        return sorted(times, key=times.__getitem__)[:count]


def _pace(state: OortState, period: int) -> None:
    if before := state.utility_before:
        change = abs(state.utility - before) / before
        step = _PACE_STEP if change <= _FLAT else -_PACE_STEP if change >= _SHARP else 0
        state.percentile = min(100, max(min(_PACE_STEP, state.percentile), state.percentile + step))
    state.period, state.utility_before, state.utility = period, state.utility, 0.0


def _utility(update: Update) -> float:
    metrics = update.receipt.metrics
    loss = metrics.get(keys.TRAIN_LOSS, metrics.get("train_loss"))
    utility = metrics.get(keys.UTILITY, update.examples * loss if isinstance(loss, int | float) else None)
    if not isinstance(utility, int | float):
        raise RunError(
            f"Oort needs the metric {keys.UTILITY!r} or {keys.TRAIN_LOSS!r}, and node {update.node} has neither."
        )
    return abs(utility) if math.isfinite(utility) else 0.0
