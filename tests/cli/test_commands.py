import signal
import subprocess
import sys

import pytest

from fedext.cli import main
from fedext.experiment.options.names import ALONE, DEMO_STRATEGIES, STRATEGIES
from fedext.runs.titles import titles
from fedext.store.folder import read_events
from tests.processes import descendants, living, wait_until
from tests.report.runs import read_csv
from tests.tasks.test_datasets import write_idx_files

QUICK = ["--clients", "3", "--rounds", "2", "--local-steps", "2"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary(folder):
    return read_csv(folder / "summary.csv")


def test_the_demo(tmp_path, capsys):
    assert main(["compare"]) == 0
    (out,) = (tmp_path / "runs").iterdir()
    rows = summary(out)
    assert [row["strategy"] for row in rows] == list(DEMO_STRATEGIES)
    assert all(float(row["final_accuracy"]) > 0.9 for row in rows)
    assert len({row["seconds"] for row in rows if row["stop_reason"] != "budget"}) == 1
    clients = read_csv(out / "per_client.csv")
    assert [(line["strategy"], line["node"]) for line in clients] == [("asypfl", str(node)) for node in range(10)]
    personal = sum(float(line["personal_accuracy"]) * int(line["num_examples"]) for line in clients) / 359
    assert personal == pytest.approx(float(rows[DEMO_STRATEGIES.index("asypfl")]["personal_accuracy"]))
    logs = [list(read_events(out / row["folder"])) for row in rows]
    assert len({str(log[1]) for log in logs}) == 1, "all start from the same model"
    for row, log in zip(rows, logs, strict=True):
        made_at = {e["version"]: e["time"] for e in log if e["kind"] == "aggregate"}
        passed = next(e["version"] for e in log if e["kind"] == "evaluate" and e["metrics"]["accuracy"] >= 0.9)
        assert float(row["time_to_target_s"]) == made_at[passed]
    (winner,) = titles([min(rows, key=lambda row: float(row["time_to_target_s"]))["strategy"]]).values()
    assert f"{winner} reached 90.0% accuracy first" in capsys.readouterr().out
    assert f"{winner} reached 90.0% accuracy first" in (out / "report.html").read_text()


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != ALONE])
def test_every_strategy_learns_with_its_defaults_and_evaluates_on_the_clients(name, tmp_path):
    options = "--clients 5 --fleet equal --target 0.8 --stop-at-target --fraction-evaluate 1 --out o"
    assert main(["run", "--strategy", name, *options.split()]) == 0
    (row,) = summary(tmp_path / "o")
    assert (row["strategy"], row["stop_reason"]) == (name, "target")
    # The clients' test sets are the server's, shared out.
    assert float(row["client_accuracy"]) == pytest.approx(float(row["final_accuracy"]))


@pytest.mark.usefixtures("no_page")
def test_with_rounds_the_others_get_the_first_strategys_time_for_each_seed(tmp_path):
    strategies = ["--strategy", "fedavg", "--strategy", "FedBuff"]
    assert main(["compare", *strategies, *QUICK, "--seed", "1", "--seed", "2", "--out", "o"]) == 0
    rows = summary(tmp_path / "o")
    assert [(r["strategy"], r["seed"]) for r in rows] == [(n, s) for s in "12" for n in ("fedavg", "fedbuff")]
    assert rows[0]["seconds"] == rows[1]["seconds"] != rows[2]["seconds"] == rows[3]["seconds"]
    assert (rows[0]["versions"], rows[0]["time_to_target_s"]) == ("2", "")


def test_ones_own_fleet_model_and_metric(tmp_path):
    (tmp_path / "devices.csv").write_text("seconds_per_step\n1\n1\n")
    (tmp_path / "own_nets.py").write_text(
        "from torch.nn import *\ndef net(): return Sequential(Flatten(), Linear(64, 10))"
    )
    options = "--fleet devices.csv --model own_nets:net --metric loss --target 1.5 --stop-at-target --partition iid"
    assert main(["run", *options.split(), "--local-steps", "10", "--out", "o"]) == 0
    (row,) = summary(tmp_path / "o")
    assert (row["stop_reason"], row["time_to_target_s"]) == ("target", row["seconds"])
    assert float(row["final_loss"]) <= 1.5
    assert float(row["seconds"]) % 10 == 0
    assert int(row["bytes_up"]) == int(row["updates"]) * 650 * 4


