"""A message's records as one run of bytes, since Flower would send each array by itself, at several requests each."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from flwr.app import RecordDict

from fedext.wire import fleet_api, records
from fedext.wire.flower import entries

_LENGTH_BYTES = 8


def pack(content: RecordDict) -> tuple[bytes, list[bytes]]:
    """Return an outline, in which each array holds only its length, and the arrays' own bytes."""
    outline, data = records.detach(content), []
    for record in records.array_records(outline).values():
        for array in entries(record).values():
            data.append(array.data)
            array.data = len(array.data).to_bytes(_LENGTH_BYTES)
    return fleet_api.recorddict_to_proto(outline).SerializeToString(), data


def unpack(outline: bytes, read: Callable[[int], bytes]) -> RecordDict:
    content = fleet_api.recorddict_from_proto(fleet_api.ProtoRecordDict.FromString(outline))
    for record in records.array_records(content).values():
        for array in entries(record).values():
            length = int.from_bytes(array.data)
            array.data = read(length)
            if len(array.data) != length:
                raise EOFError("its arrays are cut short")
    return content


def cut(data: Iterable[bytes], size: int) -> Iterator[list[memoryview]]:
    """Yield pieces of `size` bytes, and then the rest. Each is a list of views, so nothing is copied."""
    piece: list[memoryview] = []
    room = size
    for view in (memoryview(part) for part in data):
        while len(view) >= room:
            yield [*piece, view[:room]]
            piece, view, room = [], view[room:], size
        if view:
            piece.append(view)
            room -= len(view)
    if piece:
        yield piece


def reader(pieces: deque[memoryview]) -> Callable[[int], bytes]:
    """Read across the pieces, and let go of each that is used up."""

    def read(length: int) -> bytes:
        joined = io.BytesIO()
        while pieces and (lacking := length - joined.tell()):
            joined.write((piece := pieces.popleft())[:lacking])
            if len(piece) > lacking:
                pieces.appendleft(piece[lacking:])
        return joined.getvalue()

    return read
