import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st

from fedext import Fleet
from fedext.fleet import Availability, Device
from fedext.strategies import Adam, TimelyFL
from fedext.strategies.timelyfl_plan import Estimate, find_layers, plan_round, trained_layers
from tests.helpers import assert_lawful, client, play

SIZES = {"a.w": 40, "b.w": 30, "c.w": 20, "d.w": 10}
MODEL = {name: np.zeros(size) for name, size in SIZES.items()}
CONFIG = {"local-steps": 4}


def train(call):
    """Descend towards the node's number plus 1, with as many examples."""
    steps, frozen, goal = call.config["local-steps"], call.config.get("frozen-arrays", []), call.node + 1
    metrics = {"local_steps": steps, "compute_seconds": 1.0, "num_examples": goal}
    if "probe" in call.config:
        return call.reply({}, probe=1, epoch_steps=3 * goal, **metrics)
    assert "stop-seconds" not in call.config, "the host's time must not steer a simulated client"
    trained = {name: goal + (w - goal) * 0.5**steps for name, w in call.arrays.items() if name not in frozen}
    return call.reply(trained, frozen_arrays=len(frozen), **metrics)


def run(fleet, config=CONFIG, num_rounds=1, strategy=None, **settings):
    strategy = strategy or TimelyFL(**{"server_optimizer": None, "slack": 0} | settings)
    return play(strategy, fleet, client(train), MODEL, config, num_rounds=num_rounds)


def plans(played):
    return [(e["node"], e["note"]["epochs"], e["note"]["share"]) for e in played.of("dispatch") if "share" in e["note"]]


@pytest.mark.parametrize("scale", [1, 0.07, 1000])
def test_the_worked_example_at_any_scale(scale):
    times = [(2, 1), (6, 2), (12, 4), (30, 2)]
    seconds, work = plan_round({n: Estimate(scale * epoch, scale * up) for n, (epoch, up) in enumerate(times)}, 2)
    assert seconds == pytest.approx(8 * scale)
    assert [w.epochs for w in work.values()] == [3, 1, 1, 1]
    assert [w.share for w in work.values()] == pytest.approx([1, 1, 0.5, 0.25])
    assert [w.report / scale for w in work.values()] == pytest.approx([7, 6, 6, 7.5])
    assert [trained_layers([40, 30, 20, 10], w.share) for w in work.values()] == [4, 4, 2, 1]


@pytest.mark.parametrize(
    ("speeds", "settings"),
    [([0.07] * 3, {"participation": k}) for k in (1, 2, 3)] + [([1, 9, 4], {"participation": 1.0, "max_epochs": 1})],
)
def test_where_it_is_fedavg(speeds, settings):
    ours, flowers = (
        run(speeds, num_rounds=3, **settings),
        run(speeds, num_rounds=3, strategy=FedAvg(fraction_evaluate=0)),
    )
    for name in MODEL:
        np.testing.assert_allclose(ours.arrays[name], flowers.arrays[name], atol=1e-12)
    assert ours.result.seconds == pytest.approx(3 * (1 + 4) * max(speeds)), "a probe and an epoch on the slowest"


def test_fast_nodes_do_more_epochs_and_slow_ones_upload_fewer_layers():
    played = run([0.25, 1, 2, 4], participation=2)
    assert plans(played) == [(0, 4, 1), (1, 1, 1), (2, 1, 0.3), (3, 1, 0.1)]
    assert sorted(played.of("arrival", "node", "bytes")[4:]) == [(0, 800), (1, 800), (2, 240), (3, 80)]
    assert played.result.seconds == 4 + 4
    x = [(node + 1) * (1 - 0.5**steps) for node, steps in enumerate([16, 4, 4, 4])]
    means = [np.average(x[:count], weights=range(1, count + 1)) for count in (2, 2, 3, 4)]
    assert [array[0] for array in played.arrays.values()] == pytest.approx(means)


def test_an_array_that_one_node_trained_takes_its_value():
    assert run([1, 4], participation=1).arrays["a.w"][0] == 1 - 0.5**4


def test_an_array_that_nobody_trained_keeps_its_value_and_its_moments():
    strategy = TimelyFL(participation=1, server_optimizer=Adam())
    played = run(Fleet.scripted([1, 4]).replace([0], availability=Availability([(0, 5)])), strategy=strategy)
    assert [bool(array.any()) for array in played.arrays.values()] == [False, False, False, True]
    assert strategy.state.moments.steps == {"d.w": 1}


@given(st.lists(st.floats(1, 8), min_size=1, max_size=6), st.integers(1, 6), st.sampled_from(["probe", "history"]))
def test_with_exact_estimates_everyone_is_on_time(speeds, k, estimate):
    fleet = Fleet(Device(speed, 0.1, 0.1) for speed in speeds)
    played = run(fleet, num_rounds=3, participation=k, estimate=estimate)
    assert [sorted(nodes) for nodes in played.of("aggregate", "nodes")] == [list(range(len(speeds)))] * 3
    assert not any(staleness for row in played.of("aggregate", "staleness") for staleness in row)


