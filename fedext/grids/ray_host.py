"""Runs a ClientApp on Ray actors. The nodes' state stays here, so any actor can take any task."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import islice
from typing import Any

import ray
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from fedext.grids.in_process import MAX_BYTES_AHEAD, InProcessHost, NodeConfig, execute, execute_stack
from fedext.grids.jobs import Job, Outcome, OwnClient, Stacker, StackMember
from fedext.grids.ray_actors import Actor, Actors, takes_any_gpu
from fedext.wire import flower, records

# With a second call waiting, an actor need not idle while the server thinks.
_CALLS_PER_ACTOR = 2
# A call costs as much as a small task, so several share one while there are enough to go round.
_MAX_TASKS_IN_A_CALL, _MAX_BYTES_IN_A_CALL = 6, 2**23

Parcel = tuple[Job, dict[str, Any]]  # a job whose models are empty, and a reference to each of those


class _Worker(Actor):
    def execute(self, parcels: Sequence[Parcel]) -> list[Outcome]:
        return [execute(self.held, job) for job in _unpacked(parcels)]

    def execute_stack(self, parcels: Sequence[Parcel]) -> list[Outcome]:
        jobs = list(_unpacked(parcels))
        stacked = self._stacker and execute_stack(self._stacker, list(map(self._stacker.admit, jobs)))
        return stacked or [execute(self.held, job) for job in jobs]

    @cached_property
    def _stacker(self) -> Stacker | None:
        stacker: Stacker | None = self.held.stacker()
        return stacker


def _unpacked(parcels: Sequence[Parcel]) -> Iterator[Job]:
    fetch = cache(ray.get)
    for job, models in parcels:
        job.request.content.update({name: records.detach_record(fetch(stored)) for name, stored in models.items()})
        yield job


class ModelStore:
    """Puts each version into Ray's object store once. Ray frees it when it has left here and its last task ends."""

    def __init__(self) -> None:
        self._stored: OrderedDict[tuple[Any, ...], tuple[ArrayRecord, Any]] = OrderedDict()

    def reference_to(self, model: ArrayRecord, still_needed: int) -> Any:
        # Copies of a version share their bytes. Holding the record keeps those ids theirs.
        key = tuple((name, id(array.data)) for name, array in model.items())
        if key not in self._stored:
            self._stored[key] = (model, ray.put(model))
        self._stored.move_to_end(key)
        while len(self._stored) > still_needed + 1:
            self._stored.popitem(last=False)
        return self._stored[key][1]


class RayHost(InProcessHost):
    """Trains tasks in the order of submission, except that one whose reply is needed goes first."""

    def __init__(
        self, app: ClientApp, run_config: Mapping[str, Any], node_config: NodeConfig, workers: int, threads: int
    ) -> None:
        super().__init__(app, run_config, node_config)
        takes_gpu = not isinstance(app, OwnClient) or takes_any_gpu(app.device_name())
        self._actors, self._models = Actors(_Worker, app, workers, threads, takes_gpu), ModelStore()
        self._running: dict[Any, list[str]] = {}  # Ray's future -> message ids
        self._ahead: dict[str, Outcome] = {}  # apart from `_done`: which these are depends on the host's timing
        self._reply_bytes = 0

    def wait_until_ready(self) -> None:
        self._actors.wait_until_ready()

    def submit(self, request: Message, seed: int) -> None:
        super().submit(request, seed)
        self._reply_bytes = self._reply_bytes or records.payload_bytes(request.content)
        self._feed()

    def settle(self, message_id: str, keep_state: bool) -> None:
        super().settle(message_id, keep_state)
        self._ahead.pop(message_id, None)

    def close(self) -> None:
        self._actors.close()

    def _complete(self, message_id: str) -> Outcome:
        if message_id in self._waiting:
            self._launch([message_id])
        self._collect(block=False)
        while message_id not in self._ahead:
            self._collect(block=True)
        return self._ahead.pop(message_id)

    def _execute_stacks(self, stacks: Sequence[Sequence[StackMember]]) -> list[list[Outcome] | None]:
        unsent = sum(map(len, stacks))
        futures = [
            self._actors.call("execute_stack", [self._parcel(one.job, unsent) for one in members]) for members in stacks
        ]
        outcomes = [self._actors.result(future, "a stack of tasks") for future in futures]
        self._collect(block=False)
        return outcomes

    def _feed(self) -> None:
        has_room = len(self._ahead) * self._reply_bytes < MAX_BYTES_AHEAD * len(self._actors.load)
        calls = _CALLS_PER_ACTOR * len(self._actors.load)
        most = min(_MAX_TASKS_IN_A_CALL, _MAX_BYTES_IN_A_CALL // max(self._reply_bytes, 1))
        while has_room and self._waiting and min(self._actors.load.values()) < _CALLS_PER_ACTOR:
            self._launch(list(islice(self._waiting, max(1, min(most, len(self._waiting) // calls)))))

    def _launch(self, message_ids: list[str]) -> None:
        parcels = [self._parcel(self._waiting.pop(message_id), len(message_ids)) for message_id in message_ids]
        self._running[self._actors.call("execute", parcels)] = message_ids

    def _parcel(self, job: Job, beside: int) -> Parcel:
        """Each task that is yet to be sent may need a stored version, so that many are kept."""
        models, content = records.array_records(job.request.content), RecordDict(dict(job.request.content))
        needed = beside + len(self._waiting) + len(self._stackable)
        references = {name: self._models.reference_to(model, needed) for name, model in models.items()}
        content.update({name: ArrayRecord() for name in models})
        return dataclasses.replace(job, request=flower.copy_message(job.request, content)), references

    def _collect(self, block: bool) -> None:
        for future in self._actors.finished(block):
            message_ids = self._running.pop(future, [])
            if nodes := [str(self._nodes[message_id]) for message_id in message_ids if message_id in self._nodes]:
                what = f"node {' or '.join(nodes)}'s task"
                outcomes = zip(message_ids, self._actors.result(future, what), strict=True)
                self._ahead |= {message_id: outcome for message_id, outcome in outcomes if message_id in self._nodes}
            self._actors.forget(future)
        self._feed()
