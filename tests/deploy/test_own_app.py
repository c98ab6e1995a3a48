"""`fedext deploy local --app`, given again after the app has changed."""

import os
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict

from fedext.cli import main
from fedext.deploy.server.relay import relaying
from fedext.deploy.server.submission import _digest
from fedext.deploy.server.supervisor import Server
from fedext.experiment.setup.flower_app import read_app
from fedext.runs.reading import read_history
from fedext.strategies import FedOpt
from tests.helpers import play
from tests.plugin.test_one_word import APP, AppGrid

pytestmark = pytest.mark.usefixtures("assemble_at_once")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


PROJECT = """
[tool.flwr.app]
components = {{ serverapp = "{name}:server", clientapp = "{name}:client" }}
config = {{ rounds = {rounds}, out = "" }}
"""
SERVER = """
from flwr.serverapp import ServerApp
from fedext.strategies import FedOpt
from tests.helpers import record

server = ServerApp()

@server.main()
def main(grid, context):
    FedOpt().start(grid, record({{"w": [0.0]}}), context.run_config["rounds"], {more})
"""


@pytest.fixture
def deploy(tmp_path, monkeypatch, no_page):
    """Run `deploy local --app` with threads in the place of Flower's programs, and return whether it served."""
    served = []

    def serve(server, on_ready):
        (_, reference), config = read_app(server._submission.app)
        context = Context(1, 0, {}, RecordDict(), config | dict(server._submission.run_config))
        served.append(grid := AppGrid(APP, [100 * len(served)]))  # its nodes have new ids each time
        with monkeypatch.context() as own:
            own.setattr(os, "environ", server._environment)
            import_module(reference.partition(":")[0]).server(grid, context)

    def run(name, rounds=None, more=""):
        if rounds:
            Path("app").mkdir(exist_ok=True)
            Path("app/pyproject.toml").write_text(PROJECT.format(name=name, rounds=rounds))
            Path(f"app/{name}.py").write_text(SERVER.format(more=more))
            monkeypatch.syspath_prepend("app")
        before = len(served)
        assert main(["deploy", "local", "--app", "app", "--out", "app/run"]) == 0
        return len(served) > before

    monkeypatch.setattr("fedext.runtime.realtime.roster._ASSEMBLY_MAX_SECONDS", 0)
    monkeypatch.setattr(Server, "_serve", serve)
    return run


@pytest.mark.parametrize(("name", "more"), [("bare", ""), ("with_out", "out=context.run_config['out']")])
def test_a_deployed_app_goes_on_when_its_config_has_more_rounds(deploy, name, more):
    assert [deploy(name, rounds, more) for rounds in (2, 2, 5)] == [True, False, True]
    assert (np.load("app/run/model.npz")["w"], read_history(Path("app/run")).versions) == (5, 5)
    assert len(read_history(Path("app/run")).staleness) == 5
    assert Path("app/run/summary.csv").exists()


def test_a_run_that_the_first_release_marked_as_complete_stays_so_until_its_app_is_edited(deploy):
    deploy("marked", 1)
    Path("app/run/completed").write_text(_digest(str(Path("app").resolve()).encode()) + "\n")
    assert not deploy("marked")
    os.utime("app/run/completed", (0, 0))
    assert deploy("marked")


def test_a_simulated_run_is_not_taken_for_the_apps(capsys):
    play(FedOpt(), [1], num_rounds=1, out="o")
    assert main(["deploy", "local", "--app", "app", "--out", "o"]) == 2
    assert "already holds a run" in capsys.readouterr().err


@pytest.mark.parametrize(("error", "shown"), [("fedext.core.errors.SettingError: no", 1), ("KeyError: 'lr'", 4)])
def test_a_deployment_shows_the_traceback_of_a_bug_and_not_of_a_refusal(error, shown):
    said = []
    with relaying(said.append) as relay:
        for line in (
            "\x1b[92mINFO \x1b[0m:      Version 1",
            "ERROR :  ServerApp raised an exception",
            "Traceback",
            error,
        ):
            relay(line)
    assert (said[0], len(said)) == ("Version 1", shown)
