"""The loop that drives every fedext strategy, on any clock.

Each turn it calls `configure_train`, sends what that returns, waits for one event and hands it to
`aggregate_train`. Those two hooks come back here, to `plan` and `react`, which consult the state machine. The
detour is what lets a user's subclass override them as it would Flower's.

Invariants: a node holds at most one task; a task ends exactly once; no strategy sees an unchecked reply.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from random import Random
from typing import Any, TypeAlias, get_args

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedext.core import keys
from fedext.core.arrays import Layout
from fedext.core.draws import derive_seed
from fedext.core.errors import RunError
from fedext.core.events import Drop, Send, Stop, Task, Timer, Version
from fedext.core.machine import Run
from fedext.core.stored import Resumable
from fedext.runtime import exchange, orders
from fedext.runtime.alarms import Alarm, Alarms, Retry, TimeLimit, Unsent
from fedext.runtime.app_folder import explaining_resume
from fedext.runtime.clock import ClockedGrid, Joined, Replied, is_real
from fedext.runtime.exchange import BadReply, Flight
from fedext.runtime.federated_evaluation import FederatedEvaluation
from fedext.runtime.ledger import Fault, Ledger, Link, fault_of
from fedext.runtime.pool import Backoff, Pool
from fedext.runtime.progress import Progress
from fedext.runtime.result import TimedResult
from fedext.runtime.settings import RunSettings, Steered
from fedext.runtime.warden import Warden
from fedext.store.checkpoint import Checkpoints
from fedext.wire import flower, legacy, packing, records

Reaction: TypeAlias = Callable[[Sequence[Message]], Version | None]

_TIME_TOLERANCE = 1e-3
_TICK_SECONDS = 0.5
_SAVED_OF_RUN = ("now", "version", "running", "seen", "online", "idle", "rng", "selection")


class Loop(Resumable):
    _saved = (
        *("_ledger", "_pool", "_backoff", "_alarms", "_warden", "evaluation"),
        *("_config", "_next_config", "_flights", "_given_up", "_has_dispatched"),
    )

    def __init__(self, strategy: Steered[Any], grid: Grid, clock: ClockedGrid, settings: RunSettings) -> None:
        self._strategy, self._grid, self._clock, self._settings = strategy, grid, clock, settings
        self._config = self._next_config = records.detach_record(settings.train_config or ConfigRecord())
        model = records.decode(settings.initial_arrays)
        self.run = Run(
            model=model,
            layout=Layout.of(model, strategy.statistics),
            rng=self._generator("train"),
            concurrency_for=strategy.concurrency_for,
            config=ChainMap(self._config, dict(clock.run_config)),
            last_version=settings.num_rounds,
            last_time=settings.max_seconds,
            selector=strategy.new_selector(),
            is_repeatable=not is_real(clock),
        )
        self._progress = Progress(strategy, clock, settings)
        self._ledger = Ledger(self._progress)
        self._pool = Pool(self.run, clock, self._progress, settings)
        self._warden = Warden(strategy.promised_privacy, self.run, self._pool, settings)
        self._alarms, self._unpacker = Alarms(), packing.Unpacker(settings.compression)
        self._backoff = Backoff(self.run, self._pool, self._alarms, self._progress, is_real=is_real(clock))
        rng = self._generator("evaluate")
        self.evaluation = FederatedEvaluation(strategy, grid, clock, self._progress, settings, rng)
        self._planned: dict[int, Send] = {}
        self._flights: dict[str, Flight] = {}
        self._given_up: dict[str, Task] = {}
        self._reaction: Reaction | None = None
        self._version: Version | None = None
        self._stop_reason = ""
        self._has_dispatched = False
        self._checkpoints = None
        if folder := self._progress.folder:
            of_seams = type(self.run.selection), type(strategy.new_buffer())
            classes = (Flight, TimedResult, *get_args(Alarm), *clock.saved_classes, *of_seams)
            first, gap = settings.initial_arrays, settings.checkpoint_seconds
            self._checkpoints = Checkpoints(folder, self, classes, strategy, first, gap)

    def drive(self) -> TimedResult:
        # On real nodes no result hangs on the timeout, and it may prove too short.
        free = [*self._settings.marked("free"), *["timeout"] * is_real(self._clock)]
        may_change_rates = is_real(self._clock) and orders.may_change_rates()
        with ExitStack() as stack:
            with explaining_resume(self._settings, is_real(self._clock)):
                checkpoints = self._checkpoints if self._settings.resume else None
                is_resumed = checkpoints and checkpoints.load(free, may_change_rates)
                progress = stack.enter_context(self._progress)
            if is_resumed:
                self._resume()
            else:
                self._begin()
            self._warden.warn_if_swamped(self._strategy)
            try:
                self._train()
            except orders.StopOrdered:
                self._save()
                raise
            # What follows is done only because the run ends here, so a longer one must not inherit it.
            self._save()
            if self._stop_reason == "max_seconds":
                self._tell(lambda _: self._strategy.on_end(self.run), [])
                self._is_over()
            self._ledger.finish()
            self.evaluation.finish(self._pool.patience, len(self._flights) + len(self._given_up))
            progress.finish(self._stop_reason)
            self._pool.warn_if_few_contributed()
        return progress.result

    def plan(self, server_round: int, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        """Ask the machine what to send now."""
        self.run.config = ChainMap(config, dict(self._clock.run_config))
        messages = []
        for decision in self._strategy.assign(self.run) or ():
            match decision:
                case Send():
                    self._reserve(send := self.run.selector.prepare(decision).settled())
                    messages.append(exchange.make_request(send, server_round, arrays, config, self._strategy))
                case Timer(at) if at >= self.run.now:
                    self._alarms.set(at, decision)
                case Stop(reason):
                    self._stop_reason = reason
                case _:
                    raise RunError(
                        f"assign gave {decision!r} at time {self.run.now:g}. It may give Send(node=...), Stop(reason) "
                        "and Timer(at=...) for a time that has not passed."
                    )
        return messages

    def react(self, replies: Sequence[Message], spend: bool = False) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Tell the machine of the current event. `spend` then empties the replies, to make room for a version."""
        reaction, self._reaction = self._reaction, None
        if reaction is None:
            raise RunError("An override of aggregate_train may call super().aggregate_train only once.")
        if (version := reaction(replies)) is None:
            return None, None
        if not isinstance(version, Version):
            raise RunError(f"A strategy must answer an event with a Version or None, not {type(version).__name__}.")
        for reply in replies if spend else ():
            if reply.has_content():
                reply.content = records.content_of({})
        self._version = Version({}, version.receipts, version.note)  # its arrays must not outlive their encoding
        arrays = exchange.make_model(version, self.run, self._progress.result.arrays)
        return arrays, exchange.make_metrics(version, self._strategy)

    def snapshot(self) -> dict[str, Any]:
        own = {name: getattr(self.run, name) for name in _SAVED_OF_RUN}
        own["recorder"] = self._progress.snapshot()
        return super().snapshot() | own | {"clock": self._clock.snapshot(), "last_config": dict(self.run.config)}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._clock.restore(saved["clock"])
        self._progress.restore(saved["recorder"])
        super().restore(saved)
        vars(self.run).update({name: saved[name] for name in _SAVED_OF_RUN if name in saved})
        self.run.model, self.run.config = records.decode(self._progress.result.arrays), saved["last_config"]

    def _save(self) -> None:
        if self._checkpoints:
            self._checkpoints.save(self.run.version, self._progress.now, self._progress.result.arrays)

    def _begin(self) -> None:
        self._pool.assemble(self._strategy.nodes_needed)
        self.run.now = self._progress.now
        self._strategy.state = self._strategy.initial_state(self.run)
        self._strategy.summary()
        self._progress.evaluate()

    def _resume(self) -> None:
        """A resume restores the model, the server's optimiser, buffers, speed estimates, timers and the sampling of
        nodes.

        **A simulation** goes on as if it had never stopped. Its time, its tasks in flight and each node's
        `context.state` are restored, so the log and the model equal those of an unbroken run.

        **On real nodes**, time stands still while the server is down. Tasks in flight are sent again with the model
        that they began from, and fail if their node is gone. Paused nodes are tried at once. The log gets a
        `resume` event. Its lines after the checkpoint move to `undone.jsonl`, and their work is done again.
        `context.state` stays on the node, which loses it with the Flower run unless the app has the mod
        [`DurableState`](docs/reference/clients.md).

        There are three exceptions. AsyPFL in lockstep shortens its periods to end at `num_rounds`, so a run that is
        extended from there differs from an unbroken one. FedADM's budget is an argument, so it cannot be extended. And
        around another Grid, a `VirtualGrid` resumes only on the same node ids, and that runtime keeps the clients'
        state.
        """
        self._strategy.summary()
        flower.log.info("Resuming at version %d, after %.6g s.", self.run.version, self._progress.now)
        if is_real(self._clock):  # a simulation goes on as if it had never stopped
            self._progress.log("resume", version=self.run.version, tasks=[f.task.id for f in self._flights.values()])
            self._ledger.streak.forgive()  # whatever ended the run may have been mended
            if self._backoff.forgive_all():
                self._has_dispatched = False
            if self._checkpoints and self._checkpoints.changed_rates:
                self._change_rates(self._checkpoints.changed_rates)
            if self.run.version == self._settings.num_rounds:
                flower.log.warning("That is the last, so nothing is trained. Raise num_rounds, or use another folder.")

    def _change_rates(self, changes: Mapping[str, tuple[Any, Any]]) -> None:
        """The strategy has its new rates already, but the checkpoint has brought back the old config."""
        self._progress.log("rates", version=self.run.version, changes=changes)
        for name, (before, now) in changes.items():
            flower.log.warning("From version %d on, %s is %s. It was %s.", self.run.version, name, now, before)
            if (key := name.removeprefix("train_config.")) != name:
                for config in (self._config, self._next_config):
                    if now is None:
                        config.pop(key, None)
                    else:
                        config[key] = now
                self.run.config = {**self.run.config, **self._config}

    def _train(self) -> None:
        while not self._is_over():
            if not self._has_dispatched:
                self._dispatch()
            if not self._stop_reason:
                if self._checkpoints and self._checkpoints.is_due:
                    self._save()
                self._handle_next_event()
                self._progress.collect_evaluations()

    def _is_over(self) -> bool:
        if self._progress.target_met:
            self._stop_reason = "target"
        elif self.run.version == self._settings.num_rounds:
            self._stop_reason = "num_rounds"
        return bool(self._stop_reason)

    def _dispatch(self) -> None:
        run = self.run
        run.now = self._progress.now
        # Every call starts from the config as the version began, so a decay applies once per version.
        self._next_config = records.detach_record(self._config)
        arrays = self._progress.result.arrays
        requests = list(self._strategy.configure_train(run.version + 1, arrays, self._next_config, self._grid))
        packed = [
            packing.pack_request(request, self._settings.compression, run.layout.statistics) for request in requests
        ]
        flights = list(map(self._open, requests, packed))
        for message_id, flight in zip(self._clock.push_messages(packed), flights, strict=True):
            self._flights[message_id] = flight
            self._set_time_limit(message_id, flight)
        for node, send in self._planned.items():  # those that a subclass took out
            run.running -= 1
            self._pool.set_aside(node)
            self._alarms.set(run.now, Unsent(Task(-1, node, run.version, run.now, send.steps)))
        self._planned.clear()
        if self._warden.is_exhausted(self._strategy.min_train_nodes):
            self._stop_reason = "privacy"
        self._has_dispatched = not self._stop_reason
        if self._has_dispatched and self._backoff.retry_if_awaited():
            self._dispatch()

    def _reserve(self, send: Send) -> None:
        self._pool.occupy(send.node)
        self.run.running += 1
        self._planned[send.node] = send

    def _open(self, request: Message, packed: Message) -> Flight:
        node = request.metadata.dst_node_id
        if node not in self._planned:  # a subclass added it
            self._reserve(Send(node=node))
        send = self._planned.pop(node)
        return Flight.of(self._ledger.open(packed, self.run.version, send.note), send, request, self._strategy)

    def _set_time_limit(self, message_id: str, flight: Flight) -> None:
        limits = {Fault.DEADLINE: flight.send.time_limit, Fault.TIMEOUT: self._settings.timeout}
        if given := [(seconds, fault) for fault, seconds in limits.items() if seconds is not None]:
            seconds, fault = min(given)
            self._alarms.set(flight.task.sent_at + seconds, TimeLimit(message_id, fault, seconds), name=message_id)

    def _handle_next_event(self) -> None:
        end = self._settings.max_seconds or math.inf
        # In real time, an evaluation may finish or a checkpoint fall due while no node is heard from.
        tick = self._progress.now + _TICK_SECONDS if is_real(self._clock) else math.inf
        while True:
            alarm = self._alarms.next_time
            if self._flights or self._given_up or self._alarms:
                event = self._clock.wait(self._progress.to_grid_time(min(alarm, end, tick)))
                if event is None and tick < min(alarm, end):
                    return
            elif self._pool.all_are_empty:
                flower.log.warning("No node has any examples, so there is nothing to train on.")
                self._stop_reason = "no_examples"
                return
            else:
                event = self._pool.wait_for_work(self._ledger.last_failure)
            if not (isinstance(event, Replied) and self.evaluation.take(event.message)):
                break
        self.run.now = self._progress.now
        if event is None and not (alarm <= end and self._alarms):
            self._stop_reason = "max_seconds"
            return
        self._has_dispatched = False
        if isinstance(event, Replied):
            # `react` may empty this copy, which frees the arrays unless the Grid has kept its own.
            event = Replied(event.time, flower.shallow_copy(event.message), event.queued)
            self._receive(event.message, event.time - self._progress.to_grid_time(0), event.queued)
        elif event is not None:
            self._pool.update(event)
            if isinstance(event, Joined) and is_real(self._clock):
                self._backoff.forgive(event.node)
        else:
            self._ring(self._alarms.pop())

    def _ring(self, alarm: Alarm) -> None:
        match alarm:
            case Timer(key=key):
                self._tell(lambda _: self._strategy.on_timer(self.run, key), [])
            case Unsent(task):
                self._tell(lambda _: self._strategy.on_failure(self.run, task), [])
            case TimeLimit():
                self._give_up(alarm)
            case Retry(node):
                self._backoff.retry(node)

    def _receive(self, reply: Message, arrived: float, queued: float) -> None:
        message_id, link = reply.metadata.reply_to_message_id, records.take_transfers(reply)
        if flight := self._flights.pop(message_id, None):
            self._alarms.cancel(message_id)
            self.run.running -= 1
            self._pool.release(flight.task.node)
            self._ledger.take_introduction(flight.task.node, reply)
            size = records.size_of(reply)
            self._unpacker.unpack(reply, flight.request)
            self._tell(partial(self._settle, flight, arrived, queued, size, link), [reply])
        elif task := self._given_up.pop(message_id, None):
            self._pool.release(task.node)
            self._ledger.take_introduction(task.node, reply)
            self._ledger.late(task, reply, link, queued=queued)

    def _give_up(self, limit: TimeLimit) -> None:
        """Free the slot, but not the node: Flower cannot cancel a task."""
        message_id, fault, seconds = limit.message_id, limit.fault, limit.seconds
        due = self._flights[message_id].task.sent_at + seconds + self._clock.queued_seconds(message_id)
        if due > self.run.now + _TIME_TOLERANCE:  # it waited for its node's evaluation, or was sent again
            self._alarms.set(due, limit, name=message_id)
            return
        detail = f"no reply within the {fault} of {seconds:g} s"
        flight = self._flights.pop(message_id)
        self._given_up[message_id] = flight.task
        self.run.running -= 1
        reply = flower.error_reply(flight.request, flower.REPLY_UNAVAILABLE, detail)
        self._tell(lambda _: self._fail(flight.task, fault, detail), [reply])

    def _settle(
        self, flight: Flight, arrived: float, queued: float, size: int, link: Link, replies: Sequence[Message]
    ) -> Version | None:
        if not replies:
            return self._fail(flight.task, Fault.WITHHELD, "aggregate_train did not pass the reply to super()", size)
        reply = replies[0]
        if reply.has_error():
            if keys.ATTACHMENTS in flight.request.content and legacy.is_from_numpy_client(reply):
                raise RunError("A NumPyClient takes one list of arrays, so it cannot get this strategy's attachments.")
            return self._fail(flight.task, fault_of(reply), flower.reason_of(reply), size)
        try:
            update = exchange.read_update(flight, reply.content, arrived - queued, self.run, self._strategy)
        except BadReply as problem:
            detail = f"its reply was rejected, as {problem}"
            return self._fail(flight.task, Fault.REJECTED, detail, size, problem.ends_in)
        if update is None:
            self._ledger.arrive(flight.task, reply, size, link, has_examples=False)
            self._ledger.drop(flight.task, "its node has no examples")
            self._pool.rest_empty(flight.task.node)
            return self._strategy.on_failure(self.run, flight.task)
        update, excess_norm = update.clipped(limit) if (limit := self._strategy.max_update_norm) else (update, 0.0)
        remarks = {"queued": queued, "clipped_from": excess_norm}
        self._ledger.arrive(flight.task, reply, size, link, bool(update.arrays), True, **remarks)
        if update.arrays:  # a node that cannot train may still answer probes
            self._backoff.succeeded(update.node)
        self._pool.has_examples(update.node)
        self.run.selector.observe(self.run, update)
        decision = self._strategy.on_update(self.run, update)
        if isinstance(decision, Drop):
            self._ledger.drop(flight.task, decision.reason)
            return None
        self._warden.charge(update.node)
        return decision

    def _fail(
        self, task: Task, fault: Fault, detail: str, size: int = 0, ends_in: type[RunError] = RunError
    ) -> Version | None:
        self._ledger.fail(task, fault, detail, size, ends_in)
        if fault in (Fault.ERROR, Fault.REJECTED):
            self._backoff.failed(task.node, self.run.now - task.sent_at)
        return self._strategy.on_failure(self.run, task)

    def _tell(self, reaction: Reaction, replies: list[Message]) -> None:
        self._reaction, self._version = reaction, None
        arrays, metrics = self._strategy.aggregate_train(self.run.version + 1, replies)
        if self._reaction is not None:  # a subclass returned without calling super()
            arrays, metrics = self.react([])
        self._publish(arrays, metrics)

    def _publish(self, arrays: ArrayRecord | None, metrics: MetricRecord | None) -> None:
        version, self._version = self._version or Version({}, ()), None
        tasks = [receipt.task for receipt in version.receipts]
        if arrays is None:
            for task in tasks:
                self._ledger.drop(task, "aggregate_train returned no arrays")
            return
        self.run.version += 1
        self.run.model = records.decode(arrays)
        self._config = self._next_config
        self._pool.restore_set_aside()
        epsilon = self._warden.epsilon
        # What was spent must be on the disk before anyone sees the model. A simulation would make the same one again.
        save = self._save if epsilon is not None and is_real(self._clock) else None
        self._progress.add_version(self.run.version, arrays, metrics, tasks, version.note, epsilon, save)
        self._progress.evaluate()
        self.evaluation.offer(self.run.concurrency)

    def _generator(self, purpose: str) -> Random:
        return Random(None if self._clock.seed is None else derive_seed(self._clock.seed, "sampling", purpose))