def test_without_local_steps_an_epoch_is_a_pass_over_the_nodes_data():
    assert run([1, 1], config={}, participation=2).of("dispatch", "steps") == [1, 1, 2 * 3, 6]


def test_a_probe_sees_its_rounds_speed_and_history_sees_the_last():
    speeds = [1, [1, 2]]
    assert plans(run(speeds, num_rounds=2, participation=1))[2:] == [(0, 1, 1), (1, 1, 0.3)]
    played = run(speeds, num_rounds=5, participation=1, estimate="history")
    assert_lawful(played.events)
    assert sum("probe" in note for note in played.of("dispatch", "note")) == 2
    assert played.of("aggregate", "nodes", "note")[1] == ([0], {"missed": [1], "empty_rounds": 0})
    assert played.of("drop", "node") == [1]
    assert plans(played)[-1] == (1, 1, 0.3), "the late reply has taught the new speed"


def test_slack_admits_a_small_delay():
    assert run([1, [1, 1.05]], num_rounds=2, estimate="history", slack=0.1).result.updates == 4
    assert run([1, [1, 1.05]], num_rounds=2, estimate="history").result.updates == 3


@pytest.mark.parametrize("estimate", ["probe", "history"])
@pytest.mark.parametrize("down_mbps", [0.1, np.inf])
def test_a_slow_uplink_costs_one_empty_round_and_is_then_planned_for(estimate, down_mbps):
    played = run(Fleet([Device(1, down_mbps, up_mbps=0.001)]), num_rounds=3, estimate=estimate)
    assert played.of("aggregate", "note")[-1]["empty_rounds"] == 1


def test_a_silent_node_sits_the_round_out():
    played = run([1, 1, 50], participation=3, probe_timeout=2)
    assert played.of("aggregate", "time", "nodes") == [(6, [0, 1])]


def test_a_last_layer_that_does_not_fit_is_assigned_all_the_same():
    played = run([1, 50], participation=1)
    assert (plans(played)[1], played.of("aggregate", "nodes")) == ((1, 1, 0.1), [[0]])


def test_ones_own_layers_and_costs():
    played = run([1, 2], participation=1, layers=[["d.w"], ["c.w", "b.w"], ["a.w"]], layer_costs=[2, 1, 1])
    assert plans(played)[1] == (1, 1, 0.5)
    assert (1, 8 * 90) in played.of("arrival", "node", "bytes")
    with pytest.raises(ValueError, match="each of the model's arrays once"):
        run([1], layers=[["a.w"]])
    with pytest.raises(ValueError, match="each of the 4 layers"):
        run([1], layer_costs=[1])


def test_a_layers_arrays_stay_together():
    shapes = {"conv.weight": (2, 2), "conv.bias": 2, "bn.weight": 2, "bn.running_var": 2, "fc.weight": (2, 2)}
    model = {name: np.zeros(shape) for name, shape in shapes.items()}
    assert find_layers(model) == [["conv.weight", "conv.bias"], ["bn.weight", "bn.running_var"], ["fc.weight"]]
    assert find_layers({str(i): a for i, a in enumerate(model.values())}) == [["0", "1", "2", "3"], ["4"]]


def test_busy_stragglers_do_not_shorten_the_rounds():
    played = run([1, 3, 90, 90], num_rounds=4)
    assert {note["round_seconds"] for note in played.of("dispatch", "note") if "share" in note} == {12}


def test_a_number_among_names_leaves_the_layers_grouped_by_name():
    model = {name: np.zeros(2) for name in ("0", "a.weight", "a.bias", "b.weight")}
    assert find_layers(model) == [["0"], ["a.weight", "a.bias"], ["b.weight"]]


def test_a_slow_node_may_be_left_with_a_last_layer_that_has_no_weights():
    model = {"a.w": np.zeros(4), "z.running_mean": np.zeros(4)}
    played = play(TimelyFL(participation=1), [1, 50], client(train), model, CONFIG, num_rounds=1)
    assert played.of("aggregate", "nodes") == [[1, 0]]


def test_a_round_waits_for_min_train_nodes_to_be_idle():
    # Probes end at 50. Node 1 misses the round, as a tenth of its 4 steps takes until 70.
    played = run([1, 50], participation=1, min_train_nodes=2, num_rounds=2)
    assert played.of("dispatch", "time")[:6] == [0, 0, 50, 50, 70, 70]


def test_a_round_does_not_wait_out_its_slack_for_a_node_that_has_failed():
    fleet = Fleet.scripted([1, 1]).replace([1], availability=Availability([(0, 3)]))
    assert run(fleet, slack=1).of("aggregate", "time", "nodes") == [(1 + 4, [0])]


def test_without_local_steps_a_probe_that_omits_the_epochs_size_is_named():
    app = client(lambda call: call.reply({}, probe=1, local_steps=1, compute_seconds=1.0))
    with pytest.raises(RuntimeError, match="lacks the metric 'epoch-steps'"):
        play(TimelyFL(), [1], app, MODEL, {}, num_rounds=1)
