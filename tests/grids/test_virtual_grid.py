"""`VirtualGrid` around a Grid that is not ours."""

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet, VirtualGrid
from fedext.strategies import FedBuff
from fedext.wire.flower import server_identity
from tests.fake_grid import ThreadGrid
from tests.helpers import client, record

MODEL = record({"w": [0.0]})


@pytest.fixture(autouse=True)
def _inside_a_flower_run():
    with server_identity():
        yield


def one_step():
    return ConfigRecord({"local-steps": 1})


def make_grid(speeds=(2, 3, 100), **options):
    inner = ThreadGrid(client(), [100, 201, 302])
    return inner, VirtualGrid(inner, Fleet.scripted(speeds), **options)


def request(node):
    return Message(RecordDict({"arrays": MODEL, "config": one_step()}), node, "train")


def test_our_strategies_run_on_it_and_each_start_begins_at_zero():
    _, grid = make_grid()
    assert FedBuff(2).start(grid, MODEL, 3, train_config=one_step()).times == {0: 0, 1: 3, 2: 6, 3: 8}
    assert FedBuff(1).start(grid, MODEL, 1, train_config=one_step()).times == {0: 0, 1: 2}


def test_flowers_strategies_run_on_it_and_no_time_out_becomes_a_ttl():
    inner, grid = make_grid()
    result = FedAvg(fraction_evaluate=0).start(grid, MODEL, 2, timeout=500, train_config=one_step())
    assert (grid.now, result.arrays["w"].numpy()) == (200, pytest.approx(2))
    assert {message.metadata.ttl for message in inner.pushed} == {43200}


def test_all_tasks_in_flight_are_handed_over_before_any_is_awaited():
    inner, grid = make_grid()
    grid.push_messages([request(node) for node in grid.get_node_ids()])
    assert (len(inner.pushed), grid.now) == (3, 0)


def test_a_polling_loop_moves_the_clock_and_a_node_takes_its_messages_in_turn():
    _, grid = make_grid()
    ids, seen = grid.push_messages([request(201), request(100), request(100)]), []
    for _ in ids:
        (reply,) = grid.pull_messages(ids)
        seen.append((grid.now, ids.index(reply.metadata.reply_to_message_id)))
    assert seen == [(2, 1), (3, 0), (4, 2)]
    assert grid.pull_messages(ids) == []


def test_content_is_frozen_at_the_push():
    _, grid = make_grid()
    messages = [request(100), request(100)]
    ids = grid.push_messages(messages)
    messages[1].content["config"]["local-steps"] = 50
    grid.pull_messages(ids), grid.pull_messages(ids)
    assert grid.now == 4


def test_an_unknown_node_gives_an_error_reply():
    _, grid = make_grid()
    (reply,) = grid.send_and_receive([request(5)])
    assert reply.has_error()


def test_the_run_config_tells_the_size_of_a_task():
    _, grid = make_grid(run_config={"local-epochs": 5})
    assert FedBuff(1).start(grid, MODEL, 1).seconds == 10


@pytest.mark.parametrize("devices", [2, 4])
def test_the_nodes_must_match_the_fleet(devices):
    with pytest.raises(RuntimeError, match=f"{devices} devices, but 3 nodes"):
        make_grid([1] * devices, connect_timeout=0.1)


def test_waiting_when_nothing_more_can_happen_leaves_the_clock_where_it_is():
    _, grid = make_grid()
    grid.send_and_receive([request(100)])
    assert (grid.wait(), grid.now) == (None, 2)
