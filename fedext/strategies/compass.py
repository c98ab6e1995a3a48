"""FedCompass: hand out step counts so that nodes finish together, in groups that wait for no other.

Li et al., "FedCompass: Efficient Cross-Silo Federated Learning on Heterogeneous Client Devices Using a Computing
Power-Aware Scheduler", ICLR 2024 (arXiv 2309.14675).
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from statistics import fmean
from typing import Literal

from fedext.core import checks, optimizers, ranges, staleness, stepping
from fedext.core.buffer import Buffer
from fedext.core.errors import SettingError
from fedext.core.events import Send, Task, Timer, Update, Version
from fedext.core.machine import Run
from fedext.core.optimizers import Moments, ServerOptimizer
from fedext.core.speed import Speed
from fedext.core.staleness import StalenessWeight
from fedext.core.stored import EDITION
from fedext.strategies.base import EventStrategy

_FULL_RATE, _RATE_PER_NODE = 1.8, 0.1
_MAX_STEPS, _PAPERS_RATIO = 100, 5
_RATIO_BELOW_LOCAL_STEPS = 2  # a fifth of a task that was sized for FedAvg teaches too little for an update
_ROUNDING = 1e-12  # with a factor of 1, rounding error alone must make nobody late


@dataclass
class Group:
    id: int
    expected: float
    latest: float
    awaited: set[int] = field(default_factory=set)
    arrived: list[Update] = field(default_factory=list)


@dataclass
class CompassState:
    min_steps: int
    max_steps: int
    speeds: dict[int, Speed] = field(default_factory=dict)
    last_arrival: dict[int, float] = field(default_factory=dict)
    examples: dict[int, float] = field(default_factory=dict)
    groups: dict[int, Group] = field(default_factory=dict)  # the open ones
    group_of: dict[int, int] = field(default_factory=dict)  # for each running node past its warm-up
    groups_made: int = 0
    late: list[Update] = field(default_factory=list)
    moments: Moments = field(default_factory=Moments)


@dataclass(eq=False)
class FedCompass(EventStrategy[CompassState]):
    """Learns each node's speed, and hands out step counts so that groups of nodes finish together.

    A node joins the open group that lets it do the most steps between `min_steps` and `max_steps`. Failing that, it
    opens a new group. This is timed to end when another group's fastest node would end its next full task, so that the
    two can merge. A group is applied once it is complete or its latest time has come, and waits for no other. An update
    that misses its group joins the next one that is applied.

    A node's delta is the model that it was sent minus the one that it trained. With s the `staleness_weight` of its
    [staleness](docs/concepts.md#staleness), and w the model:

        w = w - server_lr * sum of p * s(staleness) * delta,   p = 1 / N

    N is the number of nodes seen so far, or the concurrency if that is less. So a small group makes a small step.

    A client must do exactly [`local-steps`](docs/reference/message-keys.md). If it also reports `compute-seconds`,
    plans allow for each task's fixed overhead, such as transfers and a SuperNode's start-up. Without that, raise
    `min_steps` where the overhead is large.

    Examples
    --------
    Two nodes need 1 and 2 seconds for a step, and warm up with two steps. The fast one then opens a group with ten
    steps, and the slow one joins it with four. After that they do ten and five.

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import FedCompass
    >>> strategy, fleet = FedCompass(min_steps=2, max_steps=10), Fleet.scripted([1, 2])
    >>> simulate_timing(strategy, 1000, fleet, train_config={"local-steps": 10}, num_rounds=4).times
    [0.0, 2.0, 4.0, 12.0, 22.0]

    Parameters
    ----------
    min_steps
        The fewest steps in a task. The default is `max_steps` over `step_ratio`. Speeds that are further apart than
        `max_steps / min_steps` cannot share a group.
    max_steps
        The most steps in a task. The default is the config's `local-steps`, or else 100.
    warmup_steps
        The steps of a node's first task, which measures its speed and is applied alone. The default is `min_steps`. A
        node that fails warms up again.
    latest_time_factor
        A group closes after this many times its expected duration.
    speed_new_weight
        The weight of the newest measurement in the estimate of a node's speed.
    anchor
        Which time of an open group a new one is planned from: "expected" as in the paper, or "latest" as in APPFL.
    server_lr
        The rate of the server's step. The default is 1 for one node and 0.1 more for each further one, up to 1.8, which
        would overshoot with few nodes. APPFL's example has 0.9.
    staleness_weight
        A [staleness weight](docs/algorithms/fedbuff.md#staleness-weights), by default `Polynomial(0.5)`.
    concurrency
        How many nodes train, or wait for their group, at once. The default is all of them. A free place goes to a
        random idle node.
    weight_by_examples
        Multiply p by a node's examples over the mean of the nodes'.
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers), with its own rate, in place of the plain
        step.
    flush
        At `max_seconds`, apply the updates that are still held.
    step_ratio
        Give this or `min_steps`. The default is 2 where `max_steps` is taken from the config, and otherwise the paper's
        5. With 5, more speeds fit one group, but [with few nodes the model ends less
        accurate](docs/results.md#with-no-argument).

    Notes
    -----
    In the event log, a task's note gives its group, and that group's expected and latest times.

    Departures from the paper
    -------------------------
    The paper is Li et al., "FedCompass: Efficient Cross-Silo Federated Learning on Heterogeneous Client Devices Using a
    Computing Power-Aware Scheduler", ICLR 2024 (arXiv 2309.14675). We read its abstract and Figure 1. The rules follow
    its authors' code, APPFL 1.12.0.

    - Where the two differ, we follow the paper: the warm-up has `min_steps`, and groups are planned from expected
      times.
    - The default rate and ratio, the overhead, the concurrency, and the handling of joins and failures are ours. So is
      a tolerance of 1e-9 in rounding steps down.
    - A late update is never lost, whereas APPFL overwrites it with that node's next.
    """

    min_steps: int | None = None
    max_steps: int | None = None
    warmup_steps: int | None = None
    latest_time_factor: float = 1.5
    speed_new_weight: float = 0.9
    anchor: Literal["expected", "latest"] = "expected"
    server_lr: float | None = None
    staleness_weight: StalenessWeight = staleness.INVERSE_SQRT
    _: KW_ONLY
    concurrency: int | None = None
    weight_by_examples: bool = False
    server_optimizer: ServerOptimizer | None = None
    flush: bool = False
    step_ratio: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.optional_whole("min_steps", self.min_steps)
        checks.optional_whole("max_steps", self.max_steps, at_least=self.min_steps or 1)
        checks.optional_whole("warmup_steps", self.warmup_steps)
        checks.number("latest_time_factor", self.latest_time_factor, at_least=1)
        checks.number("speed_new_weight", self.speed_new_weight, above=0, at_most=1)
        checks.one_of("anchor", self.anchor, ["expected", "latest"])
        staleness.checked(self.staleness_weight)
        if self.step_ratio is not None:
            checks.number("step_ratio", self.step_ratio, at_least=1)
            if self.min_steps:
                raise SettingError("step_ratio and min_steps both say how short a task may be: give one.")
        elif not (self.min_steps or self.max_steps):
            self.defaults_edition = EDITION
        self._optimizer = optimizers.choose(self.server_optimizer, 1.0 if self.server_lr is None else self.server_lr)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"server_lr": ranges.rates(0.7, 5), "step_ratio": (2, 3, 5, 10)}

    def initial_state(self, run: Run) -> CompassState:
        most = self.max_steps or run.configured_steps() or _MAX_STEPS
        if self.min_steps and self.min_steps > most:
            raise SettingError(f"min_steps is {self.min_steps}, above the default max_steps of {most}: give max_steps.")
        usual = _RATIO_BELOW_LOCAL_STEPS if self.defaults_edition and run.configured_steps() else _PAPERS_RATIO
        return CompassState(self.min_steps or max(1, int(most / (self.step_ratio or usual))), most)

    def assign(self, run: Run) -> Iterator[Send | Timer]:
        state = self.state
        waiting = {u.node for group in state.groups.values() for u in group.arrived if u.node in run.online}
        nodes = run.draw(run.free_slots - len(waiting), excluding=waiting)
        known = [node for node in nodes if node in state.speeds]
        for node in sorted(known, key=lambda n: (state.speeds[n].seconds_for(state.max_steps), state.last_arrival[n])):
            speed = state.speeds[node]
            group, steps = self._join(speed, run.now) or self._create(speed, run.now)
            if created := group.id not in state.groups:
                state.groups[group.id] = group
                yield Timer(group.latest, group.id)
            group.awaited.add(node)
            state.group_of[node] = group.id
            plan = {"group": group.id, "created": created, "expected": group.expected, "latest": group.latest}
            yield Send(node=node, steps=steps, note=plan | {"seconds_per_step": speed.seconds_per_step})
        for node in nodes:
            if node not in state.speeds:
                yield Send(node=node, steps=self.warmup_steps or state.min_steps)

    def on_update(self, run: Run, update: Update) -> Version | None:
        state, node = self.state, update.node
        state.speeds[node] = Speed.of(update).after(state.speeds.get(node), self.speed_new_weight)
        state.last_arrival[node], state.examples[node] = run.now, update.examples
        if node not in state.group_of:
            return self._apply(run, [update], "first", None)
        if (group := state.groups.get(state.group_of.pop(node))) is None:
            state.late.append(update)
            return None
        group.arrived.append(update)
        return self._stop_awaiting(run, group, node)

    def on_failure(self, run: Run, task: Task) -> Version | None:
        self.state.speeds.pop(task.node, None)  # it comes back through a new warm-up
        group = self.state.groups.get(self.state.group_of.pop(task.node, -1))
        return self._stop_awaiting(run, group, task.node) if group else None

    def on_timer(self, run: Run, key: int) -> Version | None:
        return self._close(run, self.state.groups[key], "deadline") if key in self.state.groups else None

    def on_end(self, run: Run) -> Version | None:
        held = [update for group in self.state.groups.values() for update in group.arrived] + self.state.late
        return self._apply(run, held, "flush", None) if self.flush and held else None

    def _join(self, speed: Speed, now: float) -> tuple[Group, int] | None:
        state = self.state
        fits = [(speed.steps_within(group.expected - now), group.id) for group in state.groups.values()]
        best = max((fit for fit in fits if state.min_steps <= fit[0] <= state.max_steps), default=None)
        return (state.groups[best[1]], best[0]) if best else None

    def _create(self, speed: Speed, now: float) -> tuple[Group, int]:
        state, fits = self.state, []
        for group in state.groups.values():
            if now < group.latest:
                members = [*group.awaited, *(update.node for update in group.arrived)]
                next_task = min(state.speeds[member].seconds_for(state.max_steps) for member in members)
                anchor = group.expected if self.anchor == "expected" else group.latest
                fits.append(speed.steps_within(anchor + next_task - now))
        steps = max(state.min_steps, max((q for q in fits if 0 <= q <= state.max_steps), default=state.max_steps))
        seconds = speed.seconds_for(steps)
        latest = max(now + seconds * self.latest_time_factor, (now + seconds) * (1 + _ROUNDING))
        state.groups_made += 1
        return Group(state.groups_made - 1, now + seconds, latest), steps

    def _stop_awaiting(self, run: Run, group: Group, node: int) -> Version | None:
        group.awaited.remove(node)
        return None if group.awaited else self._close(run, group, "complete")

    def _close(self, run: Run, group: Group, trigger: str) -> Version | None:
        del self.state.groups[group.id]
        if not group.arrived:
            return None
        late, self.state.late = self.state.late, []
        return self._apply(run, group.arrived + late, trigger, group.id)

    def _apply(self, run: Run, updates: list[Update], trigger: str, group: int | None) -> Version:
        nodes = min(run.seen, run.concurrency_for(run.seen))
        is_default = self.server_lr is None and self.server_optimizer is None
        rate = min(_FULL_RATE, 1 + _RATE_PER_NODE * (nodes - 1)) if is_default else 1.0
        # Nodes that have yet to reply are taken to be of average size.
        usual = fmean(self.state.examples.values()) if self.weight_by_examples else 0.0
        buffer = Buffer()
        for update in updates:
            discount = staleness.discount(self.staleness_weight, run.version - update.task.version)
            buffer.add(update, (update.examples / usual if usual else 1.0) / nodes, rate * discount)
        stepped = stepping.along_sum(buffer, run.model, self._optimizer, self.state.moments)
        return Version(stepped, buffer.receipts, {"trigger": trigger, "group": group})
