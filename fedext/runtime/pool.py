"""These events tell which nodes there are.

- **`start`**: the run begins with these `nodes` online. `names` has what a SuperLink calls them, if anything.
- **`join`**, **`leave`**: a `node` has come or gone. It has a `name` likewise.
- **`pause`**: after so many `failures` in a row, a `node` gets no task for some `seconds`.
- **`device`**: a real `node` has said which `device` it trains on, and which version of `fedext` it has. If it
  has named its `partition-id`, that is `partition`.
"""

# This module knows which nodes are online and idle, which sit out for a while, and how long to wait for more.

import math
from collections.abc import Mapping
from typing import Any

from fedext.core.errors import RunError
from fedext.core.machine import Run
from fedext.core.stored import Resumable
from fedext.runtime.alarms import Alarms, Retry
from fedext.runtime.clock import ClockedGrid, GridEvent, Joined, Left, Replied, is_real
from fedext.runtime.progress import Progress
from fedext.runtime.settings import RunSettings
from fedext.wire.flower import log

_MAX_DOUBLINGS = 6
_MAX_REAL_SECONDS = 600.0
_NEWSWORTHY_GROWTH = 1.5  # of a node's pause, or one that stays broken would fill Flower's log
_DEFAULT_PATIENCE_SECONDS = 3600.0
# Simulated nodes can come and go for ever without the run getting any further.
MAX_FRUITLESS_EVENTS = 100_000


class Pool(Resumable):
    """A node that replies that it has no examples is asked again after 2, 4, 8, ... versions, as it may yet get some.

    If no node has any, the run stops. If too few nodes are online to start, or none is left, the run waits for more and
    then ends with an error. In real time it waits for `timeout`, or an hour if there is none. A simulation waits until
    no node is to come.
    """

    # This keeps `run.online` and `run.idle` current.

    _saved = ("_busy", "_resting", "_empty", "_seen")

    def __init__(self, run: Run, clock: ClockedGrid, progress: Progress, settings: RunSettings) -> None:
        self._run, self._clock, self._progress = run, clock, progress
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

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self._run.resting = {node for nodes in self._resting.values() for node in nodes}

    def assemble(self, needed: int) -> None:
        nodes = sorted(self._clock.get_node_ids())
        names = self._clock.node_names
        self._progress.log("start", nodes=nodes, **({"names": names} if names else {}))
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
                    "min_available_nodes and min_train_nodes, or an aggregator's buckets."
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
        self._progress.log("join" if isinstance(event, Joined) else "leave", node=event.node, **named)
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
        self._run.resting.add(node)

    def restore_set_aside(self) -> None:
        for node in self._resting.pop(self._run.version, ()):
            self._run.resting.discard(node)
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
        contributors = len(self._progress.contributors)
        if 0 < 2 * contributors <= self._run.seen and self._progress.result.stop_reason != "target":
            log.warning(
                "Only %d of %d nodes have contributed to the model. Either the run is too short (a version can be a "
                "single update, so raise num_rounds or max_seconds), or the others' updates fail or come too late.",
                contributors,
                self._run.seen,
            )

    @property
    def _end(self) -> float:
        return self._progress.to_grid_time(self._max_seconds)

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


class Backoff(Resumable):
    """A node whose tasks keep raising or being rejected is paused, from its second failure in a row.

    It pauses for 2, 4, ... 64 times as long as that task took, and in real time for at most 10 minutes. One success
    ends this. It is not paused if all nodes fail, or if a round cannot open without it. In real time, a node that
    joins again is tried at once, and so are all nodes on a resume.
    """

    # Pauses have no unit of their own, so that a simulation with all durations doubled stays the same run.

    _saved = ("_failures", "_paused")

    def __init__(self, run: Run, pool: Pool, alarms: Alarms, progress: Progress, is_real: bool) -> None:
        self._run, self._pool, self._alarms, self._progress, self._is_real = run, pool, alarms, progress, is_real
        self._failures: dict[int, int] = {}
        self._paused: set[int] = set()
        self._announced: dict[int, float] = {}  # a node -> the seconds of the last pause that Flower's log was told of

    def succeeded(self, node: int) -> None:
        self._failures.pop(node, None)
        self._announced.pop(node, None)

    def forgive(self, node: int) -> None:
        """The node may have been mended."""
        self.succeeded(node)
        if node in self._paused:
            self.retry(node)

    def forgive_all(self) -> bool:
        """Say whether any pause has ended."""
        had_paused = bool(self._paused)
        for node in sorted(self._failures.keys() | self._paused):
            self.forgive(node)
        return had_paused

    def failed(self, node: int, task_seconds: float) -> None:
        failures = self._failures[node] = self._failures.get(node, 0) + 1
        # If all nodes fail, the fault is not theirs, and the run had better end soon with the error.
        if failures < 2 or len(self._failures) >= self._run.seen:
            return
        seconds = task_seconds * 2 ** min(failures - 1, _MAX_DOUBLINGS)
        seconds = min(seconds, _MAX_REAL_SECONDS) if self._is_real else seconds
        self._paused.add(node)
        self._pool.hold(node)
        self._alarms.set(self._run.now + seconds, Retry(node), name=f"retry {node}")
        self._progress.log("pause", node=node, failures=failures, seconds=seconds)
        if self._is_real and seconds >= _NEWSWORTHY_GROWTH * self._announced.get(node, 0):
            self._announced[node] = seconds
            log.warning(
                "Node %s has failed %d tasks in a row, so it is paused for up to %.3g s. Once it is mended, restart "
                "it, and it is tried at once.",
                self._progress.name_of(node),
                failures,
                seconds,
            )

    def retry(self, node: int) -> None:
        self._paused.remove(node)
        self._alarms.cancel(f"retry {node}")
        self._pool.release(node)

    def retry_if_awaited(self) -> bool:
        """End the pauses if the others stand idle, as for a round that needs every node. Say whether any ended."""
        paused = sorted(self._paused) if self._run.idle and not self._run.running else []
        for node in paused:
            self.retry(node)
        return bool(paused)
