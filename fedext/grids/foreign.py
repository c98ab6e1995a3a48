"""Any Flower Grid as the host of a `VirtualGrid`."""

import math
import time

from flwr.app import Message
from flwr.serverapp import Grid

from fedext.core import keys
from fedext.core.errors import RunError
from fedext.grids.jobs import Host
from fedext.wire import flower, records
from fedext.wire.flower import FlowerRun, log
from fedext.wire.legacy import Translator

_POLL_SECONDS = 0.01
_NODE_POLL_SECONDS = 0.1


class ForeignHost(Host):
    """The Grid's own runtime holds `context.state` and the generators. Seeds go to the client's `repeatable_mod`."""

    def __init__(self, grid: Grid, connect_timeout: float) -> None:
        self.grid = grid
        self._translator = Translator(grid)
        self._connect_timeout = connect_timeout
        self._devices: dict[int, int] = {}
        self._running: dict[str, tuple[str, Message]] = {}  # the Grid's id -> our id, the request
        self._latest: dict[int, str] = {}  # node -> the Grid's id
        self._replies: dict[str, Message | None] = {}  # for each request that is not settled

    @property
    def run(self) -> FlowerRun:
        return self.grid.run

    def node_ids(self, count: int) -> list[int]:
        give_up = time.monotonic() + self._connect_timeout
        nodes = sorted(self.grid.get_node_ids())
        if len(nodes) < count:
            log.info("Waiting for nodes: %d needed, %d connected.", count, len(nodes))
        while len(nodes) < count and time.monotonic() < give_up:
            time.sleep(_NODE_POLL_SECONDS)
            nodes = sorted(self.grid.get_node_ids())
        if len(nodes) != count:
            raise RunError(f"The fleet has {count} devices, but {len(nodes)} nodes are connected. Make them equal.")
        self._devices = {node: device for device, node in enumerate(nodes)}
        return nodes

    def submit(self, request: Message, seed: int) -> None:
        message_id, node = request.metadata.message_id, request.metadata.dst_node_id
        # Flower's simulation runtime would run two messages to one node at once.
        while self._latest.get(node) in self._running:
            self._poll()
        self._replies[message_id] = None
        for config in records.config_records(request.content).values():
            config.update({keys.VIRTUAL_DEVICE: self._devices[node], keys.VIRTUAL_SEED: seed})
        if grid_id := self._translator.push(request):
            self._running[grid_id] = (message_id, request)
            self._latest[node] = grid_id
        else:
            self._keep(message_id, flower.error_reply(request, flower.CLIENT_RAISED, "the Grid refused the message"))

    def fetch(self, message_id: str) -> Message:
        while (reply := self._replies[message_id]) is None:
            self._poll()
        return reply

    def settle(self, message_id: str, keep_state: bool) -> None:
        self._replies.pop(message_id, None)

    def _poll(self) -> None:
        replies = list(self._translator.pull(self._running))
        for reply in replies:
            if running := self._running.pop(reply.metadata.reply_to_message_id, None):
                self._keep(running[0], reply)
        if not replies:
            expiry = min((r.metadata.created_at + r.metadata.ttl for _, r in self._running.values()), default=math.inf)
            if time.time() > expiry:
                raise RunError("A message outlived its TTL in the wrapped Grid, with neither a reply nor an error.")
            time.sleep(_POLL_SECONDS)

    def _keep(self, message_id: str, reply: Message) -> None:
        if message_id in self._replies:
            flower.set_reply_to(reply, message_id)
            self._replies[message_id] = reply
