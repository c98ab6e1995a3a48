"""Real SuperLinks and SuperNodes on loopback, with TLS and authentication, started as an operator would."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from fedext.cli import main
from fedext.core.errors import SettingError
from fedext.deploy.bundles import DeviceBundle, ServerBundle
from fedext.deploy.control import Control
from fedext.deploy.node.supervisor import supernode
from fedext.deploy.server.submission import Submission
from fedext.deploy.server.supervisor import Server
from fedext.store.folder import read_events
from fedext.tasks.datasets import digits
from tests.helpers import assert_lawful
from tests.processes import descendants, living, quiet_port, wait_until
from tests.report.runs import read_csv

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
NAMES = ["ada", "bo", "cy"]
MINUTES = 60


@pytest.fixture
def start(tmp_path):
    """Run a fedext command in the background. Its output goes to the `log` of the process."""
    started = []

    def start(*arguments):
        log = tmp_path / f"{len(started)}-{arguments[1]}.log"
        with log.open("w") as file:
            command = [sys.executable, "-m", "fedext", *map(str, arguments)]
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            started.append(subprocess.Popen(command, stdout=file, stderr=file, cwd=tmp_path, env=environment))
        started[-1].log = log
        return started[-1]

    yield start
    for process in started:
        cut_the_power(process)
        print(f"--- {process.log.name}\n{process.log.read_text()[-3000:]}")


def cut_the_power(process):
    for pid in [process.pid, *descendants(process.pid)] if process.poll() is None else []:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def lab(tmp_path):
    port = str(quiet_port())
    assert main(["deploy", "init", str(tmp_path / "lab"), *NAMES, "--host", "127.0.0.1", "--port", port]) == 0
    return tmp_path / "lab"


def events_in(run):
    return list(read_events(run)) if (run / "events.jsonl").exists() else []


EXPERIMENT = """
strategy = "asypfl"
rounds = 100_000
lr = 0.2
local-steps = 30
fraction-evaluate = 0
target = 0.85

[parameters.asypfl]
mode = "free"
max_period = 1
"""


def test_a_run_survives_a_node_and_then_the_server_losing_power(lab, start, tmp_path, capsys):
    x, y = (tensor.numpy() for tensor in digits(None).train.tensors)
    for index, name in enumerate(NAMES):  # each has a file of its own, and a number of examples to know it by
        device = lab / "devices" / name
        np.savez(device / "own.npz", x=x[index::3][: 400 + index], y=y[index::3][: 400 + index])
        settings = (device / "node.toml").read_text()
        (device / "node.toml").write_text(settings.replace('data = "partition"', 'data = "own.npz"'))
    (tmp_path / "experiment.toml").write_text(EXPERIMENT)
    run, serve = lab / "server" / "run", ("deploy", "server", lab / "server", "experiment.toml")
    server = start(*serve)
    nodes = {name: start("deploy", "node", lab / "devices" / name) for name in NAMES}

    def of_ada(kind, events=None):
        events = events or events_in(run)
        names = {str(e["node"]): e["name"] for e in events if "name" in e} | (events[0]["names"] if events else {})
        return [e for e in events if e["kind"] == kind and names.get(str(e.get("node"))) == "ada"]

    assert wait_until(lambda: len(of_ada("dispatch")) == 2, 5 * MINUTES)
    assert main(["deploy", "check", str(lab / "devices" / "bo")]) == 0
    assert "401 training and 0 test examples: own.npz" in capsys.readouterr().out
    assert wait_until(lambda: len(of_ada("dispatch")) > len(of_ada("arrival")))
    cut_the_power(nodes["ada"])
    (personal,) = (lab / "devices" / "ada" / "state").glob("state-*.zip")
    assert wait_until(lambda: of_ada("failure"), 3 * MINUTES)
    assert main(["report", str(run)]) == 0
    assert "running for" in (shown := capsys.readouterr().out)
    assert "1 gone" in shown
    replies, before = len(of_ada("arrival")), personal.read_bytes()
    start("deploy", "node", lab / "devices" / "ada")
    assert wait_until(lambda: len(of_ada("arrival")) > replies, 3 * MINUTES)

    cut_the_power(server)
    version = saved_version(run)
    assert start(*serve, "--lr", 0.3).wait(5 * MINUTES) == 2
    assert "train_config.lr was 0.2" in max(tmp_path.glob("*-server.log")).read_text()
    assert start(*serve, "--rounds", version + 6).wait(10 * MINUTES) == 0

    events = events_in(run)
    assert_lawful(events)
    (resumed,) = (event for event in events if event["kind"] == "resume")
    assert resumed["version"] == version
    answered = {event["task"] for event in events if event["kind"] == "arrival"}
    assert set(resumed["tasks"]) & answered, "a node that is slow to reconnect may fail its own"
    assert {event["examples"] for event in of_ada("arrival", events)} == {400}
    assert list(personal.parent.glob("state-*.zip")) == [personal], "one personal model, through both restarts"
    assert personal.read_bytes() != before
    assert float(read_csv(run / "summary.csv")[0]["final_accuracy"]) > 0.85


EVERY_STRATEGY = """
from flwr.app import ConfigRecord
from flwr.serverapp import ServerApp
from fedext.clients import DurableState, compression_mod
from tests.helpers import client, record
from tests.strategies.contenders import CONFIG, MODEL, STRATEGIES, evaluate, train

