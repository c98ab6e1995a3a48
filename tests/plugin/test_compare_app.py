import json
import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from fedext.cli import main
from fedext.runs.reading import read_history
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
# As in boosting, the model is a saved file, which is empty at first.
BOOSTED = (
    APP.replace("FedAvg", "FedXgbBagging")
    .replace("np.zeros(1)", "np.zeros(0, np.uint8)")
    .replace("ArrayRecord([w])", "ArrayRecord([np.frombuffer(b'a new tree', np.uint8)])")
)
TRAINING_ONLY = APP.replace('{"num-examples": 5}', '{"num-examples": 5, "train_loss": abs(8 - w.item())}')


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
    assert float(rows["fedbuff"]["time_to_target_s"]) < 120 / 10
    assert "In your ServerApp, use FedBuff(concurrency=3)" in capsys.readouterr().out


def test_without_a_target_the_apps_main_metric_ranks(tmp_path, capsys):
    write_app(tmp_path, "aimless_app")
    (tmp_path / "devices.csv").write_text("seconds_per_step\n1\n1\n20\n")
    options = "--fleet devices.csv --strategy fedavg --strategy fedbuff --target none --out o"
    for again in ([], ["--resume"]):
        assert main(["compare", "--app", ".", *options.split(), *again]) == 0
        assert "FedBuff ended with the lowest eval_loss" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "code", "options", "message"),
    [
        ("broken_app", "import absent", [], "Cannot load broken_app:client"),
        ("idle_app", APP.replace("    strategy.start", "    return  #"), [], "never called"),
        ("failing_app", APP.replace("np.zeros(1)", "1 / 0"), [], "ZeroDivisionError"),
        ("boosted_app", BOOSTED, [], "Keep the app's own strategy"),
        ("grown_app", BOOSTED.replace("zeros(0", "zeros(3"), [], "Keep the app's own strategy"),
        ("modelless_app", APP.replace("[np.zeros(1)]", ""), [], "without a model"),
        ("silent_app", APP.replace("@client.evaluate()", ""), [], "its clients give no metric: have them return one"),
        ("other_app", APP, ["--fraction-evaluate", "0"], "raise --fraction-evaluate"),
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
    assert re.search(r"every task failed on 1 of 3 nodes \([\w -]+\): AssertionError: no file\.", said.out)
    assert "ServerApp" not in said.out
    assert "faulty_app.py, line" in said.err

    write_app(tmp_path, "faulty_app")
    del sys.modules["faulty_app"]
    assert main(command) == 0
    assert {row["failures"] for row in summary(tmp_path / "o").values()} == {"0"}


def compare(folder, name, code, *options, speeds=(1, 1, 20)):
    write_app(folder, name, code)
    (folder / "devices.csv").write_text("seconds_per_step\n" + "".join(f"{speed}\n" for speed in speeds))
    assert main(["compare", "--app", ".", "--fleet", "devices.csv", "--out", "o", *options]) == 0
    return {path.name: read_history(path) for path in (folder / "o").glob("*-seed*")}


@pytest.mark.usefixtures("no_page")
def test_seeds_share_the_target_that_fedavg_meets_with_each_also_one_that_is_added_later(tmp_path, capsys):
    code = APP.replace("np.zeros(1)", "-8 * np.random.rand(1)")
    for seeds in (["--seed", "1", "--seed", "2"], ["--seed", "1", "--seed", "2", "--seed", "0", "--resume"]):
        runs = compare(tmp_path, "seeded_app", code, *seeds)
        finals = [run.final("eval_loss") for name, run in runs.items() if name.startswith("fedavg-")]
        assert len(set(finals)) == seeds.count("--seed")
        assert {run.label.target.at_most for run in runs.values()} == {max(finals)}
        said = capsys.readouterr().out
        assert "not ranked" not in said
        winner = re.search(r"(\w+) reached", said)[1]
        assert f"use {winner}(" in said


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(("target", "reason"), [("7.9", "too easy"), ("0.001", "was missed")])
def test_there_is_no_advice_without_a_ranking(tmp_path, capsys, target, reason):
    compare(
        tmp_path, "own_app", APP, "--target", target, "--strategy", "fedavg", "--strategy", "fedasync", speeds=(1, 1)
    )
    said = capsys.readouterr().out
    assert reason in said
    assert "ServerApp" not in said


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(
    ("name", "code", "options"),
    [
        ("no_evaluation", TRAINING_ONLY.replace("@client.evaluate()", ""), []),
        (
            "saving_only",
            TRAINING_ONLY.replace("@client.evaluate()", "").replace(
                ", 3, ", ", 3, evaluate_fn=lambda *_: MetricRecord(), "
            ),
            [],
        ),
        ("by_choice", TRAINING_ONLY, ["--metric", "train_loss"]),
        ("switched_off", TRAINING_ONLY, ["--fraction-evaluate", "0"]),
    ],
)
def test_an_app_is_compared_by_its_training_loss(tmp_path, capsys, name, code, options):
    runs = compare(tmp_path, name, code, *options)
    assert runs["fedavg-seed0"].curves["train_loss"] == [
        (40, pytest.approx(4)),
        (80, pytest.approx(2)),
        (120, pytest.approx(1)),
    ]
    # The slow node's first loss, of 4, counts for a third until its second is in, which began near the goal.
    assert runs["fedasync-seed0"].time_to_target == 80
    said = capsys.readouterr()
    assert "train_loss does. It comes from training" in said.err
    assert "fail" not in said.err
    assert re.search(r"^fedavg .* version +3  train_loss +1$", said.err, re.MULTILINE)
    assert "In your ServerApp" in said.out


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(("returned", "options"), [("None", []), ('{"size": 1}', ["--metric", "eval_loss"])])
def test_clients_evaluate_where_evaluate_fn_does_not_give_the_metric(tmp_path, returned, options):
    code = APP.replace(", 3, ", f", 3, evaluate_fn=lambda *_: {returned}, ")
    runs = compare(tmp_path, f"saving_app_{len(options)}", code, "--strategy", "fedavg", *options)
    assert runs["fedavg-seed0"].label.target.at_most == pytest.approx(1)


SCHEDULED = (
    APP.replace("def train(message, context):\n", "def train(message, context):\n    note(message)\n")
    + """
def note(message):
    with open("rounds.jsonl", "a") as file:
        print(message.content["settings"]["server-round"], file=file)
"""
)
LEGACY = """
import numpy as np
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

class Client(NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(1)]

    def fit(self, parameters, config):
        with open("rounds.jsonl", "a") as file:
            print(config["epoch"], file=file)
        return [parameters[0] + 1], 5, {"loss": 1 / (1 + parameters[0].item())}

def server_fn(context):
    strategy = FedAvg(on_fit_config_fn=lambda server_round: {"epoch": server_round})
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=3))

client, server = ClientApp(client_fn=lambda context: Client().to_client()), ServerApp(server_fn=server_fn)
"""


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(("name", "code"), [("scheduled_app", SCHEDULED), ("legacy_app", LEGACY)])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], [1, 2, 3]),
        (["--rounds", "6"], [1, 1, 2, 2, 3, 3]),
        (["--rounds", "2"], [1, 2]),
        (["--max-seconds", "12"], [1, 1, 2, 2, 3, 3]),
    ],
)
def test_a_schedule_by_round_is_played_once_under_each_strategy(tmp_path, name, code, options, expected):
    compare(tmp_path, name, code, "--strategy", "fedavg", "--strategy", "fedasync", *options, speeds=(1, 1))
    told = [json.loads(line) for line in Path("rounds.jsonl").read_text().splitlines()][2:]  # after the rehearsal
    # Both nodes take 2 s for a task. FedAsync makes twice the versions, and a last task may be cut off.
    each = [number for number in expected for _ in range(2)]
    assert read_history(Path("o/fedasync-seed0")).versions == len(each)
    assert told[: len(each)] == each
    assert told[-len(each) :] == each


