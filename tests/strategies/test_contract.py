"""What every strategy must do."""

import math
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Result, Strategy
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Subset

from fedext import Fleet, Target, simulate
from fedext.clients import TorchClient
from fedext.core.errors import RunError
from fedext.fleet import Availability, Device, Variation
from fedext.tasks.datasets import digits
from tests import helpers
from tests.fake_grid import ThreadGrid
from tests.helpers import assert_lawful, record
from tests.strategies.contenders import CONFIG, MODEL, STRATEGIES, obedient, train

pytestmark = pytest.mark.parametrize("make", STRATEGIES.values(), ids=list(STRATEGIES))
SPEEDS = [0.25, 0.5, 0.75, 2]


def play(strategy, fleet=SPEEDS, app=None, **options):
    return helpers.play(strategy, fleet, app or obedient(), MODEL, CONFIG, **options)


def test_it_is_a_flower_strategy_that_learns(make):
    played = play(make(), num_rounds=60)
    assert isinstance(make(), Strategy)
    assert isinstance(played.result, Result)
    assert played.w == pytest.approx(1, abs=0.15)
    assert list(played.result.times) == list(range(61))


def test_keys_shapes_and_dtypes_survive_and_statistics_stay_in_range(make):
    def check(version, arrays):
        arrays = helpers.arrays_of(arrays)
        assert [(n, a.shape, a.dtype) for n, a in arrays.items()] == [(n, a.shape, a.dtype) for n, a in MODEL.items()]
        assert (arrays["norm.running_var"] >= 0.00999).all()
        assert (arrays["norm.running_var"] <= 0.02).all()

    arrays = play(make(), num_rounds=30, evaluate_fn=check).arrays
    assert arrays["norm.running_mean"] == pytest.approx(0.5, abs=0.01)
    assert arrays["norm.num_batches_tracked"] > 0
    assert arrays["norm.flag"].tolist() == [True, False]
    assert arrays["norm.mask"].tolist() == [0, -math.inf]


def test_the_same_object_and_seed_repeat_a_run(make):
    strategy, fleet = make(concurrency=3), Fleet.phones(6).replace(dropout=0.1)
    first, again, other = (play(strategy, fleet, num_rounds=12, seed=seed) for seed in (1, 1, 2))
    assert (first.events, first.result.arrays) == (again.events, again.result.arrays)
    assert first.events != other.events


@pytest.mark.parametrize("factor", [2, 1024])
def test_scaling_every_duration_scales_the_times_and_changes_no_model(make, factor):
    fast, slow = (play(make(), [scale * s for s in SPEEDS], num_rounds=15) for scale in (1, factor))
    assert slow.result.arrays == fast.result.arrays
    assert slow.result.times == {version: factor * time for version, time in fast.result.times.items()}


def test_no_decision_depends_on_how_long_a_running_task_will_take(make):
    runs = [play(make(), [0.25, 0.5, [0.75, 0.75, third]], max_seconds=100) for third in (3, 9)]
    first_difference = next(one for one, other in zip(*(run.events for run in runs), strict=False) if one != other)
    assert (first_difference["kind"], first_difference["node"]) == ("arrival", 2)


@pytest.mark.broad
def test_late_nodes_start_from_the_version_then_current(make):
    fleet = Fleet.scripted([0.4] * 10).replace(range(5, 10), availability=Availability([(50, math.inf)]))
    played = play(make(), fleet, max_seconds=80)
    assert_lawful(played.events)
    late = [event for event in played.of("dispatch") if event["node"] >= 5]
    assert {event["node"] for event in late} == set(range(5, 10))
    assert min(event["time"] for event in late) >= 50
    assert min(event["version"] for event in late) > 0


def test_replies_from_no_examples_change_nothing(make):
    played = play(make(), app=obedient(partial(train, examples=0)), num_rounds=3)
    assert (played.result.arrays, played.result.stop_reason) == (record(MODEL), "no_examples")


def test_nodes_without_examples_hardly_slow_the_others(make):
    full = [1, 2, 2][: max(2, make().nodes_needed)]
    app = obedient(lambda call: train(call, examples=8 * (call.node < len(full))))
    alone, beside = (play(make(concurrency=len(f)), f, app, max_seconds=60) for f in (full, [*full, 0.01, 0.01]))
    assert_lawful(beside.events)
    assert {node for nodes in beside.of("aggregate", "nodes") for node in nodes} == set(range(len(full)))
    assert beside.result.updates >= 0.8 * alone.result.updates


def test_a_node_that_sends_nan_is_never_applied(make):
    def poisoned(call):
        answer = train(call)
        if call.node == 1 and "w" in answer.content.get("arrays", ()):
            answer.content["arrays"].update(record({"w": np.float32([1, np.nan, 1])}))
        return answer

    played = play(make(), app=obedient(poisoned), num_rounds=20)
    assert set(played.of("reject", "node")) == {1}
    assert all(1 not in nodes for nodes in played.of("aggregate", "nodes"))
    assert np.isfinite(played.w).all()


def test_when_every_client_raises_the_run_ends_with_their_error(make):
    def broken(call):
        raise OSError("the disk is gone")

    with pytest.raises(RunError, match="OSError: the disk is gone"):
        play(make(), app=obedient(broken), num_rounds=5)


