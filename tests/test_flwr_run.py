"""The examples, started by `flwr run` on a SuperLink of our own in simulation mode."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from fedext.store.folder import read_events
from tests.helpers import assert_lawful
from tests.processes import descendants, quiet_port, wait_until

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"
STRATEGIES = ["FedBuff", "FedAsync", "FedOpt", "FedCompass", "TimelyFL", "AsyPFL", "AdaptiveFedProx", "FedADM"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def flwr_run(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    port = quiet_port()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Flower's Ray asks the cloud metadata addresses
    environment = os.environ | {
        "HOME": str(home),
        "FLWR_HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }

    def flwr(*arguments):
        done = subprocess.run(["flwr", *arguments], env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def run(example, config=None):
        nodes = "num-supernodes=3 client-resources-num-cpus=1"
        overrides = ["-c", config] if config else []
        output = flwr("run", str(EXAMPLES / example), "--stream", "--federation-config", nodes, *overrides)

        def statuses():
            return {run["status"] for run in json.loads(flwr("list", "--format", "json"))["runs"]}

        # `flwr run --stream` exits with 0 whatever happens.
        assert wait_until(lambda: all(status.startswith("finished") for status in statuses()))
        assert statuses() == {"finished:completed"}, output
        return output

    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
    with (
        (home / "superlink.log").open("w") as log,
        subprocess.Popen(command, env=environment, cwd=home, stdout=log, stderr=log) as superlink,
    ):
        try:
            assert wait_until(lambda: is_listening(port))
            yield run
        finally:
            for pid in [*descendants(superlink.pid), superlink.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def accuracies(output):
    return [float(value) for value in re.findall(r"'accuracy': ([\d.]+)", output)]


@pytest.mark.parametrize("example", ["sklearn", "numpy-latency"])
def test_an_example_learns(flwr_run, example):
    assert accuracies(flwr_run(example))[-1] > 0.85


EVERY_STRATEGY = """
from dataclasses import replace
from digits_torch.server_app import ServerApp, main

app = ServerApp()

@app.main()
def every_strategy(grid, context):
    for name in {strategies}:
        for phones in (0, 3):
            out = f"{{context.run_config['out']}}/{{name}}-{{phones}}"
            changes = {{"strategy": name, "virtual-phones": phones, "out": out}}
            main(grid, replace(context, run_config=context.run_config | changes))
"""


def test_every_strategy_learns_in_flowers_runtime_in_real_and_in_virtual_time(flwr_run, tmp_path):
    # All in one run of the PyTorch example, since each run spends most of its time starting Ray.
    app = shutil.copytree(EXAMPLES / "pytorch", tmp_path / "app")
    (app / "digits_torch" / "every.py").write_text(EVERY_STRATEGY.format(strategies=STRATEGIES))
    project = app / "pyproject.toml"
    project.write_text(project.read_text().replace("digits_torch.server_app", "digits_torch.every"))
    flwr_run(app, f"versions=12 out='{tmp_path / 'runs'}'")
    folders = list((tmp_path / "runs").iterdir())
    assert len(folders) == 2 * len(STRATEGIES)
    for folder in folders:
        events = list(read_events(folder))
        assert_lawful(events)
        assert not [event for event in events if event["kind"] in ("failure", "reject")], folder.name
        scores = [event["metrics"]["accuracy"] for event in events if event["kind"] == "evaluate"]
        # In real time the order of arrival varies, and single stale updates make the accuracy swing. A plain PyTorch
        # FedBuff ended below the bound in 32 of 800 runs, and its best of the last six was never below 0.83.
        in_real_time = folder.name.endswith("-0")
        assert (max(scores[-6:]) if in_real_time else scores[-1]) > 0.75, folder.name


def test_with_the_mod_two_runs_on_the_virtual_clock_are_equal(flwr_run, tmp_path):
    def run(out):
        flwr_run("pytorch", f"versions=10 virtual-phones=3 out='{out}'")
        events = list(read_events(out))
        return (out / "model.npz").read_bytes(), [(e["kind"], e["time"], e.get("metrics")) for e in events]

    assert run(tmp_path / "a") == run(tmp_path / "b")
