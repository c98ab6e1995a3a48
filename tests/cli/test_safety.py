"""A command spares the user's files, survives a kill, and passes over no setting in silence."""

import errno
import io
import json
import os
import shutil
import socket
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from fedext.cli import main
from fedext.store import files
from fedext.store.folder import RunFolder, read_events
from tests.plugin.test_compare_app import APP, write_app
from tests.report.runs import read_csv

TINY = "--model linear --clients 2 --fleet equal --local-steps 1"
SWEEP = 'strategy = ["fedavg", "fedbuff"]\nlr = [0.5, 0.1]\nmax-seconds = 0.11\ntarget = "none"\n'
TABLE = "x,y\n" + "".join(f"{row},{'ab'[row % 2]}\n" for row in range(40))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("fedext.report.page.write_page", lambda ranking, path, figures: path.write_text("a page"))


def fedext(command):
    return main(command.split())


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


SAVING = """
class Saving(FedAvg):
    def start(self, {signature}):
        open("final_model.pt", "w").write("overwritten")
"""
WITH_OWN_START = APP.replace("FedAvg(arrayrecord", "Saving(arrayrecord")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        (
            "own_start",
            WITH_OWN_START + SAVING.format(signature="grid, initial_arrays, num_rounds=3, train_config=None"),
        ),
        ("any_arguments", WITH_OWN_START + SAVING.format(signature="*arguments, **keywords")),
    ],
)
def test_an_apps_own_start_never_runs(tmp_path, name, code):
    write_app(tmp_path, name, code)
    Path("final_model.pt").write_text("a week of training")
    assert fedext("compare --app . --strategy fedavg --clients 2 --out o") == 0
    assert Path("final_model.pt").read_text() == "a week of training"
    assert float(read_csv(Path("o/summary.csv"))[0]["final_metric"]) == 1, "three rounds halve a gap of 8"


@pytest.mark.parametrize("caught", ["KeyError", "Exception"])
def test_an_apps_own_loop_is_stopped_before_it_trains(tmp_path, capsys, caught):
    loop = f'    try: grid.send_and_receive([Message(RecordDict(), 0, "train")])\n    except {caught}: pass\n'
    loop += '    open("final_model.pt", "w")\n'
    write_app(tmp_path, f"own_loop_{caught}", APP.replace("    strategy.start", loop + "    strategy.start"))
    before = contents()
    assert fedext("compare --app .") == 2
    assert "a loop of its own" in capsys.readouterr().err
    assert contents() == before


def test_the_direction_of_an_apps_metric_is_known_stated_or_asked_for(tmp_path, capsys):
    def target(metric, options=""):
        write_app(tmp_path, f"app_{metric}", APP.replace("eval_loss", metric))
        status = fedext(f"compare --app . --strategy fedavg --clients 2 {options}")
        return status or json.loads(Path(options.split()[-1], "fedavg-seed0/label.json").read_text())["target"]

    assert target("brier", "--out a")["at_most"] == 1
    assert target("spread", "--better higher --out b")["at_least"] == 4
    assert target("spread", "--metric spread --out c") == 2
    assert not Path("c").exists()
    assert target("spread", "--out d") == 2
    assert capsys.readouterr().err.count("--better lower or --better higher") == 2
    log = Path("d/fedavg-seed0/events.jsonl").stat()
    assert target("spread", "--better lower --resume --out d")["at_most"] == 1
    assert Path("d/fedavg-seed0/events.jsonl").stat().st_mtime_ns == log.st_mtime_ns, "the first run is kept"
    assert fedext("run --better lower") == 2


def test_a_second_sweep_is_refused_before_it_writes_or_with_resume_keeps_the_first_ones_files(capsys):
    Path("s.toml").write_text(SWEEP)
    assert fedext(f"compare s.toml {TINY} --out o") == 0
    before = contents("o")
    Path("s.toml").write_text(SWEEP.replace("[0.5, 0.1]", "[0.01, 0.02]"))
    assert (
        fedext(f"compare s.toml {TINY} --out o")
        == fedext(f"compare s.toml {TINY} --partition iid --out o --resume")
        == 2
    )
    with Path("o/fedbuff-seed0/events.jsonl").open("ab") as running:
        assert files.lock(running)
        assert fedext(f"compare s.toml {TINY} --out o --resume") == 1
    assert contents("o") == before
    assert fedext(f"compare s.toml {TINY} --out o --resume") == 0
    for name, kept in (("best.toml", "best-1.toml"), ("tuning.csv", "tuning-1.csv")):
        assert Path("o/superseded", kept).read_bytes() == before[Path("o", name)] != Path("o", name).read_bytes()


