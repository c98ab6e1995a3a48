"""Which nodes are online and idle, and the bounded waits for more."""

import math

from fedext.core.errors import RunError
from fedext.core.machine import Run
from fedext.runtime.clock import ClockedGrid, GridEvent, Joined, Left, Replied, is_real
from fedext.runtime.recorder import Recorder
from fedext.runtime.settings import RunSettings
from fedext.store.resumable import Resumable
from fedext.wire.flower import log

_DEFAULT_PATIENCE_SECONDS = 3600.0
# Simulated nodes can come and go for ever without the run getting any further.
MAX_FRUITLESS_EVENTS = 100_000


class Pool(Resumable):
    """Keeps `run.online` and `run.idle` current."""

    _saved = ("_busy", "_resting", "_empty", "_seen")

    def __init__(self, run: Run, clock: ClockedGrid, recorder: Recorder, settings: RunSettings) -> None:
        self._run, self._clock, self._recorder = run, clock, recorder
        self._max_seconds = settings.max_seconds
        self._busy: set[int] = set()
        self._resting: dict[int, list[int]] = {}  # a version -> the nodes that come back at it
        self._empty: dict[int, int] = {}  # a node without examples -> the versions of its last rest
        self._seen: set[int] = set()
        self._waiting_since: float | None = None
        self._fruitless_events = 0
        self.patience = math.inf
        if is_real(clock):
            timeout = settings.timeout or math.inf
            self.patience = timeout if math.isfinite(timeout) else _DEFAULT_PATIENCE_SECONDS

    def assemble(self, needed: int) -> None:
        nodes = sorted(self._clock.get_node_ids())
        names = self._clock.node_names
        self._recorder.log("start", nodes=nodes, **({"names": names} if names else {}))
        for node in nodes:
            self._add(node)
        online = self._run.online
        if len(online) < needed:
            log.warning("Waiting for nodes: %d needed, %d connected.", needed, len(online))
        while len(online) < needed:
            event = self._wait()
            if event is None:
                raise RunError(
                    f"Too few nodes: {needed} needed, {len(online)} connected. Start more, or lower "
                    "min_available_nodes and min_train_nodes."
                )
            if not isinstance(event, Replied):
                self.update(event)

    def wait_for_work(self, last_failure: str) -> GridEvent | None:
        """Wait while no task is out. None means that the run's time is up."""
        if self._waiting_since is None and is_real(self._clock):
            log.warning("Waiting for nodes: none is training, %d connected.", len(self._run.online))
        event = self._wait()
        if event is None and self._clock.now < self._end:
            cause = f" The last failure was on {last_failure}" if last_failure else ""
            raise RunError(
                f"The run is stuck at version {self._run.version}: no task is running, the strategy starts none "
                f"on the {len(self._run.online)} nodes that are online, and no others have come.{cause}"
            )
        return event

    def update(self, event: Joined | Left) -> None:
        if isinstance(event, Joined):
            self._add(event.node)
        else:
            self._run.online.discard(event.node)
            self._run.idle.discard(event.node)
        named = {"name": name} if (name := self._clock.node_names.get(event.node)) else {}
        self._recorder.log("join" if isinstance(event, Joined) else "leave", node=event.node, **named)
        if is_real(self._clock):
            log.info("%s has %s.", name or f"Node {event.node}", "joined" if isinstance(event, Joined) else "left")

    def occupy(self, node: int) -> None:
        if node not in self._run.idle:
            raise RunError(f"Node {node} was given a task, but it is busy or offline. Send only to idle nodes.")
        self.hold(node)
        self._waiting_since, self._fruitless_events = None, 0

    def hold(self, node: int) -> None:
        self._run.idle.discard(node)
        self._busy.add(node)

    def release(self, node: int) -> None:
        self._busy.remove(node)
        if node in self._run.online:
            self._run.idle.add(node)

    def set_aside(self, node: int, versions: int = 1) -> None:
        """Keep an occupied node out for some versions, or it would be offered again at once."""
        self._resting.setdefault(self._run.version + versions, []).append(node)

    def restore_set_aside(self) -> None:
        for node in self._resting.pop(self._run.version, ()):
            self.release(node)

    def rest_empty(self, node: int) -> None:
        """Ask a node without examples ever more seldom. It may yet get some."""
        self._empty[node] = 2 * self._empty.get(node, 1)
        self._run.seen = len(self._seen) - len(self._empty)
        self.hold(node)
        self.set_aside(node, self._empty[node])

    def has_examples(self, node: int) -> None:
        self._run.seen += self._empty.pop(node, None) is not None

    @property
    def all_are_empty(self) -> bool:
        return not self._run.seen and (self._clock.exhausted or is_real(self._clock))

    def warn_if_few_contributed(self) -> None:
        contributors = len(self._recorder.contributors)
        if 0 < 2 * contributors <= self._run.seen and self._recorder.result.stop_reason != "target":
            log.warning(
                "Only %d of %d nodes have contributed to the model. Either the run is too short (a version can be a "
                "single update, so raise num_rounds or max_seconds), or the others' updates fail or come too late.",
                contributors,
                self._run.seen,
            )

    @property
    def _end(self) -> float:
        return self._recorder.to_grid_time(self._max_seconds)

    def _add(self, node: int) -> None:
        self._seen.add(node)
        self._run.seen = len(self._seen) - len(self._empty)
        self._run.online.add(node)
        if node not in self._busy:
            self._run.idle.add(node)

    def _wait(self) -> GridEvent | None:
        if self._waiting_since is None:
            self._waiting_since = self._clock.now
        self._fruitless_events += 1
        if self._clock.exhausted or self._fruitless_events > MAX_FRUITLESS_EVENTS + len(self._seen):
            return None
        return self._clock.wait(min(self._waiting_since + self.patience, self._end))
