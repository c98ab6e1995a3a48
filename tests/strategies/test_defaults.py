"""What the asynchronous strategies do when they are given no argument."""

from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord

from benchmarks.defaults import three_sites
from fedext.strategies import Adam, FedAsync, FedBuff, FedCompass, FedOpt
from tests.cli.test_fashion_mnist import FOLDER
from tests.helpers import assert_lawful, client, descending, play, trace


@pytest.mark.slow
@pytest.mark.skipif(not FOLDER.is_dir(), reason="set FASHION_MNIST_DIR to the folder of the idx files")
def test_case_59_lenet_on_two_fast_sites_and_a_slow_one_ends_near_fedavg():
    def means(make):
        return np.mean([three_sites(make(), Path(FOLDER), seed) for seed in range(3)], axis=0)

    (accuracy, seconds), (fedavg_accuracy, fedavg_seconds) = means(FedBuff), means(FedOpt)
    assert fedavg_accuracy > 0.7
    assert accuracy > fedavg_accuracy - 0.05
    assert (seconds, fedavg_seconds) == (12 * 20 * 0.5, 8 * 20 * 20)


@pytest.mark.parametrize("nodes", [2, 3, 4, 5, 8, 12, 40, 100])
@pytest.mark.parametrize("kind", [FedBuff, FedAsync, FedCompass])
def test_nodes_that_train_to_the_optimum_bring_the_model_there(kind, nodes):
    # This is the hardest case for stale steps: each of them covers the whole distance.
    rounds = 12
    played = play(kind(), [1] * nodes, descending([1] * nodes, lr=1), max_seconds=rounds)
    assert played.w == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("speeds", [[1, 1], [1, 1.05], [1.05, 1]], ids=str)
def test_case_60_two_equal_sites_count_by_their_examples(speeds):
    app = descending([0, 1], lr=0.5, examples=[10, 90])
    played = play(FedBuff(weight_by_examples=True), speeds, app, num_rounds=40)
    assert played.w == pytest.approx(0.9)
    assert_lawful(played.events)


def test_weighted_equal_sites_are_fedavg():
    options = {"app": descending(range(6), examples=[1, 2, 4, 8, 16, 32]), "num_rounds": 5}
    ours, theirs = (trace(one, [1] * 6, **options)[1] for one in (FedBuff(weight_by_examples=True), FedOpt()))
    np.testing.assert_allclose(ours, theirs)


def test_a_weighted_node_waits_for_a_slow_one_only_a_tenth_of_its_task():
    played = play(FedBuff(weight_by_examples=True), [10, 1000], num_rounds=2)
    assert played.result.times == {0: 0, 1: 21, 2: 42}


def test_a_run_that_stops_during_that_wait_goes_on_as_an_unbroken_one(tmp_path):
    for seconds in (10.5, 50):
        played = play(FedBuff(weight_by_examples=True), [10, 1000], max_seconds=seconds, out=tmp_path, resume=True)
    assert played.result.times == {0: 0, 1: 21, 2: 42}


def test_weights_in_a_buffer_of_one_are_warned_of(caplog):
    play(FedBuff(1, weight_by_examples=True), [1, 1], num_rounds=1)
    assert "weight_by_examples does nothing" in caplog.text


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({}, 0.5),
        ({"server_lr": 1.0}, 1),
        ({"server_lr": 0.7}, 0.7),
        ({"buffer_size": 1}, 1),
        ({"concurrency": 1}, 1),
        ({"weight_by_examples": True}, 1),
        ({"server_optimizer": Adam(0.1)}, 0.1 * 0.1 / (np.sqrt(0.99e-6 + 0.01) + 1e-3)),
    ],
    ids=str,
)
def test_the_step_is_halved_only_where_nothing_about_it_was_said(settings, step):
    assert play(FedBuff(**settings), [1, 1], num_rounds=1).w == pytest.approx(step)


@pytest.mark.parametrize("first_variance", [1, 0.8], ids=["new", "trained"])
@pytest.mark.parametrize("make", [FedBuff, lambda: FedBuff(1), lambda: FedOpt(Adam(1.0)), FedCompass])
def test_case_61_variances_in_keras_order_stay_positive(make, first_variance):
    kernel, bias, scale, offset, mean = np.ones((2, 3)), np.zeros(3), np.ones(3), np.zeros(3), np.zeros(3)
    model = ArrayRecord([kernel, bias, scale, offset, mean, np.full(3, float(first_variance)), np.ones((3, 1))])

    def train(call):
        return call.reply(call.arrays | {"5": np.full(3, 0.01)}, local_steps=call.config["local-steps"])

    seen = []
    play(make(), [1] * 4, client(train), model, num_rounds=12, evaluate_fn=lambda _, a: seen.append(a["5"].numpy()))
    np.testing.assert_allclose(seen[1:], 0.01)