@pytest.mark.parametrize("resume", ["", "--resume"])
@pytest.mark.parametrize(
    "name",
    [
        *("best.toml", "tuning.csv", "study.json", "encoding.json", "summary.csv", "report.html"),
        *("fedbuff-seed0", "fedbuff-seed0/label.json", "fedbuff-seed0/run.json"),
    ],
)
def test_a_file_of_the_users_under_one_of_our_names_stops_the_study_before_it_writes(name, resume):
    Path("s.toml").write_text(SWEEP + 'dataset = "t.csv"\nlabel = "y"')
    Path("t.csv").write_text(TABLE)
    Path("o", name).parent.mkdir(parents=True)
    Path("o", name).write_text("mine")
    assert fedext(f"compare s.toml {TINY} --out o {resume}") == 2
    assert contents("o") == {Path("o", name): b"mine"}


@pytest.mark.broad
def test_after_a_kill_at_any_write_the_same_command_leaves_the_same_result(monkeypatch):
    """The folder is copied as it is just before each file is replaced and each event is logged."""
    Path("s.toml").write_text(SWEEP.replace("[0.5, 0.1]", "0.5") + "[parameters.fedbuff]\nlr = [0.5, 0.1]")
    command, numbers = f"compare s.toml {TINY} --resume --out", count()

    def copying_first(function, path_of):
        def spied(subject, *arguments):
            if Path("o") in path_of(subject).parents:
                shutil.copytree("o", f"killed/{next(numbers)}")
            return function(subject, *arguments)

        return spied

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying_first(Path.replace, lambda path: path))
        patch.setattr(RunFolder, "append", copying_first(RunFolder.append, lambda folder: folder.path))
        assert fedext(f"{command} o") == 0
    results = (
        "summary.csv",
        "tuning.csv",
        "best.toml",
        "report.html",
        "fedavg-seed0/model.npz",
        "fedbuff-seed0/events.jsonl",
    )
    assert next(numbers) > 30
    for folder in Path("killed").iterdir():
        assert fedext(f"{command} {folder}") == 0, folder
        assert [(folder / name).read_bytes() for name in results] == [Path("o", name).read_bytes() for name in results]


@pytest.mark.parametrize("log", ["", '{"kind": "start", "time": 0}\n'])
def test_a_folder_with_only_a_log_starts_again_and_loses_nothing(log):
    Path("o/fedavg-seed0").mkdir(parents=True)
    Path("o/fedavg-seed0/events.jsonl").write_text(log)
    Path("o/fedavg-seed0/notes.txt").write_text("mine")
    assert fedext(f"run --strategy fedavg {TINY} --rounds 2 --out o --resume") == 0
    assert (read_csv(Path("o/summary.csv"))[0]["versions"], Path("o/fedavg-seed0/notes.txt").read_text()) == (
        "2",
        "mine",
    )
    assert [path.read_text() for path in Path("o").glob("superseded/*")] == [log] * bool(log)


@pytest.mark.broad
def test_a_reader_who_leaves_costs_neither_the_run_nor_its_report():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fedext", "run", *TINY.split(), "--rounds", "2", "--out", "o"]
    assert subprocess.run(command, stdout=writer, stderr=writer, timeout=300).returncode == 0
    os.close(writer)
    assert "</html>" in Path("o/report.html").read_text()


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    Path("e.toml").write_text('strategy = "東京"\n[parameters."東京"]\nstrategy = "fedbuff"', encoding="utf-8")
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert fedext(f"run e.toml {TINY} --rounds 2 --out o") == 0
    assert rb"\u6771\u4eac" in sys.stdout.buffer.getvalue()
    assert "東京" in Path("o/summary.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize(("line", "options"), [('data-dir = "../tables"', ""), ("", "--data-dir tables")])
def test_the_best_settings_of_a_sweep_find_a_table_in_its_data_dir(line, options, monkeypatch):
    for name, text in {"tables/t.csv": TABLE, "study/s.toml": f'{SWEEP}dataset = "t.csv"\nlabel = "y"\n{line}'}.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    assert fedext(f"compare study/s.toml {TINY} {options} --out o") == 0
    monkeypatch.chdir("o")
    assert fedext("compare best.toml --out again") == 0
    assert Path("again/fedbuff-seed0/model.npz").read_bytes() == Path("fedbuff-seed0/model.npz").read_bytes()


def test_a_table_that_the_data_dir_lacks_is_taken_from_beside_the_file():
    Path("study/downloads").mkdir(parents=True)
    Path("study/t.csv").write_text(TABLE)
    Path("study/s.toml").write_text('dataset = "t.csv"\nlabel = "y"\ndata-dir = "downloads"')
    assert fedext(f"run study/s.toml {TINY} --rounds 1") == 0


def test_each_seed_has_its_own_outages():
    Path("f.csv").write_text("seconds_per_step,online_seconds,offline_seconds\n" + "1,3,3\n" * 2)
    for seeds in ("--seed 0", "--seed 0 --seed 1", "--seed 1"):
        assert (
            fedext(f"run --model linear --fleet f.csv --max-seconds 30 --local-steps 1 {seeds} --out o --resume") == 0
        )
    first, second = (
        {e["time"] for e in read_events(Path(f"o/fedbuff-seed{n}")) if e["kind"] == "leave"} for n in (0, 1)
    )
    assert first
    assert second
    assert not first & second


@pytest.mark.parametrize("strategy", ["fedavg", "fedbuff"])
def test_evaluations_limits_those_on_the_clients(strategy):
    assert fedext(f"run --strategy {strategy} {TINY} --rounds 40 --fraction-evaluate 1 --evaluations 4 --out o") == 0
    events = read_events(Path(f"o/{strategy}-seed0"))
    versions = [event["version"] for event in events if event["kind"] == "federated_evaluate"]
    assert (len(versions), versions[-1]) == (5, 40)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run --clients 1000000000", "at most 10000000"),
        ("timing --model-mb 1 --clients 1000000000", "at most 10000000"),
        ("run --clients 9000000", "clients"),
        ("deploy local --clients 9000000", "clients"),
        ("deploy local --app . --clients 5000", "at most 1,000 SuperNodes"),
        ("run --workers 1000000", "at most 10000"),
    ],
)
def test_a_size_past_its_limit_is_refused_before_a_device_is_made(command, words, capsys, monkeypatch):
    monkeypatch.setattr("fedext.fleet.Fleet.phones", lambda *_: pytest.fail("it began to make the fleet"))
    assert fedext(command) == 2
    assert words in capsys.readouterr().err


