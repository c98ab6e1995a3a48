"""`fedext.compare`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.serverapp.strategy import FedAvg, FedMedian
from sklearn.datasets import load_wine
from torch import nn

from fedext import Fleet, compare, load_run
from fedext.cli import main
from fedext.core.errors import SettingError
from fedext.strategies import Adam, FedAsync, FedBuff, Median, Privacy, TimelyFL
from fedext.tasks.fingerprint import fingerprint

pytestmark = pytest.mark.usefixtures("no_pages")


def arguments_of(folder):
    return json.loads(Path(folder, "run.json").read_text())["settings"]["strategy_arguments"]


def test_it_writes_what_the_command_writes_and_its_tables_are_those_files(capsys):
    Path("e.toml").write_text('model = "linear"\nlr = 0.01\nseed = 7\nstrategy = ["fedavg", "fedbuff"]\nclients = 3')
    options = ["--lr", "0.3", "--seed", "0", "--seed", "1", "--max-seconds", "60", "--evaluations", "5"]
    assert main(["compare", "e.toml", *options, "--out", "command"]) == 0
    capsys.readouterr()
    study = compare(
        "e.toml", lr=np.float64(0.3), seed=range(2), max_seconds=60, evaluations=5, out="python", quiet=True
    )
    assert (study.folder, capsys.readouterr()) == (Path("python"), ("", ""))
    for name, lines in (("summary", study.table), ("curves", study.curves), ("report-table", study.methods)):
        assert Path(f"python/{name}.csv").read_text() == Path(f"command/{name}.csv").read_text()
        stored = pd.read_csv(f"python/{name}.csv")
        assert stored.astype(object).where(stored.notna(), None).to_dict("records") == lines
    assert (study.table[0]["seed"], study.table[0]["time_to_target_s"]) == (0, None)


def test_keywords_add_to_a_files_lists_and_parameters(small):
    Path("e.toml").write_text('partition = ["iid", "shards:2"]\n[parameters.mine]\nstrategy = "fedbuff"\nflush = true')
    del small["partition"]
    options = {"strategy": "mine", "clients": [3, 4], "parameters": {"mine": {"server_optimizer": Adam(0.02)}}}
    study = compare("e.toml", **small | options, out="o")
    assert [(line["partition"], line["clients"]) for line in study.table] == [
        (partition, clients) for partition in ("iid", "shards:2") for clients in (3, 4)
    ]
    given = arguments_of("o/partition=iid,clients=3/mine-seed0")
    assert (given["flush"], given["server_optimizer"]["lr"]) == (True, 0.02)


def test_a_strategy_object_runs_as_its_name_with_its_parameters_would(small):
    named = {"strategy": ["fedavg", "fedbuff", "timelyfl"], "concurrency": 3}
    parameters = {"fedbuff": {"aggregator": {"type": "Median"}}}
    given = named | {"strategy": [FedAvg(), FedBuff(aggregator=Median()), TimelyFL]}
    assert compare(**small | given).table == compare(**small | named, parameters=parameters).table


def test_objects_keep_arguments_that_no_file_could_hold_and_get_names(small):
    strategies = [FedBuff(1), FedBuff(2), FedMedian(), TimelyFL(server_optimizer=None)]
    study = compare(**small | {"strategy": strategies, "out": "a"})
    assert [line["strategy"] for line in study.table] == [
        "fedbuff",
        "fedbuff (buffer_size = 2)",
        "FedMedian",
        "timelyfl",
    ]
    assert arguments_of("a/timelyfl-seed0")["server_optimizer"] is None
    frozen = {"Frozen": FedBuff(staleness_weight=lambda _: 0), "FedAsync": "fedasync"}
    study = compare(**small | {"strategy": frozen})
    values = {line["value"] for line in study.curves if (line["strategy"], line["metric"]) == ("Frozen", "loss")}
    assert ([line["strategy"] for line in study.table], len(values)) == (["Frozen", "fedasync"], 1)


def test_a_model_arrays_and_a_fleet_as_objects_give_a_run_whose_model_comes_back():
    x, y = load_wine(return_X_y=True)
    x, model = (x - x.mean(0)) / x.std(0), nn.Sequential(nn.Linear(13, 8), nn.Tanh(), nn.Linear(8, 3))
    before = model[0].weight.clone()
    fleet = Fleet.scripted([1, 2, 3])
    study = compare(strategy="fedbuff", dataset=(x, y), model=model, fleet=fleet, max_seconds=300, out="o", quiet=True)
    assert study.table[0]["final_accuracy"] > 0.9
    assert torch.equal(model[0].weight, before)
    assert (load_run("o").model()(torch.tensor(x).float()).argmax(1).numpy() == y).mean() > 0.9


def test_dicts_of_objects_name_the_conditions(small):
    models = {"narrow": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), "usual": "mlp"}
    privacy = [None, Privacy(8, 1, 2)]
    study = compare(**small | {"model": models, "privacy": privacy, "parameters": {"fedbuff": {"buffer_size": 2}}})
    assert [(line["model"], line["epsilon"]) for line in study.table] == [
        (model, epsilon) for model in ("narrow", "mlp") for epsilon in (None, 8)
    ]


def define(share):
    """As a notebook's cell does each time that it is run."""
    cell = f"class Mine(FedAsync):\n  def on_update(self, run, update):\n    self.alpha = {share}\n"
    exec(cell + "    return super().on_update(run, update)", names := {"FedAsync": FedAsync, "__name__": "__main__"})
    return names["Mine"]


def test_a_resumed_study_keeps_the_runs_of_a_class_until_its_code_changes(small):
    def run(share):
        return compare(**small | {"strategy": define(share), "out": "o", "resume": True}).table[0]["final_loss"]

    assert run(0.5) == run(0.5)
    assert not Path("o/superseded").exists()
    assert run(0.1) != run(0.5)
    assert len(list(Path("o/superseded").iterdir())) == 2


def test_a_fingerprint_follows_closures_helpers_and_weights():
    def scaled(factor):
        return lambda value: factor * value

    one, other = nn.Linear(2, 2), nn.Linear(2, 2)
    assert fingerprint(scaled(2)) == fingerprint(scaled(2)) != fingerprint(scaled(3))
    assert fingerprint(one) != fingerprint(other)
    other.load_state_dict(one.state_dict())
    assert fingerprint(one) == fingerprint(other)


class Forgetful(FedAsync):
    def __init__(self, half):
        super().__init__(alpha=2 * half)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seeed": 1}, "seeed is no setting. Did you mean seed?"),
        ({"lr": -1}, "compare: lr: must be a number above 0"),
        ({"lr": object()}, "lr cannot be a object"),
        ({"strategy": 3}, "A strategy must be a name"),
        ({"strategy": Forgetful(0.1)}, "does not keep its argument half"),
        ({"dataset": (np.zeros((9, 2)), np.zeros(8))}, "9 inputs, but 8 targets"),
        ({"model": [nn.Linear(1, 1), nn.Linear(2, 2)]}, "Two values of model would have one name"),
        ({"parameters": {"fedbuff": 3}}, "a dict for each name"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(small, options, words):
    with pytest.raises(SettingError, match=words):
        compare(**small | options)
    assert not Path("runs").exists()
