"""Every strategy, way of running and kind of client, each with churn, both kinds of evaluation and a resume.

On a virtual clock, all must give the log and the model of one unbroken run in this process.
"""

import json
from itertools import count

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet, VirtualGrid, simulate
from fedext.core.errors import SettingError
from fedext.grids.local_ray import local_ray
from fedext.store.folder import read_events
from fedext.strategies import (
    CA2FL,
    FADAS,
    AdaptiveFedProx,
    AsyPFL,
    DelayedNesterov,
    FedADM,
    FedAsync,
    FedBuff,
    FedCompass,
    FedNova,
    FedOpt,
    Scaffold,
    TimelyFL,
)
from tests.fake_grid import ThreadGrid
from tests.helpers import arrays_of, assert_lawful, client, record
from tests.strategies.contenders import CONFIG, INSTRUCTIONS, REPORTS, STRATEGIES

KINDS = [AdaptiveFedProx, AsyPFL, FedADM, FedAsync, FedBuff, FedCompass, FedOpt, TimelyFL]
NAMES = ["adaptive-fedprox", "asypfl", "fedadm", "fedasync", "fedbuff", "compass", "fedopt", "timelyfl"]
KINDS += [CA2FL, FADAS, DelayedNesterov, FedNova, Scaffold]
NAMES += ["ca2fl", "fadas", "delayed-nesterov", "fednova", "scaffold", "oort", "fedbuff-median"]
MODEL = {"body.weight": np.zeros((3, 3)), "head.weight": np.zeros((1, 3))}
NODES = list(range(5))
FLEET = Fleet.phones(len(NODES)).replace(dropout=0.1, latency=0.2).with_churn(30, 10)
VERSIONS = 12


def fit(node, arrays, config, frozen):
    """Descend towards a point of the node's own."""
    steps = config["local-steps"]
    metrics = {key: config[key] for key in INSTRUCTIONS if key in config} | REPORTS | {"local-steps": steps}
    metrics |= {"frozen-arrays": len(frozen)} if frozen else {}
    kept = [] if "probe" in config else [name for name in arrays if name not in frozen]
    return {name: 1 + node + (arrays[name] - 1 - node) * 0.9**steps for name in kept}, metrics


def distance(arrays):
    return float(sum(abs(array - 3).sum() for array in arrays))


def message_app():
    def train(call):
        arrays, metrics = fit(call.node, call.arrays, call.config, call.config.get("frozen-arrays", []))
        return call.reply(arrays, num_examples=4 + call.node, **metrics)

    return client(train, lambda call: {"loss": distance(call.arrays.values())})


class Legacy(NumPyClient):
    def __init__(self, node):
        self.node = node

    def fit(self, parameters, config):
        frozen = json.loads(config.get("frozen-arrays", "[]"))
        arrays, metrics = fit(self.node, dict(enumerate(parameters)), config, frozen)
        return list(arrays.values()), 4 + self.node, metrics

    def evaluate(self, parameters, config):
        return distance(parameters), 1, {}


def numpy_app():
    return ClientApp(client_fn=lambda context: Legacy(context.node_config["partition-id"]).to_client())


# A NumPyClient takes one list of arrays, so it cannot get SCAFFOLD's correction.
each_that_fits = pytest.mark.parametrize(
    ("make_app", "name"),
    [(app, name) for app in (message_app, numpy_app) for name in NAMES if (app, name) != (numpy_app, "scaffold")],
)


def settings(out, on_event=None):
    return {
        "train_config": ConfigRecord(CONFIG),
        "evaluate_fn": lambda _, arrays: {"loss": distance(arrays_of(arrays).values())},
        "num_rounds": VERSIONS,
        "timeout": 60,
        "out": out,
        "resume": True,
        "checkpoint_seconds": 0,
        "on_event": on_event,
    }


def in_process(strategy, app, options):
    return simulate(strategy, app, record(MODEL), FLEET, **options)


def on_ray(strategy, app, options):
    return simulate(strategy, app, record(MODEL), FLEET, workers=1, **options)


def around_a_grid(strategy, app, options):
    return strategy.start(VirtualGrid(ThreadGrid(app, NODES), FLEET), record(MODEL), **options)


def interrupting():
    versions = count(1)

    def interrupt(event):
        if event["kind"] == "aggregate" and next(versions) == VERSIONS // 2:
            raise KeyboardInterrupt

    return interrupt


@pytest.fixture(scope="module")
def one_ray():
    with local_ray(1):
        yield


def test_no_strategy_is_left_out():
    assert {type(make()) for make in STRATEGIES.values()} == {type(STRATEGIES[name]()) for name in NAMES} == set(KINDS)


@each_that_fits
@pytest.mark.parametrize("way", [in_process, around_a_grid, pytest.param(on_ray, marks=pytest.mark.slow)])
@pytest.mark.broad
def test_on_a_virtual_clock(way, make_app, name, tmp_path, request):
    if way is on_ray:
        request.getfixturevalue("one_ray")
    strategy = STRATEGIES[name](concurrency=3, fraction_evaluate=0.5)
    expected = in_process(strategy, message_app(), settings(tmp_path / "unbroken"))
    with pytest.raises(KeyboardInterrupt):
        way(strategy, make_app(), settings(tmp_path / "crossed", interrupting()))
    result = way(strategy, make_app(), settings(tmp_path / "crossed"))

    events = list(read_events(tmp_path / "crossed"))
    assert_lawful(events)
    assert {"leave", "evaluate", "federated_evaluate"} <= {event["kind"] for event in events}
    assert events == list(read_events(tmp_path / "unbroken"))
    assert result.arrays == expected.arrays


@each_that_fits
def test_in_real_time(make_app, name, tmp_path, monkeypatch):
    """One node leaves while the server is down, and another joins."""
    monkeypatch.setattr("fedext.runtime.realtime.roster._ASSEMBLY_MAX_SECONDS", 0)
    strategy = STRATEGIES[name](fraction_evaluate=1)
    with pytest.raises(KeyboardInterrupt):
        strategy.start(ThreadGrid(make_app(), NODES[:4]), record(MODEL), **settings(tmp_path, interrupting()))
    result = strategy.start(ThreadGrid(make_app(), NODES[1:]), record(MODEL), **settings(tmp_path))

    events = list(read_events(tmp_path))
    assert_lawful(events)
    changes = {(event["kind"], event["node"]) for event in events if event["kind"] in ("join", "leave")}
    assert changes == {("leave", 0), ("join", 4)}
    assert {event["reason"] for event in events if event["kind"] in ("failure", "reject")} <= {"offline"}
    final = distance(arrays_of(result.arrays).values())
    assert result.evaluate_metrics_serverapp[VERSIONS]["loss"] == final < distance(MODEL.values())
    assert result.evaluate_metrics_clientapp[VERSIONS]["loss"] == pytest.approx(final)


@pytest.mark.parametrize("make_app", [message_app, numpy_app])
def test_flowers_own_strategy_runs_and_refuses_to_resume(make_app, tmp_path):
    with pytest.raises(SettingError, match=r"FedOpt\(\) is FedAvg"):
        in_process(FedAvg(), make_app(), settings(tmp_path))
    theirs = in_process(FedAvg(), make_app(), settings(None) | {"resume": False})
    ours = in_process(FedOpt(min_train_nodes=2), make_app(), settings(None) | {"resume": False})
    assert theirs.times == ours.times
    np.testing.assert_allclose(arrays_of(theirs.arrays)["head.weight"], arrays_of(ours.arrays)["head.weight"])
