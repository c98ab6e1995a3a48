"""Runs a ClientApp in this process, and keeps the nodes' state."""

import copy
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedext.grids.faults import spoil
from fedext.grids.jobs import Host, Job, Outcome, OwnClient, Stacker, StackMember, inside_simulate
from fedext.grids.seeding import seeded
from fedext.wire import flower, legacy, records
from fedext.wire.flower import FlowerRun
from fedext.wire.packing import Unpacked

NodeConfig: TypeAlias = Mapping[str, Any] | Callable[[int], Mapping[str, Any]]

MAX_BYTES_AHEAD = 256 * 2**20  # of replies that are made before they are needed
_MAX_TASKS_AHEAD = 1024


class InProcessHost(Host):
    """Trains a task only when its reply is needed. If the app can stack, all that wait then train with it.

    Which tasks share a stack follows from the schedule alone. `lanes` threads take a stack each, and change no bit.
    """

    _saved = ("_states", "_uncommitted", "_done")

    def __init__(self, app: ClientApp, run_config: Mapping[str, Any], node_config: NodeConfig, lanes: int = 1) -> None:
        self._app = app
        self._stacker = app.stacker() if isinstance(app, OwnClient) else None
        is_parallel = lanes > 1 and self._stacker is not None and self._stacker.gains_from_threads
        self._lanes = ThreadPoolExecutor(lanes, "fedext-stack") if is_parallel else None
        self._run = flower.local_run(dict(run_config))
        self._node_config = node_config
        self._size, self._has_warned = 0, False
        self._states: dict[int, RecordDict] = {}
        self._nodes: dict[str, int] = {}  # of every request that is not settled
        self._waiting: dict[str, Job] = {}
        self._stackable: dict[str, StackMember] = {}
        self._done: dict[str, Outcome] = {}
        self._uncommitted: dict[str, tuple[int, RecordDict]] = {}

    @property
    def run(self) -> FlowerRun:
        return self._run

    def node_ids(self, count: int) -> list[int]:
        self._size = count
        return list(range(count))

    def submit(self, request: Message, seed: int) -> None:
        message_id, node = request.metadata.message_id, request.metadata.dst_node_id
        self._nodes[message_id] = node
        if message_id in self._done:  # before the checkpoint that this run resumes
            return
        own = self._node_config(node) if callable(self._node_config) else self._node_config
        context = Context(
            run_id=self._run.run_id,
            node_id=node,
            node_config={"num-partitions": self._size, **own, "partition-id": node},
            state=self._states.get(node) or records.content_of({}),
            run_config=dict(self._run.override_config),
        )
        job = Job(request, context, seed)
        if self._stacker and (member := self._stacker.admit(job)):
            self._stackable[message_id] = member
        else:
            self._waiting[message_id] = job

    def fetch(self, message_id: str) -> Message:
        if message_id in self._stackable:
            self._train_stacks_with(message_id)
        outcome = self._done.pop(message_id, None) or self._complete(message_id)
        if outcome.state is not None:
            self._uncommitted[message_id] = (self._nodes[message_id], outcome.state)
        return outcome.reply

    def settle(self, message_id: str, keep_state: bool) -> None:
        for held in (self._nodes, self._waiting, self._stackable, self._done):
            held.pop(message_id, None)
        if (written := self._uncommitted.pop(message_id, None)) and keep_state:
            node, state = written
            if state:
                self._states[node] = state
            else:
                self._states.pop(node, None)

    def close(self) -> None:
        if self._lanes:
            self._lanes.shutdown(cancel_futures=True)

    def _complete(self, message_id: str) -> Outcome:
        return execute(self._app, self._waiting.pop(message_id))

    def _train_stacks_with(self, needed: str) -> None:
        size = records.payload_bytes(self._stackable[needed].job.request.content)
        room = min(MAX_BYTES_AHEAD // max(size, 1) - len(self._done), _MAX_TASKS_AHEAD)
        by_kind: dict[Hashable, list[StackMember]] = {}
        for message_id in dict.fromkeys([needed, *islice(self._stackable, max(0, room - 1))]):
            member = self._stackable.pop(message_id)
            by_kind.setdefault(member.kind, []).append(member)
        stacks = [stack for members in by_kind.values() for stack in _evenly(members)]
        for members, outcomes in zip(stacks, self._execute_stacks(stacks), strict=True):
            for member, outcome in zip(members, outcomes or self._one_by_one(members), strict=True):
                self._done[member.job.request.metadata.message_id] = outcome

    def _one_by_one(self, members: Sequence[StackMember]) -> list[Outcome]:
        outcomes = [execute(self._app, member.job) for member in members]
        if not self._has_warned and all(outcome.reply.has_content() for outcome in outcomes):
            self._has_warned = True
            flower.log.warning("A stack failed where its tasks alone did not. Results are right, but come slowly.")
        return outcomes

    def _execute_stacks(self, stacks: Sequence[Sequence[StackMember]]) -> list[list[Outcome] | None]:
        assert self._stacker is not None
        apply = self._lanes.map if self._lanes and len(stacks) > 1 else map
        return list(apply(partial(execute_stack, self._stacker), stacks))


def _evenly(members: list[StackMember]) -> list[list[StackMember]]:
    """Several stacks are made an even number, since cores come in pairs."""
    count = -(-len(members) // members[0].stack_size)
    count = min(len(members), count + (count > 1 and count % 2))
    return [members[start::count] for start in range(count)]


def execute(app: ClientApp, job: Job) -> Outcome:
    """Run a job, and do for any app what `compression_mod` does on a real node."""
    unpacked = Unpacked.of(job.request)
    return _as_sent(_in_its_layout(app, replace(job, request=unpacked.request) if unpacked else job), unpacked, job)


def _as_sent(outcome: Outcome, unpacked: Unpacked | None, job: Job) -> Outcome:
    spoil(outcome.reply, unpacked.request if unpacked else job.request, job)
    if unpacked is None or outcome.reply.has_error():
        return outcome
    state = records.detach(job.context.state) if outcome.state is None else outcome.state
    unpacked.pack(outcome.reply, state, job.seed)
    return Outcome(outcome.reply, state)


def _in_its_layout(app: ClientApp, job: Job) -> Outcome:
    """Use a NumPyClient's if the app is one or asks for it."""
    if not (flower.has_client_fn(app) and legacy.is_translatable(job.request)):
        outcome = _call(app, job.request, job)
        if not legacy.asks_for_translation(outcome.reply, job.request):
            return outcome
    outcome = _call(app, legacy.translate_request(job.request), job)
    return Outcome(legacy.translate_reply(outcome.reply, job.request), outcome.state)


def execute_stack(stacker: Stacker, members: Sequence[StackMember | None]) -> list[Outcome] | None:
    """Return None if that fails. The jobs must then run one by one, so that the fault falls on the right one."""
    try:
        outcomes, jobs = stacker.train(members), [member.job for member in members if member]
        return [_as_sent(one, Unpacked.of(job.request), job) for one, job in zip(outcomes, jobs, strict=True)]
    except Exception:
        flower.log.debug("A stack of %d tasks failed.", len(members), exc_info=True)
        return None


def _call(app: ClientApp, request: Message, job: Job) -> Outcome:
    context = copy.copy(job.context)
    context.state = records.detach(job.context.state)  # the committed state stays as it is
    try:
        with seeded(job.seed), inside_simulate():
            reply = app(request, context)
        if not isinstance(reply, Message):
            raise TypeError(f"the ClientApp returned {type(reply).__name__}, not Message(content, reply_to=message)")
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        return Outcome(flower.error_reply(job.request, flower.CLIENT_RAISED, reason), None)
    if reply.has_content():  # the client may go on using its records
        reply.content = records.detach(reply.content)
    return Outcome(reply, context.state)
