import math

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st

from fedext import Fleet
from fedext.fleet import Availability, Device
from fedext.strategies import Constant, FedCompass, Momentum
from tests.helpers import assert_lawful, client, descending, play, trace

TARGETS = [[1.0, -2.0], [3.0, 0.5], [-1.0, 4.0]]


def counting(**metrics):
    """Add 1 to the model in every task."""
    return client(lambda call: call.reply(call.w + 1, local_steps=call.config["local-steps"], **metrics))


@pytest.mark.parametrize("factor", [1, 1.2, 1.5])
def test_figure_1(factor):
    played = play(FedCompass(latest_time_factor=factor), [6, 12, 15, 24, 30], counting(), config={}, max_seconds=1320)
    assert [(e["time"], e["node"] + 1, e["steps"], e["note"]["expected"]) for e in played.of("dispatch")[5:]] == [
        *[(120, 1, 100, 720), (240, 2, 40, 720), (300, 3, 28, 720)],
        *[(480, 4, 35, 1320), (600, 5, 24, 1320)],
        *[(720, 1, 100, 1320), (720, 2, 50, 1320), (720, 3, 40, 1320)],
        *[(1320, 1, 100, 1920), (1320, 2, 50, 1920), (1320, 3, 40, 1920), (1320, 4, 25, 1920), (1320, 5, 20, 1920)],
    ]


@pytest.mark.parametrize(("factor", "steps"), [(1.2, 40), (1.5, 47)])
def test_planning_from_the_latest_time_departs_from_figure_1(factor, steps):
    strategy = FedCompass(latest_time_factor=factor, anchor="latest")
    played = play(strategy, [6, 12, 15, 24, 30], counting(), config={}, max_seconds=480)
    assert played.of("dispatch", "node", "steps")[-1] == (3, steps)


def test_equal_nodes_do_rounds_of_fedavg_from_the_second_group_on():
    app = descending(TARGETS, lr=0.01, examples=[5, 20, 75])
    strategy = FedCompass(20, 100, server_lr=1, weight_by_examples=True)
    played, models = trace(strategy, [0.07] * 3, app, model=[0, 0], num_rounds=7)
    assert set(played.of("dispatch", "steps")[3:]) == {100}, "rounding error must not make it 99"
    options = {"model": models[3], "config": {"local-steps": 100}, "num_rounds": 3}
    np.testing.assert_allclose(models[4:], trace(FedAvg(fraction_evaluate=0), [1] * 3, app, **options)[1], atol=1e-12)


def test_one_node_at_rate_one_trains_locally():
    played = play(FedCompass(20, 100, server_lr=1), [1], descending([1], lr=0.01), num_rounds=3)
    assert played.w == pytest.approx(1 - 0.99**220)


@pytest.mark.parametrize(
    ("settings", "config", "steps"),
    [
        ({}, {"local-steps": 30}, [15, 30]),
        ({"step_ratio": 5}, {"local-steps": 30}, [6, 30]),
        ({"max_steps": 50}, {"local-steps": 30}, [10, 50]),
        ({}, {}, [20, 100]),
    ],
)
def test_the_step_range_follows_the_config(settings, config, steps):
    assert play(FedCompass(**settings), [1], counting(), config=config, num_rounds=2).of("dispatch", "steps") == steps


@pytest.mark.parametrize("settings", [{"step_ratio": 0.5}, {"step_ratio": 2, "min_steps": 3}], ids=str)
def test_a_step_ratio_that_cannot_hold_is_refused(settings):
    with pytest.raises(ValueError, match="step_ratio"):
        FedCompass(**settings)


@given(st.lists(st.floats(0.05, 1), min_size=1, max_size=8), st.sampled_from([1, 1.5]))
def test_at_constant_speeds_nobody_is_late_and_everyone_arrives_within_a_step_of_the_plan(speeds, factor):
    played = play(FedCompass(4, 20, latest_time_factor=factor), speeds, counting(), max_seconds=40)
    plans = {event["task"]: event["note"] for event in played.of("dispatch") if "note" in event}
    for task, node, time in played.of("arrival", "task", "node", "time"):
        if task in plans:
            assert -1e-6 <= plans[task]["expected"] - time <= speeds[node] + 1e-6
    assert "deadline" not in {note["trigger"] for note in played.of("aggregate", "note")}


