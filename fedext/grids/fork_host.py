"""With `workers=0`, a simulation uses up to eight cores. The environment variable `FEDEXT_CORES` sets another number.

Stacks run side by side in threads. On Linux, with `threads=1`, the other tasks go to forks of the process once they
have taken a second in all. Those of a plain ClientApp are among them.

A fork would keep to itself what an app writes to a global or a closure. fedext looks for such changes around the tasks,
and keeps an app that makes them in the main process. It cannot see into every object. So set `FEDEXT_CORES=1` for an
app that remembers anything outside `context.state`, or whose tasks write to one file.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from flwr.clientapp import ClientApp

from fedext.grids.footprint import Footprint
from fedext.grids.forks import ForkFailed, Forks, forks_that_fit
from fedext.grids.in_process import MAX_BYTES_AHEAD, InProcessHost, NodeConfig, execute
from fedext.grids.jobs import Job, Outcome
from fedext.wire import flower, records

WARM_UP_SECONDS = 1.0  # of tasks in this process, and twice as long after each setback
_SHORTEST_WORTH_SENDING = 0.001  # seconds
_SECONDS_IN_A_CALL, _MAX_BYTES_IN_A_CALL = 0.2, 2**24
_KEEPS_STATE = "the app changes something outside context.state"


class ForkHost(InProcessHost):
    """When forks start is a matter of timing, and changes no bit: a task is a function of its job.

    An app that is not, because it counts in a global, say, shows that in its footprint. It then stays here.
    """

    def __init__(self, app: ClientApp, run_config: Mapping[str, Any], node_config: NodeConfig, lanes: int) -> None:
        super().__init__(app, run_config, node_config, lanes)
        self._forks: Forks | None = None
        self._footprint = Footprint(None)
        self._ahead: dict[str, Outcome] = {}  # of jobs that still count as waiting, since a setback voids these
        self._sent: set[str] = set()
        self._spent, self._tasks, self._patience, self._setbacks = 0.0, 0, WARM_UP_SECONDS, 0
        self._task_seconds = 0.0

    def settle(self, message_id: str, keep_state: bool) -> None:
        super().settle(message_id, keep_state)
        self._ahead.pop(message_id, None)
        self._sent.discard(message_id)

    def close(self) -> None:
        super().close()
        self._end_forks()

    def _complete(self, message_id: str) -> Outcome:
        if self._forks is None:
            return self._warm_up(message_id)
        try:
            outcome = self._from_forks(self._forks, message_id)
        except ForkFailed as failure:
            self._set_back(str(failure))
            outcome = None
        if outcome is not None and outcome.reply.has_content():
            del self._waiting[message_id]
            return outcome
        own = super()._complete(message_id)
        if outcome is not None and own.reply.has_content():
            self._set_back("a task failed there, and not here")
        return own

    def _warm_up(self, message_id: str) -> Outcome:
        is_due = self._spent >= max(self._patience, self._tasks * _SHORTEST_WORTH_SENDING) and len(self._waiting) > 2
        before, started = Footprint(self._app) if is_due else None, time.perf_counter()
        outcome = super()._complete(message_id)
        self._task_seconds = time.perf_counter() - started
        self._spent, self._tasks = self._spent + self._task_seconds, self._tasks + 1
        if before is None:
            return outcome
        torch, self._footprint = sys.modules.get("torch"), before
        try:
            if not before.is_that_of(self._app):
                raise ForkFailed(_KEEPS_STATE)
            if (count := forks_that_fit()) and not (torch and torch.get_num_threads() > 1):
                self._forks = Forks(partial(_serve, self._app, before), count)
            else:
                self._patience = 2 * self._spent
        except ForkFailed as failure:
            self._set_back(str(failure))
        return outcome

    def _from_forks(self, forks: Forks, needed: str) -> Outcome | None:
        """Return None for a task that has no other beside it, and may as well run here."""
        self._collect(forks, block=False)
        if needed not in self._sent and len(self._waiting) == 1:
            return None
        self._feed(forks, needed)
        while needed not in self._ahead:
            self._collect(forks, block=True)
            self._feed(forks, needed)
        return self._ahead.pop(needed)

    def _feed(self, forks: Forks, needed: str) -> None:
        if not (forks.idle and len(self._waiting) > len(self._sent & self._waiting.keys())):
            return
        if not self._footprint.is_that_of(self._app):  # as when the server changes what the clients read
            raise ForkFailed(_KEEPS_STATE)
        size = max(1, records.size_of(self._waiting[needed].request))
        room = max(1, MAX_BYTES_AHEAD // size - len(self._sent))
        unsent = (one for one in (needed, *self._waiting) if one not in self._sent)
        queue = list(dict.fromkeys(islice(unsent, room))) if needed not in self._sent or room > 1 else []
        most = min(_SECONDS_IN_A_CALL / self._task_seconds, _MAX_BYTES_IN_A_CALL / size)
        count = max(1, min(int(most), -(-len(queue) // forks.size)))  # so that the forks end a round together
        for start in range(0, len(queue), count)[: forks.idle]:
            call = queue[start : start + count]
            forks.call(call, [self._waiting[message_id] for message_id in call])
            self._sent.update(call)

    def _collect(self, forks: Forks, block: bool) -> None:
        for call, (outcomes, self._task_seconds) in forks.finished(block):
            self._ahead |= {one: outcome for one, outcome in zip(call, outcomes, strict=True) if one in self._waiting}

    def _set_back(self, reason: str) -> None:
        self._end_forks()
        self._setbacks += 1
        self._patience = self._spent + WARM_UP_SECONDS * 2**self._setbacks
        if self._setbacks == 2:  # the first may be only a cache that fills
            flower.log.info("Tasks train on one core, since a second process would not do: %s. Try workers.", reason)

    def _end_forks(self) -> None:
        if self._forks:
            self._forks.close()
        self._forks, self._ahead, self._sent = None, {}, set()


def _serve(app: ClientApp, footprint: Footprint, jobs: Sequence[Job]) -> tuple[list[Outcome], float]:
    started = time.perf_counter()
    outcomes = [execute(app, job) for job in jobs]
    if not footprint.is_that_of(app):
        raise ForkFailed(_KEEPS_STATE)
    return outcomes, (time.perf_counter() - started) / len(jobs)
