"""Which nodes a real Grid has."""

import time
from collections.abc import Collection, Iterator
from functools import partial

from flwr.serverapp import Grid

from fedext.core.errors import RunError
from fedext.core.stored import Resumable
from fedext.runtime.clock import Joined, Left
from fedext.runtime.realtime.courier import Courier
from fedext.wire import flower

_POLL_SECONDS = 0.2
_ASSEMBLY_QUIET_SECONDS = 1.0
_ASSEMBLY_MAX_SECONDS = 10.0


class Roster(Resumable):
    """A node that has restarted between two looks is reported to have left and joined: its task is lost."""

    _saved = ("sessions",)

    def __init__(self, grid: Grid, patience: float) -> None:
        self.sessions: dict[int, str] = {}
        self.names: dict[int, str] = {}
        self._courier = Courier(partial(flower.nodes_of, grid))
        self._patience = patience
        self._answered_at = time.monotonic()
        self._is_cut_off = False
        self._away_until: dict[int, float] = {}

    def excuse(self, node: int, seconds: float) -> None:
        """Count a node as gone for this long, whatever the Grid says."""
        self._away_until[node] = time.monotonic() + seconds

    def assemble(self, expected: Collection[int] = ()) -> dict[int, str]:
        """Nodes that start together connect one by one: wait until they stop coming, and for the `expected` ones."""
        while (present := self._look()) is None:
            time.sleep(_POLL_SECONDS)
        started = changed = time.monotonic()
        while time.monotonic() - started < _ASSEMBLY_MAX_SECONDS:
            if time.monotonic() - changed >= _ASSEMBLY_QUIET_SECONDS and present.keys() >= set(expected):
                break
            time.sleep(_POLL_SECONDS)
            if (latest := self._look()) is not None and latest != present:
                present, changed = latest, time.monotonic()
        return present

    def changes(self, now: float) -> Iterator[Joined | Left]:
        if (present := self._look()) is not None:
            before, self.sessions = self.sessions, present
            yield from (Left(now, node) for node, _ in sorted(before.items() - present.items()))
            yield from (Joined(now, node) for node, _ in sorted(present.items() - before.items()))

    def _look(self) -> dict[int, str] | None:
        if (nodes := self._courier.ask()) is not None:
            self.names |= {node: name for node, (_, name) in nodes.items() if name}
            if self._is_cut_off:
                flower.log.warning("The SuperLink answers again.")
            self._answered_at, self._is_cut_off = time.monotonic(), False
            away = {node for node, until in self._away_until.items() if until > self._answered_at}
            return {node: session for node, (session, _) in nodes.items() if node not in away}
        if self._courier.outage and not self._is_cut_off:
            self._is_cut_off = True
            flower.log.warning("The SuperLink does not answer (%s). The run waits for it.", self._courier.outage)
        silent = time.monotonic() - self._answered_at if self._is_cut_off else self._courier.seconds_away
        if silent > self._patience:
            raise RunError(f"The SuperLink has not answered for {silent:.0f} s. Start it again, and resume the run.")
        return None
