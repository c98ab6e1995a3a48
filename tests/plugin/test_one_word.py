"""What an app gets when all that it has changed is the name of its strategy."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fedext.core.errors import RunError, SettingError
from fedext.runs.reading import read_history
from fedext.strategies import FedAsync, FedBuff, FedOpt
from fedext.wire import flower
from tests.fake_grid import ThreadGrid
from tests.helpers import client, play, record, reply

pytestmark = pytest.mark.usefixtures("assemble_at_once")
APP = client(lambda call: call.reply(call.w + 1, train_loss=0.25), lambda call: {"size": call.w.item()})


class AppGrid(ThreadGrid):
    """Knows its app, as the Grids of `flwr run` do."""

    @property
    def run(self):
        run = flower.local_run({})
        run.fab_id, run.run_id = "someone/digits", 7
        return run


@pytest.fixture(autouse=True)
def _in_a_scratch_home(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("FEDEXT_OUT", raising=False)
    caplog.set_level(logging.INFO, "flwr")


def start(strategy, grid=None, rounds=2, **arguments):
    return strategy.start(grid or AppGrid(APP, [100, 101]), record({"w": [0.0]}), rounds, **arguments)


def untimed(caplog):
    return [
        re.sub(r"(at|after) \S+ s", r"\1 T", line) for line in caplog.messages if re.match("Version|Finished", line)
    ]


def test_under_flwr_run_it_logs_evaluates_and_keeps_a_folder(caplog):
    start(FedOpt())
    assert sorted(untimed(caplog)) == [
        "Finished at version 2, after T and 4 updates (num_rounds).",
        "Version 1 of 2, at T, evaluated on 2 nodes: {'size': 1.0}",
        "Version 1 of 2, at T, from 2 updates: {'train-loss': 0.25}",
        "Version 2 of 2, at T, evaluated on 2 nodes: {'size': 2.0}",
        "Version 2 of 2, at T, from 2 updates: {'train-loss': 0.25}",
    ]
    folder = Path("home/fedext-runs/digits-7").resolve()
    assert str(folder) in caplog.text
    assert {path.name for path in folder.iterdir()} == {"run.json", "events.jsonl", "model.npz", "checkpoint.zip"}
    assert (read_history(folder).final("size"), read_history(folder).final("train-loss")) == (2, 0.25)


@pytest.mark.parametrize(
    ("given", "arguments"), [({"fraction_evaluate": 0.0}, {}), ({}, {"evaluate_fn": lambda *_: {"loss": 1}})]
)
def test_the_nodes_do_not_evaluate_if_the_app_says_so_or_the_server_does(given, arguments):
    assert not start(FedOpt(**given), **arguments).evaluate_metrics_clientapp


def test_clients_that_cannot_evaluate_are_asked_once():
    app = ClientApp()
    app.train()(lambda message, _: reply(message, {"w": [1.0]}))
    start(FedOpt(), grid := AppGrid(app, [100]), rounds=4)
    assert [message.metadata.message_type for message in grid.pushed].count("evaluate") == 1


def test_each_start_of_one_app_has_a_folder():
    grid = AppGrid(APP, [100])
    start(FedOpt(), grid), start(FedAsync(), grid)
    folders = [Path("home/fedext-runs/digits-7", name) for name in ("", "start-2")]
    assert [read_history(folder).settings["strategy"] for folder in folders] == ["FedOpt", "FedAsync"]


def test_a_home_that_cannot_be_written_does_not_end_the_run(caplog):
    Path("home").write_text("a file")
    assert start(FedOpt()).updates == 4
    assert "Set FEDEXT_OUT" in caplog.text


def test_nothing_is_written_on_another_grid_in_a_simulation_or_when_it_is_declined(monkeypatch):
    assert not start(FedOpt(), ThreadGrid(APP, [100])).evaluate_metrics_clientapp
    monkeypatch.setenv("FEDEXT_OUT", "")
    start(FedOpt())
    monkeypatch.setenv("FEDEXT_OUT", "named")
    play(FedOpt(), [1], num_rounds=1)
    assert not list(Path().iterdir())


def test_a_long_simulation_says_little_and_ends_with_its_last_version(caplog, monkeypatch):
    monkeypatch.setattr("fedext.runtime.commentary._SIMULATION_GAP_SECONDS", np.inf)
    play(FedOpt(fraction_evaluate=1), [1], APP, max_seconds=205.5)
    lines = untimed(caplog)
    assert len(lines) == 2 * (10 + 1) + 1
    assert "Version 205, at T, evaluated on 1 node: {'size': 205.0}" in lines[-3:]


def test_a_named_folder_is_resumed_though_the_config_holds_the_time_of_day(monkeypatch, caplog):
    def run(rounds, **config):
        return start(FedOpt(), rounds=rounds, train_config=ConfigRecord(config))

    monkeypatch.setenv("FEDEXT_OUT", "named")
    run(2, lr=1, save="results/2025-03-01_09-00-00")
    assert run(3, lr=1, save="results/2025-03-02_17-30-59").arrays["w"].numpy() == 3
    assert "save stays results/2025-03-01_09-00-00" in caplog.text
    assert "nothing is trained" not in caplog.text
    run(3, lr=1, save="results/2025-03-01_09-00-00")
    assert "nothing is trained" in caplog.text
    with pytest.raises(SettingError, match=r"train_config.save was"):
        run(4, lr=1, save="elsewhere/2025-03-01_09-00-00")


@pytest.mark.parametrize("first", [b"", b"one tree"])
def test_a_saved_file_in_the_place_of_weights_is_refused(first):
    app = client(lambda call: call.reply({"w": np.frombuffer(b"one more tree", np.uint8)}))
    with pytest.raises(SettingError, match="FedXgbBagging"):
        play(FedBuff(), [1], app, {"w": np.frombuffer(first, np.uint8)}, num_rounds=1)


class OwnRounds(FedBuff):
    def start(self, grid, initial_arrays, num_rounds=3, timeout=3600, train_config=None):
        return FedAvg.start(self, grid, initial_arrays, num_rounds, timeout, train_config)


def test_an_override_of_start_is_told_to_leave_the_loop_to_ours():
    with pytest.raises(RunError, match=r"^OwnRounds.start works in rounds of its own.* super\(\).start\(\)"):
        start(OwnRounds())
    with pytest.raises(SettingError, match=r"^OwnRounds.start does not take max_seconds, on_event. Give it"):
        play(OwnRounds(), [1], max_seconds=1)
