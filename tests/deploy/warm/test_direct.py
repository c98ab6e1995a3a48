"""The direct Grid and the doorbell, on the handlers and the database of a real SuperLink, in this process."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.servicer.runtime import runtime_handlers

from fedext.deploy.server.doorbell import Doorbell
from fedext.wire import fleet_api, flower
from fedext.wire.direct import DirectGrid
from fedext.wire.freight import IS_FAST, PARCEL_HEARTBEAT_SECONDS, REPLY_ID, SMALL_PIECE, TICKET, Outgoing
from fedext.wire.peephole import DATABASE_VARIABLE
from tests.helpers import record
from tests.processes import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:alembic")
MODEL = record({"w": np.arange(100_000.0)})  # four small pieces


class Link:
    def __init__(self, database):
        self.database, self.pulls = database, []
        factories = (NoOpFederationManager(), ObjectStoreFactory(str(database)))
        self.state = LinkStateFactory(str(database), *factories).state()
        self.run_id = self.state.create_run(
            "", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self.nodes = [self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, bytes([n]), 30) for n in range(12)]
        for node in self.nodes:
            self.state.activate_node(node, PARCEL_HEARTBEAT_SECONDS)
        names = ("PushMessages", "PushObject", "PullObject", "ConfirmMessageReceived")
        handlers = ("push_messages", "push_object", "pull_object", "confirm_message_received")
        calls = {name: partial(self._call, handler) for name, handler in zip(names, handlers, strict=True)}
        client = SimpleNamespace(**calls, PullMessages=self._pull)
        run = SimpleNamespace(run_id=self.run_id)
        self.grid = DirectGrid(SimpleNamespace(_runtime_client=client, run=run, get_nodes=self.state.get_node_info), 5)
        self.grid.get_nodes()

    def _call(self, handler, request):
        return getattr(runtime_handlers, handler)(request, self.state, SimpleNamespace(run_id=self.run_id))

    def _pull(self, request):
        self.pulls.append(set(request.message_ids))
        return self._call("pull_messages", request)

    def request(self, node, model=MODEL):
        with flower.server_identity():
            request = Message(RecordDict({"arrays": model}), node, "train")
        request.metadata.__dict__["_run_id"] = self.run_id
        return request

    def send(self, node, model=MODEL):
        return self.grid.push_messages([self.request(node, model)])[0]

    def answer(self, node, content, **notes):
        """Announce a reply, and return what uploads each of its objects."""
        (request,) = self.state.get_message_ins(node, 1)
        label = request.content["fedext-parcel"]
        notes |= {TICKET: label[TICKET]}
        self.last = Outgoing.as_parcel(Message(content, reply_to=request), SMALL_PIECE, notes, label[REPLY_ID])
        return self.announce(self.last)

    def announce(self, outgoing):
        session = self.session()
        self.state.store_message_and_object_tree(fleet_api.message_from_proto(outgoing.shell), outgoing.tree, session)
        store = partial(self.state.store_object, self.run_id, session)
        return [partial(store, name, make()) for name, make in outgoing.objects.items()]

    def scout(self):
        return self.grid.is_worth_scouting() and self.grid.scout()

    def session(self):
        return self.state.start_session(self.run_id)

    def rows(self, table):
        with closing(sqlite3.connect(self.database)) as database:
            return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.fixture
def link(tmp_path, monkeypatch):
    monkeypatch.setenv(DATABASE_VARIABLE, str(tmp_path / "link.db"))
    monkeypatch.setattr("fedext.wire.direct._ROLL_CALL_SECONDS", 600)
    return Link(tmp_path / "link.db")


def test_a_stalled_upload_keeps_nobody_waiting_and_nothing_is_left_behind(link):
    (slow, quick), content = link.nodes[:2], RecordDict({"arrays": record({"w": -np.arange(100_000.0)})})
    ids = {node: link.send(node) for node in (slow, quick)}
    assert link.rows("objects") == 2 + 3, "all but the first piece are stored once"
    *uploads, last = link.answer(slow, content)
    for upload in (*uploads, *link.answer(quick, RecordDict({"arrays": record({"w": np.ones(10**5)})}))):
        upload()
    link.scout()
    assert link.grid.pull_messages([ids[slow]]) == []
    assert [reply.metadata.src_node_id for reply in link.grid.pull_messages([ids[quick]])] == [quick]
    last()
    (reply,) = link.grid.pull_messages([ids[slow]])
    assert (reply.content, reply.metadata.reply_to_message_id) == (content, ids[slow])
    assert link.grid.pull_messages([ids[slow]]) == []
    tables = ("objects", "message_ins", "message_res", "object_push_sessions")
    assert wait_until(lambda: not any(map(link.rows, tables)), 20)


def test_the_superlink_is_asked_only_for_what_its_database_shows_and_now_and_then_for_all(link):
    ids = [link.send(node) for node in link.nodes[:3]]
    assert not any(link.scout() for _ in range(3))
    link.answer(link.nodes[1], RecordDict({"metrics": MetricRecord({"n": 1})}))
    link.scout()
    assert link.pulls == [set(ids), {ids[1]}]
    assert [link.grid.has_news(node) for node in link.nodes[:3]] == [False, True, False]


def test_a_push_that_is_tried_again_is_delivered_once(link, monkeypatch):
    request = link.request(link.nodes[0])
    with monkeypatch.context() as patch:
        patch.setattr(link.state, "store_object", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            link.grid.push_messages([request])
    ids = link.grid.push_messages([flower.copy_message(request, request.content)])
    assert [message.metadata.message_id for message in link.state.get_message_ins(link.nodes[0], None)] == ids


def test_small_parcels_take_their_ids_in_turn_and_no_reply_counts_for_another_task(link):
    def outcome(message_id):
        link.scout()
        replies = link.grid.pull_messages([message_id])
        return [flower.reason_of(one) if one.has_error() else one.content["metrics"]["n"] for one in replies]

    node, small, replies = link.nodes[0], record({"w": [1.0]}), []
    for number in range(6):
        message_id = link.send(node, small)
        if replies:  # the node sends its last reply again, as it did not hear that the SuperLink had it
            link.announce(replies[-1])
            assert outcome(message_id) == []
        link.answer(node, RecordDict({"metrics": MetricRecord({"n": number})}))
        replies.append(link.last)
        assert outcome(message_id) == [number]
    assert (link.rows("objects"), link.rows("object_push_session_roots")) == (4, 4)
    message_id = link.send(node, small)
    link.announce(replies[-2])
    assert outcome(message_id) == ["the reply is lost, as one to an earlier task has taken its place"]
    assert link.send(node, small) not in {reply.shell.metadata.reply_to_message_id for reply in replies}
    assert wait_until(lambda: link.rows("objects") == 1, 20)


def test_a_message_that_is_given_up_is_deleted(link):
    link.send(link.nodes[0])
    link.grid.forget(link.nodes[0])
    assert wait_until(lambda: not link.rows("objects"), 20)


def test_pieces_grow_on_a_fast_link_and_shrink_after_a_failure(link):
    def pieces():
        message_id = link.send(node)
        return message_id, 1 + len(link.state.object_store.get_object_tree(message_id).children)

    node = link.nodes[0]
    message_id, first = pieces()
    link.answer(node, RecordDict(), **{IS_FAST: True})
    link.scout()
    link.grid.pull_messages([message_id])
    _, second = pieces()
    link.grid.forget(node)
    assert (first, second, pieces()[1]) == (4, 1, 4)


def test_the_doorbell_rings_for_a_node_until_it_takes_its_message(link, tmp_path):
    async def listen():
        bell = Doorbell(link.database)
        early = [asyncio.create_task(bell.wait(node, 60)) for node in link.nodes[1:]]  # ids above 2**63 among them
        assert await bell.wait(link.nodes[1], 0.05) is False
        for node in link.nodes[1:]:
            link.send(node)
        assert all(await asyncio.gather(*early))
        assert [await bell.wait(link.nodes[0], 0.05), await bell.wait(link.nodes[1], 60)] == [False, True]
        link.state.get_message_ins(link.nodes[1], 1)
        assert await bell.wait(link.nodes[1], 0.05) is False
        assert await Doorbell(tmp_path / "absent.db").wait(1, 60) is None

    asyncio.run(listen())
    assert not (tmp_path / "absent.db").exists()
