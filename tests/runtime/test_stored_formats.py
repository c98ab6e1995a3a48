"""What a release has written must resume in every later one. tests/data/format-1 is never made again."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord

from fedext import Fleet
from fedext.clients import DurableState
from fedext.experiment.options.file import read_experiment
from fedext.fleet import Availability
from fedext.store.folder import read_events
from fedext.strategies import FedAsync
from tests.fake_grid import ThreadGrid
from tests.helpers import assert_lawful, client, play, record
from tests.strategies.contenders import CONFIG, MODEL, STRATEGIES, obedient

SAMPLES = Path(__file__).parents[1] / "data" / "format-1"
NAMES = ["fedbuff-adam", "fedasync", "fedopt", "adaptive-fedprox", "fedadm", "asypfl", "timelyfl", "compass"]
FLEET = Fleet.scripted([0.25, 0.5, 0.75, 2]).replace(latency=0.5, dropout=0.1)
FLEET = FLEET.replace([1], availability=Availability([(0, 7)], period=10))


def simulated(name, out, seconds, as_released=False):
    strategy = STRATEGIES[name](fraction_evaluate=0.5)
    if as_released:
        strategy.keep_former_defaults()
    return play(strategy, FLEET, obedient(), MODEL, CONFIG, max_seconds=seconds, timeout=50, out=out, resume=True)


def real(folder, rounds):
    app = client(lambda call: call.reply(call.w + 1, count=call.task + 1), mods=[DurableState(folder / "node")])
    grid, options = ThreadGrid(app, [100, 201]), {"train_config": ConfigRecord({}), "out": folder, "resume": True}
    grid.lose = lambda message: message.metadata.dst_node_id == 201
    return FedAsync(1).start(grid, record({"w": [0.0]}), rounds, **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_simulation_goes_on_as_an_unbroken_one(name, tmp_path):
    resumed = simulated(name, shutil.copytree(SAMPLES / "checkpoints" / name, tmp_path / "stored"), 60)
    unbroken = simulated(name, tmp_path / "unbroken", 60, as_released=True)
    assert resumed.events[0]["time"] > 20
    assert resumed.result.times == pytest.approx(unbroken.result.times)
    np.testing.assert_allclose(resumed.w, unbroken.w, rtol=1e-5)


@pytest.mark.usefixtures("assemble_at_once")
def test_a_stored_real_run_goes_on_with_its_nodes_state(tmp_path):
    result = real(shutil.copytree(SAMPLES / "checkpoints" / "real", tmp_path / "run"), 4)
    assert [metrics["count"] for metrics in result.train_metrics_clientapp.values()] == [1, 2, 3, 4]
    assert_lawful(list(read_events(tmp_path / "run")))


def test_a_stored_experiment_and_its_calibrated_fleet_are_read():
    fields = read_experiment(SAMPLES / "experiment.toml")
    assert (fields["strategies"], fields["parameters"]["fedbuff"]["buffer_size"]) == (("fedavg", "fedbuff"), 2)
    slowest = Fleet.from_csv(fields["fleet"])[3]
    assert (slowest.seconds_per_step, slowest.latency, slowest.latency_variation.sd) == (2.5, 8.4172 / 2, 0.2406)


def saved_names(folder):
    """Return the path to each name in the parts of a checkpoint's run."""

    def within(value, path):
        if isinstance(value, dict) and "dict" in value:
            for name, part in zip(*value["dict"], strict=True):
                if str(name).isidentifier():
                    yield f"{path}.{name}"
                    yield from within(part, f"{path}.{name}")

    with zipfile.ZipFile(folder / "checkpoint.zip") as archive:
        return set(within(json.loads(archive.read("state.json"))["run"], "run"))


@pytest.mark.usefixtures("assemble_at_once")
def test_a_new_checkpoint_holds_every_part_that_a_stored_one_does(tmp_path):
    simulated("fedasync", tmp_path / "fedasync", 2)
    real(tmp_path / "real", 1)
    for name in ("fedasync", "real"):
        assert saved_names(tmp_path / name) >= saved_names(SAMPLES / "checkpoints" / name)
