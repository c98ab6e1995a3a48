import math

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet
from fedext.core.errors import RunError
from fedext.fleet import Availability
from fedext.runtime.streak import MAX_FAILURES_IN_A_ROW
from fedext.strategies import AsyPFL, EventStrategy, FedAsync, FedBuff, FedOpt, Send, Stop, TimelyFL, Timer, Version
from tests.helpers import assert_lawful, client, play, record
from tests.strategies.contenders import CONFIG, MODEL, obedient


def test_a_nan_reply_is_rejected_and_logged():
    played = play(FedBuff(2), [[1, 9], [2, 9], 3], client(lambda call: [1, math.nan, 3][call.node]), num_rounds=1)
    assert played.w == 2
    assert played.of("reject", "node") == [1]


GOOD = {"w": np.float32([1]), "n": np.int64(1)}


def damaged(data):
    return {"arrays": ArrayRecord({"w": Array("float32", (1,), "numpy.ndarray", data), "n": Array(np.array(1))})}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ({"arrays": record(GOOD | {"w": np.float32([1, 2])})}, "shape (2,), not (1,)"),
        ({"arrays": record(GOOD | {"w": np.float32([np.inf])})}, "NaN or infinity"),
        ({"arrays": record(GOOD | {"w": np.float64([1e300])})}, "NaN or infinity"),
        ({"arrays": record(GOOD | {"w": np.array(["1"])})}, "dtype"),
        ({"arrays": record(GOOD | {"w": np.complex64([1j])})}, "dtype"),
        ({"arrays": record(GOOD | {"n": 1.5})}, "int64 cannot"),
        ({"arrays": record({"w": GOOD["w"]})}, "lacks the array 'n'"),
        ({"arrays": record(GOOD | {"x": 1})}, "'x', which was not asked for"),
        ({}, "0 ArrayRecords"),
        ({"one": record(GOOD), "two": record(GOOD)}, "2 ArrayRecords"),
        (damaged(b"junk"), "cannot be read"),
        (damaged(Array(GOOD["w"]).data[:-1]), "cannot be read"),
        (damaged(Array(GOOD["w"]).data[:20]), "cannot be read"),
        ({"arrays": record(GOOD), "metrics": MetricRecord({"num-examples": -1})}, "'num-examples' is -1"),
        ({"arrays": record(GOOD), "metrics": MetricRecord({"num-examples": math.nan})}, "not a finite number"),
        ({"arrays": record(GOOD), "metrics": MetricRecord({"num-examples": [1]})}, "not a finite number"),
    ],
)
def test_every_kind_of_bad_reply_costs_one_task(content, reason):
    def train(call):
        if call.task:
            return call.reply(GOOD)
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})} | content), reply_to=call.message)

    played = play(FedBuff(1), [1], client(train), {"w": np.float32([0]), "n": np.int64(0)}, num_rounds=1)
    (detail,) = played.of("reject", "detail")
    assert reason in detail
    assert (played.w, played.result.seconds) == (1, 2)


def test_a_reply_may_use_its_own_record_names_key_order_and_precision():
    def train(call):
        content = {"model": record({"n": 2.0, "w": np.float64([3])}), "stats": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=call.message)

    played = play(FedBuff(1), [1], client(train), GOOD, num_rounds=1)
    assert played.result.arrays == record({"w": np.float32([3]), "n": np.int64(2)})


def test_a_missing_metric_is_named():
    with pytest.raises(RunError, match="lacks the metric 'rows'"):
        play(FedBuff(weighted_by_key="rows"), [1], num_rounds=1)


def raising(nodes):
    def train(call):
        if call.node in nodes:
            raise KeyError("img")
        return call.w + 1

    return client(train)


def test_failures_are_bounded_and_the_clients_traceback_is_shown():
    def train(call):
        calls.append(call.node)
        raise KeyError("img")

    calls = []
    with pytest.raises(RunError, match=r"(?s)KeyError: 'img'.*test_faults\.py.*raise KeyError"):
        play(FedBuff(concurrency=5), [1] * 500, client(train), num_rounds=1)
    assert len(calls) <= MAX_FAILURES_IN_A_ROW + 10


def test_a_fast_broken_node_does_not_end_the_run_of_a_slow_healthy_one():
    played = play(FedAsync(), [1, 200], raising({0}), num_rounds=2)
    assert played.result.times[2] == 400


def test_a_handler_that_returns_no_message_is_a_failure():
    app = client(mods=[lambda message, context, call_next: None])
    with pytest.raises(RunError, match="returned NoneType"):
        play(FedBuff(), [1], app, num_rounds=1)


def test_a_time_out_frees_the_slot_at_once_and_the_node_when_it_answers():
    played = play(FedBuff(1, concurrency=1), [[30, 1]], timeout=10, num_rounds=1)
    assert played.of("failure", "time", "node", "reason") == [(10, 0, "timeout")]
    assert played.of("late", "time") == [30]
    assert (played.w, played.result.seconds) == (1, 31)
    both = play(FedBuff(1, concurrency=1), [[30, 1]] * 2, timeout=10, num_rounds=1)
    assert both.of("dispatch", "time") == [0, 10, 30]
    assert_lawful(both.events)


def test_an_arrival_at_the_very_time_out_is_on_time():
    assert not play(FedBuff(1), [10], timeout=10, num_rounds=2).of("failure")


