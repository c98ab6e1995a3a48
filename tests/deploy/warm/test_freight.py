"""Messages taken apart for a SuperLink, and put together again."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from hypothesis import given, settings
from hypothesis import strategies as st

from fedext.deploy.warm import pipe
from fedext.wire import flower, parcel
from fedext.wire.freight import Incoming, Lost, Outgoing


def message_with(sizes):
    """Its arrays are all zeros, so that pieces would be alike but for their numbers."""
    arrays = ArrayRecord({f"w{-index}": Array(np.zeros(size, np.float32)) for index, size in enumerate(sizes)})
    odd = ArrayRecord({"empty": Array("", (), "own", b""), "step": Array(np.array(3))})
    config = ConfigRecord({"z": [1, 2], "a": b"\0", "東京": True})
    content = RecordDict({"model": arrays, "config": config, "odd": odd, "metrics": MetricRecord({"n": 0.5})})
    with flower.server_identity():
        return Message(content, 5, "train")


def stored(outgoing):
    """Flower's own store checks each object against its id."""
    store = InMemoryObjectStore()
    store.preregister(1, outgoing.tree)
    for name, make in outgoing.objects.items():
        store.put(name, make())
    return store


def fetched(outgoing, store):
    def pull(request):
        content = store.get(request.object_id)
        return SimpleNamespace(object_found=content is not None, object_available=bool(content), object_content=content)

    incoming = Incoming(outgoing.shell, outgoing.tree)
    for name in reversed([*incoming.lacking]):
        incoming.fetch(pull, 5, name)
    return incoming


def in_order(content):
    return [(name, list(record.items())) for name, record in content.items()]


@settings(max_examples=25, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 250, 16_352, 40_000]), max_size=5), st.sampled_from([250, 2**16, 2**18]))
def test_a_parcel_arrives_as_it_was_sent(sizes, piece):
    message = message_with(sizes)
    outgoing = Outgoing.as_parcel(message, piece, {"note": 1.5}, "a" * 64)
    incoming = fetched(outgoing, stored(outgoing))
    assert in_order(incoming.message().content) == in_order(message_with(sizes).content) == in_order(message.content)
    assert (incoming.is_parcel, incoming.notes["note"]) == (True, 1.5)


def test_a_parcel_takes_one_object_for_each_piece_and_flowers_form_two_for_each_array():
    message = message_with([2000 + index for index in range(128)])  # 1.07 MB
    assert len(Outgoing.as_parcel(message, 2**18, {}, "a" * 64).objects) == 5
    assert len(Outgoing.as_parcel(message_with([1000] * 4), 2**18, {}, "a" * 64).objects) == 0
    assert len(Outgoing.as_flowers(message, 2**18).objects) > 2 * 128


def test_flowers_form_keeps_to_the_size_of_a_piece():
    outgoing = Outgoing.as_flowers(message_with([10**6]), 2**18)
    assert max(len(make()) for make in outgoing.objects.values()) < 2**18 + 100
    incoming = fetched(outgoing, stored(outgoing))
    assert (incoming.is_parcel, incoming.message().content) == (False, message_with([10**6]).content)


def test_tasks_of_one_version_share_all_pieces_but_the_first():
    first, second = (Outgoing.as_parcel(message_with([10**5]), 2**18, {}, "a" * 64).tree for _ in range(2))
    assert first.object_id != second.object_id
    assert list(first.children) == list(second.children) != []


def test_a_parcel_without_one_of_its_pieces_is_lost():
    outgoing = Outgoing.as_parcel(message_with([10**5]), 2**18, {}, "a" * 64)
    store = stored(outgoing)
    del outgoing.tree.children[0]
    with pytest.raises(Lost, match="cut short"):
        fetched(outgoing, store).message()
    with pytest.raises(Lost, match="never completed"):
        fetched(outgoing, InMemoryObjectStore())


@pytest.mark.parametrize("label", [{}, {"outline": b"\xff", "inline": b"0"}, {"outline": 3, "inline": "text"}])
def test_a_damaged_parcel_is_lost(label):
    message = message_with([])
    message.content = RecordDict({"fedext-parcel": ConfigRecord(label)})
    shell = SimpleNamespace(object_id="", children=[])
    with pytest.raises(Lost, match="damaged"):
        Incoming(parcel.fleet_api.message_to_proto(message), shell).message()


def test_the_pipe_carries_a_message_or_an_error_with_the_context():
    message = message_with([0, 5])
    context = Context(1, 5, {"partition-id": 2}, message_with([7]).content, {"lr": 0.1}, series_id=9)
    both = io.BytesIO()
    for one in (message, Message(Error(2, "no"), reply_to=message)):
        pipe.send(both, *pipe.frames_of(one, context))
    both.seek(0)
    (first, given_context), (second, _) = pipe.receive_task(both), pipe.receive_task(both)
    assert (first.content, given_context, second.error.reason) == (message.content, context, "no")
    with pytest.raises(EOFError):
        pipe.receive_task(io.BytesIO(both.getvalue()[:300]))
