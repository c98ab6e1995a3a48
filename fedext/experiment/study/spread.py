"""Whole runs side by side on Ray actors, which costs far less than sending each task to one."""

import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fedext.core.errors import FedextError
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study import live
from fedext.experiment.study.plans import Chain, Plan
from fedext.experiment.study.scores import measure
from fedext.grids.ray_actors import Actor, Actors, result_of, takes_any_gpu
from fedext.runs.label import LABEL_FILE
from fedext.runtime.settings import EventCallback
from fedext.store.files import replacing
from fedext.store.folder import CHECKPOINT_FILE, OWN_FILES, RUN_FILE, read_events
from fedext.tasks import references
from fedext.wire import flower


class _Done(NamedTuple):
    """A run folder travels as bytes, since a cluster's machines need share no disk."""

    outcome: object
    files: Mapping[str, bytes] = {}
    warnings: Sequence[str] = ()
    error: FedextError | None = None


class _Runner(Actor):
    def run(self, plan: Plan, files: Mapping[str, bytes]) -> _Done:
        trial, seconds, failure = self.held[plan.trial], 0.0, None
        references.provide(trial.spec.objects)
        warnings: list[str] = []
        with tempfile.TemporaryDirectory() as scratch, live.only_our_warnings(warnings.append):
            _unpack(files, Path(scratch))
            try:
                if plan.folder is None:
                    return _Done(measure(trial, plan))
                seconds = plan.carry_out(trial, Path(scratch), lambda _: None)
            except FedextError as error:
                failure = error
            return _Done(seconds, _pack(Path(scratch)), warnings, failure)


@dataclass
class _Step:
    """The plans that a chain is waiting for."""

    chain: Chain
    plans: Sequence[Plan]
    outcomes: dict[int, object] = field(default_factory=dict)


class Spread:
    def __init__(
        self, trials: Sequence[Trial], workers: int, watch: Callable[[Plan], AbstractContextManager[EventCallback]]
    ) -> None:
        self._workers, self._watch, self._began = workers, watch, time.time_ns()
        self._strategies = trials[0].spec.strategies
        shares_gpus = takes_any_gpu(trials[0].spec.device)
        self._actors = Actors(_Runner, list(trials), workers, threads=1, shares_gpus=shares_gpus)
        self._waiting: deque[tuple[_Step, int]] = deque()

    def drive(self, chains: Iterable[Chain]) -> None:
        self._actors.wait_until_ready()
        for chain in chains:
            self._advance(chain, None)
        running: dict[Any, tuple[_Step, int]] = {}
        while self._waiting or running:
            while self._waiting and len(running) < self._workers:
                step, index = self._waiting.popleft()
                plan = step.plans[index]
                running[self._actors.call("run", plan, _pack(plan.folder) if plan.folder else {})] = step, index
            for future in self._actors.finished(block=True):
                step, index = running.pop(future)
                plan = step.plans[index]
                step.outcomes[index] = self._receive(plan, result_of(future, f"the run of {plan.candidate.name}"))
                if len(step.outcomes) == len(step.plans):
                    self._advance(step.chain, [step.outcomes[index] for index in range(len(step.plans))])

    def close(self) -> None:
        self._actors.close()

    def _advance(self, chain: Chain, outcomes: Sequence[object] | None) -> None:
        try:
            plans = next(chain) if outcomes is None else chain.send(outcomes)
            while not plans:
                plans = chain.send([])
        except StopIteration:
            return
        step = _Step(chain, plans)
        self._waiting.extend((step, index) for index in range(len(plans)))

    def _receive(self, plan: Plan, done: _Done) -> object:
        if plan.folder is not None and done.files:
            _unpack(done.files, plan.folder)
        if done.error:
            raise done.error
        if plan.folder is not None:
            # Reports list runs in the order of this time, which should be that of the experiment.
            rank = plan.trial * len(self._strategies) + self._strategies.index(plan.candidate.name)
            os.utime(plan.folder / RUN_FILE, ns=(self._began + 10**6 * rank,) * 2)
            with self._watch(plan) as on_event:
                for warning in done.warnings:
                    flower.log.warning("%s", warning)
                for event in read_events(plan.folder):
                    on_event(event)
        return done.outcome


def _pack(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in (*OWN_FILES, LABEL_FILE) if (folder / name).exists()}


def _unpack(files: Mapping[str, bytes], folder: Path) -> None:
    """The checkpoint comes after the log that it needs, and run.json, which marks a run, comes last."""
    folder.mkdir(exist_ok=True)
    for name in sorted(files, key=lambda name: (name == RUN_FILE, name == CHECKPOINT_FILE)):
        with replacing(folder / name) as scratch:
            scratch.write_bytes(files[name])
