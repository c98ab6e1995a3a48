"""One of Flower's own strategies runs unchanged, through its own `start`, with the virtual clock as its Grid.

`simulate` seeds its sampling, writes its rounds to the event log, and stops it at `max_seconds` or at the `target`,
with its metrics kept. `timeout` is then the deadline of a round, and a wait for nodes passes in simulated time.

Its replies are not checked, so Flower's FedAvg averages a NaN in. It cannot resume either, because its state is in its
own loop. fedext's `FedOpt()` is FedAvg with checks and checkpoints.
"""

# The strategy's hooks are observed for the length of the run, and its Grid keeps the event log.

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedext.core.draws import derive_seed
from fedext.core.errors import RunError, SettingError
from fedext.core.events import Task
from fedext.fleet import Fleet
from fedext.grids.jobs import Host, is_training
from fedext.grids.seeding import seeded
from fedext.grids.virtual import VirtualGrid
from fedext.runtime.clock import GridEvent, Joined, Left, Replied
from fedext.runtime.federated_evaluation import metrics_by_node
from fedext.runtime.ledger import Fault, Ledger, fault_of
from fedext.runtime.pool import MAX_FRUITLESS_EVENTS
from fedext.runtime.progress import Progress
from fedext.runtime.result import TimedResult
from fedext.runtime.settings import RunSettings
from fedext.wire import flower, packing, records

_ENDLESS_ROUNDS = 10**9


class _Finished(BaseException):
    """Unwinds the strategy's own loop, past any `except Exception` in it."""


class _TooFewToEvaluate(BaseException):
    pass


