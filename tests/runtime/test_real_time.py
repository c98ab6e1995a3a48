"""Our strategies on a Grid that has no clock. Threads are ordered by events, never by how long things take."""

import threading

import pytest

from fedext.core.errors import RunError
from fedext.strategies import FedAsync, FedBuff, FedOpt
from tests.fake_grid import ThreadGrid
from tests.helpers import assert_lawful, client, record

pytestmark = pytest.mark.usefixtures("assemble_at_once")
MODEL = record({"w": [0.0]})
PATIENCE = 30


def test_a_stuck_node_holds_up_no_other():
    released = threading.Event()
    grid = ThreadGrid(client(lambda call: released.wait(PATIENCE) if call.node == 1 else call.w + 1), [100, 201])
    result = FedBuff(1).start(grid, MODEL, 5)
    released.set()
    assert result.arrays["w"].numpy() == 5


def test_a_slow_evaluation_holds_up_no_dispatch():
    trained = threading.Event()

    def evaluate(version, arrays):
        waits.append(trained.wait(PATIENCE))

    waits = []
    grid = ThreadGrid(client(lambda call: trained.set() if call.task == 3 else call.w), [100])
    FedBuff(1).start(grid, MODEL, 4, evaluate_fn=evaluate)
    assert waits == [True] * 5


def test_an_error_in_evaluate_fn_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        FedBuff(1).start(ThreadGrid(client(), [100]), MODEL, 2, evaluate_fn=lambda *_: 1 / 0)


def test_federated_evaluation_never_overlaps_a_nodes_task():
    lock, overlaps = threading.Lock(), []

    def exclusive(message, context, call_next):
        overlaps.append(not lock.acquire(blocking=False))
        threading.Event().wait(0.02)
        lock.release()
        return call_next(message, context)

    grid = ThreadGrid(client(evaluate=lambda call: {"w": call.w.item()}, mods=[exclusive]), [100])
    result = FedBuff(1, fraction_evaluate=1).start(grid, MODEL, 3)
    assert not any(overlaps)
    assert result.evaluate_metrics_clientapp[3] == {"w": 3}


def test_a_task_with_neither_reply_nor_error_ends_and_its_node_works_again():
    grid, events = ThreadGrid(client(), [100]), []
    grid.lose = lambda message: len(grid.pushed) == 1
    FedBuff(1).start(grid, MODEL, 1, timeout=0.5, on_event=events.append)
    assert_lawful(events)
    assert [event["kind"] for event in events][:5] == ["start", "dispatch", "failure", "late", "dispatch"]


def test_nodes_join_and_leave():
    def swap(call):
        if call.node == 0:
            grid.nodes[:] = [201]

    grid, events = ThreadGrid(client(swap), [100]), []
    FedAsync().start(grid, MODEL, 3, on_event=events.append)
    assert_lawful(events)
    assert [(e["kind"], e["node"]) for e in events if e["kind"] in ("join", "leave")] == [("leave", 100), ("join", 201)]


def test_the_wait_for_nodes_is_bounded(caplog):
    with pytest.raises(RunError, match="2 needed, 1 connected"):
        FedBuff(min_available_nodes=2).start(ThreadGrid(client(), [100]), MODEL, timeout=0.2)
    assert "Waiting for nodes" in caplog.text


def test_the_wait_behind_an_evaluation_is_not_held_against_a_task():
    def slowly(call):
        threading.Event().wait(3 if call.task == 1 else 0)
        return {"score": 1.0}

    events = []
    FedOpt(deadline=2, fraction_evaluate=1).start(
        ThreadGrid(client(evaluate=slowly), [100]), MODEL, 2, on_event=events.append
    )
    assert "failure" not in [event["kind"] for event in events]


def test_max_seconds_ends_a_run_in_which_no_node_answers():
    grid = ThreadGrid(client(), [100])
    grid.lose = lambda message: True
    assert FedBuff(1).start(grid, MODEL, max_seconds=0.05).stop_reason == "max_seconds"


def test_a_message_lives_for_twice_the_timeout():
    grid = ThreadGrid(client(), [100])
    FedBuff(1).start(grid, MODEL, 1, timeout=500)
    assert [message.metadata.ttl for message in grid.pushed] == [1000]