def test_a_time_out_that_no_node_can_meet_ends_the_run():
    with pytest.raises(RunError, match="no reply within the timeout of 1 s"):
        play(FedBuff(), [5, 7], timeout=1, num_rounds=1)


def test_too_few_nodes_gets_a_waiting_message_and_then_an_error(caplog):
    with pytest.raises(RunError, match="2 needed, 1 connected"):
        play(FedBuff(min_available_nodes=2), [1], num_rounds=1)
    assert "Waiting for nodes: 2 needed, 1 connected" in caplog.text


def test_the_start_waits_for_enough_nodes():
    fleet = Fleet.scripted([1, 1]).replace([1], availability=Availability([(7, math.inf)]))
    assert play(FedBuff(min_available_nodes=2), fleet, num_rounds=1).of("dispatch", "time") == [7, 7]


def test_nodes_that_are_never_online_together_do_not_make_it_wait_for_ever():
    fleet = Fleet.scripted([1, 1]).replace([0], availability=Availability([(0, 1)], 2))
    fleet = fleet.replace([1], availability=Availability([(1, 2)], 2))
    with pytest.raises(RunError, match="2 needed"):
        play(FedBuff(min_available_nodes=2), fleet, num_rounds=1)


def test_tasks_that_never_fit_a_window_do_not_make_it_wait_for_ever():
    with pytest.raises(RunError, match="the node went offline"):
        play(FedBuff(), Fleet.scripted([5]).replace(availability=Availability([(0, 1)], 2)), num_rounds=1)


def test_a_fleet_that_has_left_for_good_is_an_error():
    with pytest.raises(RunError, match=r"stuck at version 2.*went offline"):
        play(FedBuff(1), Fleet.scripted([2]).replace(availability=Availability([(0, 5)])), max_seconds=100)


def test_a_run_that_ends_before_most_nodes_contribute_is_warned_of(caplog):
    play(FedAsync(), [1] * 10, num_rounds=10)
    assert "contributed" not in caplog.text
    play(FedAsync(), [1] * 10, num_rounds=3)
    assert "Only 3 of 10 nodes have contributed" in caplog.text


@pytest.mark.parametrize(
    ("strategy", "timeout"),
    [
        (FedOpt(deadline=50), None),
        (TimelyFL(probe_timeout=50), None),
        (AsyPFL(), 50),
        (FedAvg(fraction_evaluate=0), 50),
    ],
    ids=type,
)
def test_any_number_of_stragglers_may_miss_a_round(strategy, timeout):
    played = play(strategy, [1] * 20 + [900] * 400, obedient(), MODEL, CONFIG, timeout=timeout, num_rounds=2)
    assert played.result.updates == 40


def test_a_node_without_examples_does_not_hide_that_all_others_fail():
    with pytest.raises(RunError, match="ZeroDivisionError"):
        play(FedBuff(), [1] * 3, client(lambda call: 1 / 0 if call.node else call.reply(num_examples=0)), num_rounds=60)


def test_a_short_run_in_which_every_task_fails_is_an_error():
    with pytest.raises(RunError, match=r"Every task has failed.*KeyError"):
        play(FedAvg(fraction_evaluate=0), [1, 1], raising({0, 1}), num_rounds=2)


def test_a_node_without_examples_is_asked_ever_more_seldom_and_counts_once_it_has_some():
    app = client(lambda call: call.reply(num_examples=int(call.node == 0 or call.task > 2)))
    played = play(FedAsync(), [1, 0.5], app, num_rounds=17)
    assert [version for node, version in played.of("dispatch", "node", "version") if node == 1][:4] == [0, 2, 6, 14]
    assert played.of("aggregate", "nodes")[14] == [1]


@pytest.mark.parametrize(
    ("assign", "on_update", "message"),
    [
        (lambda run: run.draw(1), None, "assign gave 0"),
        (lambda run: [Timer(0.2)], None, "Time stands still"),
        (lambda run: [Timer(run.now - 1)], None, "has not passed"),
        (None, lambda update: dict(update.arrays), "not dict"),
        (None, lambda update: Version(update.arrays, [update]), "list of receipts"),
        (None, lambda update: Version({"w": np.zeros(9)}, []), "unlike the model"),
        (None, lambda update: Version({"w": np.full(1, np.nan)}, []), "NaN"),
    ],
)
def test_mistakes_in_a_strategy_of_ones_own_are_named(assign, on_update, message):
    class Own(EventStrategy):
        def initial_state(self, run):
            return None

        def assign(self, run):
            return assign(run) if assign else [Send(node=node, steps=np.int64(1)) for node in run.draw(1)]

        def on_update(self, run, update):
            return on_update(update)

    with pytest.raises(RunError, match=message):
        play(Own(), [1], client(lambda call: call.reply(local_steps=1)), num_rounds=1)


def test_a_supernodes_way_of_wrapping_an_error_is_taken_off():
    def as_a_supernode(call):
        return Message(Error(2, "<class 'own.errors.NoData'>:<'it's gone'>"), reply_to=call.message)

    with pytest.raises(RunError, match=r"node 0: NoData: it's gone$"):
        play(FedBuff(1), [1], client(as_a_supernode), num_rounds=1)


def test_a_run_of_ours_whose_only_tasks_have_failed_is_an_error():
    class Once(FedAsync):
        def assign(self, run):
            return [Stop("done")] if run.now else super().assign(run)

    with pytest.raises(RunError, match=r"Every task has failed.*KeyError"):
        play(Once(), [1], raising({0}), num_rounds=2)
