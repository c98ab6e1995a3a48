"""TimelyFL: rounds with a moving deadline, which fast nodes fill with epochs and slow ones with fewer layers.

Zhang et al., "TimelyFL: Heterogeneity-aware Asynchronous Federated Learning with Adaptive Partial Training" (arXiv
2304.06947).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Literal

from fedext.core import checks, keys, optimizers, ranges
from fedext.core.errors import SettingError
from fedext.core.events import Drop, Send, Task, Timer, Update, Version
from fedext.core.machine import Run
from fedext.core.optimizers import Momentum, ServerOptimizer
from fedext.core.speed import FLOOR_TOLERANCE, Speed
from fedext.strategies.base import EventStrategy
from fedext.strategies.synchronous import RoundState
from fedext.strategies.timelyfl_plan import Estimate, Workload, find_layers, plan_round, trained_layers

_MOMENTUM = Momentum(beta=0.5)
_NO_TRANSFER_SECONDS = 1e-6


@dataclass
class TimelyFLState(RoundState):
    layers: list[list[str]]
    costs: list[float]
    round: int = 0
    empty_rounds: int = 0
    cohort: list[int] = field(default_factory=list)  # sampled, and not yet sent to train
    probing: set[int] = field(default_factory=set)
    estimates: dict[int, Estimate] = field(default_factory=dict)
    epoch_steps: dict[int, int] = field(default_factory=dict)
    shares: dict[int, float] = field(default_factory=dict)  # of the cost, for each node that is training


@dataclass(eq=False)
class TimelyFL(EventStrategy[TimelyFLState]):
    """Works in rounds of a planned length, which fast nodes fill with more epochs and slow ones with fewer layers.

    A round samples n = `concurrency` nodes, and times each with a short task, the probe. It then lasts as long as the
    k-th fastest needs for one epoch, where `participation` gives k. An epoch is the config's `local-steps`, or else one
    pass over a node's data. Slower nodes train only the last layers, and upload only those. Nothing stale is applied.

    A node's delta is the model that it was sent minus the one that it trained. The `server_optimizer` steps each array
    along its own g, over the nodes that trained that array:

        g = (sum of examples * delta) / (sum of examples)

    A client must answer a [`probe`](docs/reference/message-keys.md), follow `local-steps` and `frozen-arrays`, and
    report `compute-seconds`.

    Examples
    --------
    Three nodes need 10, 20 and 40 seconds for an epoch of ten steps. The probe takes 4 seconds, and the round 20. The
    first node does two epochs, and the last trains and uploads half of the model's 1,000 bytes.

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import TimelyFL
    >>> fleet, config = Fleet.scripted([1, 2, 4]), {"local-steps": 10}
    >>> timing = simulate_timing(TimelyFL(participation=2), 1000, fleet, train_config=config, num_rounds=1)
    >>> timing.times, timing.bytes_up
    ([0.0, 24.0], 2500)

    Parameters
    ----------
    concurrency
        n, the nodes sampled for each round. The default is all of them.
    participation
        k, the nodes that train the whole model. An int is a count, and a float a share of n, rounded up. k is at most
        the number that answer the probe.
    estimate
        With "probe", every node is timed in every round. "history" reuses a node's last task, and probes only
        newcomers. That saves an exchange, but cannot see this round's conditions.
    slack
        How far past its planned length a round may run, as a share of it. Later updates are dropped.
    max_epochs
        The most epochs that a node is given, so that a very fast one does not drift far. The default sets no limit.
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers), by default `Momentum(beta=0.5)`. None takes
        the plain mean. The paper runs that, and Adam at a rate of 0.001.
    layers
        The array names of each layer, from input to output. By default, arrays are taken in their order, and grouped by
        what precedes the last dot of their names. Among numbered arrays, each matrix or kernel begins a layer.
    layer_costs
        What each layer costs to train, in any unit. The default is its number of weights. That is a poor guide in a
        convolutional net, so give your own there.
    probe_steps
        The steps in a probe. On a real CPU the first step is slow, so probe with more, or use "history". On a GPU, a
        probe begins with one more step that is not timed.
    probe_timeout
        Seconds after which a node that has not answered its probe sits the round out.
    weight_by_examples
        With False, all updates count alike.

    Notes
    -----
    A node trains the longest run of layers, ending at the output, that fits its time, and always the last layer. If
    that one holds most of the weights, slow nodes miss every round. In the event log, the notes give each task's epochs
    and share of the cost, and the nodes that missed each round.

    The [virtual clock](docs/concepts.md#the-virtual-clock) charges a task by its share of `layer_costs`, and nothing
    for the forward pass through frozen layers. Simulated gains are therefore optimistic for small shares, and for a
    model such as ALBERT, whose blocks share their weights.

    Departures from the paper
    -------------------------
    The paper is Zhang et al., "TimelyFL: Heterogeneity-aware Asynchronous Federated Learning with Adaptive Partial
    Training" (arXiv 2304.06947). We read its abstract and appendix, but not its method section, and found no code by
    its authors.

    - The paper has n and k, k = n / 2, and a time that is linear in the trained share.
    - The probe, the k-th time as the deadline, the epochs and shares, and freezing from the input side are our
      reconstruction.
    - All else is our choice, including the slack, the history, the momentum and the weighting by examples.
    - A Flower task carries its own model, so a probed round downloads it twice, and plans allow for that. A probe times
      the download. The upload is taken to match it until a task has shown their ratio.
    """

    concurrency: int | None = None
    participation: int | float = 0.5
    _: KW_ONLY
    estimate: Literal["probe", "history"] = "probe"
    slack: float = 0.1
    max_epochs: int | None = None
    server_optimizer: ServerOptimizer | None = _MOMENTUM
    layers: Sequence[Sequence[str]] | None = None
    layer_costs: Sequence[float] | None = None
    probe_steps: int = 1
    probe_timeout: float | None = None
    weight_by_examples: bool = True

    takes_aggregator = True

    def __post_init__(self) -> None:
        super().__post_init__()
        most = self.concurrency if isinstance(self.participation, Integral) else 1
        checks.number("participation", self.participation, above=0, at_most=most)
        checks.one_of("estimate", self.estimate, ["probe", "history"])
        checks.number("slack", self.slack, at_least=0)
        checks.optional_whole("max_epochs", self.max_epochs)
        checks.whole("probe_steps", self.probe_steps)
        checks.optional_positive("probe_timeout", self.probe_timeout)
        for cost in self.layer_costs or ():
            checks.number("Each of layer_costs", cost, above=0)
        self._optimizer = optimizers.choose(self.server_optimizer)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"participation": (0.25, 0.5, 0.75), "estimate": ("probe", "history")}

    def initial_state(self, run: Run) -> TimelyFLState:
        layers = [list(layer) for layer in self.layers or find_layers(run.model)]
        if sorted(name for layer in layers for name in layer) != sorted(run.model):
            raise SettingError(f"layers must name each of the model's arrays once: {', '.join(run.model)}.")
        sizes = [sum(run.model[name].size for name in layer if run.layout.is_weight(name)) for layer in layers]
        if self.layer_costs is not None and len(self.layer_costs) != len(layers):
            raise SettingError(f"layer_costs needs one cost for each of the {len(layers)} layers: {layers}.")
        return TimelyFLState(layers, [float(cost) or FLOOR_TOLERANCE for cost in self.layer_costs or sizes])

    def assign(self, run: Run) -> Iterator[Send | Timer]:
        state = self.state
        if state.cohort and not state.probing:
            yield from self._train(run)
        if not (state.cohort or state.awaited) and run.has_quorum(self.min_train_nodes):
            state.cohort = run.draw(run.concurrency)
            state.probing = {n for n in state.cohort if self.estimate == "probe" or n not in state.estimates}
            yield from [self._probe(run, node) for node in sorted(state.probing)] or self._train(run)

    def on_update(self, run: Run, update: Update) -> Version | Drop | None:
        state = self.state
        if update.node in state.probing:
            state.probing.remove(update.node)
            self._learn_from_probe(run, update)
            return None
        self._learn_from_training(run, update)  # from a late one above all
        if update.node not in state.awaited:
            return Drop("it missed its round's deadline")
        state.buffer = state.buffer or self.new_buffer()
        state.buffer.add(update, update.examples if self.weight_by_examples else 1.0)
        return self._stop_awaiting(run, update.node)

    def on_failure(self, run: Run, task: Task) -> Version | None:
        state = self.state
        state.shares.pop(task.node, None)
        if task.node in state.probing:
            state.probing.remove(task.node)
            state.cohort.remove(task.node)
        return self._stop_awaiting(run, task.node) if task.node in state.awaited else None

    def on_timer(self, run: Run, key: int) -> Version | None:
        return self._close(run) if key == self.state.round and self.state.awaited else None

    def _probe(self, run: Run, node: int) -> Send:
        reports = [keys.COMPUTE_SECONDS] + ([] if run.configured_steps() else [keys.EPOCH_STEPS])
        return Send(
            node=node,
            steps=self.probe_steps,
            instructions={keys.PROBE: 1},
            reports=reports,
            returns=[],
            time_limit=self.probe_timeout,
            note={"probe": True},
        )

    def _train(self, run: Run) -> Iterator[Send | Timer]:
        state, target = self.state, self.participation
        nodes, state.cohort = [node for node in state.cohort if node in run.idle], []
        if not nodes:
            return
        if not isinstance(target, Integral):
            # Of n, not of those at hand: busy stragglers would otherwise shorten each round, and so make more.
            target = max(1, math.ceil(target * min(run.concurrency, len(run.online), run.seen) - FLOOR_TOLERANCE))
        seconds, workloads = plan_round({node: state.estimates[node] for node in nodes}, int(target), self.max_epochs)
        state.round += 1
        state.awaited = set(nodes)
        # With no slack, rounding error alone must make nobody late.
        yield Timer(run.now + seconds * (1 + max(self.slack, FLOOR_TOLERANCE)), state.round)
        yield from (self._task(node, workload, seconds) for node, workload in workloads.items())

    def _task(self, node: int, workload: Workload, seconds: float) -> Send:
        state = self.state
        first = len(state.layers) - trained_layers(state.costs, workload.share)
        frozen = [name for layer in state.layers[:first] for name in layer]
        share = state.shares[node] = sum(state.costs[first:]) / sum(state.costs)
        return Send(
            node=node,
            steps=workload.epochs * state.epoch_steps[node],
            allow_fewer_steps=True,
            instructions={keys.FROZEN_ARRAYS: frozen} if frozen else {},
            config={keys.STEP_COST: share, keys.STOP_SECONDS: workload.report - state.estimates[node].download},
            reports=[keys.COMPUTE_SECONDS],
            returns=[name for layer in state.layers[first:] for name in layer],
            note={"epochs": workload.epochs, "share": share, "round_seconds": seconds},
        )

    def _learn_from_probe(self, run: Run, update: Update) -> None:
        state, node, speed = self.state, update.node, Speed.of(update)
        steps = run.configured_steps() or max(1, int(update.metric(keys.EPOCH_STEPS)))
        # A probe uploads nothing. The upload is taken to match the download until a task has shown their ratio.
        upload, before = speed.overhead, state.estimates.get(node)
        if before:
            upload = before.upload * (speed.overhead / before.download if before.download > _NO_TRANSFER_SECONDS else 1)
        state.epoch_steps[node] = steps
        state.estimates[node] = Estimate(steps * speed.seconds_per_step, upload, speed.overhead)

    def _learn_from_training(self, run: Run, update: Update) -> None:
        """Scale what was measured back to one epoch and the whole model."""
        state, node, speed = self.state, update.node, Speed.of(update)
        before = state.estimates[node]
        uploaded = max(1, sum(a.nbytes for a in update.base.values())) / sum(a.nbytes for a in run.model.values())
        download, expected = min(before.download, speed.overhead), before.download + uploaded * before.upload
        if self.estimate == "history" and expected > _NO_TRANSFER_SECONDS:  # no probe has timed this download
            download = speed.overhead * before.download / expected
        epoch = state.epoch_steps[node] * speed.seconds_per_step / state.shares.pop(node)
        state.estimates[node] = Estimate(epoch, max(0.0, speed.overhead - download) / uploaded, download)

    def _stop_awaiting(self, run: Run, node: int) -> Version | None:
        self.state.awaited.remove(node)
        return None if self.state.awaited else self._close(run)

    def _close(self, run: Run) -> Version | None:
        state = self.state
        state.empty_rounds += not state.buffer
        return state.step(run, self._optimizer, missed=sorted(state.awaited), empty_rounds=state.empty_rounds)
