"""Drives chains of runs: in turn, or whole runs side by side, which costs far less than sending each task away."""

import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fedext.core.errors import FedextError
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study import live
from fedext.experiment.study.plans import Chain, Plan
from fedext.experiment.study.scores import Score, measure
from fedext.grids.footprint import Footprint
from fedext.grids.forks import ForkFailed, Forks, forks_that_fit
from fedext.runs.label import LABEL_FILE
from fedext.runtime.settings import EventCallback
from fedext.store.files import replacing
from fedext.store.folder import CHECKPOINT_FILE, OWN_FILES, RUN_FILE, read_events
from fedext.tasks import references
from fedext.wire import flower

WARM_UP_SECONDS = 5.0  # of tuning in this process, before the other cores join in


class Crew(Protocol):
    """Processes that each take a call of `run_elsewhere`."""

    @property
    def idle(self) -> int: ...

    def call(self, ticket: Any, *arguments: Any) -> None: ...

    def finished(self, block: bool) -> list[tuple[Any, Any]]: ...

    def close(self) -> None: ...


class _Done(NamedTuple):
    """A run folder travels as bytes, since a cluster's machines need share no disk."""

    outcome: object
    files: Mapping[str, bytes] = {}
    warnings: Sequence[str] = ()
    error: FedextError | None = None


def run_elsewhere(trials: Sequence[Trial], plan: Plan, files: Mapping[str, bytes]) -> _Done:
    trial, seconds, failure = trials[plan.trial], 0.0, None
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


def _run_in_fork(trials: Sequence[Trial], footprint: Footprint, plan: Plan, files: Mapping[str, bytes]) -> _Done:
    done = run_elsewhere(trials, plan, files)
    has_failed = isinstance(done.outcome, Score) and done.outcome.error and not done.outcome.diverged
    if done.error or has_failed or not footprint.is_that_of(trials[0].spec.objects):
        raise ForkFailed("a run failed, or changed an object of the caller's")
    return done


@dataclass
class _Step:
    """The plans that a chain is waiting for."""

    chain: Chain
    plans: Sequence[Plan]
    outcomes: dict[int, object] = field(default_factory=dict)


class Spread:
    """Without a crew, it makes runs in turn. Once tuning has taken a while, it forks one if it `may_fork`."""

    def __init__(
        self,
        trials: Sequence[Trial],
        watch: Callable[[Plan], AbstractContextManager[EventCallback]],
        crew: Crew | None,
        may_fork: bool,
    ) -> None:
        self._trials, self._watch, self._crew, self._may_fork = trials, watch, crew, may_fork
        self._began, self._tuned_seconds = time.time_ns(), 0.0
        self._waiting: deque[tuple[_Step, int]] = deque()
        self._running: dict[int, tuple[_Step, int]] = {}

    def drive(self, chains: Iterable[Chain]) -> None:
        unbegun = deque(chains)
        while unbegun or self._waiting or self._running:
            if unbegun and (self._crew or not self._waiting):
                self._advance(unbegun.popleft(), None)
            elif self._crew:
                self._work_with(self._crew)
            else:
                self._work_here()

    def close(self) -> None:
        if self._crew:
            self._crew.close()
        self._crew = None

    def _work_here(self) -> None:
        step, index = self._waiting.popleft()
        plan, started = step.plans[index], time.perf_counter()
        if plan.folder is None:
            self._record(step, index, measure(self._trials[plan.trial], plan))
            self._tuned_seconds += time.perf_counter() - started
        else:
            with self._watch(plan) as on_event:
                seconds = plan.carry_out(self._trials[plan.trial], plan.folder, on_event)
            self._record(step, index, seconds)
        if self._may_fork and self._tuned_seconds >= WARM_UP_SECONDS and (count := forks_that_fit()):
            self._may_fork, footprint = False, Footprint(self._trials[0].spec.objects)
            try:
                self._crew = Forks(partial(_run_in_fork, self._trials, footprint), count)
            except ForkFailed as failure:
                self._take_back(failure)

    def _work_with(self, crew: Crew) -> None:
        try:
            while self._waiting and crew.idle:
                step, index = entry = self._waiting.popleft()
                plan, self._running[id(entry)] = step.plans[index], entry
                crew.call(id(entry), plan, _pack(plan.folder) if plan.folder else {})
            finished = crew.finished(block=True)
        except ForkFailed as failure:
            self._take_back(failure)
            return
        for ticket, done in finished:
            step, index = self._running.pop(ticket)
            self._record(step, index, self._receive(step.plans[index], done))

    def _take_back(self, failure: ForkFailed) -> None:
        flower.log.info("Runs are made in turn, since a second process would not do: %s.", failure)
        self.close()
        self._waiting.extendleft(reversed(self._running.values()))
        self._running.clear()

    def _record(self, step: _Step, index: int, outcome: object) -> None:
        step.outcomes[index] = outcome
        if len(step.outcomes) == len(step.plans):
            self._advance(step.chain, [step.outcomes[index] for index in range(len(step.plans))])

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
            strategies = self._trials[0].spec.strategies
            rank = plan.trial * len(strategies) + strategies.index(plan.candidate.name)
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
