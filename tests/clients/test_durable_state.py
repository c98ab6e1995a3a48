"""A node's state when a resumed server sends it earlier messages again. The state lists the messages that made it."""

import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedext.clients import DurableState
from fedext.core import keys
from fedext.core.errors import RunError
from fedext.wire.flower import server_identity


@pytest.fixture
def send(tmp_path):
    def send(number, fails=False):
        def note(message, context):
            found = list(context.state["seen"]["numbers"]) if "seen" in context.state else []
            context.state["seen"] = ConfigRecord({"numbers": [*found, number]})
            if fails:
                raise MemoryError
            return Message(RecordDict({"found": ConfigRecord({"numbers": found})}), reply_to=message)

        with server_identity():
            config = ConfigRecord({keys.RUN_KEY: "run", keys.MESSAGE_NUMBER: number})
            request, context = Message(RecordDict({"config": config}), 7, "train"), Context(1, 7, {}, RecordDict(), {})
            return DurableState(tmp_path)(request, context, note).content["found"]["numbers"]

    return send


@pytest.mark.parametrize("again", range(10))
def test_a_message_starts_from_what_those_with_lower_numbers_left(send, again):
    for number in (1, 4, 5, 8):
        send(number)
    earlier = [number for number in (1, 4, 5, 8) if number < again]
    assert send(again) == earlier
    assert send(again + 1) == [*earlier, again]
    assert send(20) == [*earlier, again, again + 1]
    assert send(again) == earlier, "after a second resume"


def test_undone_work_stays_undone_when_the_repeated_task_fails(send):
    for number in (1, 2, 3):
        send(number)
    with pytest.raises(MemoryError):
        send(2, fails=True)
    assert send(4) == [1]


def test_a_message_from_before_what_is_kept_fails_and_the_next_one_works(send, tmp_path, monkeypatch):
    monkeypatch.setattr("fedext.store.node_state._MAX_EARLIER_FILES", 2)
    for number in (10, 20, 30, 40, 50):
        send(number)
    assert len(list(tmp_path.rglob("*.zip"))) == 3
    with pytest.raises(RunError, match="gone back further"):
        send(20)
    assert send(21) == [10, 20]


def test_removing_the_file_removes_its_past_too(send, tmp_path):
    for number in (1, 2, 3):
        send(number)
    next(tmp_path.glob("state-*.zip")).unlink()
    assert [send(4), send(2)] == [[], []]
