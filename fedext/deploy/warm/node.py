"""The node's loop. It holds the connection and each run's Context, and never runs an app's code or imports PyTorch."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict

from fedext.deploy.warm import pipe
from fedext.deploy.warm.connection import Connection
from fedext.deploy.warm.keeper import Keeper, Limits
from fedext.deploy.warm.mail import Mail
from fedext.wire import about, fleet_api, flower
from fedext.wire.flower import log
from fedext.wire.freight import TIME_LIMIT, Incoming, Lost

_FIRST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 60.0, 300.0
_VERSION = metadata.version("fedext")
_REST_SECONDS = 1.0
_LOADING_SECONDS = 300.0  # more for a first task, or a slow device might never get past its imports
_STATES_KEPT = 8  # of runs that are over: a later run of the same series goes on with one
_LAST_WORD_SECONDS = 5.0  # before a message expires, so that the server still takes the error


@dataclass
class _Run:
    keeper: Keeper
    context: Context
    introduces_itself: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    checked_at: float = field(default_factory=time.monotonic)


class _Unfit(Exception):
    """This node will not run that app."""


class WarmNode:
    """`flags` are flower-supernode's."""

    def __init__(self, flags: Any, limits: Limits, keep: Callable[[Any, bytes, Limits], Keeper] = Keeper) -> None:
        self._flags, self._limits, self._keep = flags, limits, keep
        self._connection = Connection(flags)
        self._mail = Mail(self._connection)
        self._runs: dict[int, _Run] = {}
        self._states: dict[int, RecordDict] = {}

    def serve(self) -> None:
        """Run until interrupted, or until the SuperLink turns the node away."""
        try:
            with self._connection.joined():
                log.info("SuperNode ID: %d", self._connection.node.node_id)
                while True:
                    self._turn()
        finally:
            for run in self._runs.values():
                run.keeper.close()

    def _turn(self) -> None:
        for run_id in list(self._runs):
            with suppress(Lost):
                self._check_on(run_id)
        try:
            if incoming := self._mail.next():
                with self._connection.working():
                    self._answer(incoming)
        except Lost as problem:
            log.warning("A message is dropped, as %s.", problem)
            time.sleep(_REST_SECONDS)

    def _answer(self, incoming: Incoming) -> None:
        received, address = time.monotonic(), incoming.shell.metadata
        # This machine's clock may be behind the server's.
        expiry = received + min(address.created_at + address.ttl - time.time(), address.ttl)
        try:
            run = self._runs.get(address.run_id) or self._join(address.run_id, expiry)
            request = self._mail.collect(incoming, expiry)
        except (_Unfit, Lost) as problem:
            code = fleet_api.INVALID_FAB if isinstance(problem, _Unfit) else flower.REPLY_UNAVAILABLE
            log.warning("A message is refused, as %s.", problem)
            refusal = flower.error_reply(incoming.shell, code, f"the node refused the message, as {problem}")
            self._mail.send(refusal, incoming, 0.0, expiry)
            return
        limit = incoming.notes.get(TIME_LIMIT, math.inf) + (0 if run.keeper.is_warm else _LOADING_SECONDS)
        until = min(received + limit, expiry - min(_LAST_WORD_SECONDS, address.ttl / 10))
        started = run.heard_at = run.checked_at = time.monotonic()
        reply = self._handle(run, request, until)
        del request
        if reply.has_content():
            _introduce(run, reply, incoming.is_parcel)
        seconds = time.monotonic() - started
        try:
            self._mail.send(reply, incoming, seconds, expiry)
        finally:
            run.keeper.tend(reply)
        outcome = f"failed: {flower.reason_of(reply)}" if reply.has_error() else "answered"
        log.info("Run %d, %s message, %.2f s: %s", address.run_id, address.message_type, seconds, outcome)

    def _handle(self, run: _Run, request: Message, until: float) -> Message:
        series = run.context.series_id or run.context.run_id
        run.context.state = self._states.get(series, run.context.state)
        reply, run.context = run.keeper.handle(request, run.context, until, partial(self._check_on, run.context.run_id))
        self._states.pop(series, None)
        self._states[series] = run.context.state
        for oldest in list(self._states)[:-_STATES_KEPT]:
            del self._states[oldest]
        return reply

    def _join(self, run_id: int, until: float) -> _Run:
        for other in list(self._runs):  # first, so that two workers share the GPU only if they must
            with suppress(Lost):
                self._check_on(other, at_once=True)
        call, node = self._connection.call, self._connection.node
        run = call("GetRun", fleet_api.run_pb2.GetRunRequest(node=node, run_id=run_id), until).run
        fab = call(
            "GetFab", fleet_api.fab_pb2.GetFabRequest(node=node, hash_str=run.fab_hash, run_id=run_id), until
        ).fab
        if fleet_api.is_agent_run(run):
            raise _Unfit("it is for an AgentApp, which needs flower-supernode")
        if fleet_api.object_id(fab.content) != run.fab_hash:
            raise _Unfit("the app is not the one that its run names")
        if self._flags.trusted_entities and not fleet_api.is_trusted(fab, self._flags.trusted_entities):
            raise _Unfit("the app is not signed by any of the trusted entities")
        run_config = fleet_api.fused_run_config(fab.content, run)
        context = Context(
            run_id, node.node_id, self._flags.node_config, RecordDict(), run_config, series_id=run.series_id
        )
        self._runs[run_id] = _Run(self._keep(run, fab.content, self._limits), context)
        return self._runs[run_id]

    def _check_on(self, run_id: int, at_once: bool = False) -> None:
        """Nobody tells a node that a run is over, so it asks, less and less often. Raise `Lost` if it is."""
        run, now = self._runs[run_id], time.monotonic()
        gap = min(max(run.checked_at - run.heard_at, _FIRST_CHECK_SECONDS), _LONGEST_CHECK_SECONDS)
        if at_once or now >= run.checked_at + gap:
            run.checked_at = now
            if self._connection.is_over(run_id):
                log.info("Run %d is over.", run_id)
                self._runs.pop(run_id).keeper.close()
                raise Lost("its run is over")


def _introduce(run: _Run, reply: Message, is_for_fedext: bool) -> None:
    """Speak for an app that does not name its device itself, as our client does."""
    seen = flower.entries(reply.content).pop(pipe.DEVICE, {})
    run.introduces_itself |= about.RECORD in reply.content
    if is_for_fedext and reply.metadata.message_type == MessageType.TRAIN and not run.introduces_itself:
        partition = about.partition_in(run.context.node_config)
        reply.content[about.RECORD] = ConfigRecord({**seen, "fedext": _VERSION, **partition})
