"""Sweeps, conditions and resumed studies, through the command line."""

import json
import math
import shutil
import statistics
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from fedext.cli import main
from fedext.experiment.setup.trial import Trial
from fedext.store.folder import read_events
from fedext.tasks import datasets
from tests.report.runs import read_csv

STUDY = """\
strategy = ["fedavg", "fedbuff"]
clients = 4
partition = "iid"
model = "linear"
fleet = "silos"
max-seconds = 2
evaluations = 20
target = 0.7
seed = [0, 1]
tuning-seed = [5, 6, 7]
local-steps = 4
lr = [0.0001, 0.5, 0.1]

[parameters.fedbuff]
buffer_size = [1, 2]
"""
OWN_CODE = """\
from dataclasses import dataclass
from fedext.clients import TorchClient
from fedext.strategies import FedBuff, Stop

@dataclass(eq=False)
class Mine(FedBuff):
    flavour: int = 0

class Brief(FedBuff):
    def assign(self, run):
        return [Stop("enough")] if run.version == 2 else super().assign(run)

class Frozen(TorchClient):
    def __init__(self, model, data, **options):
        super().__init__(model, data, loss=lambda outputs, targets: 0 * outputs.sum() + 7, **options)

def follow(name):
    return lambda event: print(name, event["kind"], file=open("heard.txt", "a"))
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, no_page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "own_code.py").write_text(OWN_CODE)
    yield
    sys.modules.pop("own_code", None)


@pytest.fixture
def compare(tmp_path):
    def run(text, *options, out="o"):
        (tmp_path / "study" / "s.toml").write_text(text)
        return main(["compare", "study/s.toml", "--out", out, *options])

    return run


@pytest.fixture
def runs_made(monkeypatch):
    made, simulate = [], Trial.simulate

    def counted(trial, launch, candidate):
        made.append((candidate.name, trial.seed))
        return simulate(trial, launch, candidate)

    monkeypatch.setattr(Trial, "simulate", counted)
    return made


def settings(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def label(folder):
    return json.loads((folder / "label.json").read_text())


@pytest.mark.broad
def test_the_choice_is_that_of_running_every_setting_in_full(compare, tmp_path, monkeypatch):
    assert compare(STUDY, "--strategy", "fedbuff") == 0
    chosen = label(tmp_path / "o" / "fedbuff-seed0")
    assert any(line["given_up_at_s"] for line in read_csv(tmp_path / "o" / "tuning.csv"))

    monkeypatch.setitem(datasets.DATASETS, "digits", lambda _: datasets.digits(None).for_tuning())
    medians = {}
    for lr in (0.0001, 0.5, 0.1):
        for size in (1, 2):
            text, out = STUDY.replace("[1, 2]", str(size)), f"{lr}-{size}"
            seeds = ["--seed", "5", "--seed", "6", "--seed", "7"]
            assert compare(text, "--strategy", "fedbuff", "--lr", str(lr), *seeds, out=out) == 0
            times = [float(line["time_to_target_s"] or math.inf) for line in read_csv(tmp_path / out / "summary.csv")]
            medians[lr, size] = statistics.median(times)
    assert medians[chosen["chosen"]["lr"], chosen["chosen"]["buffer_size"]] == min(medians.values()) < math.inf
    assert chosen["tried"] == 6
    assert settings(tmp_path / "o" / "fedbuff-seed1")["train_config"]["lr"] == chosen["chosen"]["lr"]


@pytest.mark.broad
def test_tuning_never_sees_the_test_set(compare, tmp_path, monkeypatch):
    assert compare(STUDY) == 0
    honest = datasets.digits(None)
    inputs, targets = honest.test.tensors
    spoilt = datasets.Data(honest.train, TensorDataset(torch.zeros_like(inputs), targets), 10)
    monkeypatch.setitem(datasets.DATASETS, "digits", lambda _: spoilt)
    assert compare(STUDY, out="spoilt") == 0
    assert read_csv(tmp_path / "spoilt" / "tuning.csv") == read_csv(tmp_path / "o" / "tuning.csv")
    assert all(float(line["final_accuracy"]) < 0.2 for line in read_csv(tmp_path / "spoilt" / "summary.csv"))


@pytest.mark.parametrize("metric", ["accuracy", "loss", "personal-accuracy"])
def test_without_a_target_the_final_value_chooses_and_a_diverging_setting_loses(compare, tmp_path, metric):
    text = STUDY.replace("[0.0001, 0.5, 0.1]", "[1e38, 0.0001, 0.3]").replace("[5, 6, 7]", "5")
    assert compare(text, "--target", "none", "--metric", metric, "--model", "mlp", "--seed", "0") == 0
    assert {label(folder)["chosen"]["lr"] for folder in (tmp_path / "o").glob("*-seed0")} == {0.3}


@pytest.mark.parametrize("stop_after", [3, "tuning"])
@pytest.mark.broad
def test_an_interrupted_study_goes_on_to_the_same_result(compare, tmp_path, monkeypatch, runs_made, stop_after):
    assert compare(STUDY, out="unbroken") == 0
    total, launch = len(runs_made), Trial.launch
    allowed = total - 2 if stop_after == "tuning" else stop_after
    runs_made.clear()

    def interrupting(trial, candidate, rounds, seconds, out, resume, on_event):
        def watch(event):
            on_event(event)
            if len(runs_made) > allowed and event["kind"] == "aggregate":
                raise KeyboardInterrupt

        return launch(trial, candidate, rounds, seconds, out, resume, watch)

    with monkeypatch.context() as patch:
        patch.setattr(Trial, "launch", interrupting)
        assert compare(STUDY) == 130
    assert compare(STUDY) == 2, "the folder is taken"
    runs_made.clear()
    assert compare(STUDY, "--resume") == 0
    assert len(runs_made) == total - allowed
    for name in ("tuning.csv", "summary.csv"):
        assert read_csv(tmp_path / "o" / name) == read_csv(tmp_path / "unbroken" / name)


def test_a_longer_list_runs_only_what_is_new_and_loses_nothing(compare, tmp_path, runs_made):
    short = STUDY.replace("[0.0001, 0.5, 0.1]", "[0.0001, 0.001]")
    assert compare(short, "--strategy", "fedavg") == 0
    before = (tmp_path / "o" / "fedavg-seed0" / "events.jsonl").read_bytes()
    runs_made.clear()
    assert compare(short.replace("0.001]", "0.001, 0.5]"), "--strategy", "fedavg", "--resume") == 0
    assert [seed for _, seed in runs_made] == [5, 6, 7, 0, 1]
    assert label(tmp_path / "o" / "fedavg-seed0")["chosen"] == {"lr": 0.5}
    assert (tmp_path / "o" / "superseded" / "fedavg-seed0-1" / "events.jsonl").read_bytes() == before


def test_the_best_settings_make_an_experiment_that_gives_the_same_runs(compare, tmp_path):
    assert compare(STUDY) == 0
    assert main(["compare", "o/best.toml", "--out", "again"]) == 0
    assert not (tmp_path / "again" / "tuning.csv").exists()
    for name in ("fedavg-seed1", "fedbuff-seed1"):
        assert (tmp_path / "again" / name / "model.npz").read_bytes() == (
            tmp_path / "o" / name / "model.npz"
        ).read_bytes()


@pytest.mark.slow
def test_workers_change_neither_the_choice_nor_the_runs(compare, tmp_path):
    text = STUDY.replace('"fedbuff"]', '"fedbuff", "own_code:Mine"]')
    (notes := tmp_path / "ray" / "fedbuff-seed0" / "notes.txt").parent.mkdir(parents=True)
    (tmp_path / "diary.txt").write_text("mine")
    notes.symlink_to(tmp_path / "diary.txt")
    assert compare(text) == compare(text, "--workers", "2", out="ray") == 0
    assert notes.is_symlink(), "a user's file does not travel to a worker and back"
    assert compare(text, "--workers", "2", "--resume", out="ray") == 0
    for name in ("tuning.csv", "summary.csv"):
        assert read_csv(tmp_path / "ray" / name) == read_csv(tmp_path / "o" / name)
    assert not (tmp_path / "ray" / "superseded").exists()


def test_each_condition_is_a_comparison_of_its_own(compare, tmp_path):
    text = 'strategy = "fedbuff"\nrounds = 2\npartition = ["iid", "dirichlet:0.1"]\nclients = [3, 5]'
    assert compare(text) == 0
    tasks = {file.parts[-3]: label(file.parent)["task"] for file in (tmp_path / "o").rglob("label.json")}
    assert {name: (task["partition"], task["clients"]) for name, task in tasks.items()} == {
        "partition=iid,clients=3": ("iid", 3),
        "partition=iid,clients=5": ("iid", 5),
        "partition=dirichlet.0.1,clients=3": ("dirichlet:0.1", 3),
        "partition=dirichlet.0.1,clients=5": ("dirichlet:0.1", 5),
    }
    assert compare(text) == 2


OWN = """\
strategy = ["=mine", "flwr.serverapp.strategy:FedMedian"]
clients = 3
max-seconds = 200
lr = 0.1

