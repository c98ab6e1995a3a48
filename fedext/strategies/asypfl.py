"""AsyPFL: badly connected nodes upload less often, and every node keeps a personal model.

Ma et al., "Asynchronous Personalized Federated Learning with Irregular Clients", ACML 2022 (PMLR 189).
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from statistics import fmean
from typing import Literal

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from fedext.core import checks, keys, optimizers, ranges, stepping
from fedext.core.buffer import Buffer
from fedext.core.errors import SettingError
from fedext.core.events import Drop, Send, Task, Timer, Update, Version
from fedext.core.machine import Run
from fedext.core.optimizers import Moments, ServerOptimizer
from fedext.core.speed import Speed
from fedext.strategies.asypfl_periods import MAX_PERIOD, Rule, choose_periods
from fedext.strategies.base import EventStrategy
from fedext.wire.flower import log

_BASE_STEPS = 20
_SPEED_NEW_WEIGHT = 0.5


@dataclass
class Job:
    """In lockstep, `due` is the round at whose end the job is applied. An early `update` is held until then."""

    period: int
    due: int
    update: Update | None = None


@dataclass
class AsyPFLState:
    jobs: dict[int, Job] = field(default_factory=dict)
    cohort: set[int] = field(default_factory=set)  # those that had a job in this round
    round_is_open: bool = False
    openings: int = 0
    rounds_done: float = 0.0  # free-running, the mean of the periods that the nodes have done
    speeds: dict[int, Speed] = field(default_factory=dict)
    steps_per_second: dict[int, float] = field(default_factory=dict)
    examples: dict[int, float] = field(default_factory=dict)
    moments: Moments = field(default_factory=Moments)


@dataclass(eq=False)
class AsyPFL(EventStrategy[AsyPFLState]):
    """Lets badly connected nodes upload less often, and has every node keep a personal model.

    The two parts are independent. First, each node has a **period**, and does a job of period * `base_steps` steps
    between two uploads. Its delta is the model that it was sent minus the one that it trained. With p its share of all
    the examples, and w the shared model:

        w = w - sum of p * delta        over the nodes that upload now, not renormalised

    Second, a node trains its **personal model** v beside each step of its copy x of w, on the same batch. v is tied to
    x by lambda = `personal_lambda`, most firmly in the weights that matter most, where the Fisher information f is
    high. The rate nu is the client's times `personal_lr_scale`:

        v = (v - nu * gradient(v) + nu * lambda * f * x) / (1 + nu * lambda * f)

    v never changes w, and it doubles the work of a step. A client must follow `local-steps` and the [instructions for a
    personal model](docs/reference/message-keys.md), and report `compute-seconds`. With `fraction_evaluate=1`, nodes
    report `personal-accuracy` on their own test data.

    Examples
    --------
    One link is eight times as slow as the other, so after the first round its node has a period of 2. In five rounds,
    the nodes upload five times and three times.

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.fleet import Device
    >>> from fedext.strategies import AsyPFL
    >>> fleet = Fleet([Device(1, latency=1), Device(1, latency=8)])
    >>> simulate_timing(AsyPFL(), 1000, fleet, train_config={"local-steps": 10}, num_rounds=5).updates
    8

    Parameters
    ----------
    base_steps
        The steps in one period, the paper's E. The default is the config's `local-steps`, or else 20.
    concurrency
        How many nodes hold a job at once. The default is all of them. With fewer, p is taken over those that hold one.
    mode
        In "lockstep", a [version](docs/concepts.md#versions) is a round of `base_steps` steps. It waits only for the
        jobs that are due in it, and may be empty. With `num_rounds`, jobs are shortened so that all are due by the last
        round. In "free", each update is applied as it arrives.
    period_rule
        How measured times become periods. A node's q is its seconds per exchange over (its seconds per step * p).
        "cube_root" takes the nearest whole number to the cube root of q over the least q. "linear" takes that ratio
        itself, rounded down. A node's first job, which measures it, has a period of 1.
    max_period
        The longest period that the rule gives. The rule only compares nodes with one another, so set this to 1 where no
        link is slow.
    periods
        Fixed periods by node id, as a list or a mapping. They take the place of the rule for those nodes. Outside
        `simulate`, ids are random, so a list will not do.
    timings
        Fixed (seconds per step, seconds per exchange) by node id, in place of measurements.
    decay
        In round r, the rates of both models are divided by 1 + decay * r.
    personal_lambda
        How firmly v is tied to the shared model. With 0 it is trained locally, and with None there is no personal
        model.
    personal_lr_scale
        The rate of v, as a multiple of the shared model's. v takes plain gradient steps, whatever the optimiser.
    fisher_examples
        How many examples f is estimated from in each job. It is their mean squared gradient, scaled to a mean of 1.
        With 0, f is 1.
    balance
        For "free" mode, which favours fast nodes. It scales each update by the slowest node's pace over its own.
    round_timeout
        For "lockstep" mode: seconds after which a round goes on without a job that is due. That job joins a later
        round, unless it is more than twice `max_period` rounds late.
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers), in place of the plain step. This is outside
        the paper's theory.

    Departures from the paper
    -------------------------
    The paper is Ma et al., "Asynchronous Personalized Federated Learning with Irregular Clients", ACML 2022 (PMLR 189).
    We read it and its supplement, and found no code by its authors.

    - The server's rule, the personal objective, the decay and the linear rule are the paper's. We read that rule's
      brackets as rounding down.
    - The paper gives no settings, so every default is ours. So are the two modes, the estimate of f and the handling of
      faults. A node that has yet to reply counts as one of average size.
    - The step for v is implicit. It has the paper's fixed points, and no lambda can make it diverge.
    - Algorithm 1 is linear in q, while Theorem 4 takes its cube root, as our default does. The default periods are
      still not the theorem's: they leave out its Z_k, give the cheapest node 1, and stop at `max_period`.
    """

    base_steps: int | None = None
    concurrency: int | None = None
    _: KW_ONLY
    mode: Literal["lockstep", "free"] = "lockstep"
    period_rule: Rule = "cube_root"
    max_period: int = MAX_PERIOD
    periods: Sequence[int] | Mapping[int, int] | None = None
    timings: Mapping[int, tuple[float, float]] | None = None
    decay: float = 0.0
    personal_lambda: float | None = 0.1
    personal_lr_scale: float = 1.0
    fisher_examples: int = 64
    balance: bool = False
    round_timeout: float | None = None
    server_optimizer: ServerOptimizer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.optional_whole("base_steps", self.base_steps)
        checks.one_of("mode", self.mode, ["lockstep", "free"])
        checks.one_of("period_rule", self.period_rule, ["cube_root", "linear"])
        checks.whole("max_period", self.max_period)
        checks.number("decay", self.decay, at_least=0)
        checks.number("personal_lambda", self.personal_lambda or 0, at_least=0)
        checks.number("personal_lr_scale", self.personal_lr_scale, above=0)
        checks.whole("fisher_examples", self.fisher_examples, at_least=0)
        checks.optional_positive("round_timeout", self.round_timeout)
        if self.balance and self.mode == "lockstep":
            raise SettingError("balance needs mode='free': in lockstep, fast nodes do no more steps than slow ones.")
        if self.round_timeout is not None and self.mode == "free":
            raise SettingError("round_timeout needs mode='lockstep': with mode='free', no round waits for a node.")
        given = self.periods.items() if isinstance(self.periods, Mapping) else enumerate(self.periods or ())
        self._periods = {node: checks.whole("Each of periods", period) for node, period in given}
        self._timings = {
            node: Speed(*(checks.number("Each of timings", seconds, at_least=0) for seconds in pair))
            for node, pair in (self.timings or {}).items()
        }
        self._optimizer = optimizers.choose(self.server_optimizer)

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"personal_lambda": (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)}

    def initial_state(self, run: Run) -> AsyPFLState:
        for name, given in (("periods", self._periods), ("timings", self._timings)):
            if given and not any(node in run.online for node in given):
                log.warning("%s names no node that is online. Outside simulate, give a mapping by real node id.", name)
        return AsyPFLState()

    def assign(self, run: Run) -> Iterator[Send | Timer]:
        state = self.state
        if state.round_is_open:
            return
        holders = [node for node, job in state.jobs.items() if job.update is None or node in run.online]
        yield from self._start_jobs(run, run.draw(run.concurrency - len(holders), excluding=state.jobs))
        state.cohort = set(state.jobs)
        if self.mode == "lockstep" and any(job.due >= run.version or job.update for job in state.jobs.values()):
            state.round_is_open = True
            state.openings += 1
            if not self._awaited(run):
                yield Timer(run.now, state.openings)
            elif self.round_timeout is not None:
                yield Timer(run.now + self.round_timeout, state.openings)

    def on_update(self, run: Run, update: Update) -> Version | Drop | None:
        state, node, job = self.state, update.node, self.state.jobs[update.node]
        state.examples[node] = update.examples
        if node in self._timings or update.compute_seconds:  # a node with a fixed period need not time itself
            state.speeds[node] = self._timings.get(node) or Speed.of(update).after(
                state.speeds.get(node), _SPEED_NEW_WEIGHT
            )
        state.steps_per_second[node] = update.steps / max(update.seconds, 1e-9)
        if self.mode == "free":
            state.rounds_done += job.period / len(state.cohort)
            return self._apply(run, [update])
        if run.version - job.due > 2 * self.max_period:
            del state.jobs[node]
            return Drop(f"it was {run.version - job.due} rounds overdue")
        job.update = update
        return self._close_if_complete(run)

    def on_failure(self, run: Run, task: Task) -> Version | None:
        del self.state.jobs[task.node]
        return self._close_if_complete(run)

    def on_timer(self, run: Run, key: int) -> Version | None:
        return self._close(run) if self.state.round_is_open and key == self.state.openings else None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.personal_lambda is not None:
            config[keys.EVALUATE_PERSONAL] = 1
        return super().configure_evaluate(server_round, arrays, config, grid)

    def _start_jobs(self, run: Run, nodes: list[int]) -> Iterator[Send]:
        if not nodes:
            return
        state, lockstep = self.state, self.mode == "lockstep"
        timed = {node: state.speeds[node] for node in (*state.jobs, *nodes) if node in state.speeds}
        chosen = choose_periods(timed, state.examples, self.period_rule, self.max_period)
        for node in nodes:
            period = self._periods.get(node) or chosen.get(node, 1)
            if lockstep and run.last_version is not None:  # so that all are due by the last round
                period = min(period, run.last_version - run.version)
            state.jobs[node] = Job(period, due=run.version + period - 1)
            yield self._task(run, node, period, run.version if lockstep else state.rounds_done)

    def _task(self, run: Run, node: int, period: int, round_index: float) -> Send:
        instructions: dict[str, float] = {keys.LR_SCALE: 1 / (1 + self.decay * round_index)} if self.decay else {}
        costs = {}
        if self.personal_lambda is not None:
            instructions |= {
                keys.PERSONAL_LAMBDA: float(self.personal_lambda),
                keys.PERSONAL_LR_SCALE: float(self.personal_lr_scale),
                keys.FISHER_EXAMPLES: self.fisher_examples,
            }
            fisher = min(self.fisher_examples, self.state.examples.get(node, self.fisher_examples))
            costs = {keys.STEP_COST: 2, keys.EXTRA_EXAMPLES: fisher}
        return Send(
            node=node,
            steps=period * (self.base_steps or run.configured_steps() or _BASE_STEPS),
            instructions=instructions,
            config=costs,
            reports=[] if node in self._timings or node in self._periods else [keys.COMPUTE_SECONDS],
            note={"period": period},
        )

    def _awaited(self, run: Run) -> bool:
        return any(job.due == run.version and job.update is None for job in self.state.jobs.values())

    def _close_if_complete(self, run: Run) -> Version | None:
        return self._close(run) if self.state.round_is_open and not self._awaited(run) else None

    def _close(self, run: Run) -> Version | None:
        jobs = self.state.jobs.values()
        self.state.round_is_open = False
        due = [job.update for job in jobs if job.update and job.due <= run.version]
        # With nothing to apply, the round still passes if a later job needs it to. Otherwise it is held again.
        return self._apply(run, due) if due or any(job.due > run.version for job in jobs) else None

    def _apply(self, run: Run, updates: list[Update]) -> Version:
        state, buffer = self.state, Buffer()
        live = [n for n in sorted(state.cohort) if n in state.jobs or (n in run.online and n in state.examples)]
        sizes = [state.examples[node] for node in live if node in state.examples]
        total = fmean(sizes) * len(live) if updates else 0  # those yet to reply are taken to be of average size
        for update in updates:
            del state.jobs[update.node]
            pace = 1.0
            if self.balance:
                paces = state.steps_per_second
                pace = min(paces[node] for node in live if node in paces) / paces[update.node]
            buffer.add(update, update.examples / total, pace)
        return Version(stepping.along_sum(buffer, run.model, self._optimizer, state.moments), buffer.receipts)
