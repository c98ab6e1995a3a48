import math
import time
from collections import Counter

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet
from fedext.fleet import Availability, Device, Slowdown
from fedext.runtime.work import WorkMeter, next_occasion
from fedext.strategies import FedAsync, FedBuff
from tests.helpers import client, play


def arrivals(fleet, app=None, count=3, **options):
    return play(FedAsync(), fleet, app, num_rounds=count, **options).of("arrival", "time")


def test_transfers_count_array_bytes_in_each_direction():
    model = {"w": np.zeros(2_500_000, np.float32)}
    app = client(lambda call: call.reply(call.arrays))
    options = {"app": app, "count": 1, "model": model, "config": {"local-steps": 20}}
    assert arrivals(Fleet([Device(0.5, down_mbps=8, up_mbps=2)]), **options) == [10 + 10 + 40]
    assert arrivals(Fleet([Device(0.5, down_mbps=8, up_mbps=2, latency=0.25)]), **options) == [60.5]


def test_the_upload_is_timed_from_the_replys_real_size():
    played = play(
        FedAsync(), Fleet([Device(1, up_mbps=64e-6)]), client(lambda c: c.reply({"w": np.float32([1])})), num_rounds=1
    )
    assert played.result.seconds == 1.5


def test_fedscales_formula():
    mbps = 2209.616 * 1024 / 1e6
    fleet = Fleet([Device(3 * 153 / 1000, mbps, mbps, batch_size=1)])
    times = arrivals(fleet, count=1, model=np.zeros(8192 * 1024 // 64), config={"local-steps": 20, "batch-size": 20})
    assert times == [pytest.approx(183.6 + 7.415, abs=1e-3)]


def test_a_round_lasts_as_long_as_its_slowest_task_and_a_free_node_delivers_at_its_own_pace():
    assert play(FedAvg(fraction_evaluate=0), [2, 7, 3], num_rounds=2).result.times == {0: 0, 1: 7, 2: 14}
    nodes = play(FedBuff(), [2, 7, 3], max_seconds=60).of("arrival", "node")
    assert [nodes.count(node) for node in range(3)] == [60 // 2, 60 // 7, 60 // 3]


def test_nothing_sleeps(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("slept"))
    fast, slow = (play(FedBuff(2), [2 * scale, 3 * scale, 100 * scale], num_rounds=40) for scale in (1, 1000))
    assert fast.result.arrays == slow.result.arrays


def test_scripted_speeds_and_slow_downs():
    assert arrivals([[1, 2, 4]], count=4) == [1, 3, 7, 11]
    slowdowns = [Slowdown(2, start=1, end=9), Slowdown(3, start=3)]
    assert arrivals(Fleet([Device(1, slowdowns=slowdowns)]), count=4) == [1, 3, 9, 12]


def reporting(**metrics):
    return client(lambda call: call.reply(**metrics))


@pytest.mark.parametrize(
    ("config", "run_config", "metrics", "steps"),
    [
        ({"local-steps": 7}, {}, {"local_steps": 3, "num_examples": 100}, 7),
        ({}, {}, {"local_steps": 3, "num_examples": 100}, 3),
        ({"local-epochs": 2, "batch-size": 30}, {"local-epochs": 5}, {"num_examples": 100}, 8),
        ({}, {"local-epochs": 5, "batch-size": 10}, {"num_examples": 100}, 50),
        ({}, {}, {"num_examples": 100}, 4),
        ({"local_epochs": 2}, {"batch_size": 10}, {"num_examples": 100}, 20),
        ({"local-steps": 0}, {}, {}, 1),
        ({"local-steps": 10, "step-cost": 2, "extra-steps": 2, "extra-examples": 64, "batch-size": 16}, {}, {}, 26),
    ],
)
def test_the_work_of_a_task(config, run_config, metrics, steps):
    assert arrivals([1], reporting(**metrics), config=config, run_config=run_config) == [steps, 2 * steps, 3 * steps]


def test_assumed_work_is_warned_of_once(caplog):
    arrivals([1], reporting(num_examples=100), config={})
    assert caplog.text.count("assumes batch-size = 32") == caplog.text.count("assumes local-epochs = 1") == 1


def test_a_reported_step_count_is_measured_again_when_the_epochs_change():
    class Doubling(FedAsync):
        def configure_train(self, server_round, arrays, config, grid):
            config["local-epochs"] = 2**server_round
            return super().configure_train(server_round, arrays, config, grid)

    app = client(lambda call: call.reply(local_steps=call.config["local-epochs"]))
    assert play(Doubling(), [1], app, config={}, num_rounds=3).of("arrival", "time") == [2, 6, 14]


def test_the_hosts_timing_is_replaced_by_the_fleets():
    played = play(FedAsync(), Fleet([Device(3, latency=1)]), reporting(compute_seconds=0.001), num_rounds=1)
    assert played.result.train_metrics_clientapp[1]["compute-seconds"] == 3


def test_a_task_is_trained_only_when_its_computing_ends():
    trained = []
    play(FedAsync(), [2, 100], client(lambda call: trained.append(call.node)), max_seconds=5)
    assert trained == [0, 0]


def test_at_one_instant_departures_come_first_then_arrivals_by_node_then_joins():
    fleet = Fleet.scripted([1, 4, 9, 4, 9]).replace([0], availability=Availability([(4, math.inf)]))
    played = play(FedBuff(9, concurrency=5), fleet.replace([2, 3], availability=Availability([(0, 4)])), max_seconds=4)
    order = [(event["kind"], event["node"]) for event in played.events if event["time"] == 4 and "node" in event]
    assert order == [
        *[("leave", 2), ("leave", 3), ("arrival", 1), ("dispatch", 1)],
        *[("failure", 2), ("arrival", 3), ("join", 0), ("dispatch", 0)],
    ]


def test_going_offline_fails_the_task_and_its_state_is_not_committed():
    fleet = Fleet([Device(2, latency=1, availability=Availability([(0, 7.5), (10, math.inf)]))])
    played = play(FedAsync(1), fleet, client(lambda call: call.task + 1), num_rounds=2)
    assert played.of("failure", "time", "reason") == [(7.5, "offline")]
    assert (played.result.times[2], played.w) == (14, 2)


def test_dropouts_come_at_their_rate_and_at_uniform_moments():
    played = play(FedAsync(), Fleet.scripted([1]).replace(dropout=0.25), num_rounds=1500)
    sent = dict(played.of("dispatch", "task", "time"))
    lost_after = [time - sent[task] for task, time in played.of("failure", "task", "time")]
    assert len(lost_after) / len(sent) == pytest.approx(0.25, abs=0.03)
    assert np.percentile(lost_after, [25, 50, 75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.07)


def test_strategies_meet_the_same_devices():
    def durations(strategy):
        played = play(strategy, Fleet.phones(3), config={"local-steps": 1, "batch-size": 8}, max_seconds=100)
        sent = dict(played.of("dispatch", "task", "time"))
        return [event["time"] - sent[event["task"]] for event in played.of("arrival") if event["node"] == 1][:10]

    ours = durations(FedBuff(concurrency=2))
    assert ours == pytest.approx(durations(FedAvg(fraction_evaluate=0)))
    assert len({round(seconds, 9) for seconds in ours}) == 10


@pytest.mark.parametrize("examples", [-1, math.inf, math.nan])
def test_a_count_of_examples_that_cannot_be_true_is_charged_as_one_step(examples, caplog):
    played = play(FedAsync(), [1], reporting(num_examples=examples), config={}, max_seconds=2)
    assert played.of("reject", "time") == [1, 2]
    assert "assumes" not in caplog.text


def test_a_reply_that_says_nothing_of_its_size_is_one_step_with_a_warning(caplog):
    def train(call):
        content = RecordDict({"arrays": call.message.content["arrays"], "metrics": MetricRecord({"rows": 100})})
        return Message(content, reply_to=call.message)

    played = play(FedAsync(weighted_by_key="rows"), [1], client(train), config={}, num_rounds=2)
    assert played.of("arrival", "time") == [1, 2]
    assert caplog.text.count("assumes local-steps = 1") == 1


def test_a_nodes_examples_tell_the_size_of_its_next_task_at_any_batch_size():
    meter = WorkMeter({"local-epochs": 1})
    meter.learn(0, {"batch-size": 10}, {"num-examples": 100})
    assert meter.predict(0, {"batch-size": 25}, needs_batch_size=False).steps == 4


def test_a_probe_shares_its_draws_with_the_one_task_that_follows_it():
    occasions, just_probed = Counter(), set()
    are_probes = [True, False, False, True, True, False]
    assert [next_occasion(occasions, just_probed, 0, is_probe) for is_probe in are_probes] == [0, 0, 1, 2, 3, 3]


def test_a_nodes_training_and_its_evaluation_draw_different_numbers():
    app = client(lambda call: np.random.random(), evaluate=lambda call: {"drawn": np.random.random()})
    played = play(FedAsync(1, fraction_evaluate=1), [1], app, num_rounds=1)
    assert played.result.evaluate_metrics_clientapp[1]["drawn"] != played.w