@pytest.mark.usefixtures("no_page")
def test_the_time_is_foretold_from_the_number_of_tasks_and_only_for_what_is_left(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fedext.experiment.setup.rehearsal.perf_counter", count(step=60).__next__)  # for each call
    options = ["--strategy", "fedavg", "--strategy", "fedasync", "--evaluations", "3", "--resume"]
    compare(tmp_path, "own_app", APP, *options, speeds=(1, 1, 2))
    # In FedAvg's 12 s, it makes 9 tasks and FedAsync 6 + 6 + 3. Each has 3 nodes evaluate 3 times.
    said = capsys.readouterr().out
    assert said.startswith(f"Going by a few tasks, this will take about {9 + 15 + 2 * 9} minutes")
    compare(tmp_path, "own_app", APP, *options, "--strategy", "fedavgm", speeds=(1, 1, 2))
    assert f"about {9 + 9} minutes" in capsys.readouterr().out


def test_a_slow_rehearsal_is_not_silent(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fedext.experiment.setup.rehearsal._SILENT_SECONDS", 0)
    wait = "import threading; [t.join() for t in threading.enumerate() if getattr(t, 'interval', 1) == 0]"
    write_app(tmp_path, "slow_app", BOOSTED.replace("    w = message", f"    {wait}\n    w = message"))
    assert main(["compare", "--app", "."]) == 2
    assert capsys.readouterr().err.startswith("The app is still at a task")


@pytest.mark.usefixtures("no_page")
def test_an_app_that_learns_nothing_gets_no_advice_and_each_warning_once(tmp_path, capsys, caplog):
    code = APP.replace('"share": 0.5', '"share": 0.0')
    write_app(tmp_path, "stuck_app", code)
    (project := Path("pyproject.toml")).write_text(project.read_text().replace("batch-size = 5", ""))
    assert main(["compare", "--app", ".", "--clients", "4", "--strategy", "fedavg", "--strategy", "fedasync"]) == 0
    said = capsys.readouterr()
    assert "Every run met the target when it was first scored" in said.out
    assert "ServerApp" not in said.out
    assert (said.err + caplog.text).count("assumes batch-size = 32") == 1


@pytest.mark.usefixtures("no_page")
def test_a_tie_with_fedavg_is_no_reason_to_change(tmp_path, capsys):
    compare(tmp_path, "own_app", APP, "--strategy", "fedavgm", "--strategy", "fedavg", "--target", "3", speeds=(1, 1))
    assert "Flower's own FedAvg serves this app best." in capsys.readouterr().out


@pytest.mark.usefixtures("no_page")
def test_a_strategy_that_needs_real_replies_runs_without_an_estimate(tmp_path, capsys):
    own = """
from fedext.strategies import FedAsync

class Wary(FedAsync):
    def on_update(self, run, update):
        return super().on_update(run, update) if update.receipt.metrics["train_loss"] < 8 else None
"""
    runs = compare(tmp_path, "wary_app", TRAINING_ONLY + own, "--strategy", "wary_app:Wary")
    assert [run.versions for run in runs.values()] == [3]
    assert "this will take" not in capsys.readouterr().out
