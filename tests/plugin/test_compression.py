"""Small uploads, from any app. These tests need no PyTorch."""

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord
from flwr.client import NumPyClient
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg

from fedext import Fleet, VirtualGrid
from fedext.clients import compression_mod
from fedext.strategies import FedBuff, FedOpt, Send
from fedext.wire import compression
from tests.fake_grid import ThreadGrid
from tests.helpers import arrays_of, client, play, record, trace
from tests.plugin.test_numpy_clients import numpy_app

ZEROS = {"w": np.zeros(1000, np.float32)}
RAMP = np.linspace(-1, 1.55, 1000, dtype=np.float32)
SIZES = {None: 4000, "float16": 2000, "int8": 1008, "topk:0.01": 80}


def adding(change=RAMP, mods=None):
    return client(lambda call: call.reply({"w": call.w + change}), mods=mods)


def one_node_fedavg():
    return FedAvg(fraction_evaluate=0, min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1)


@pytest.mark.parametrize("strategy", [FedOpt, one_node_fedavg])
def test_top_k_sends_the_largest_and_keeps_the_rest_for_later(strategy):
    changes = [[0.5, -0.3, 0.1], [0.1, -0.2, 0.1], [0, 0, 0], [0, 0, 0]]
    app = client(lambda call: call.w + changes[call.task])
    _, models = trace(strategy(), [1], app, model=[0, 0, 0], num_rounds=4, compression="topk:0.33")
    np.testing.assert_allclose(models, [[0.5, 0, 0], [0.5, -0.5, 0], [0.5, -0.5, 0.2], [0.6, -0.5, 0.2]], atol=1e-7)


def test_top_k_looks_at_the_whole_model_and_ties_go_to_the_first():
    changes = {"a": np.array([1.0, -2, 1]), "b": np.array([[1.0, 3]]), "c": np.array(1.0)}
    app, model = client(lambda call: call.reply(changes)), {name: 0 * a for name, a in changes.items()}
    arrays = play(FedOpt(), [1], app, model, num_rounds=1, compression="topk:0.67").arrays
    assert {name: array.tolist() for name, array in arrays.items()} == {"a": [1, -2, 1], "b": [[0, 3]], "c": 0}


def test_int8_rounds_to_a_neighbour_and_is_right_on_average():
    change = np.array([-1, 1.55, *[0.123] * 20_000])
    w = play(FedOpt(), [1], client(lambda call: call.w + change), 0 * change, num_rounds=1, compression="int8").w
    assert set(w.round(5)) == {-1, 1.55, 0.12, 0.13}
    assert np.mean(w[2:].round(5) == 0.12) == pytest.approx(0.7, abs=4 * (0.7 * 0.3 / 20_000) ** 0.5)


def test_int8_keeps_a_constant_change_and_draws_by_seed_node_and_task():
    def after(rounds=1, nodes=1, change=RAMP, **options):
        played = play(FedOpt(), [1] * nodes, adding(change), ZEROS, num_rounds=rounds, compression="int8", **options)
        return (played.w / rounds).round(4).tolist()

    assert after(change=np.float32(0.25)) == [0.25] * 1000
    assert after() == after()
    assert after() not in (after(seed=1), after(nodes=2), after(rounds=2))


@pytest.mark.parametrize("strategy", [FedBuff, one_node_fedavg])
@pytest.mark.parametrize(("method", "size"), SIZES.items())
def test_the_clock_and_the_log_count_the_encoded_bytes(strategy, method, size):
    fleet = Fleet.scripted([1]).replace(up_mbps=0.008)  # a thousand bytes a second
    played = play(strategy(), fleet, adding(), ZEROS, num_rounds=1, compression=method)
    assert played.of("arrival", "bytes", "time") == [(size, pytest.approx(1 + size / 1000))]
    assert played.of("dispatch", "bytes") == [4000]


def test_float16_loses_little_because_it_sends_the_change():
    played = play(FedOpt(), [1], client(lambda call: call.w + 2**-10), 1000.0, num_rounds=1, compression="float16")
    assert played.w == 1000 + 2**-10


@pytest.mark.parametrize("method", ["float16", "int8", "topk:0.01"])
def test_statistics_counters_and_masks_stay_exact(method):
    exact = {"bn.running_var": RAMP**2, "count": np.array(2**40 + 1), "mask": np.array([0, -np.inf])}
    model = ZEROS | exact | {"bn.running_var": np.ones(1000, np.float32), "count": np.array(0)}
    app = client(lambda call: call.reply({"w": RAMP} | exact))
    arrays = play(FedOpt(), [1], app, model, num_rounds=1, compression=method).arrays
    np.testing.assert_equal({name: arrays[name] for name in exact}, exact)