@given(
    st.lists(st.lists(st.floats(0.05, 1), min_size=1, max_size=5), min_size=1, max_size=6), st.sampled_from([0, 0.2])
)
def test_steps_stay_in_range_no_group_outlives_its_time_and_no_update_is_lost(speeds, dropout):
    fleet = Fleet.scripted(speeds).replace(dropout=dropout)
    strategy = FedCompass(4, 20, server_lr=len(speeds), staleness_weight=Constant(), flush=True)
    played = play(strategy, fleet, counting(), max_seconds=40)
    assert_lawful(played.events)
    assert all(4 <= steps <= 20 for steps in played.of("dispatch", "steps"))
    latest = {e["note"]["group"]: e["note"]["latest"] for e in played.of("dispatch") if "note" in e}
    assert all(time <= latest.get(note["group"], math.inf) for time, note in played.of("aggregate", "time", "note"))
    assert played.w == pytest.approx(len(played.of("arrival")))


def test_a_fixed_overhead_is_planned_for_where_replies_time_their_computing():
    fleet = Fleet([Device(0.5, latency=5), Device(1, latency=5)])
    played = play(FedCompass(20, 100), fleet, counting(compute_seconds=1.0), max_seconds=80)
    # Node 0 returns at 20 and is due at 20 + 10 + 50. Node 1 returns at 30, with 50 s left, of which 10 are overhead.
    assert played.of("dispatch", "node", "steps")[2:4] == [(0, 100), (1, 40)]
    assert played.of("arrival", "time")[2:] == [80, 80]


def test_a_failure_closes_the_group_and_its_node_warms_up_again():
    fleet = Fleet.scripted([1, [1, 2]]).replace([1], availability=Availability([(0, 13), (20, math.inf)]))
    played = play(FedCompass(2, 10), fleet, counting(), max_seconds=20)
    assert played.of("aggregate", "time", "nodes")[2] == (13, [0])
    assert played.of("dispatch", "time", "node", "steps")[-1] == (20, 1, 2)


def test_a_newcomer_lowers_everyones_share():
    fleet = Fleet.scripted([1, 1]).replace([1], availability=Availability([(5, math.inf)]))
    _, models = trace(FedCompass(2, 100, server_lr=1), fleet, counting(), num_rounds=2)
    assert models.ravel().tolist() == [1, 1.5]


def test_with_more_nodes_than_slots_a_freed_slot_goes_to_another_and_shares_follow_the_concurrency():
    played = play(
        FedCompass(2, 10, server_lr=1, staleness_weight=Constant(), concurrency=4), [1] * 20, counting(), num_rounds=60
    )
    assert set(played.of("dispatch", "node")) == set(range(20))
    assert played.w == played.result.updates / 4
    holding = 0
    for event in played.events:
        holding += (event["kind"] == "dispatch") - len(event["nodes"] if event["kind"] == "aggregate" else ())
        assert holding <= 4


@pytest.mark.parametrize(("nodes", "rate"), [(1, 1), (3, 1.2), (9, 1.8), (20, 1.8)])
def test_the_default_rate_is_lower_for_few_nodes(nodes, rate):
    assert play(FedCompass(), [1] * nodes, counting(), num_rounds=1).w == pytest.approx(rate / nodes)


def test_it_takes_a_server_optimiser():
    _, models = trace(FedCompass(server_optimizer=Momentum(beta=0.5)), [1], counting(), num_rounds=3)
    assert models.ravel().tolist() == [1, 2.5, 4.25]


def test_min_steps_may_equal_the_configs_steps():
    played = play(FedCompass(min_steps=30), [1], counting(), config={"local-steps": 30}, num_rounds=2)
    assert played.of("dispatch", "steps") == [30, 30]


def test_a_node_that_could_do_no_step_before_the_next_merge_gets_the_fewest():
    # Node 1 returns at 60. Node 0 is due at 62 and then at 72, which leaves floor(12 / 30) = 0 steps.
    played = play(FedCompass(2, 10), [1, 30], counting(), max_seconds=60)
    assert played.of("dispatch", "time", "node", "steps")[-1] == (60, 1, 2)


def test_by_default_a_nodes_share_does_not_depend_on_its_examples():
    app = client(lambda call: call.reply(call.w + 1, local_steps=2, num_examples=[5, 15][call.node]))
    _, models = trace(FedCompass(2, 2, server_lr=1, staleness_weight=Constant()), [1, 1], app, num_rounds=2)
    assert models.ravel().tolist() == [0.5, 1]


def test_a_server_optimiser_keeps_its_own_rate_among_many_nodes():
    assert play(FedCompass(server_optimizer=Momentum(0.5)), [1] * 4, counting(), num_rounds=1).w == 0.5 / 4
