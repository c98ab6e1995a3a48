import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedext import Fleet, compare, load_run
from fedext.clients import TorchClient
from fedext.clients.metrics import auc, macro_f1
from fedext.core.errors import SettingError
from fedext.fleet import Device
from fedext.fleet.fleet import digest_of
from fedext.report import table
from fedext.strategies import FedBuff
from fedext.tasks import datasets
from tests.helpers import client
from tests.report.runs import make_run, ranked, read_csv

pytestmark = pytest.mark.usefixtures("no_pages")


def test_macro_f1_counts_each_class_alike():
    # Class 0 has precision 3/4 and recall 1, class 1 has 1 and 1/2, and the third neither occurs nor is predicted.
    outputs, targets = torch.eye(3)[[0, 0, 0, 0, 1]], torch.tensor([0, 0, 0, 1, 1])
    assert macro_f1(outputs, targets) == pytest.approx((6 / 7 + 2 / 3) / 2)


def test_auc_is_the_share_of_the_pairs_that_are_in_order():
    outputs, targets = torch.tensor([[5, 5.1], [0, 0.4], [-3, -2.65], [1, 1.8]]), torch.tensor([0, 0, 1, 1])
    assert auc(outputs, targets) == pytest.approx(3 / 4)
    assert math.isnan(auc(outputs, torch.zeros(4, dtype=torch.long)))
    assert math.isnan(auc(outputs * math.nan, targets))


def test_a_metric_sees_the_whole_test_set_at_once_on_the_cpu(device):
    data = TensorDataset(torch.zeros(600, 2), torch.arange(600) % 2)
    metrics = {"seen": lambda outputs, targets: outputs.numpy().shape[0] + targets.numpy().sum()}
    app = TorchClient(nn.Linear(2, 2), [data], metrics=metrics, device=device)
    assert app.evaluate_fn(data)(0, app.initial_arrays())["seen"] == 600 + 300


def mistakes(outputs, targets):
    return (outputs.argmax(1) != targets).sum()


def test_a_function_of_ones_own_ranks_and_tunes_in_its_direction(small):
    options = small | {"metric": mistakes, "target": "none", "lr": [1e-4, 0.5], "also_metric": ["macro-f1", "auc"]}
    with pytest.raises(SettingError, match="mistakes does not tell which values are better"):
        compare(**options)
    assert compare(**options, better="higher").table[0]["chosen"] == "lr = 0.0001"
    (line,) = compare(**options, better="lower", out="o").table
    inputs, targets = datasets.digits(None).test.tensors
    outputs = load_run("o").model()(inputs).detach()
    assert (line["chosen"], line["metric"], line["final_metric"]) == (
        "lr = 0.5",
        "mistakes",
        mistakes(outputs, targets),
    )
    assert (line["final_macro_f1"], line["final_auc"]) == pytest.approx(
        (macro_f1(outputs, targets), auc(outputs, targets))
    )


@pytest.mark.parametrize(("metric", "worst"), [("accuracy", slice(2)), ("loss", slice(-2, None))])
def test_the_worst_tenth_of_twelve_clients_is_two(small, metric, worst):
    options = {"metric": f"worst-tenth-{metric}", "target": "none", "clients": 12, "partition": "shards:2", "out": "o"}
    (line,) = compare(**small | options).table
    values = sorted(float(row[metric]) for row in read_csv(Path("o/per_client.csv")))
    assert (len(values), line["final_metric"]) == (12, pytest.approx(sum(values[worst]) / 2))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"metric": "f1"}, "must be one of"),
        ({"also_metric": "personal-auc"}, "measured on the server's test set"),
        ({"metric": {"loss": mistakes}}, "has a metric named loss already"),
        ({"metric": "nowhere:kappa"}, "Cannot load --metric nowhere:kappa"),
        ({"also_metric": lambda outputs, targets: outputs}, "must return one number"),
    ],
)
def test_a_metric_that_cannot_be_measured_is_named(small, options, words):
    with pytest.raises(SettingError, match=words):
        compare(**small | options)


def test_energy_is_the_power_of_computing_and_of_the_link_times_their_seconds(tmp_path):
    # A task computes for 1 s and transfers for 2 s. The target takes three tasks, and the run has four.
    app = client(lambda call: call.reply(compute_seconds=0.1))
    fleet = Fleet([Device(1, latency=1, watts=5, link_watts=2)])
    run = make_run(tmp_path / "a", FedBuff(1), "fedbuff", speeds=fleet, app=app)
    assert (run.joules_to_target, run.joules) == (3 * 9, 4 * 9)
    assert table.cells(ranked([run]))[0]["Energy to target"].text == "27 J"
    without = make_run(tmp_path / "b", FedBuff(1), "fedbuff", speeds=[1])
    assert "Energy to target" not in table.cells(ranked([without]))[0]


def test_a_fleet_file_gives_watts_which_change_no_digest(small):
    Path("plain.csv").write_text("seconds_per_step,count\n0.25,4\n")
    Path("watts.csv").write_text("seconds_per_step,count,Watts\n0.25,4,3\n")
    assert digest_of(Fleet.from_csv("watts.csv")) == digest_of(Fleet.from_csv("plain.csv"))
    assert compare(**small | {"fleet": "watts.csv"}).table[0]["joules"] == 4 * 2 * 3