@pytest.mark.parametrize("method", ["float16", "int8", "topk:1"])
def test_a_diverged_task_is_rejected_as_without_compression_and_spoils_no_later_one(method):
    app = client(lambda call: call.w + (1 if call.task else np.nan))
    played = play(FedOpt(), [1], app, num_rounds=1, compression=method)
    assert "NaN" in played.of("reject", "detail")[0]
    assert played.w == 1


@pytest.mark.parametrize(
    ("stype", "data"),
    [("int8", b"short"), ("float16", b"\0" * 6), ("topk", b"\xff" * 8), ("bfloat16", b"\0"), ("other", b"")],
)
def test_damaged_bytes_cost_one_task(stype, data):
    def train(call):
        reply = call.reply(call.w + 1)
        if not call.task:
            reply.content["arrays"]["w"] = Array("float64", (10**12,), f"fedext.{stype}", data)
        return reply

    played = play(FedOpt(), [1], client(train), num_rounds=1)
    assert (len(played.of("reject")), played.w) == (1, 1)


class Ramping(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + RAMP], 1, {}


@pytest.mark.parametrize("is_virtual", [False, True])
@pytest.mark.parametrize("make_app", [adding, lambda mods: numpy_app(Ramping, mods)], ids=["messages", "numpy"])
def test_the_mod_does_on_other_nodes_what_a_simulation_does(make_app, is_virtual):
    grid, events = ThreadGrid(make_app(mods=[compression_mod]), [100]), []
    result = FedOpt().start(
        VirtualGrid(grid, Fleet.scripted([1])) if is_virtual else grid,
        record(ZEROS),
        train_config=ConfigRecord({"local-steps": 1}),
        compression="topk:0.01",
        on_event=events.append,
    )
    assert [event["bytes"] for event in events if event["kind"] == "arrival"] == [80] * 3
    expected = np.zeros(1000)
    for task in range(3):  # the ten largest of what has built up
        expected[990 - 10 * task : 1000 - 10 * task] = (task + 1) * RAMP[990 - 10 * task : 1000 - 10 * task]
    np.testing.assert_allclose(arrays_of(result.arrays)["w"], expected, rtol=1e-6)
    simulated = play(FedOpt(), [1], make_app(mods=[compression_mod]), ZEROS, num_rounds=3, compression="topk:0.01")
    assert simulated.result.arrays == result.arrays


def test_a_node_without_the_mod_still_trains_and_is_named_once(caplog):
    result = FedOpt().start(ThreadGrid(adding(), [100]), record(ZEROS), compression="int8")
    np.testing.assert_allclose(arrays_of(result.arrays)["w"], 3 * RAMP, atol=1e-6)
    assert caplog.text.count("did not compress") == 1


def test_a_resumed_run_has_what_was_unsent_and_keeps_its_method(tmp_path):
    def run(rounds, method="topk:0.01", **options):
        return play(FedBuff(2), [1, 2.5], adding(), ZEROS, num_rounds=rounds, compression=method, **options).w

    run(3, out=tmp_path)
    np.testing.assert_array_equal(run(7, out=tmp_path, resume=True), run(7))
    with pytest.raises(ValueError, match="compression was"):
        run(9, "int8", out=tmp_path, resume=True)


@pytest.mark.parametrize("text", ["int4", "topk", "topk:0", "topk:5", "topk:1%", "topk:nan", "", 0.01, True])
def test_an_unknown_method_is_refused_with_the_known_ones(text):
    with pytest.raises(ValueError, match=r"topk:0\.01"):
        compression.parse(text)


def test_arrays_that_the_strategy_calls_statistics_stay_exact():
    app, model = client(lambda call: call.reply({"w": RAMP, "spread": RAMP})), ZEROS | {"spread": ZEROS["w"]}
    played = play(FedOpt(statistics=["spread"]), [1], app, model, num_rounds=1, compression="topk:0.01")
    np.testing.assert_array_equal(played.arrays["spread"], RAMP)
    assert np.count_nonzero(played.w) == 10


def test_a_numpy_client_that_leaves_frozen_arrays_out_sends_changes_of_the_right_ones():
    class Partial(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[1] + RAMP], 1, {}

    class Freezing(FedOpt):
        def open_round(self, run):
            return [Send(node=node, config={"frozen-arrays": ["a"]}, returns=["w"]) for node in run.draw(1)]

    grid, model = ThreadGrid(numpy_app(Partial, [compression_mod]), [100]), record({"a": RAMP * 9} | ZEROS)
    result = Freezing().start(grid, model, 1, compression="float16")
    np.testing.assert_allclose(arrays_of(result.arrays)["w"], RAMP, atol=1e-3)


def test_flowers_privacy_by_clipping_on_the_nodes_is_not_undermined():
    strategy = DifferentialPrivacyClientSideFixedClipping(one_node_fedavg(), 0.1, 0.01, 1)
    with pytest.raises(ValueError, match="break this strategy's privacy"):
        play(strategy, [1], adding(), ZEROS, num_rounds=1, compression="topk:0.01")
