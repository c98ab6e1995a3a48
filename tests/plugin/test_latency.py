"""Latency injection, on a stand-in for the time module in which work takes exactly as long as a test says."""

import math

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from fedext import Fleet, VirtualGrid
from fedext.clients import LatencyClient, LatencyMod, latency
from fedext.fleet import Availability, Device, Slowdown
from fedext.strategies import FedAsync
from fedext.wire import legacy
from fedext.wire.flower import server_identity
from tests.fake_grid import ThreadGrid
from tests.helpers import assert_lawful, client, play, record

MODEL = record({"w": np.zeros(125_000)})  # 8 Mbit


class Time:
    now = 0.0

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(latency, "time", Time())
    return latency.time


@pytest.fixture(params=["mod", "mod around a NumPyClient", "wrapper"])
def make_app(request, clock):
    """Make a client of 40 examples whose real work takes `work` seconds."""

    def make(fleet, scale=1.0, work=0.0):
        def train(call):
            clock.sleep(work)
            return call.reply(num_examples=40, compute_seconds=work)

        class Client(NumPyClient):
            def fit(self, parameters, config):
                clock.sleep(work)
                return parameters, 40, {"compute-seconds": work}

        if request.param == "wrapper":
            return ClientApp(client_fn=lambda context: LatencyClient(Client(), context, fleet, scale).to_client())
        mods = [LatencyMod(fleet, scale)]
        return (
            client(train, mods=mods)
            if request.param == "mod"
            else ClientApp(lambda context: Client().to_client(), mods)
        )

    return make


def send(app, config, context=None):
    context = context or Context(1, 0, {"partition-id": 1}, RecordDict(), {"local-epochs": 2, "batch-size": 8})
    with server_identity():
        request = Message(RecordDict({"arrays": MODEL, "config": ConfigRecord(config)}), 0, "train")
    if app._call is None:
        return app(request, context)
    return legacy.translate_reply(app(legacy.translate_request(request), context), request)


FLEET = Fleet([Device(99), Device(0.5, down_mbps=8, up_mbps=2)])


@pytest.mark.parametrize(
    ("config", "scale", "work", "total", "compute"),
    [
        ({"local-steps": 20}, 1, 3.0, 1 + 10 + 4, 10),
        ({"local-steps": 20}, 0.1, 0.5, 1.5, 1),
        ({"local-steps": 20}, 0.1, 7.0, 7, 7),
        ({}, 1, 0.0, 1 + 2 * 5 * 0.5 + 4, 5),
    ],
)
def test_a_node_waits_out_the_difference(make_app, clock, config, scale, work, total, compute):
    reply = send(make_app(FLEET, scale, work), config)
    assert (clock.now, reply.content["metrics"]["compute-seconds"]) == pytest.approx((total, compute))


def test_bytes_in_the_config_are_charged_as_the_model_is(make_app, clock):
    send(make_app(FLEET), {"local-steps": 20, "table": bytes(2_000_000)})
    assert clock.now == pytest.approx((8 + 16) / 8 + 10 + 4)


def test_bytes_in_a_wrapped_clients_metrics_are_charged(clock):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [], 40, {"sketch": bytes(1_000_000)}

    context = Context(1, 0, {"partition-id": 1}, RecordDict(), {})
    LatencyClient(Client(), context, FLEET).fit([], {"local-steps": 20})
    assert clock.now == pytest.approx(10 + 8 / 2)


def test_scripted_speeds_and_slow_downs_carry_on_from_message_to_message(make_app, clock):
    app = make_app(Fleet([Device([1, 2], slowdowns=[Slowdown(10, start=3)])]))
    context, ends = Context(1, 0, {"partition-id": 0}, RecordDict(), {}), []
    for _ in range(3):
        send(app, {"local-steps": 1}, context)
        ends.append(clock.now)
    assert ends == [1, 3, 23]


def test_a_dropout_fails_the_task_part_way(make_app, clock):
    try:
        reason = send(make_app(FLEET.replace(dropout=1)), {"local-steps": 20}).error.reason
    except ConnectionError as error:
        reason = str(error)
    assert "dropped out" in reason
    assert 0 < clock.now < 11


def test_under_a_virtual_clock_nothing_sleeps(make_app, clock):
    app = make_app(FLEET.replace(dropout=1))
    assert play(FedAsync(), [1, 2], app, num_rounds=3).result.seconds == 2
    grid = VirtualGrid(ThreadGrid(app, [100, 201]), Fleet.scripted([1, 2]))
    assert FedAsync().start(grid, MODEL, 3, train_config=ConfigRecord({"local-steps": 1})).seconds == 2
    assert clock.now == 0


def test_a_node_outside_the_fleet_is_named(make_app):
    with pytest.raises(ValueError, match="1 devices, but this node's partition-id is 1"):
        send(make_app(Fleet.equal(1)), {})


def outcome(app, config, context=None):
    try:
        reply = send(app, {"local-steps": 20} | config, context)
    except ConnectionError as error:
        return str(error)
    return reply.error.reason if reply.has_error() else "done"


@pytest.mark.parametrize(
    ("sent_at", "took", "said"),
    [(0, 0, "for 2.500 s"), (5, 15, "done"), (30, 10, "for 12.500 s"), (110, 0, "for 7.500 s"), (145, 15, "done")],
)
def test_a_task_fails_once_its_device_is_offline(make_app, clock, sent_at, took, said):
    """A task takes 15 of the fleet's seconds, each of which is half a real one."""
    app = make_app(FLEET.replace(availability=Availability([(5, 40)], period=60)), scale=0.5)
    assert said in outcome(app, {"run-seconds": sent_at / 2})
    assert clock.now == took / 2


def test_under_flowers_strategies_a_node_counts_from_its_first_task(clock):
    fleet = FLEET.replace(availability=Availability([(0, 30)]), startup_seconds=2)
    app, context = client(mods=[LatencyMod(fleet)]), Context(1, 0, {"partition-id": 1}, RecordDict(), {})
    assert [(outcome(app, {}, context)[-9:], clock.now) for _ in range(2)] == [("done", 17), ("for inf s", 30)]


@pytest.mark.usefixtures("assemble_at_once")
def test_our_strategies_count_a_node_as_gone_until_its_device_is_back():
    fleet = Fleet([Device(1e-6, availability=Availability(windows)) for windows in ([], [(1.5, math.inf)])])
    events = []
    grid, config = ThreadGrid(client(mods=[LatencyMod(fleet)]), [100, 201]), ConfigRecord({"local-steps": 1})
    FedAsync().start(grid, MODEL, 2, train_config=config, on_event=events.append)
    assert_lawful(events)
    assert [event["kind"] for event in events if event.get("node") == 100] == ["dispatch", "leave", "failure"]
    assert [event["node"] for event in events if event["kind"] == "arrival"] == [201, 201]
