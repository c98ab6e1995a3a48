import json

import pytest

from fedext.cli import main
from fedext.experiment.options.file import read_experiment, write_experiment
from fedext.experiment.options.spec import Spec

EXPERIMENT = """\
strategies = ["fedbuff", "Compass"]
seed = 3
fleet = "devices.csv"
local_steps = 2
rounds = 4
lr = 0.1

[parameters.fedbuff]
buffer-size = 2
server_optimizer = { type = "Adam", lr = 0.02 }

[parameters.fedcompass]
max_update_norm = 5
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "devices.csv").write_text("seconds_per_step\n1\n2\n3\n")
    (tmp_path / "study" / "one.toml").write_text(EXPERIMENT)
    return tmp_path / "study" / "one.toml"


def settings(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def test_a_file_sets_options_and_parameters_and_options_override_it(file, tmp_path):
    assert main(["compare", "--lr", "0.3", "study/one.toml", "--out", "o"]) == 0
    fedbuff, compass = (settings(tmp_path / "o" / f"{name}-seed3") for name in ("fedbuff", "compass"))
    assert fedbuff["train_config"] == {"local-steps": 2, "batch-size": 16, "lr": 0.3}
    assert (fedbuff["fleet"]["devices"], fedbuff["strategy_arguments"]["buffer_size"]) == (3, 2)
    assert fedbuff["strategy_arguments"]["server_optimizer"].items() >= {"type": "Adam", "lr": 0.02}.items()
    assert compass["strategy_arguments"]["max_update_norm"] == 5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(file, encoding):
    expected = read_experiment(file)
    file.write_bytes(EXPERIMENT.replace("\n", "\r\n").encode(encoding))
    assert read_experiment(file) == expected


def test_a_written_file_reads_back(file, tmp_path):
    spec = Spec(**read_experiment(file), stop_at_target=True, data_dir=tmp_path / 'a "b"')
    write_experiment(spec, tmp_path / "copy.toml")
    assert Spec(**read_experiment(tmp_path / "copy.toml")) == spec


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("rounds", "ruonds", "Did you mean rounds?"),
        ("rounds = 4", "rounds = 4.5", "rounds: must be a whole number"),
        ("rounds = 4", "rounds = [4, 5]", "must be one value"),
        ("rounds = 4", "rounds = 4\nseeds = [1]", "seed is set twice"),
        ("lr = 0.1", "lr = 0,1", "line 6"),
        ("buffer-size", "bufer_size", "Did you mean buffer_size?"),
        ("buffer-size = 2", "buffer_size = 0", "fedbuff: buffer_size must be"),
        ("buffer-size = 2", 'flush = "false"', "without quotes"),
        ('"Adam"', '"os.system"', "needs a type, one of Momentum"),
        ("parameters.fedbuff", "parameters.fedbuf", "Did you mean fedbuff?"),
        ("seed = 3", "format = 2", "newer fedext"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(file, tmp_path, capsys, old, new, words):
    file.write_text(EXPERIMENT.replace(old, new))
    assert main(["compare", str(file), "--out", "o"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not (tmp_path / "o").exists()


def test_deploying_needs_one_of_the_files_strategies(file, tmp_path, capsys):
    assert main(["deploy", "local", str(file), "--out", "o"]) == 2
    assert "Choose with --strategy: fedbuff, compass" in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


@pytest.mark.usefixtures("no_page")
def test_run_resumes_and_refuses_another_task(file, tmp_path, capsys):
    command = ["run", str(file), "--strategy", "fedbuff", "--evaluate-every", "2"]
    assert main([*command, "--rounds", "8", "--out", "unbroken"]) == 0
    assert main([*command, "--out", "o"]) == 0
    assert main([*command, "--rounds", "8", "--out", "o", "--resume", "--partition", "iid"]) == 2
    assert "partition was 'dirichlet:0.5'" in capsys.readouterr().err
    assert "dirichlet" in (tmp_path / "o" / "fedbuff-seed3" / "label.json").read_text()
    assert main([*command, "--rounds", "8", "--out", "o", "--resume"]) == 0
    assert (tmp_path / "o" / "summary.csv").read_text() == (tmp_path / "unbroken" / "summary.csv").read_text()
