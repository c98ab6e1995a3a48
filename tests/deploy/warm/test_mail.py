"""A node's transfers, on a clock that only the link and the node's pauses move."""

import math
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict

from fedext.deploy.warm import connection, mail
from fedext.wire import fleet_api, flower
from fedext.wire.freight import LARGE_PIECE, REPLY_ID, SMALL_PIECE, TICKET, Lost
from tests.helpers import record

ROUND_TRIP = 0.1


class Link:
    """`errors` are the statuses of the next calls, where None is a connection that fails."""

    def __init__(self):
        self.now, self.bytes_per_second, self.errors, self.sizes, self.pulls = 0.0, 125_000, [], [], []

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def _carry(self, size=0):
        self.now += ROUND_TRIP + size / self.bytes_per_second
        if self.errors:
            status = self.errors.pop(0)
            raise (
                httpx.HTTPStatusError("", request=None, response=httpx.Response(status))
                if status
                else httpx.ReadError("")
            )

    def PullMessages(self, request):
        self.pulls.append(self.now)
        return SimpleNamespace(messages_list=[])

    def PushMessages(self, request):
        self._carry()
        return SimpleNamespace(objects_to_push=[], session_id="")

    def PushObject(self, request):
        self.sizes.append(request.ByteSize())
        self._carry(self.sizes[-1])
        return SimpleNamespace(stored=True)


@pytest.fixture
def link(monkeypatch):
    link = Link()
    for module in (connection, mail):
        monkeypatch.setattr(module, "time", link)
    monkeypatch.setattr(fleet_api, "fleet_client", lambda *_: (link, b""))
    monkeypatch.setattr(connection.Connection, "wait_for_bell", lambda _: None)
    link.mail = mail.Mail(connection.Connection(fleet_api.node_flags(["--insecure"])))
    return link


def send(link, size):
    with flower.server_identity():
        content = RecordDict({"arrays": record({"w": np.zeros(size // 8)}), "metrics": MetricRecord()})
        reply = Message(content, reply_to=Message(RecordDict(), 5, "train"))
    link.sizes.clear()
    asked = SimpleNamespace(id="", is_parcel=True, notes={TICKET: "", REPLY_ID: ""})
    link.mail.send(reply, asked, 0.0, math.inf)
    return reply.content["metrics"]


def test_an_upload_of_many_pieces_is_timed_at_the_links_rate(link):
    send(link, 12_600_000)
    told = send(link, 8)
    waits = 48 * ROUND_TRIP  # between its 49 pieces
    assert told["upload-seconds"] == pytest.approx(12_600_000 / 125_000 + waits, rel=0.005)


def test_pieces_are_large_only_while_the_link_has_proved_fast(link):
    def piece():
        send(link, 3 * LARGE_PIECE)
        return max(link.sizes) // SMALL_PIECE * SMALL_PIECE

    link.bytes_per_second = 10**7
    assert (piece(), piece()) == (SMALL_PIECE, LARGE_PIECE)
    link.errors = [403]
    with pytest.raises(Lost):
        piece()
    assert piece() == SMALL_PIECE


def test_an_update_outlasts_an_outage_and_a_busy_database_but_not_a_lasting_fault(link):
    link.errors = [None] * 20 + [503, 500, 500]
    send(link, 10**5)
    assert (link.errors, len(link.sizes)) == ([], 1)
    link.errors = [500] * 100
    with pytest.raises(Lost, match="status 500"):
        send(link, 8)


def test_without_a_doorbell_it_asks_soon_after_a_reply_and_at_last_as_seldom_as_flower(link):
    send(link, 8)
    for _ in range(100):
        link.mail.next()
    gaps = np.diff(link.pulls)
    assert (gaps[0], gaps[-1]) == pytest.approx((0.02, 3))
