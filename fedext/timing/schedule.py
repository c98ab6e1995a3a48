"""`simulate_timing` drives a strategy's state machine with updates that hold no arrays.

It has a loop of its own because Flower's messages alone cost several times what a whole update may here. The tests
hold it to the times of `simulate`, for every strategy.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fedext.core import checks, keys
from fedext.core.arrays import Arrays, Layout, Tensor
from fedext.core.draws import derive_seed
from fedext.core.errors import RunError, SettingError
from fedext.core.events import Drop, Receipt, Send, Stop, Task, Timer, Update, Version
from fedext.core.machine import Run
from fedext.core.selection import NodeSet
from fedext.fleet import Fleet
from fedext.runtime.pool import MAX_FRUITLESS_EVENTS
from fedext.strategies import EventStrategy, FedADM, Oort, Scaffold
from fedext.timing.agenda import Agenda, Errand, Kind
from fedext.wire import records

_EVENTS_PER_NODE = 10
_LAYERS = 10


@dataclass
class Timing:
    """What `simulate_timing` found.

    Attributes
    ----------
    times
        The simulated time of each version, from version 0 on.
    versions : int
        How many versions were made.
    seconds
        When the run ended.
    updates
        How many updates went into a version.
    contributors
        The nodes that those updates came from.
    lost
        Tasks that failed or were given up.
    dropped
        Updates that the strategy refused.
    total_staleness, max_staleness
        The sum and the largest of the updates' [staleness](docs/concepts.md#staleness).
    mean_staleness : float or None
        Its mean, or None without updates.
    bytes_down, bytes_up
        The traffic to the nodes, and from them.
    server_seconds
        How long the server was busy with messages and versions.
    """

    times: list[float] = field(default_factory=lambda: [0.0], repr=False)
    contributors: set[int] = field(default_factory=set, repr=False)
    seconds: float = 0.0
    updates: int = 0
    lost: int = 0
    dropped: int = 0
    total_staleness: int = 0
    max_staleness: int = 0
    bytes_down: int = 0
    bytes_up: int = 0
    server_seconds: float = 0.0

    @property
    def versions(self) -> int:
        return len(self.times) - 1

    @property
    def mean_staleness(self) -> float | None:
        return self.total_staleness / self.updates if self.updates else None


def simulate_timing(
    strategy: EventStrategy[Any],
    model: ArrayRecord | int,
    fleet: Fleet,
    seed: int = 0,
    *,
    train_config: Mapping[str, Any],
    num_rounds: int | None = None,
    max_seconds: float | None = None,
    timeout: float | None = None,
    examples: int = 1000,
    message_seconds: float = 0.0,
    aggregation_seconds: float = 0.0,
) -> Timing:
    """Run a strategy's scheduling without any training, to learn its times, staleness and traffic.

    This is fast enough for a million devices. With a server that takes no time, the results equal those of `simulate`
    with clients that never raise. They say nothing of accuracy: more updates in the same time need not make a better
    model.

    Parameters
    ----------
    strategy
        One of fedext's. For Flower's FedAvg, give `FedOpt()`.
    model
        The model, or its size in bytes. A size stands for ten equal layers.
    fleet
        The devices. It, `seed`, `num_rounds`, `max_seconds` and `timeout` are as in `simulate`.
    train_config
        It must hold `local-steps`, and `batch-size` if the devices scale with that.
    examples
        How many examples each node has.
    message_seconds
        The server's time for each message that it sends or receives. It does one thing at a time, and the rest queues.
    aggregation_seconds
        The server's time for each version.

    Examples
    --------
    Two devices take 2 and 3 seconds a step, and each round waits for both:

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import FedOpt
    >>> fleet, config = Fleet.scripted([2, 3]), {"local-steps": 10}
    >>> timing = simulate_timing(FedOpt(), 1000, fleet, train_config=config, num_rounds=2)
    >>> timing.times, timing.updates, timing.bytes_up
    ([0.0, 30.0, 60.0], 4, 4000)

    Notes
    -----
    FedADM and Oort are refused, because their schedules follow from what the clients learn. So is a strategy with
    `privacy`, and SCAFFOLD with a size in the place of a model.

    Overrides of `configure_train` and `aggregate_train` are not called, and uploads are not compressed. A metric that a
    task `reports` is 1, unless it is a time or a count of steps.
    """
    if not isinstance(strategy, EventStrategy):
        raise SettingError("Timing alone needs one of fedext's strategies. FedOpt() is FedAvg.")
    if isinstance(strategy, FedADM):
        raise SettingError("FedADM's schedule follows from what the clients learn, so it needs a real simulation.")
    if isinstance(strategy.new_selector(), Oort):
        raise SettingError("Oort's choices follow from what the clients learn, so it needs a real simulation.")
    if strategy.promised_privacy:
        raise SettingError("Timing does not follow who may take part under privacy. Use a real simulation.")
    if isinstance(strategy, Scaffold) and not isinstance(model, ArrayRecord):
        raise SettingError(
            "Scaffold works out a correction for each task, so it needs the model, and not only its size."
        )
    if not isinstance(fleet, Fleet):
        raise SettingError("fleet must be a Fleet, such as Fleet.phones(100).")
    if checks.optional_whole("num_rounds", num_rounds, 0) is None and max_seconds is None:
        raise SettingError("The run has no end: give num_rounds, max_seconds or both.")
    if isinstance(model, ArrayRecord):
        layout = Layout.of(arrays := records.decode(model), strategy.statistics)
    else:
        size = int(checks.number("The model's size in bytes", model, at_least=1, at_most=1e15))
        arrays, layout = _stand_in(size), Layout(frozenset(), frozenset())
    run = Run(
        model=arrays,
        layout=layout,
        rng=Random(derive_seed(checks.whole("seed", seed, at_least=0), "sampling", "train")),
        concurrency_for=strategy.concurrency_for,
        config=keys.with_hyphens(train_config or {}),
        last_version=num_rounds,
        last_time=checks.optional_positive("max_seconds", max_seconds),
        selector=strategy.new_selector(),
    )
    agenda = Agenda(fleet, seed, run.config)
    return _Schedule(strategy, run, agenda, timeout, examples, message_seconds, aggregation_seconds).drive(len(fleet))


def _stand_in(size: int) -> dict[str, Tensor]:
    """Arrays that have a size, and take no memory."""
    sizes = (size // _LAYERS + (layer < size % _LAYERS) for layer in range(_LAYERS))
    return {f"layer{index}.weight": np.broadcast_to(np.uint8(0), (size,)) for index, size in enumerate(sizes)}


class _Schedule:
    def __init__(
        self,
        strategy: EventStrategy[Any],
        run: Run,
        agenda: Agenda,
        timeout: float | None,
        examples: int,
        message_seconds: float,
        aggregation_seconds: float,
    ) -> None:
        self._strategy, self._run, self._agenda = strategy, run, agenda
        self._message_seconds = checks.number("message_seconds", message_seconds, at_least=0)
        self._aggregation_seconds = checks.number("aggregation_seconds", aggregation_seconds, at_least=0)
        self._timeout = checks.optional_positive("timeout", timeout) or math.inf
        self._examples = checks.whole("examples", examples)
        if (steps := run.configured_steps()) is None:
            raise SettingError("Without clients, a task's size must be given: put 'local-steps' into train_config.")
        self._steps = steps
        self._size = sum(array.nbytes for array in run.model.values())
        self._download = self._size + records.bulk_bytes(run.config)
        self._metrics = {strategy.weighted_by_key: examples, keys.TRAIN_LOSS: 1.0}
        self._timing = Timing()
        self._has_left: set[int] = set()  # so that a node that comes back is not counted as new
        self._tasks = 0
        self._free_at, self._until = 0.0, run.last_time or math.inf
        self._has_begun = False

    def drive(self, nodes: int) -> Timing:
        run, timing, end = self._run, self._timing, self._until
        run.online = NodeSet(self._agenda.first_nodes())
        run.idle, run.seen = NodeSet(run.online), len(run.online)
        fruitless, patience = 0, MAX_FRUITLESS_EVENTS + _EVENTS_PER_NODE * nodes
        while run.version != run.last_version and self._dispatch():
            event = self._agenda.next(end)
            if event is None and (self._agenda.is_empty or not self._has_begun):
                raise RunError(f"The run is stuck at version {run.version}, with {len(run.online)} nodes online.")
            if event is None or self._free_at > end:
                run.now = self._free_at = end
                self._publish(self._strategy.on_end(run))
                break
            updates = timing.updates
            self._handle(*event)
            fruitless = 0 if timing.updates > updates else fruitless + 1
            if fruitless > patience:
                raise RunError(f"{fruitless:,} events have passed without a version. Raise any timeout or deadline.")
        timing.seconds = min(run.now, end)
        return timing

    def _dispatch(self) -> bool:
        """Return False if the strategy ends the run."""
        run, strategy = self._run, self._strategy
        if not self._has_begun:
            if len(run.online) < strategy.nodes_needed:
                return True
            strategy.state, self._has_begun = strategy.initial_state(run), True
        sent = []
        for decision in strategy.assign(run) or ():
            if isinstance(decision, Send):
                sent.append(self._send(run.selector.prepare(decision)))
            elif isinstance(decision, Timer):
                self._agenda.add(decision.at, Kind.ALARM, subject=decision.key)
            elif isinstance(decision, Stop):
                return False
        for errand in sent:
            limit = math.inf if errand.send.time_limit is None else errand.send.time_limit
            self._agenda.add(errand.leaves + min(limit, self._timeout), Kind.ALARM, subject=errand)
        return True

    def _send(self, send: Send) -> Errand:
        run = self._run
        if send.node not in run.idle:
            raise RunError(f"Node {send.node} was given a task, but it is busy or offline. Send only to idle nodes.")
        run.idle.discard(send.node)
        run.running += 1
        self._tasks += 1
        download, upload = self._download, self._size
        if send.returns is not None:
            upload = sum(run.model[name].nbytes for name in send.returns)
        if send.config or send.instructions or send.attachments or send.collects:
            model = self._uploaded(send)
            own = checks.python_numbers({**send.config, **send.instructions, keys.COLLECTS: send.collects})
            attached = (array for part in send.attachments.values() for array in part.values())
            download += records.bulk_bytes(own) + sum(array.nbytes for array in attached)
            upload += sum(model[name].nbytes for _, name in keys.collected(own, model).values())
        errand = Errand(Task(self._tasks, send.node, run.version, run.now, send.steps or self._steps), send, upload)
        errand.leaves = self._spend(self._message_seconds)
        self._agenda.start(errand, download)
        self._timing.bytes_down += download
        return errand

    def _uploaded(self, send: Send) -> Arrays:
        model = self._run.model
        return model if send.returns is None else {name: model[name] for name in send.returns}

    def _handle(self, time: float, kind: Kind, node: int, subject: Any) -> None:
        run = self._run
        run.now = self._free_at = max(time, self._free_at)
        if kind is Kind.END:
            self._end(subject)
        elif kind is Kind.LEAVE:
            self._has_left.add(node)
            run.online.discard(node)
            run.idle.discard(node)
        elif kind is Kind.JOIN:
            run.seen += node not in self._has_left
            run.online.add(node)
            if node not in self._agenda.errands:
                run.idle.add(node)
        elif isinstance(subject, Errand):
            subject.is_given_up = True
            self._fail(subject.task)
        else:
            self._publish(self._strategy.on_timer(run, subject))

    def _end(self, errand: Errand) -> None:
        run, task = self._run, errand.task
        if task.node in run.online:
            run.idle.add(task.node)
        if not errand.is_lost:
            self._timing.bytes_up += errand.upload_bytes
            run.now = self._spend(self._message_seconds)
        if errand.is_given_up:
            return
        if errand.is_lost:
            self._fail(task)
            return
        run.running -= 1
        send = errand.send
        metrics: dict[str, Any] = {**self._metrics, keys.LOCAL_STEPS: task.steps}
        metrics[keys.COMPUTE_SECONDS] = errand.compute_seconds
        if send.instructions or send.reports:  # instructions are confirmed, and what only training could tell is 1
            confirmed = {key: len(told) if isinstance(told, list) else told for key, told in send.instructions.items()}
            metrics = dict.fromkeys(send.reports, 1.0) | confirmed | metrics
        base, seconds = self._uploaded(send), run.now - task.sent_at
        collected: dict[str, Arrays] = {name: {} for name in send.collects}
        receipt, staleness = Receipt(task, metrics, "metrics"), run.version - task.version
        update = Update(receipt, {}, base, run.layout, self._examples, staleness, seconds, {}, collected)
        run.selector.observe(run, update)
        if isinstance(decision := self._strategy.on_update(run, update), Drop):
            self._timing.dropped += 1
        else:
            self._publish(decision)

    def _fail(self, task: Task) -> None:
        self._run.running -= 1
        self._timing.lost += 1
        self._publish(self._strategy.on_failure(self._run, task))

    def _publish(self, version: Version | None) -> None:
        if version is None:
            return
        run, timing = self._run, self._timing
        run.now = self._spend(self._aggregation_seconds)
        if run.now > self._until:
            return
        for receipt in version.receipts:
            staleness = run.version - receipt.task.version
            timing.total_staleness += staleness
            timing.max_staleness = max(timing.max_staleness, staleness)
            timing.contributors.add(receipt.task.node)
        timing.updates += len(version.receipts)
        run.version += 1
        timing.times.append(run.now)

    def _spend(self, seconds: float) -> float:
        """Keep the server busy, and return when it is free again."""
        self._timing.server_seconds += max(0.0, min(seconds, self._until - self._free_at))
        self._free_at += seconds
        return self._free_at
