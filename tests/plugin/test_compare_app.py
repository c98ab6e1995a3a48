import subprocess
import sys
from pathlib import Path

import pytest

from fedext.cli import main
from tests.report.runs import read_csv

EXAMPLES = Path(__file__).parents[2] / "examples"
PROJECT = """
[tool.flwr.app.components]
serverapp = "{name}:server"
clientapp = "{name}:client"
[tool.flwr.app.config]
local-epochs = 2
batch-size = 5
task.goal = 8.0
"""
# Each task halves the distance to the goal. Only the clients evaluate, and all records have the app's own names.
APP = """
import numpy as np
from flwr.app import *
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client, server = ClientApp(), ServerApp()

def gap(message, context):
    return context.run_config["task.goal"] - message.content["model"]["0"].numpy()

@client.train()
def train(message, context):
    w = message.content["model"]["0"].numpy() + message.content["settings"]["share"] * gap(message, context)
    return Message(RecordDict({"w": ArrayRecord([w]), "m": MetricRecord({"num-examples": 5})}), reply_to=message)

@client.evaluate()
def evaluate(message, context):
    metrics = MetricRecord({"num-examples": 1, "eval_loss": abs(gap(message, context).item())})
    return Message(RecordDict({"m": metrics}), reply_to=message)

@server.main()
def main(grid, context):
    strategy = FedAvg(arrayrecord_key="model", configrecord_key="settings")
    strategy.start(grid, ArrayRecord([np.zeros(1)]), 3, train_config=ConfigRecord({"share": 0.5}))
    raise SystemExit("what follows the training must not run")
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def write_app(folder, name, code=APP):
    (folder / "pyproject.toml").write_text(PROJECT.format(name=name))
    (folder / f"{name}.py").write_text(code)


def summary(folder):
    return {row["strategy"]: row for row in read_csv(folder / "summary.csv")}


def test_an_unchanged_app_learns_which_strategy_serves_it_best(tmp_path, capsys):
    write_app(tmp_path, "own_app")
    (tmp_path / "devices.csv").write_text("seconds_per_step\n1\n1\n20\n")
    assert main(["compare", "--app", ".", "--fleet", "devices.csv", "--out", "o"]) == 0
    rows = summary(tmp_path / "o")
    assert list(rows) == ["fedavg", "fedavgm", "fedasync", "fedbuff"]
    # Three rounds of two steps on the slowest device take the gap from 8 to 1.
    baseline = rows["fedavg"]
    assert (baseline["metric"], float(baseline["target"]), baseline["time_to_target_s"]) == (
        "eval_loss",
        pytest.approx(1),
        "120.0",
    )
    assert float(rows["fedbuff"]["time_to_target_s"]) < 10
    assert "In your ServerApp, use FedBuff(concurrency=3)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "code", "options", "message"),
    [
        ("broken_app", "import absent", [], "Cannot load broken_app:client"),
        ("idle_app", APP.replace("    strategy.start", "    return  #"), [], "never called"),
        ("failing_app", APP.replace("np.zeros(1)", "1 / 0"), [], "ZeroDivisionError"),
        ("other_app", APP, ["--lr", "0.1"], "--lr does not apply"),
        ("other_app", APP, ["--app", "nowhere"], "must be the folder of a Flower app"),
    ],
)
def test_a_fault_in_the_app_gets_one_line(tmp_path, capsys, name, code, options, message):
    write_app(tmp_path, name, code)
    assert main(["compare", "--app", ".", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
@pytest.mark.parametrize("example", ["sklearn", "numpy-latency"])
def test_apps_without_pytorch_work_where_it_is_absent(tmp_path, example):
    code = f"""
import sys

class Absent:
    def find_spec(self, name, *_):
        if name in ("torch", "ray"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
from fedext.cli import main
sys.exit(main(["compare", "--app", {str(EXAMPLES / example)!r}, "--rounds", "2", "--clients", "4", "--out", "o"]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert all(float(row["final_accuracy"]) > 0.7 for row in summary(tmp_path / "o").values())


def test_there_is_no_advice_while_a_site_fails_and_mended_code_runs_again(tmp_path, capsys):
    fault = "def train(message, context):\n    assert context.node_config['partition-id'], 'no file'\n"
    write_app(tmp_path, "faulty_app", APP.replace("def train(message, context):\n", fault))
    command = [
        "compare",
        "--app",
        ".",
        "--clients",
        "3",
        "--strategy",
        "fedavg",
        "--strategy",
        "fedbuff",
        "--out",
        "o",
        "--resume",
    ]
    assert main(command) == 0
    said = capsys.readouterr()
    assert "every task failed on 1 of 3 nodes: AssertionError: no file." in said.out
    assert "ServerApp" not in said.out
    assert "faulty_app.py, line" in said.err

    write_app(tmp_path, "faulty_app")
    del sys.modules["faulty_app"]
    assert main(command) == 0
    assert {row["failures"] for row in summary(tmp_path / "o").values()} == {"0"}
