"""A message on its way into a SuperLink, or out of it.

A SuperLink takes a shell with a tree of ids in one request, and then each object of the tree in another. Flower's
own messages have objects for every record and array. A parcel has its outline in the shell, and its arrays too if
they are small: it then has no objects. Otherwise they are cut into numbered pieces, of which the first is the root.
"""

import secrets
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from flwr.app import ConfigRecord, Message, RecordDict

from fedext.core.errors import RunError
from fedext.wire import fleet_api, flower, parcel, records

# The heartbeat interval is all that a node may set and a ServerApp may read. This one says "I take parcels", and
# another form of parcel would need another.
PARCEL_HEARTBEAT_SECONDS = 30.125
# At 256 kbit/s they take 8 s and 66 s. A SuperLink gives an upload up when no piece has come for 180 s.
SMALL_PIECE, LARGE_PIECE = 2**18, 2**21
# The notes on parcels. A ticket tells a request from all others, and its reply repeats it.
TICKET, REPLY_ID, TIME_LIMIT, IS_FAST = "ticket", "reply-id", "time-limit", "is-fast"
_INLINE_BYTES = 2**16  # a SuperLink reads every unanswered shell at each poll
_LABEL, _NUMBER_BYTES, _SALT_BYTES = "fedext-parcel", 4, 16


class Lost(RunError):
    """The SuperLink no longer has the message, or what it has makes no sense."""


@dataclass(frozen=True)
class Outgoing:
    """`objects` makes each one only when it is sent, so that no second copy of a model is held."""

    shell: fleet_api.ProtoMessage
    tree: fleet_api.ObjectTree
    objects: Mapping[str, Callable[[], bytes]]

    @property
    def announcement(self) -> dict[str, Any]:
        return {"messages_list": [self.shell], "message_object_trees": [self.tree]}

    def upload_of(self, name: str, node: int, session: str) -> fleet_api.message_pb2.PushObjectRequest:
        return fleet_api.message_pb2.PushObjectRequest(
            node=fleet_api.Node(node_id=node),
            run_id=self.shell.metadata.run_id,
            session_id=session,
            object_id=name,
            object_content=self.objects[name](),
        )

    @classmethod
    def as_flowers(cls, message: Message, piece_bytes: int) -> Self:
        shell, tree, objects = fleet_api.objects_of(message, piece_bytes)
        return cls(fleet_api.message_to_proto(shell), tree, objects)

    @classmethod
    def as_parcel(cls, message: Message, piece_bytes: int, notes: Mapping[str, Any], inline_id: str) -> Self:
        """`notes` are for the other end, and not for its app. A parcel that has no pieces gets `inline_id`."""
        outline, data = parcel.pack(message.content)
        label, objects = ConfigRecord({**notes, "outline": outline, "inline": b""}), dict[str, Callable[[], bytes]]()
        data.insert(0, secrets.token_bytes(_SALT_BYTES))  # so that no other message has this root
        if sum(map(len, data)) <= _INLINE_BYTES:
            label["inline"] = b"".join(data)
        else:
            makers = [partial(_numbered, *piece) for piece in enumerate(parcel.cut(data, piece_bytes))]
            objects = {fleet_api.object_id(make()): make for make in makers}
        root, *others = objects or [inline_id]
        flower.set_message_id(shell := flower.copy_message(message, RecordDict({_LABEL: label})), root)
        tree = fleet_api.ObjectTree(object_id=root, children=[fleet_api.ObjectTree(object_id=one) for one in others])
        return cls(fleet_api.message_to_proto(shell), tree, objects)


def _numbered(number: int, views: list[memoryview]) -> bytes:
    return fleet_api.as_object(b"".join([number.to_bytes(_NUMBER_BYTES), *views]))


class Incoming:
    """A message whose shell has come. Its sender may still be uploading the objects that are `lacking`."""

    def __init__(self, shell: fleet_api.ProtoMessage, tree: fleet_api.ObjectTree) -> None:
        self.shell = fleet_api.message_from_proto(shell)
        self.id = tree.object_id
        label = records.config_records(self.shell.content).get(_LABEL) if self.shell.has_content() else None
        self.is_parcel = label is not None
        self.notes: dict[str, Any] = dict(label or {})
        parts = () if self.notes.get("inline") else fleet_api.iterate_object_tree(tree)
        self.lacking = dict.fromkeys(part.object_id for part in parts)
        if self.lacking and self.is_parcel:  # in the order of their upload
            self.lacking = {self.id: None} | self.lacking
        self._contents: dict[str, bytes] = {}

    def fetch(self, pull: Callable[[Any], Any], node: int, name: str) -> int:
        """Return the object's size, or 0 if it has not been uploaded yet."""
        asker, run_id = fleet_api.Node(node_id=node), self.shell.metadata.run_id
        answer = pull(fleet_api.message_pb2.PullObjectRequest(node=asker, run_id=run_id, object_id=name))
        if not answer.object_found:
            raise Lost("its upload was never completed")
        if not answer.object_available:
            return 0
        self._contents[name] = content = answer.object_content
        del self.lacking[name]
        return len(content)

    def message(self) -> Message:
        """Call this once, when nothing is lacking."""
        if self.shell.has_error():
            return self.shell
        try:
            return flower.copy_message(self.shell, self._unpacked() if self.is_parcel else self._inflated())
        except Exception as error:  # the bytes are a peer's
            raise Lost(f"it is damaged ({type(error).__name__}: {error})") from None

    def _inflated(self) -> RecordDict:
        whole: Any = fleet_api.inflate_object_from_contents(self.id, self._contents)
        content: RecordDict = whole.content
        return content

    def _unpacked(self) -> RecordDict:
        # As bytes, they sort by their numbers.
        numbered = (fleet_api.from_object(self._contents.pop(name)) for name in list(self._contents))
        pieces = deque(memoryview(piece)[_NUMBER_BYTES:] for piece in sorted(numbered))
        pieces.append(memoryview(self.notes["inline"]))
        (read := parcel.reader(pieces))(_SALT_BYTES)
        return parcel.unpack(self.notes["outline"], read)


def receipt(message_id: str, node: int, run_id: int) -> fleet_api.message_pb2.ConfirmMessageReceivedRequest:
    """With this, a SuperLink deletes a message's objects. One that no node has taken yet is then never delivered."""
    asker = fleet_api.Node(node_id=node)
    return fleet_api.message_pb2.ConfirmMessageReceivedRequest(node=asker, run_id=run_id, message_object_id=message_id)