[parameters."=mine"]
strategy = "own_code:Mine"
flavour = 2
local-steps = 3
statistics = []
"""


def test_own_strategies_under_own_names_with_own_training(compare, tmp_path):
    assert compare(OWN, "--concurrency", "2", "--on-event", "own_code:follow") == 0
    mine, median = (settings(tmp_path / "o" / f"{n}-seed0") for n in ("=mine", "flwr.serverapp.strategy.FedMedian"))
    assert read_csv(tmp_path / "o" / "summary.csv")[0]["strategy"] == "'=mine"
    assert (mine["strategy"], median["strategy"]) == ("Mine", "FedMedian")
    assert mine["strategy_arguments"].items() >= {"flavour": 2, "concurrency": 2}.items()
    assert median["strategy_arguments"]["min_train_nodes"] == 2
    assert (mine["train_config"]["local-steps"], median["train_config"]["local-steps"]) == (3, 10)
    assert (tmp_path / "heard.txt").read_text().count("o/=mine-seed0 end") == 1

    assert compare(OWN, "--strategy", "=mine", "--local-steps", "1", out="overridden") == 0
    assert settings(tmp_path / "overridden" / "=mine-seed0")["train_config"]["local-steps"] == 1


def test_a_strategy_that_stops_by_itself_is_ranked_and_not_run_again(compare, capsys, runs_made):
    text = 'strategy = ["own_code:Brief", "fedavg"]\nclients = 2\nmax-seconds = 100\ntarget = "none"'
    assert compare(text) == compare(text, "--resume") == 0
    assert "ended with the highest accuracy" in capsys.readouterr().out
    assert len(runs_made) == 2


def test_the_scores_of_a_stored_study_are_not_measured_again(tmp_path, runs_made):
    stored = shutil.copytree(Path(__file__).parents[1] / "data" / "format-1" / "study", tmp_path / "stored")
    assert main(["compare", str(stored / "study.toml"), "--resume", "--out", str(stored)]) == 0
    assert runs_made == []
    assert label(stored / "fedavg-seed0")["chosen"] == {"lr": 0.5}


def test_a_stored_run_of_fedavgm_goes_on_with_the_momentum_that_was_its_default(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "data" / "format-1" / "fedavgm", tmp_path / "stored")
    command = ["run", "--strategy", "fedavgm", "--model", "linear", "--clients", "2", "--resume", "--out"]
    for rounds in ("3", "4"):
        assert main([*command, str(stored), "--rounds", rounds]) == 0
    assert main([*command, "new", "--rounds", "1"]) == 0
    runs = [settings(tmp_path / name / "fedavgm-seed0") for name in ("stored", "new")]
    assert [run["strategy_arguments"]["server_optimizer"]["beta"] for run in runs] == [0.5, 0.8]
    assert read_csv(stored / "summary.csv")[0]["versions"] == "4"
    assert not (stored / "superseded").exists()


@pytest.mark.parametrize("kind", ["Adam", "Yogi"])
def test_a_run_that_began_at_the_former_rate_goes_on_at_it(compare, tmp_path, kind):
    name = f"fed{kind.lower()}"
    text = f'strategy = "{name}"\nclients = 2\nmodel = "linear"\n'
    assert compare(f'{text}[parameters.{name}]\nserver_optimizer.type = "{kind}"', "--rounds", "1") == 0
    assert compare(text, "--rounds", "2", "--resume") == compare(text, "--rounds", "1", out="new") == 0
    runs = [settings(tmp_path / out / f"{name}-seed0") for out in ("o", "new")]
    assert [run["strategy_arguments"]["server_optimizer"]["lr"] for run in runs] == [0.01, 0.03]


def test_changed_code_runs_again(compare, tmp_path, runs_made):
    assert compare(OWN) == 0
    (tmp_path / "study" / "own_code.py").write_text(OWN_CODE.replace("int = 0", "int = 1"))
    runs_made.clear()
    assert compare(OWN, "--resume") == 0
    assert runs_made == [("=mine", 0)]


def test_an_own_client_trains_and_evaluates(compare, tmp_path):
    assert compare('strategy = "fedbuff"\nrounds = 2\nclients = 2\nclient = "own_code:Frozen"') == 0
    scores = [e["metrics"] for e in read_events(tmp_path / "o" / "fedbuff-seed0") if e["kind"] == "evaluate"]
    assert scores[0] == scores[-1]
    assert scores[0]["loss"] == 7


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("max-seconds = 2", "rounds = 3", "give max-seconds, not rounds"),
        ("[1, 2]", "[1, 0]", "buffer_size must be"),
        ("[1, 2]", "[]", "empty list"),
        ("0.5, 0.1]", '0.5, "fast"]', "lr: must be a number above 0"),
        ("buffer_size", "local_stps", "Did you mean local_steps?"),
        ("buffer_size = [1, 2]", "momentum = [0.5, 1]", "fedbuff: momentum must be"),
        ("buffer_size = [1, 2]", "local-steps = 2\nlocal-epochs = 1", "give one"),
        ("[1, 2]", str(list(range(1, 4000))), "the limit is 10,000"),
        ("parameters.fedbuff", "parameters.big", 'add a line such as strategy = "fedbuff"'),
        ("buffer_size = [1, 2]", 'strategy = "fedasync"', "needs a name of your own"),
        ('"fedavg"', '"absent:Mine"', "Put its file beside the experiment file"),
        ('"fedavg"', '"own_code:Frozen"', "derives from EventStrategy"),
        ("clients = 4", 'client = "own_code:follow"', "TorchClient's arguments"),
        ("clients = 4", 'metric = "perplexity"', "for this data"),
        ("buffer_size = [1, 2]", "local-epochs = 0", "local-epochs must be"),
        ("clients = 4", 'label = "y"', "add --dataset FILE.csv"),
        ("clients = 4", 'lr-schedule = "cosine"', "cosine:VERSIONS"),
        ("target = 0.7", 'target = "none"\nstop-at-target = true', "needs a --target"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(compare, tmp_path, capsys, old, new, words):
    assert compare(STUDY.replace(old, new)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not (tmp_path / "o").exists()


def test_lists_are_not_deployed(tmp_path, capsys):
    (tmp_path / "s.toml").write_text(STUDY)
    assert main(["deploy", "local", "s.toml", "--strategy", "fedbuff", "--out", "o"]) == 2
    assert "best.toml" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["fedavg", "fedprox", "flwr.serverapp.strategy:FedMedian"])
def test_a_baseline_trains_though_its_devices_are_never_all_online(compare, tmp_path, name):
    (tmp_path / "study" / "f.csv").write_text("seconds_per_step,online_seconds,offline_seconds\n" + "0.01,5,20\n" * 30)
    assert compare(f'strategy = "{name}"\nfleet = "f.csv"\nconcurrency = 30\nmax-seconds = 1') == 0
    assert int(read_csv(tmp_path / "o" / "summary.csv")[0]["versions"]) >= 5


TABLE = 'dataset = "t.csv"\nlabel = "y"\nclient-column = "site"\nfleet = "f.csv"\nstrategy = "fedavg"\nrounds = 1'


def test_sites_get_the_devices_of_their_names_and_the_encoding_is_kept(compare, tmp_path, capsys):
    sites = ["west"] * 20 + ["east"] * 10 + ["north"] * 15
    rows = "".join(f"{site},{row},{'ab'[row % 2]}\n" for row, site in enumerate(sites))
    (tmp_path / "study" / "t.csv").write_text("site,x,y\n" + rows)
    (tmp_path / "study" / "f.csv").write_text("name,seconds_per_step\nWest,3\neast,1\nnorth,2\n")
    assert compare(TABLE, "--fraction-evaluate", "1") == 0
    assert "only 9 examples" in capsys.readouterr().err
    arrivals = [e for e in read_events(tmp_path / "o" / "fedavg-seed0") if e["kind"] == "arrival"]
    assert {e["examples"]: e["time"] for e in arrivals} == {8: 10, 12: 20, 16: 30}
    assert [line["name"] for line in read_csv(tmp_path / "o" / "per_client.csv")] == ["east", "north", "west"]
    assert json.loads((tmp_path / "o" / "encoding.json").read_text())["label"]["classes"] == ["a", "b"]

    (tmp_path / "study" / "f.csv").write_text("name,seconds_per_step\nwset,3\neast,1\nnorth,2\n")
    assert compare(TABLE, out="misspelt") == 2
    assert "but not 'west'" in capsys.readouterr().err


def test_a_lone_run_whose_code_has_changed_starts_again_and_so_do_its_live_metrics(compare, tmp_path):
    options = ("--strategy", "=mine", "--tensorboard", "tb")
    assert compare(OWN, *options) == 0
    (tmp_path / "study" / "own_code.py").write_text(OWN_CODE + "# edited")
    assert compare(OWN, *options, "--resume") == 0
    for folder in (tmp_path / "o", tmp_path / "tb" / "o"):
        assert (folder / "superseded" / "=mine-seed0-1").is_dir()
    assert len(list((tmp_path / "tb" / "o" / "=mine-seed0").iterdir())) == 1


def test_a_fault_in_own_code_gets_its_file_and_line(compare, tmp_path, capsys, monkeypatch):
    code = OWN_CODE.replace("run.version == 2", "run.verison == 2")
    (tmp_path / "study" / "own_code.py").write_text(code)
    line = code[: code.index("verison")].count("\n") + 1
    assert compare('strategy = "own_code:Brief"') == 1
    assert f"own_code.py, line {line})" in capsys.readouterr().err.splitlines()[-1]
    monkeypatch.setenv("FEDEXT_TRACEBACK", "1")
    with pytest.raises(AttributeError, match="verison"):
        compare('strategy = "own_code:Brief"', out="again")


def test_what_would_be_ignored_is_pointed_out(compare, tmp_path, capsys):
    (tmp_path / "study" / "f.csv").write_text("seconds_per_step,latency\n1,100\n")
    assert compare('strategy = "fedavg"\nfleet = "f.csv"\nrounds = 1\n[parameters.fedbuff]\nbuffer_size = 2') == 0
    errors = capsys.readouterr().err
    assert "not fedbuff in its strategy list" in errors
    assert "as overhead_seconds" in errors