def test_idx_files_and_evaluation_only_at_the_end(tmp_path):
    write_idx_files(tmp_path / "idx")
    assert (
        main(["run", *QUICK, "--dataset", "fashion-mnist", "--data-dir", "idx", "--evaluate-every", "0", "--out", "o"])
        == 0
    )
    assert [e["version"] for e in read_events(tmp_path / "o" / "fedbuff-seed0") if e["kind"] == "evaluate"] == [2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "COMMAND"),
        ("run --strateg fedbuff", "unrecognized arguments"),
        ("run --strategy fedbuf", "Did you mean fedbuff?"),
        ("run --strategy fedavg --strategy fedbuff", "fedext compare"),
        ("run --clients 0", "--clients: must be a whole number"),
        ("run --clients 5000", "enough for 719 clients"),
        ("run --clients 3 --concurrency 4", "only 3 clients"),
        ("run --lr nan", "--lr"),
        ("run --target 90", "at most 1"),
        ("run --partition dirichlet:0", "--partition"),
        ("run --model resnet", "--model must be"),
        ("run --model absent:net", "No module named 'absent'"),
        ("run --model torch.nn:Flatten", "no parameters"),
        ("run --fleet tablets", "--fleet must be"),
        ("run --device gpu", "auto, cpu, cuda"),
        *[("run --device mps", "no device 'mps'")] * (sys.platform == "linux"),
        ("run --data-dir .", "leave out --data-dir"),
        ("run --dataset fashion-mnist --data-dir nowhere", "nowhere does not exist"),
        ("run --dataset fashion-mnist --data-dir .", "lacks train-images-idx3-ubyte"),
        ("report .", "no run in"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, message, tmp_path, capsys):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []


def test_a_diverging_run_ends_in_one_line(capsys):
    assert main(["run", "--lr", "1e30"]) == 1
    assert "lower the learning rate" in capsys.readouterr().err.splitlines()[-1]


def test_nothing_is_overwritten(tmp_path, capsys):
    assert main(["run", *QUICK, "--out", "o"]) == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for out in ("o", "o/fedbuff-seed0", "o/summary.csv"):
        capsys.readouterr()
        assert main(["run", *QUICK, "--strategy", "fedavg", "--out", out]) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_without_out_each_run_gets_a_new_folder(tmp_path):
    assert main(["run", *QUICK]) == main(["run", *QUICK]) == 0
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 2


@pytest.mark.parametrize(
    ("workers", "interruption"), [(0, signal.SIGTERM), pytest.param(2, signal.SIGINT, marks=pytest.mark.slow)]
)
def test_an_interruption_leaves_a_readable_folder_and_no_worker(tmp_path, workers, interruption):
    folder = tmp_path / "o" / "fedbuff-seed0"
    command = [sys.executable, "-m", "fedext", "run", "--max-seconds", "1e6", "--workers", str(workers), "--out", "o"]
    # A shell starts a background job with Ctrl-C ignored, and a child would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = folder / "events.jsonl"
            assert wait_until(lambda: log.exists() and "aggregate" in log.read_text())
            children = descendants(process.pid)
            process.send_signal(interruption)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
            signal.signal(signal.SIGINT, before)
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert bool(children) == bool(workers)
    assert wait_until(lambda: not children.keys() & living().keys())
    assert (folder / "model.npz").exists()
    assert main(["report", "o"]) == 0
    assert summary(tmp_path / "o")[0]["stop_reason"] == "interrupted"


def test_help_imports_nothing_heavy():
    code = "import sys, fedext.cli; sys.exit(bool({'flwr', 'numpy', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
