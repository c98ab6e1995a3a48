"""What users stored with release 0.2.0, whose formats have gained fields, opens whole and goes on as it did there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedext import load_run
from fedext.deploy.bundles import DeviceBundle, ServerBundle, create
from fedext.store.node_state import NodeState
from fedext.strategies import (
    CA2FL,
    FADAS,
    DelayedNesterov,
    FedBuff,
    FedNova,
    FedOpt,
    Median,
    Oort,
    Privacy,
    Scaffold,
    TrimmedMean,
)
from tests.helpers import play
from tests.release.logs import assert_same, written
from tests.release.scenarios import fedext, torch_client
from tests.release.test_samples import assert_still_says, results_in, rows_of

SAMPLES = Path(__file__).parents[1] / "data" / "release-0.2.0"
STOPPED_AT, EXTENDED_TO = 7.25, 16
SIMULATIONS = {
    "ca2fl": lambda: CA2FL(3),
    "fadas": lambda: FADAS(3),
    "delayed-nesterov": DelayedNesterov,
    "scaffold": Scaffold,
    "fednova": FedNova,
    "oort": lambda: FedOpt(concurrency=2, selector=Oort()),
    "median": lambda: FedBuff(aggregator=Median()),
    "trimmed-mean": lambda: FedBuff(aggregator=TrimmedMean(buckets=4, beta=0.25)),
    "privacy": lambda: FedBuff(3, privacy=Privacy(epsilon=8, clip_norm=1, participations=20)),
    "topk": lambda: FedBuff(3),
}


def simulated(name, **options):
    options |= {"compression": "topk:0.25"} if name == "topk" else {}
    return play(SIMULATIONS[name](), [0.5, 0.75, 1, 2], **torch_client(), **options)


@pytest.mark.parametrize("name", SIMULATIONS)
def test_a_simulation_ends_as_it_did_unbroken(name, enter):
    enter(f"simulations/{name}", SAMPLES)
    resumed = simulated(name, max_seconds=EXTENDED_TO, out="out", resume=True)
    assert resumed.events[0]["time"] > STOPPED_AT
    assert_same(written("out"), written("unbroken"))
    with np.load("unbroken/model.npz") as model:
        for key in model:
            np.testing.assert_allclose(resumed.arrays[key], model[key], rtol=1e-3, atol=1e-6)


@pytest.mark.usefixtures("blank_figures")
def test_a_searched_study_is_neither_tuned_nor_run_again(enter):
    enter("study", SAMPLES)
    before, tables = results_in("out"), {path: rows_of(path) for path in Path("out").rglob("*.csv")}
    fedext("compare study.toml --out out --resume")
    assert results_in("out") == before
    assert len(before) == 2 * 2 * 3
    for name in ("summary.csv", "Fast/tuning.csv", "Slow/tuning.csv"):
        assert_still_says(Path("out", name), tables[Path("out", name)])


def test_a_deployed_run_has_the_same_status_and_fleet(enter, capsys):
    enter("deployed", SAMPLES)
    assert {"device", "rates", "resume"} <= {event["kind"] for event in written("out")}
    fedext("deploy status out --json")
    status, before = json.loads(capsys.readouterr().out), json.loads(Path("status.json").read_bytes())
    assert {key: status[key] for key in before} == before
    fedext("calibrate out --out again.csv")
    assert_still_says("again.csv", rows_of("fleet.csv"))


def test_a_node_goes_back_to_an_earlier_state(enter):
    def personal(state):
        return {
            name: array.numpy().tolist() for record in state.array_records.values() for name, array in record.items()
        }

    enter("deployed", SAMPLES)
    path = min(Path("out/node-state").rglob("state-*.zip"))
    first, *_ = sorted(path.with_suffix(".earlier").iterdir(), key=lambda file: int(file.stem))
    after_first, latest = (personal(NodeState(file).before(None)) for file in (first, path))
    assert personal(NodeState(path).before(int(first.stem) + 1)) == after_first != latest


def test_the_bundles_later_keys_are_read(tmp_path):
    server, device = create(tmp_path, "lab.example.org", None, ["pi"])
    shutil.copy(SAMPLES / "bundles/server.toml", server)
    shutil.copy(SAMPLES / "bundles/node.toml", device)
    node = DeviceBundle.read(device)
    assert (node.is_warm, node.max_memory, node.node_config["model-dir"]) == (True, 3000, "base")
    assert ServerBundle.read(server).prometheus == "0.0.0.0:9500"


def test_a_fine_tuned_run_predicts_as_it_did(enter):
    pytest.importorskip("peft")
    enter("pretrained", SAMPLES)
    columns, before = load_run("out", model_dir="base").predict("new.csv"), rows_of("answers.csv")
    assert columns["probability_good"] == pytest.approx([float(row["probability_good"]) for row in before], abs=1e-4)