def test_evaluation_changes_nothing_else(make):
    def noisy(call):
        return train(call, examples=np.random.randint(5, 9) + call.task)

    fleet = Fleet.phones(6).with_churn(200, 40)
    off = play(make(concurrency=4), fleet, obedient(noisy), num_rounds=15)
    on = play(
        make(concurrency=4, fraction_evaluate=0.5),
        fleet,
        obedient(noisy),
        num_rounds=15,
        evaluate_fn=lambda *_: np.random.seed(None),
    )
    assert [event for event in on.events if event["kind"] != "federated_evaluate"] == off.events
    assert on.result.arrays == off.result.arrays
    assert "error" in on.result.evaluate_metrics_clientapp[15]
    assert on.result.evaluate_metrics_by_node[15]


def test_the_callers_arguments_are_not_changed(make):
    arrays, config = record(MODEL), ConfigRecord(dict(CONFIG))
    simulate(make(), obedient(), arrays, Fleet.scripted(SPEEDS), num_rounds=3, train_config=config)
    assert (arrays, config) == (record(MODEL), CONFIG)


def test_it_runs_on_a_grid_in_real_time(make):
    events = []
    grid = ThreadGrid(obedient(), [700, 801, 902])
    result = make().start(grid, record(MODEL), 6, train_config=ConfigRecord(dict(CONFIG)), on_event=events.append)
    assert_lawful(events)
    assert len(result.times) == 7
    assert result.arrays["w"].numpy().min() > 0


@pytest.mark.broad
def test_it_keeps_a_batch_norm_net_learning_on_phones_with_churn(make):
    data = digits(None)
    parts = [Subset(data.train, range(start, len(data.train), 12)) for start in range(12)]
    app = TorchClient(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)),
        parts,
        device="cpu",
    )
    fleet = Fleet.phones(12).replace(dropout=0.05).with_churn(online_seconds=300, offline_seconds=100)
    played = helpers.play(
        make(concurrency=6),
        fleet,
        app,
        app.initial_arrays(),
        {"local-steps": 5, "batch-size": 16, "lr": 0.2},
        max_seconds=3000,
        evaluate_fn=app.evaluate_fn(data.test),
        evaluate_gap=300,
        target=Target("accuracy", at_least=0.9),
    )
    assert_lawful(played.events)
    assert played.of("leave")
    assert played.result.stop_reason == "target"
    assert played.arrays["2.running_var"].min() > 0


def availabilities():
    edges = st.lists(st.integers(0, 40), min_size=2, max_size=6, unique=True).map(sorted)
    windows = edges.map(lambda e: list(zip(e[::2], e[1::2], strict=False)))
    return st.builds(Availability, windows, st.sampled_from([None, 40, 45]))


# Speeds that binary floats hold exactly, so that events often coincide.
devices = st.builds(
    Device,
    st.lists(st.sampled_from([0.25, 0.5, 1, 4]), min_size=1, max_size=3),
    up_mbps=st.sampled_from([math.inf, 0.001]),
    latency=st.sampled_from([0, 0.5]),
    disturbance=st.sampled_from([None, Variation(0.3)]),
    availability=st.none() | availabilities(),
    dropout=st.sampled_from([0, 0, 0.3]),
)


@given(
    fleet=st.lists(devices, min_size=1, max_size=6).map(Fleet),
    concurrency=st.none() | st.integers(1, 7),
    timeout=st.sampled_from([None, 3, 10]),
    faults=st.sampled_from([0, 0.3]),
    fraction_evaluate=st.sampled_from([0, 1]),
    seed=st.integers(0, 99),
)
@pytest.mark.broad
def test_the_log_is_lawful_on_any_fleet(make, fleet, concurrency, timeout, faults, fraction_evaluate, seed):
    def unreliable(call):
        if np.random.random() < faults:
            return call.reply({"w": np.ones(7)}, local_steps=call.config["local-steps"], num_examples=-1)
        if np.random.random() < faults:
            raise MemoryError
        return train(call, examples=(call.node * 7) % 11)

    def check(version, arrays):
        assert np.isfinite(arrays["w"].numpy()).all()
        assert arrays["norm.running_var"].numpy().min() > 0

    events = []
    with suppress(RunError):  # a fleet may well be unable to finish
        simulate(
            make(concurrency=concurrency, fraction_evaluate=fraction_evaluate),
            obedient(unreliable),
            record(MODEL),
            fleet,
            seed,
            train_config=ConfigRecord(dict(CONFIG)),
            max_seconds=60,
            timeout=timeout,
            evaluate_fn=check,
            on_event=events.append,
        )
    assert_lawful(events)
    end = events[-1]
    assert end["time"] <= 60
    if end["reason"] == "error":
        assert (
            end["detail"].startswith(("Too few nodes", "The run is stuck", "Every task")) or "in a row" in end["detail"]
        )
        if "stuck" in end["detail"]:
            online = set(events[0]["nodes"])
            for event in events:
                online ^= {event["node"]} if event["kind"] in ("join", "leave") else set()
            assert online <= {0}, "the strategy left nodes that have examples without work"
