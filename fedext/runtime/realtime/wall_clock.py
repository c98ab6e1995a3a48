"""Gives any Flower Grid the time and a wait for the next event, by polling it."""

import math
import secrets
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedext.core import keys
from fedext.core.stored import Resumable
from fedext.runtime import orders
from fedext.runtime.clock import RESTARTED, GridEvent, Joined, Left, Replied, seconds_away
from fedext.runtime.realtime.courier import Courier
from fedext.runtime.realtime.roster import Roster
from fedext.wire import flower, records
from fedext.wire.legacy import Translator

if TYPE_CHECKING:
    from fedext.wire.direct import DirectGrid

_NODE_POLL_SECONDS, _NODES_PER_SECOND = 1.0, 100  # a long list of nodes costs a SuperLink more
_LEAST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
_PAUSING_PER_POLLING = 4  # an empty pull costs a SuperLink about 10 ms, and it has the nodes to serve
_LEAST_PATIENCE_SECONDS, _DEFAULT_PATIENCE_SECONDS = 60.0, 7200.0


@dataclass
class _Errand:
    """A message on its way to a node and back."""

    request: Message
    expiry: float
    grid_id: str | None = None
    is_orphaned: bool = False


class WallClock(Resumable):
    """A `ClockedGrid` in real time.

    A node gets one message at a time, since Flower's simulation runtime would run two at once and lose one's
    state. Each is pulled by itself, so that a stalled upload keeps back no other reply; on a SuperLink, only once a
    scout has seen it. A message is given up when its node leaves or restarts, or after twice the `timeout`, so that a
    reply made in time is not lost before it is pulled. The time stands still between a checkpoint and its resume.
    """

    seed = None
    exhausted = False
    saved_classes = (Joined, Left, Replied)
    _saved = ("_run_key", "_pushed", "_queues", "_queued", "_events", "_roster")

    def __init__(self, grid: Grid, timeout: float | None) -> None:
        self.run_config = flower.run_config_of(grid)
        timeout = timeout if timeout and math.isfinite(timeout) else None
        self._ttl = ttl = timeout and 2 * timeout
        self._direct = _directly(grid, timeout)
        self._scout = None if self._direct is None else Courier(self._direct.scout)
        used: Any = self._direct or grid
        self._translator = Translator(used)
        self._run_key, self._pushed = secrets.token_hex(8), 0
        self._queues: dict[int, deque[tuple[str, Message]]] = {}
        self._queued: dict[str, tuple[float, float]] = {}  # our id -> from, until
        self._errands: dict[int, tuple[_Errand, Courier[Message]]] = {}
        self._unpolled: deque[int] = deque()
        self._polling_seconds = 0.0
        self._events: deque[GridEvent] = deque()
        self._roster = Roster(used, max(ttl or _DEFAULT_PATIENCE_SECONDS, _LEAST_PATIENCE_SECONDS))
        self._roster.sessions = self._roster.assemble()
        self._origin = time.monotonic()
        self._nodes_polled_at = self._next_sweep = 0.0

    @property
    def now(self) -> float:
        return time.monotonic() - self._origin

    @property
    def node_names(self) -> Mapping[int, str]:
        return self._roster.names

    def describe(self) -> dict[str, Any]:
        return {"clock": "real"}

    def get_node_ids(self) -> list[int]:
        return sorted(self._roster.sessions)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids, free_nodes = [], []
        for message in messages:
            message.content = records.detach(message.content)
            for config in records.config_records(message.content).values():
                config.update({keys.RUN_KEY: self._run_key, keys.MESSAGE_NUMBER: self._pushed})
            ids.append(str(self._pushed))
            self._pushed += 1
            queue = self._queues.setdefault(message.metadata.dst_node_id, deque())
            queue.append((ids[-1], message))
            if len(queue) == 1:
                self._queued[ids[-1]] = (now := self.now, now)
                free_nodes.append(message.metadata.dst_node_id)
            else:
                self._queued[ids[-1]] = (self.now, math.inf)
        for node in free_nodes:
            self._send_next(node)
        return ids

    def queued_seconds(self, message_id: str) -> float:
        start, end = self._queued.get(message_id, (0.0, 0.0))
        return min(end, self.now) - start

    def wait(self, until: float) -> GridEvent | None:
        while not self._events:
            orders.heed_stop()
            if self.now >= until:
                return None
            if self._unpolled:
                self._poll(self._unpolled.popleft())
            elif self.now >= self._next_sweep:
                self._begin_sweep()
            else:
                time.sleep(max(0.0, min(self._next_sweep, until) - self.now))
        return self._events.popleft() if self._events[0].time <= until else None

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"now": self.now}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Unanswered messages are sent again once `wait` is called. Their first attempt counts as time queued."""
        super().restore(saved)
        present = self._roster.assemble(expected=self._queues)
        self._roster.sessions = {node: present.get(node, "") for node in self._roster.sessions}
        self._origin = time.monotonic() - saved["now"]
        self._queued = {message_id: (start, math.inf) for message_id, (start, _) in self._queued.items()}
        self._nodes_polled_at = -math.inf

    def _begin_sweep(self) -> None:
        started = self.now
        listing_seconds = len(self._roster.sessions) / _NODES_PER_SECOND if self._direct else 0
        if started - self._nodes_polled_at >= max(_NODE_POLL_SECONDS, listing_seconds):
            self._poll_nodes()
        if self._direct and self._scout and (self._direct.is_worth_scouting() or self._scout.is_away):
            asked = self.now
            if self._scout.ask():
                self._polling_seconds = self.now - asked
        self._unpolled.extend(filter(self._is_worth_polling, self._queues))
        pause = max(_LEAST_PAUSE_SECONDS, min(_PAUSING_PER_POLLING * self._polling_seconds, _LONGEST_PAUSE_SECONDS))
        self._next_sweep, self._polling_seconds = started + self._polling_seconds + pause, 0.0

    def _is_worth_polling(self, node: int) -> bool:
        if self._direct is None or node not in self._errands:
            return True
        errand, courier = self._errands[node]
        is_ending = errand.is_orphaned or self.now > errand.expiry
        return is_ending or not errand.grid_id or courier.is_away or self._direct.has_news(node)

    def _poll_nodes(self) -> None:
        for change in self._roster.changes(self.now):
            self._events.append(change)
            if isinstance(change, Left) and change.node in self._errands:
                self._errands[change.node][0].is_orphaned = True
        self._nodes_polled_at = self.now

    def _send_next(self, node: int) -> None:
        message_id, message = self._queues[node][0]
        if self._queued[message_id][1] == math.inf:
            self._queued[message_id] = (self._queued[message_id][0], self.now)
        for config in records.config_records(message.content).values():
            config[keys.RUN_SECONDS] = self.now
        # Made anew, for a TTL that starts now and, after a resume, for the id of the new Flower run.
        kind, group, ttl = message.metadata.message_type, message.metadata.group_id, self._ttl or message.metadata.ttl
        errand = _Errand(Message(message.content, node, kind, ttl=ttl, group_id=group), self.now + ttl)
        self._errands[node] = (errand, Courier(partial(self._advance, errand)))
        if node in self._roster.sessions:
            self._poll(node)
        else:
            self._give_up(node, flower.NODE_UNAVAILABLE, "the node is offline")

    def _advance(self, errand: _Errand) -> Message | None:
        """Push the message, or once that is done, pull its reply. This alone runs outside the loop's thread."""
        if errand.grid_id is None:
            errand.grid_id = self._translator.push(errand.request)
            return None
        return next(iter(self._translator.pull([errand.grid_id])), None)

    def _poll(self, node: int) -> None:
        if node not in self._errands:
            if node in self._queues:
                self._send_next(node)
            return
        (errand, courier), started = self._errands[node], self.now
        is_last_chance, is_pull = errand.is_orphaned, errand.grid_id is not None
        if (reply := courier.ask()) is not None:
            if reply.has_error():  # its node may be gone, and must not be given another task first
                self._roster.excuse(node, seconds_away(reply))
                self._poll_nodes()
                if reply.error.code == flower.NODE_UNAVAILABLE and reply.metadata.src_node_id != node:
                    self._strike_off(node)  # the SuperLink says so itself
            self._deliver(node, reply)
        elif errand.grid_id == "":
            self._strike_off(node)
            self._give_up(node, flower.NODE_UNAVAILABLE, "the Grid refused the message")
        elif is_last_chance:
            self._give_up(node, flower.NODE_UNAVAILABLE, RESTARTED)
        elif self.now > errand.expiry:
            self._give_up(node, flower.REPLY_UNAVAILABLE, "no reply came before the message expired")
        elif is_pull and not courier.is_away and self._direct is None:
            self._polling_seconds += self.now - started

    def _strike_off(self, node: int) -> None:
        if self._roster.sessions.pop(node, None) is not None:
            self._events.append(Left(self.now, node))

    def _give_up(self, node: int, code: int, reason: str) -> None:
        errand, _ = self._errands[node]
        self._translator.forget(errand.grid_id or "")
        if self._direct is not None:
            self._direct.forget(node)
        self._deliver(node, flower.error_reply(errand.request, code, reason))

    def _deliver(self, node: int, reply: Message) -> None:
        del self._errands[node]
        message_id, _ = self._queues[node].popleft()
        flower.set_reply_to(reply, message_id)
        self._events.append(Replied(self.now, reply, self.queued_seconds(message_id)))
        del self._queued[message_id]
        if self._queues[node]:
            self._send_next(node)
        else:
            del self._queues[node]


def _directly(grid: Grid, timeout: float | None) -> "DirectGrid | None":
    if not (flower.is_superlinks(grid) and flower.knows_fleet_api()):
        return None
    from fedext.wire.direct import DirectGrid

    return DirectGrid(grid, timeout)
