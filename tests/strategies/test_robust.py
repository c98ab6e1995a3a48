"""Median and TrimmedMean, and the faulty nodes that they are for."""

import numpy as np
import pytest

from fedext.core import keys, robust
from fedext.core.errors import RunError, SettingError
from fedext.strategies import FADAS, Constant, FedBuff, FedOpt, Median, TrimmedMean
from tests.helpers import client, descending, play

NEVER = 1000


def sending(deltas):
    return client(lambda call: call.reply(call.w - deltas[call.node], num_examples=10**call.node))


@pytest.mark.parametrize(("aggregator", "step"), [(Median(5), 0.3), (TrimmedMean(5), (0.2 + 0.3 + 0.7) / 3)])
def test_the_extremes_and_the_example_counts_are_ignored(aggregator, step):
    played = play(FedOpt(aggregator=aggregator), [1] * 5, sending([0.1, 0.2, 0.3, 0.7, 100]), num_rounds=1)
    assert played.w == pytest.approx(-step)


def test_each_coordinate_has_its_own_median():
    deltas = np.random.default_rng(0).normal(size=(7, 4))
    played = play(FedOpt(aggregator=Median(7)), [1] * 7, sending(deltas), model=np.zeros(4), num_rounds=1)
    assert played.w == pytest.approx(-np.median(deltas, axis=0))


def test_a_fast_node_fills_one_bucket_and_the_step_waits_for_the_others():
    # Node 0 sends 100 three times, and nodes 1 and 4 share a bucket: median(100, 0.3, 0.5).
    fleet, app = [1, [3.1, NEVER], 3.3, NEVER, [3.2, NEVER]], sending([100, 0.2, 0.5, 0, 0.4])
    played = play(FedBuff(2, aggregator=Median(3)), fleet, app, num_rounds=1)
    assert played.of("aggregate", "nodes") == [[0, 0, 0, 1, 4, 2]]
    assert played.w == pytest.approx(-0.5)


def test_nodes_are_dealt_out_again_where_a_bucket_stays_empty():
    fleet = [1, NEVER, NEVER] * 3  # 0, 3 and 6 are all in the first
    played = play(FedBuff(2, aggregator=Median(3)), fleet, sending([100, 0, 0, 0.2, 0, 0, 0.4]), num_rounds=1)
    assert (played.result.times[1], played.w) == (4, pytest.approx(-0.4))


def test_stale_deltas_are_ranked_as_they_are_and_discounted_afterwards():
    # Each node's second task began at version 0, but for that of node 2, which made version 1.
    strategy = FedBuff(3, staleness_weight=lambda staleness: 0.5**staleness, aggregator=Median())
    played = play(strategy, [1, 1, 1], sending([1, 2, 3]), num_rounds=2)
    assert played.of("aggregate", "staleness")[1] == [1, 1, 0]
    assert played.w == pytest.approx(-2 - 2 * 0.5)


def test_a_bad_node_cannot_move_the_statistics_either():
    app = client(lambda call: call.reply({"w": call.w, "n.running_mean": np.array([[1.0], [2.0], [1e9]][call.node])}))
    model = {"w": np.zeros(1), "n.running_mean": np.zeros(1)}
    assert play(FedOpt(aggregator=Median()), [1] * 3, app, model, num_rounds=1).arrays["n.running_mean"] == 2


@pytest.mark.parametrize("fault", ["flip", "noise"])
@pytest.mark.parametrize(
    "make", [lambda **own: FedBuff(3, None, 1, Constant(), **own), lambda **own: FADAS(3, None, 0.05, None, **own)]
)
def test_one_fast_faulty_node_ruins_the_mean_but_not_the_median(make, fault):
    def distance(**own):
        config = {"node_config": lambda node: {} if node else {keys.FAULT: fault}, "max_seconds": 300}
        return abs(play(make(**own), [0.2] + [1] * 5, descending([1] * 6), model=np.zeros(8), **config).w - 1).max()

    assert distance(aggregator=Median()) < 0.05
    assert distance() > (1 if fault == "flip" else 10 * distance(aggregator=Median()))


@pytest.mark.parametrize("compression", [None, "float16"])
def test_a_faulty_node_sends_ten_times_its_update_backwards_or_in_a_random_direction(compression):
    def update(fault):
        options = {"node_config": {keys.FAULT: fault}, "compression": compression, "num_rounds": 1}
        return play(FedOpt(), [1], client(lambda call: call.w + np.array([3, 4])), model=np.zeros(2), **options).w

    assert update("flip") == pytest.approx([-30, -40])
    assert np.linalg.norm(update("noise")) == pytest.approx(50, rel=1e-3)
    assert abs(update("noise")) != pytest.approx([30, 40], rel=0.01)


def test_too_few_nodes_for_the_buckets_end_the_run(monkeypatch):
    with pytest.raises(RunError, match=r"3 needed, 2 connected.*buckets"):
        play(FedBuff(aggregator=Median()), [1, 1], num_rounds=1)
    monkeypatch.setattr(robust, "_MOST_HELD", 50)
    with pytest.raises(RunError, match="50 updates have come from only 2 nodes, too few for 3 buckets"):
        play(FedBuff(aggregator=Median()), [1, 1, NEVER], num_rounds=1)


@pytest.mark.parametrize("make", [lambda: Median(2), lambda: TrimmedMean(4, 0.2), lambda: TrimmedMean(5, 0.5)])
def test_settings_that_withstand_nothing_are_refused(make):
    with pytest.raises(SettingError):
        make()