class RoundsGrid(VirtualGrid):
    def __init__(self, host: Host, fleet: Fleet, seed: int, strategy: Strategy, settings: RunSettings) -> None:
        super().__init__(host, fleet, seed)
        self._strategy, self._settings = strategy, settings
        self._needed = _nodes_needed(strategy)
        if self._needed > len(fleet):
            raise SettingError(
                f"Too few nodes: {type(strategy).__name__} needs {self._needed}, and the fleet has {len(fleet)}. "
                "Lower its min_available_nodes, min_train_nodes and min_evaluate_nodes, or add devices."
            )
        self._progress = Progress(strategy, self, settings)
        self._ledger = Ledger(self._progress)
        self._open: dict[str, Task] = {}
        self._given_up: dict[str, Task] = {}
        self._packed: dict[str, Message] = {}
        self._unpacker = packing.Unpacker(settings.compression)
        self._arrived: list[Task] = []
        self._last_round_ended = -math.inf
        self._fruitless_events = 0
        self._warned = self._is_ending = False
        self._unevaluated: tuple[int, ArrayRecord, ConfigRecord] | None = None

    def drive(self) -> TimedResult:
        settings, reason = self._settings, "num_rounds"
        with self._progress as progress, self._observing(), flower.waiting_for_nodes(self._wait_for_nodes):
            progress.log("start", nodes=self.get_node_ids())
            try:
                own = self._strategy.start(
                    grid=self,
                    initial_arrays=records.detach_record(settings.initial_arrays),
                    num_rounds=_ENDLESS_ROUNDS if settings.num_rounds is None else settings.num_rounds,
                    timeout=settings.timeout or math.inf,
                    train_config=records.detach_record(settings.train_config or ConfigRecord()),
                    evaluate_config=records.detach_record(settings.evaluate_config or ConfigRecord()),
                    evaluate_fn=self._evaluate if settings.evaluate_fn else None,
                )
                progress.result.arrays = own.arrays or progress.result.arrays
            except _Finished as finished:
                (reason,) = finished.args
            if self._unevaluated:
                self._is_ending = True
                version, requests = self._unevaluated[0], self._strategy.configure_evaluate(*self._unevaluated, self)
                self._strategy.aggregate_evaluate(version, self.send_and_receive(requests, timeout=0))
            self._ledger.finish()
            progress.finish(reason)
        return progress.result

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        method = self._settings.compression
        packed = [packing.pack_request(message, method if is_training(message) else None) for message in messages]
        ids = super().push_messages(packed)
        for message_id, message, travelling in zip(ids, messages, packed, strict=True):
            flower.set_message_id(message, message_id)
            if is_training(message):
                self._open[message_id] = self._ledger.open(travelling, self._progress.version)
                if travelling is not message:  # the strategy may change its own before the reply comes
                    self._packed[message_id] = flower.copy_message(message, records.detach(message.content))
                self._fruitless_events = 0
        return ids

    def wait(self, until: float = math.inf) -> GridEvent | None:
        end = self._settings.max_seconds or math.inf
        event = super().wait(min(until, end))
        if event is None and until > end:
            raise _Finished("max_seconds")
        if isinstance(event, Joined | Left):
            self._progress.log("join" if isinstance(event, Joined) else "leave", node=event.node)
        elif isinstance(event, Replied):
            self._record_reply(event.message)
        return event

    def _record_reply(self, reply: Message) -> None:
        message_id = reply.metadata.reply_to_message_id
        if task := self._given_up.pop(message_id, None):
            self._ledger.late(task, reply, {})
        elif (task := self._open.pop(message_id, None)) and reply.has_error():
            self._ledger.fail(task, fault_of(reply), flower.reason_of(reply))
        elif task:
            self._ledger.arrive(task, reply, records.size_of(reply), {})
            self._arrived.append(task)
        if request := self._packed.pop(message_id, None):
            self._unpacker.unpack(reply, request)

    def _give_up(self, message_id: str, timeout: float) -> bool:
        withdrawn = super()._give_up(message_id, timeout)
        task = self._open.pop(message_id)
        self._packed.pop(message_id, None)
        if not withdrawn:
            self._given_up[message_id] = task
        self._ledger.fail(task, Fault.TIMEOUT, f"no reply within the timeout of {timeout:g} s")
        return withdrawn

    def _wait_for_nodes(self) -> None:
        self._fruitless_events += 1
        if self.exhausted or self._fruitless_events > MAX_FRUITLESS_EVENTS + len(self.fleet):
            raise RunError(
                f"Too few nodes: {self._needed} needed, {len(self.get_node_ids())} online, and no more will be. "
                "Lower the strategy's min_available_nodes and min_train_nodes."
            )
        self._receive_next(math.inf)

    def _evaluate(self, server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if server_round != self._progress.version:  # a `start` of one's own may not call aggregate_train
            self._progress.skip_version(server_round)
        self._progress.result.arrays = arrays
        self._progress.evaluate()
        if self._progress.target_met:
            raise _Finished("target")
        return self._progress.result.evaluate_metrics_serverapp.get(server_round)

    @contextmanager
    def _observing(self) -> Iterator[None]:
        strategy = self._strategy
        own_aggregate_train = strategy.aggregate_train
        own_configure_evaluate = strategy.configure_evaluate
        own_aggregate_evaluate = strategy.aggregate_evaluate

        def aggregate_train(server_round: int, replies: Iterable[Message]) -> Any:
            arrays, metrics = own_aggregate_train(server_round, replies)
            self._end_round(server_round, arrays, metrics)
            return arrays, metrics

        def configure_evaluate(server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid) -> Any:
            is_due = self._is_ending or self._progress.may_evaluate_on_nodes
            self._unevaluated = None if is_due else (server_round, arrays, config)
            if not is_due:
                return []
            # Evaluation may neither use up training's random draws nor let time pass.
            own_draws = seeded(derive_seed(self.seed, "sample evaluation", server_round))
            with own_draws, flower.waiting_for_nodes(_skip_evaluation), suppress(_TooFewToEvaluate):
                return list(own_configure_evaluate(server_round, arrays, config, grid))
            return []

        def aggregate_evaluate(server_round: int, replies: Iterable[Message]) -> Any:
            replies = list(replies)
            if (failed := [reply for reply in replies if reply.has_error()]) and not self._warned:
                self._warned = True
                flower.log.warning("Evaluations that fail are left out. The first: %s", flower.reason_of(failed[0]))
            metrics = own_aggregate_evaluate(server_round, replies)
            self._progress.add_federated_evaluation(server_round, metrics, metrics_by_node(replies))
            return metrics

        hooks: list[Any] = [aggregate_train, configure_evaluate, aggregate_evaluate]
        with patch.multiple(strategy, **{hook.__name__: hook for hook in hooks}):
            yield

    def _end_round(self, server_round: int, arrays: ArrayRecord | None, metrics: MetricRecord | None) -> None:
        if self._settings.num_rounds is None and self.now == self._last_round_ended:
            raise RunError("Rounds that train no node take no time, so max_seconds never comes: give num_rounds.")
        self._last_round_ended = self.now
        tasks, self._arrived = self._arrived, []
        if arrays is not None:
            self._progress.add_version(server_round, arrays, metrics, tasks)
            return
        self._progress.skip_version(server_round)
        for task in tasks:
            self._ledger.drop(task, "aggregate_train returned no arrays")


def _skip_evaluation() -> None:
    raise _TooFewToEvaluate


def _nodes_needed(strategy: Strategy) -> int:
    names = ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes")
    wrapped = getattr(strategy, "strategy", None)
    own: int = max(getattr(strategy, name, 1) for name in names)
    return max(own, _nodes_needed(wrapped)) if isinstance(wrapped, Strategy) else own