def test_a_local_deployment_does_not_wait_for_nodes_that_it_will_never_start(capsys, monkeypatch):
    monkeypatch.setattr("fedext.deploy.local.Server", lambda *_: pytest.fail("it began to start the server"))
    assert fedext("deploy local --clients 2 --strategy median") == 2
    assert "needs 3 nodes, and only 2 would start" in capsys.readouterr().err


def test_a_setting_without_effect_is_pointed_out(capsys):
    assert fedext(f"run {TINY} --rounds 1 --tuning-seed 5") == 0
    assert "--tuning-seed has no effect" in capsys.readouterr().err
    Path("fixed.py").write_text(
        "from fedext.strategies import FedBuff\nclass Fixed(FedBuff):\n    def __init__(self): super().__init__()"
    )
    assert fedext(f"run {TINY} --rounds 1 --strategy fixed:Fixed --concurrency 1 --fraction-evaluate 1") == 0
    assert capsys.readouterr().err.count("has no effect on it") >= 2
    assert fedext("deploy server absent --workers 2 --fleet silos --seed 1 --seed 2") == 2
    assert "make no use of --fleet, --workers, each --seed but the first" in capsys.readouterr().err


def test_parameters_of_a_strategy_that_is_not_the_commands_default_are_pointed_out(capsys):
    Path("s.toml").write_text("[parameters.fedprox]\nproximal-mu = 1\n[parameters.fedbuff]\nbuffer-size = 1")
    assert fedext(f"run s.toml {TINY} --rounds 1") == 0
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "[parameters" in line)
    assert line == "fedext: s.toml has [parameters.fedprox], but not fedprox in its strategy list."


def test_a_full_disk_is_named_with_its_file(capsys, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("s.toml").write_text(SWEEP)
    write = Path.write_text
    monkeypatch.setattr(
        Path, "write_text", lambda path, *a, **k: full() if "study" in path.name else write(path, *a, **k)
    )
    assert fedext(f"compare s.toml {TINY} --out o") == 1
    assert "Cannot write o/study.json: No space left on device. Make room" in capsys.readouterr().err


def test_an_error_of_several_lines_is_shown_whole(capsys):
    Path("faulty_net.py").write_text("def net(): raise ValueError('cannot load:\\n  the key fc.bias is missing')")
    assert fedext("run --model faulty_net:net") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "the key fc.bias is missing" in line


@pytest.fixture
def silent_port():
    """It is held, so that nothing else can answer there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize("device", ["0", "true", "1.5"])
def test_a_check_reads_the_device_as_training_will(capsys, silent_port, device):
    assert fedext(f"deploy init lab pi --host 127.0.0.1 --port {silent_port}") == 0
    node = Path("lab/devices/pi/node.toml")
    node.write_text(node.read_text().replace('"auto"', device))
    assert fedext("deploy check lab/devices/pi") == 1
    assert "The device must be auto, cpu, cuda or cuda:N" in capsys.readouterr().out


def test_a_mistyped_key_of_a_device_is_named_and_a_servers_file_may_be_utf_16(capsys, silent_port):
    assert fedext(f"deploy init lab pi --host 127.0.0.1 --port {silent_port}") == 0
    node, server = Path("lab/devices/pi/node.toml"), Path("lab/server/server.toml")
    node.write_text(node.read_text().replace("device =", "devcie =") + 'ward = "B"\n')
    assert fedext("deploy check lab/devices/pi") == 1
    findings = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if " settings " in line]
    assert findings == [
        "FAULT settings node.toml has devcie, which fedext does not read. Did you mean device?",
        "warning settings node.toml has ward, which fedext does not read.",
    ]
    server.write_text(server.read_text(), encoding="utf-16", newline="\r\n")
    assert fedext("deploy init lab jetson") == 0
    assert files.read_toml(server, 1)["partitions"] == 2
