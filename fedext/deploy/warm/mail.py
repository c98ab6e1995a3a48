"""Two more things make a task quick, and each needs fedext at the server's end too.

**Under a fedext strategy, a message travels packed.** Up to 64 kB, it takes one request on its way to the app. A larger
one goes in pieces of 256 kB, or of 2 MiB once the link has shown 1 MB/s. Otherwise each array is two objects, with a
request for each on every hop, which takes seconds for a ResNet. Flower's own strategies also look for replies only
every 3 s.

**Under `fedext deploy server`, nobody waits for a poll.** The server tells a waiting node when it has work, and the
strategy sees at once when there is a reply. On another SuperLink, the node asks every 20 ms just after a reply, and
then less and less often, down to Flower's once in 3 s.

The two ends agree on both by themselves, so devices and servers of release 0.1.0 work with later ones, at their old
speed.
"""

# This is how a node gets its messages and sends its replies: promptly, without flooding the server, and on any link.

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from flwr.app import Message, MessageType

from fedext.core import keys
from fedext.deploy.warm.connection import Connection
from fedext.wire import flower, freight, records
from fedext.wire.fleet_api import fleet_pb2
from fedext.wire.freight import LARGE_PIECE, SMALL_PIECE, Incoming, Lost, Outgoing, receipt

T = TypeVar("T")

_LEAST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 3.0  # Flower's own node always pauses for the longest
_WAITED_PER_PAUSE = 10  # so a pause adds a tenth at most to the wait that it ends
_FAST_BYTES_PER_SECOND = 10**6
_LANES = 2  # for Flower's many small objects. A parcel's pieces go one by one, so that they can be timed


@dataclass(frozen=True)
class _Transfer:
    """`seconds` is the link's own time. `elapsed` adds the waits between pieces, which grow with the size too."""

    size: int = 0
    seconds: float = 0.0
    elapsed: float = 0.0

    @property
    def is_fast(self) -> bool:
        return self.size > self.seconds * _FAST_BYTES_PER_SECOND


class Mail:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._quiet_since = time.monotonic()
        self._download = self._upload = _Transfer()

    def next(self) -> Incoming | None:
        """Wait for some seconds at most. Our gateway rings when there is work, and any other SuperLink is polled."""
        if self._connection.wait_for_bell() is False:
            return None
        answer = self._connection.call("PullMessages", fleet_pb2.PullMessagesRequest(node=self._connection.node))
        if answer.messages_list:
            return Incoming(answer.messages_list[0], answer.message_object_trees[0])
        _pause_after(self._quiet_since)
        return None

    def collect(self, incoming: Incoming, until: float) -> Message:
        connection, started = self._connection, time.monotonic()
        fetch = partial(incoming.fetch, connection.caller("PullObject", until), connection.node.node_id)
        size, seconds = 0, 0.0
        while incoming.lacking:
            if incoming.is_parcel:
                asked = time.monotonic()
                if got := fetch(next(iter(incoming.lacking))):
                    size, seconds = size + got, seconds + time.monotonic() - asked - connection.round_trip
                    continue
            elif all(_in_lanes(fetch, [*incoming.lacking])):
                break
            if time.monotonic() > until:
                raise Lost("its upload was never completed")
            _pause_after(started)
        elapsed = time.monotonic() - started - connection.round_trip if size else 0.0
        self._download = _Transfer(size, max(seconds, 0.0), max(elapsed, 0.0))
        if not incoming.is_parcel:  # a parcel's sender does this itself
            thanks = receipt(incoming.id, connection.node.node_id, incoming.shell.metadata.run_id)
            connection.call("ConfirmMessageReceived", thanks, until)
        request = incoming.message()
        flower.set_message_id(request, incoming.notes.get(freight.TICKET, incoming.id))  # a parcel's own id comes again
        return request

    def send(self, reply: Message, incoming: Incoming, app_seconds: float, until: float) -> None:
        flower.set_reply_to(reply, incoming.id)
        piece = LARGE_PIECE if self._upload.is_fast else SMALL_PIECE
        if as_parcel := incoming.is_parcel and reply.has_content():
            self._report_transfers(reply)
            notes = {freight.TICKET: incoming.notes[freight.TICKET], freight.IS_FAST: self._download.is_fast}
            outgoing = Outgoing.as_parcel(reply, piece, notes, incoming.notes[freight.REPLY_ID])
        else:
            outgoing = Outgoing.as_flowers(reply, piece)
        try:
            self._upload_objects(outgoing, app_seconds, until, as_parcel)
        except Lost:
            self._upload = _Transfer()  # the link may have become too slow for large pieces
            raise
        finally:
            self._quiet_since = time.monotonic()

    def _report_transfers(self, reply: Message) -> None:
        metrics = next(iter(records.metric_records(reply.content).values()), None)
        if metrics is not None and reply.metadata.message_type == MessageType.TRAIN:
            metrics.update({keys.DOWNLOAD_BYTES: self._download.size, keys.DOWNLOAD_SECONDS: self._download.elapsed})
            if self._upload.size:
                metrics.update({keys.UPLOAD_BYTES: self._upload.size, keys.UPLOAD_SECONDS: self._upload.elapsed})

    def _upload_objects(self, outgoing: Outgoing, app_seconds: float, until: float, as_parcel: bool) -> None:
        connection = self._connection
        fields = {"node": connection.node, "clientapp_runtime_list": [app_seconds], **outgoing.announcement}
        answer = connection.call("PushMessages", fleet_pb2.PushMessagesRequest(**fields), until)
        # Nothing is wanted if the server has taken the shell already, from a try whose answer was lost. It waits for
        # the objects all the same, and finds the session by itself.
        wanted = set(answer.objects_to_push or outgoing.objects)
        session = answer.session_id if answer.objects_to_push else ""
        refusals = 0

        def push(name: str) -> _Transfer:
            nonlocal refusals
            if refusals > 2 * _LANES:
                raise Lost("the SuperLink no longer waits for it")
            request = outgoing.upload_of(name, connection.node.node_id, session)
            started = time.monotonic()
            # An object is also refused if it is there already, so only several in a row are a sign.
            refusals = 0 if connection.call("PushObject", request, until).stored else refusals + 1
            return _Transfer(request.ByteSize(), time.monotonic() - started - connection.round_trip)

        names = filter(wanted.__contains__, outgoing.objects)
        transfers = map(push, names) if as_parcel else _in_lanes(push, names)
        large = [one for one in transfers if one.size >= SMALL_PIECE / 8]
        if large:
            seconds = max(math.fsum(one.seconds for one in large), 0.0)
            waits = (len(large) - 1) * connection.round_trip
            self._upload = _Transfer(sum(one.size for one in large), seconds, seconds + waits)


def _in_lanes(carry: Callable[[str], T], names: Iterable[str]) -> list[T]:
    lanes = ThreadPoolExecutor(_LANES)
    try:
        return list(lanes.map(carry, names))
    finally:
        lanes.shutdown(wait=False, cancel_futures=True)  # an interruption must not wait for a link that is down


def _pause_after(since: float) -> None:
    time.sleep(min(max((time.monotonic() - since) / _WAITED_PER_PAUSE, _LEAST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
