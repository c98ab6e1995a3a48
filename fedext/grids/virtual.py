"""A Flower Grid whose time is simulated."""

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedext.core import checks
from fedext.core.errors import SettingError
from fedext.core.stored import Resumable
from fedext.fleet import Fleet
from fedext.fleet.fleet import digest_of
from fedext.grids.foreign import ForeignHost
from fedext.grids.jobs import Host
from fedext.grids.timeline import SAVED_CLASSES, Timeline
from fedext.runtime.clock import GridEvent, Replied
from fedext.wire import flower, records
from fedext.wire.flower import FlowerRun


class VirtualGrid(Resumable, Grid):
    """Wraps any Grid, and releases its replies in the order and at the times that a fleet dictates.

    Pass it to a strategy's `start` in that Grid's place. Tasks really train in the wrapped Grid, and nothing sleeps.
    Time passes only in `wait`, `pull_messages` and `send_and_receive`, and every time-out is in simulated seconds.

    The wrapped runtime keeps `context.state` and the random generators. So a run repeats only if the client has
    [`repeatable_mod`](docs/reference/flower-apps.md#flowers-simulation-runtime).

    Parameters
    ----------
    grid
        Where tasks train. It must have one node for each device. They are paired in order of node id.
    fleet
        The devices.
    seed
        Fixes the devices' variations and the sampling of fedext's strategies.
    run_config
        The app's `context.run_config`, if the clients read `local-epochs` or `batch-size` from it.
    connect_timeout
        Real seconds to wait for the wrapped Grid's nodes.

    Examples
    --------
    In a ServerApp that `flwr run` starts with ten SuperNodes:

    >>> from flwr.serverapp import ServerApp
    >>> from fedext import Fleet, VirtualGrid
    >>> app = ServerApp()
    >>> @app.main()
    ... def main(grid, context):
    ...     grid = VirtualGrid(grid, Fleet.phones(10), seed=0, run_config=context.run_config)
    ...     ...  # the app goes on as before, with strategy.start(grid, ...)
    """

    node_names: Mapping[int, str] = MappingProxyType({})
    saved_classes = SAVED_CLASSES
    _saved = ("_pushed", "_awaited", "_inbox", "_host", "_timeline")

    def __init__(
        self,
        grid: Grid | Host,
        fleet: Fleet,
        seed: int = 0,
        *,
        run_config: Mapping[str, Any] | None = None,
        connect_timeout: float = 60.0,
    ) -> None:
        if not isinstance(fleet, Fleet):
            raise SettingError("fleet must be a Fleet, such as Fleet.phones(100) or Fleet.scripted([0.1, 0.2]).")
        self.fleet = fleet
        self.seed = checks.whole("seed", seed, at_least=0)
        self._host = grid if isinstance(grid, Host) else ForeignHost(grid, connect_timeout)
        self.run_config = flower.run_config_of(self) | dict(run_config or {})
        self._timeline = Timeline(self._host, fleet, self.seed, self.run_config)
        self._pushed = 0
        self._awaited: dict[str, Message] = {}
        self._inbox: dict[str, Message] = {}

    @property
    def now(self) -> float:
        """Simulated seconds since the Grid was made."""
        return self._timeline.now

    @property
    def exhausted(self) -> bool:
        """Whether it is certain that nothing more will happen."""
        return self._timeline.exhausted

    def wait(self, until: float = math.inf) -> GridEvent | None:
        """Move on to the next reply, join or departure. If none comes by `until`, move there and return None."""
        event = self._timeline.advance(until)
        if isinstance(event, Replied):
            self._awaited.pop(event.message.metadata.reply_to_message_id, None)
        return event

    def queued_seconds(self, message_id: str) -> float:
        """Return 0: evaluation takes no time here, so it keeps no task back."""
        return 0.0

    def describe(self) -> dict[str, Any]:
        """Return what a run folder records about this Grid."""
        fleet = {"name": self.fleet.name, "devices": len(self.fleet), "digest": digest_of(self.fleet)}
        described = {"clock": "virtual", "seed": self.seed, "fleet": fleet, "run_config": self.run_config}
        if any(device.watts is None for device in self.fleet):
            return described
        powers = ([one.watts, one.watts if one.link_watts is None else one.link_watts] for one in self.fleet)
        return described | {"watts": dict(zip(self._timeline.nodes, powers, strict=True))}

    @property
    def run(self) -> FlowerRun:
        return self._host.run

    def set_run(self, run: FlowerRun) -> None:
        raise SettingError("Set the run on the wrapped Grid, before it is wrapped.")

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return self._timeline.online_nodes()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(message_id := f"virtual-{self._pushed}")
            self._pushed += 1
            flower.set_message_id(message, message_id)
            self._awaited[message_id] = flower.copy_message(message, records.detach(message.content))
            self._timeline.send(self._awaited[message_id])
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies that have arrived. If there are none yet, first move on by one event."""
        ids = list(message_ids)
        if self._inbox.keys().isdisjoint(ids) and not self._awaited.keys().isdisjoint(ids):
            self._receive_next(math.inf)
        return [self._inbox.pop(message_id) for message_id in ids if message_id in self._inbox]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Return the replies that arrive within `timeout`, in order. A late task keeps its node until it ends."""
        outstanding = dict.fromkeys(self.push_messages(messages))
        until = self.now + (math.inf if timeout is None else timeout)
        replies = []
        while outstanding and (event := self._receive_next(until)):
            if isinstance(event, Replied) and (answered := event.message.metadata.reply_to_message_id) in outstanding:
                del outstanding[answered]
                replies.append(self._inbox.pop(answered))
        for message_id in outstanding:
            self._give_up(message_id, timeout or 0.0)
        return replies

    def _receive_next(self, until: float) -> GridEvent | None:
        wanted = len(self._awaited)
        event = self.wait(until)
        if isinstance(event, Replied) and len(self._awaited) < wanted:
            self._inbox[event.message.metadata.reply_to_message_id] = event.message
        return event

    def _give_up(self, message_id: str, timeout: float) -> bool:
        """Stop waiting for a reply, and say whether its task will never start."""
        return self._timeline.withdraw(self._awaited.pop(message_id))