client_app = client(train, evaluate, mods=[DurableState(), compression_mod])
server_app = ServerApp()

@server_app.main()
def main(grid, context):
    for name in {names}:
        strategy = STRATEGIES[name](fraction_evaluate=float(name == "fedopt"))
        out = context.run_config["out"] + "/" + name
        options = dict(out=out, resume=True, compression="int8" if name == "fedasync" else None)
        strategy.start(grid, record(MODEL), 2, train_config=ConfigRecord(CONFIG), **options)
"""
PROJECT = """
[project]
name = "every"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedext"
components = { serverapp = "every:server_app", clientapp = "every:client_app" }
config = { out = "" }
"""
EIGHT = ["fedbuff", "fedasync", "compass", "asypfl", "timelyfl", "adaptive-fedprox", "fedadm", "fedopt"]


def write_app(folder, names):
    folder.mkdir()
    (folder / "every.py").write_text(EVERY_STRATEGY.format(names=names))
    (folder / "pyproject.toml").write_text(PROJECT)
    return folder


def test_every_strategy_runs_and_one_command_cleans_up_after_itself(start, tmp_path):
    local = start("deploy", "local", "--app", write_app(tmp_path / "app", EIGHT), "--clients", 2, "--out", "runs")
    assert wait_until(lambda: events_in(tmp_path / "runs" / EIGHT[0]), 3 * MINUTES)
    children = descendants(local.pid)
    assert local.wait(15 * MINUTES) == 0
    for name in EIGHT:
        events = events_in(tmp_path / "runs" / name)
        assert_lawful(events)
        assert not [event for event in events if event["kind"] in ("failure", "reject")], name
        assert (np.load(tmp_path / "runs" / name / "model.npz")["w"] > 0).all()
    assert len(next(event for event in events if event["kind"] == "federated_evaluate")["by_node"]) == 2
    # 11 weights in a byte each and 8 for each of their three arrays, and 34 bytes that stay exact.
    assert {e["bytes"] for e in events_in(tmp_path / "runs" / "fedasync") if e["kind"] == "arrival"} == {11 + 24 + 34}
    assert wait_until(lambda: not children.keys() & living().keys(), 20)


@pytest.mark.transport
def test_an_unregistered_key_is_turned_away_and_a_dead_superlink_is_replaced(lab, start, tmp_path):
    key = (lab / "server" / "devices" / "bo.pub").rename(tmp_path / "bo.pub")
    (lab / "server" / "devices" / "cy.pub").unlink()
    server = start("deploy", "server", lab, "--app", write_app(tmp_path / "app", ["fedbuff"]))
    assert wait_until(lambda: "Listening" in server.log.read_text())
    refused = start("deploy", "node", lab / "devices" / "bo")
    assert refused.wait(MINUTES) == 1
    assert "does not know this device's key" in refused.log.read_text()
    said = []
    with supernode(DeviceBundle.read(lab / "devices" / "bo"), said.append) as unchecked:
        assert unchecked.wait(2 * MINUTES) not in (None, 0)
    assert "SuperNode ID" not in "".join(said)

    key.rename(lab / "server" / "devices" / "bo.pub")
    assert wait_until(lambda: "Admitted: bo." in server.log.read_text())
    for name in ("ada", "bo"):
        start("deploy", "node", lab / "devices" / name)
    run = lab / "server" / "run" / "fedbuff"
    assert wait_until(lambda: any(event["kind"] == "arrival" for event in events_in(run)), 5 * MINUTES)
    (superlink,) = (pid for pid, command in descendants(server.pid).items() if "flower-superlink" in command)
    os.kill(superlink, signal.SIGKILL)
    assert server.wait(10 * MINUTES) == 0
    assert_lawful(events := events_in(run))
    assert (events[-1]["version"], [event["kind"] for event in events].count("resume")) == (2, 1)
    at_the_next_boot = start("deploy", "server", lab, "--app", tmp_path / "app")
    assert (at_the_next_boot.wait(MINUTES), events_in(run)) == (0, events)


def status_of(folder, capsys):
    capsys.readouterr()
    assert main(["deploy", "status", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def saved_version(run):
    with zipfile.ZipFile(run / "checkpoint.zip") as checkpoint:
        return json.loads(checkpoint.read("state.json"))["version"]


def versions_in(run):
    return sum(event["kind"] == "aggregate" for event in events_in(run))


def test_an_operator_watches_a_server_stops_it_as_docker_does_and_resumes_at_another_rate(lab, start, capsys):
    server, run = lab / "server", lab / "server" / "run"
    (server / "experiment.toml").write_text('model = "linear"\nlr = 0.2\nrounds = 100_000\n')
    for name in ("bo", "cy"):
        (server / "devices" / f"{name}.pub").unlink()
    (script,) = re.findall(r"- (fedext deploy server .*)", (ROOT / "deploy" / "compose.yaml").read_text())
    proxy = f"http://127.0.0.1:{quiet_port()}"  # nothing listens there
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": path, "https_proxy": proxy, "no_proxy": ""}
    shell = subprocess.Popen(["sh", "-c", script.replace("$$", "$")], cwd=server, env=environment)
    try:
        assert wait_until(lambda: status_of(lab, capsys)["state"] == "waiting")
        start("deploy", "node", lab / "devices" / "ada")
        assert wait_until(lambda: versions_in(run) > 1, 3 * MINUTES)
        status, children = status_of(lab, capsys), descendants(shell.pid)
        assert (status["state"], [node["device"] is None for node in status["nodes"]]) == ("running", [False])
        assert 'fedext_node_online{node="ada"} 1.0' in httpx.get(status["prometheus"], trust_env=False).text
        shell.terminate()
        assert shell.wait(MINUTES) == 130
    finally:
        cut_the_power(shell)
    end = events_in(run)[-1]
    assert (end["kind"], end["reason"], end["version"]) == ("end", "interrupted", saved_version(run))
    assert status_of(lab, capsys)["state"] == "stopped"
    assert wait_until(lambda: not children.keys() & living().keys(), 20)

    again = ("deploy", "server", lab, server / "experiment.toml", "--rounds", end["version"] + 2)
    assert start(*again, "--lr", 0.1, "--change-rates").wait(3 * MINUTES) == 0
    assert_lawful(events := events_in(run))
    (rates,) = (event for event in events if event["kind"] == "rates")
    assert (rates["version"], rates["changes"]) == (end["version"], {"train_config.lr": [0.2, 0.1]})


def test_a_local_deployment_is_interrupted_and_goes_on_with_the_same_nodes(start, tmp_path):
    app, run = write_app(tmp_path / "app", ["fedbuff"]), tmp_path / "runs" / "fedbuff"
    source = (app / "every.py").read_text()
    (app / "every.py").write_text(source.replace("MODEL), 2,", "MODEL), 100_000,"))
    command = ("deploy", "local", "--app", app, "--clients", 2, "--out", "runs")
    local = start(*command)
    assert wait_until(lambda: versions_in(run) > 1, 3 * MINUTES)
    local.terminate()
    assert local.wait(MINUTES) == 130
    version = events_in(run)[-1]["version"]
    assert version == saved_version(run)
    (app / "every.py").write_text(source.replace("MODEL), 2,", f"MODEL), {version + 4},"))
    assert start(*command).wait(3 * MINUTES) == 0
    assert_lawful(events := events_in(run))
    assert {event["node"] for event in events if "node" in event} == set(events[0]["nodes"])
    assert versions_in(run) == version + 4


@pytest.mark.transport
def test_a_key_that_is_put_back_or_renamed_is_the_same_node_and_bad_keys_and_apps_are_named(lab):
    bundle, said = ServerBundle.read(lab), []
    server, folder = Server(bundle, Submission(lab, {}, lab), said.append), bundle.folder / "devices"

    def admitted():
        server._admission.refresh(control)
        return {node.name: node.node_id for node in control._nodes() if node.status != "unregistered"}

    with (
        bundle.claimed(),
        server._superlink() as superlink,
        closing(Control(server._address, bundle.authority, bundle.database)) as control,
    ):
        server._wait_until_answering(superlink, control)
        server._admission.open(control)
        first = admitted()
        (folder / "half.pub").write_text("ecdsa-sha2-nistp384 AAAA")
        key = (folder / "bo.pub").rename(lab / "bo.pub")
        assert admitted().keys() == {"ada", "cy"}
        key.rename(folder / "bob.pub")
        assert admitted() == {"ada": first["ada"], "bob": first["bo"], "cy": first["cy"]}
        assert [line for line in said if "half.pub" not in line] == ["Shut out: bo.", "Admitted: bob."]
        app = write_app(lab / "app", [])
        with pytest.raises(SettingError, match="refused the app"):
            control.submit(app, {"undeclared": 1})
        (app / "pyproject.toml").write_text(PROJECT.replace("publisher", "author"))
        with pytest.raises(SettingError, match=r"refused the app.*publisher"):
            control.submit(app, {})
