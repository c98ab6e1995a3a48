"""A SuperLink's Grid, used more directly than Flower does.

Flower's pull blocks while a reply is uploading, and then looks again only after a second. Here one call asks after
all replies, none waits for a node, and what nobody will read is deleted. A node has one message at a time.
"""

import os
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Message

from fedext.wire import fleet_api, flower, freight
from fedext.wire.freight import LARGE_PIECE, PARCEL_HEARTBEAT_SECONDS, SMALL_PIECE, Incoming, Lost, Outgoing, receipt
from fedext.wire.peephole import DATABASE_VARIABLE, Peephole

_SERVER = fleet_api.SUPERLINK_NODE_ID
_WAITED_PER_PAUSE, _LONGEST_PAUSE_SECONDS = 10, 1.0
_ROLL_CALL_SECONDS = 2.0  # the errors that a SuperLink makes itself are in its database only once they are asked for


def _fresh_ids() -> deque[str]:
    """Return ids for a node's small parcels, which take them in turn: a request, its reply, the next and its reply.

    A SuperLink keeps a record of each id until two more requests have deleted it, or until the id is used again. So
    this saves four requests of a task's seven. With one pair, a reply that is sent twice would answer the next task.
    """
    return deque(secrets.token_hex(32) for _ in range(4))


@dataclass
class _Task:
    request: Message
    ticket: str = field(default_factory=lambda: secrets.token_hex(32))
    parcel: Outgoing | None = None
    id: str = ""  # once it is pushed
    reply: Incoming | None = None
    announced_at: float = 0.0
    not_before: float = 0.0


class DirectGrid:
    """Threads may call it at once, for different nodes. A warm node ends a task that outlasts `timeout`."""

    def __init__(self, grid: Any, timeout: float | None) -> None:
        self._grid, self._client, self._run_id = grid, fleet_api.runtime_client(grid), grid.run.run_id
        self._notes = {freight.TIME_LIMIT: timeout} if timeout else {}
        self._warm: set[int] = set()
        self._fast: set[int] = set()
        self._tasks: dict[int, _Task] = {}
        self._ids: defaultdict[int, deque[str]] = defaultdict(_fresh_ids)
        database = os.getenv(DATABASE_VARIABLE)
        self._peephole = Peephole(Path(database), fleet_api.ANSWERED_MESSAGES) if database else None
        self._answered: set[str] | None = None
        self._roll_call_at = 0.0

    def get_nodes(self) -> list[Any]:
        nodes = list(self._grid.get_nodes())
        self._warm = {node.node_id for node in nodes if node.heartbeat_interval == PARCEL_HEARTBEAT_SECONDS}
        return nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        (message,) = messages
        node = message.metadata.dst_node_id
        task = self._tasks.get(node)
        # A second try must have the id of the first, which the SuperLink may have stored.
        if task is None or task.id or task.request.metadata.created_at != message.metadata.created_at:
            self._tasks[node] = task = _Task(message)
        if task.parcel or node in self._warm:
            task.parcel = task.parcel or self._pack(task, node)
            task.id = self._push(task.parcel)
        else:
            task.id = next(iter(self._grid.push_messages([message])), None) or ""
        if self._tasks.get(node) is not task:  # it was given up meanwhile
            self._delete(task.id)
        return [task.id]

    def is_worth_scouting(self) -> bool:
        """This never blocks. One thread alone may call it."""
        self._answered = self._peephole.look() if self._peephole else None
        return self._answered != set() or time.monotonic() >= self._roll_call_at

    def scout(self) -> bool:
        """Look for the shells of replies. Say whether the SuperLink was troubled in vain, and so needs a rest."""
        awaited = {task.id: task for task in list(self._tasks.values()) if task.id and task.reply is None}
        if (answered := self._answered) is not None and time.monotonic() < self._roll_call_at:
            awaited = {name: awaited[name] for name in awaited.keys() & answered}
        else:
            self._roll_call_at = time.monotonic() + _ROLL_CALL_SECONDS
        if not awaited:
            return False
        answer = self._client.PullMessages(fleet_api.runtime_pb2.PullAppMessagesRequest(message_ids=awaited))
        for shell, tree in zip(answer.messages_list, answer.message_object_trees, strict=True):
            if task := awaited.get(shell.metadata.reply_to_message_id):
                task.announced_at, task.reply = time.monotonic(), Incoming(shell, tree)
        return answered is None and not answer.messages_list

    def has_news(self, node: int) -> bool:
        task = self._tasks.get(node)
        return task is not None and task.reply is not None and time.monotonic() >= task.not_before

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Take what has been uploaded of a reply that `scout` has found, and return the reply once it is whole."""
        (message_id,) = message_ids
        task = next((task for task in list(self._tasks.values()) if task.id == message_id), None)
        if task is None or (incoming := task.reply) is None:
            return []
        node = task.request.metadata.dst_node_id
        try:
            if not all(incoming.fetch(self._client.PullObject, _SERVER, one) for one in [*incoming.lacking]):
                now = time.monotonic()
                task.not_before = now + min((now - task.announced_at) / _WAITED_PER_PAUSE, _LONGEST_PAUSE_SECONDS)
                return []
            if incoming.is_parcel and incoming.notes.get(freight.TICKET) != task.ticket:
                raise Lost("one to an earlier task has taken its place")
            reply, has_failed = incoming.message(), incoming.shell.metadata.src_node_id != node
        except Lost as problem:
            has_failed = True
            reply = flower.error_reply(task.request, flower.REPLY_UNAVAILABLE, f"the reply is lost, as {problem}")
        flower.set_reply_to(reply, message_id)
        if self._tasks.get(node) is task:
            self._clear(node, has_failed)
        if incoming.is_parcel:
            (self._fast.add if incoming.notes.get(freight.IS_FAST) else self._fast.discard)(node)
        return [reply]

    def forget(self, node: int) -> None:
        self._fast.discard(node)
        self._clear(node, has_failed=True)

    def _clear(self, node: int, has_failed: bool) -> None:
        """Take the node's message and its reply off the SuperLink, which would keep them until the run ends."""
        if (task := self._tasks.pop(node, None)) is None:
            return
        spent = {task.parcel.tree.object_id if task.parcel else task.id, task.reply.id if task.reply else ""}
        if has_failed:  # the node may answer yet
            spent.update(self._ids.pop(node, ()))
        if spent := spent - {"", *self._ids.get(node, ())}:
            threading.Thread(target=self._delete, args=spent, daemon=True).start()

    def _pack(self, task: _Task, node: int) -> Outgoing:
        (ids := self._ids[node]).rotate(2)
        notes = self._notes | {freight.TICKET: task.ticket, freight.REPLY_ID: ids[1]}
        return Outgoing.as_parcel(task.request, LARGE_PIECE if node in self._fast else SMALL_PIECE, notes, ids[0])

    def _push(self, outgoing: Outgoing) -> str:
        answer = self._client.PushMessages(fleet_api.runtime_pb2.PushAppMessagesRequest(**outgoing.announcement))
        for name in filter(set(answer.objects_to_push).__contains__, outgoing.objects):
            self._client.PushObject(outgoing.upload_of(name, _SERVER, answer.session_id))
        return str(answer.message_ids[0])

    def _delete(self, *message_ids: str) -> None:
        with suppress(Exception):  # the run may have ended, and its messages with it
            for name in filter(None, message_ids):
                self._client.ConfirmMessageReceived(receipt(name, _SERVER, self._run_id))
