"""What test_growth.py asks of the later release that it makes. These fail on today's source."""

import math
import shutil
from pathlib import Path

import pytest

from docs import generate
from fedext import Fleet
from fedext.cli import main
from fedext.strategies import Adam, FedBuff
from tests.helpers import play
from tests.release.logs import written
from tests.release.scenarios import serve
from tests.report.runs import read_csv
from tests.runtime.test_stored_formats import FLEET, SAMPLES, simulated
from tests.strategies.contenders import CONFIG, MODEL, obedient

pytestmark = pytest.mark.usefixtures("blank_figures")
EXPERIMENT = 'model = "linear"\nclients = 2\npartition = "iid"\ntarget = "none"\n'
# With all labels smoothed to 1/10, no model's cross-entropy is below this. Without smoothing, a trained one's is.
FLOOR = math.log(10)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def last_loss(run):
    return [event for event in written(run) if event["kind"] == "evaluate"][-1]["metrics"]["loss"]


@pytest.mark.parametrize(
    ("strategy", "fleet", "words"),
    [
        ({"patience": 4}, FLEET, "patience was None, and is now 4"),
        ({"shared_too": None}, FLEET, "shared_too"),
        ({"server_optimizer": Adam(0.1, amsgrad=True)}, FLEET, "server_optimizer.amsgrad"),
        ({}, Fleet(FLEET.replace(volts=9), FLEET.name), "fleet.digest"),
    ],
)
def test_a_new_setting_that_is_used_counts_as_a_change(strategy, fleet, words):
    shutil.copytree(SAMPLES / "checkpoints" / "fedbuff-adam", "out")
    stored = {"server_optimizer": Adam(0.1), "max_staleness": 5, "flush": True, "fraction_evaluate": 0.5}
    with pytest.raises(ValueError, match=words):
        play(
            FedBuff(3, **stored | strategy),
            fleet,
            obedient(),
            MODEL,
            CONFIG,
            max_seconds=60,
            timeout=50,
            out="out",
            resume=True,
        )
    assert simulated("fedbuff-adam", "out", 60).events[0]["time"] > 20


def test_a_run_under_a_former_default_keeps_it():
    shutil.copytree(SAMPLES / "fedavgm", "out")
    for rounds in (3, 4):
        assert (
            main(f"run --strategy fedavgm --model linear --clients 2 --resume --out out --rounds {rounds}".split()) == 0
        )
    assert not Path("out/superseded").exists()


def test_the_option_on_the_command_line_and_in_a_file():
    Path("plain.toml").write_text(EXPERIMENT)
    Path("smooth.toml").write_text(EXPERIMENT + "smoothing = 1")
    for out, command in {"a": "plain.toml", "b": "plain.toml --smoothing 1", "c": "smooth.toml"}.items():
        assert main(["run", *command.split(), "--rounds", "4", "--out", out]) == 0
    assert last_loss("a/fedbuff-seed0") < FLOOR <= last_loss("b/fedbuff-seed0") == last_loss("c/fedbuff-seed0")


def test_the_option_in_a_sweep():
    Path("sweep.toml").write_text(EXPERIMENT + 'smoothing = [1, 0]\nfleet = "equal"\nmax-seconds = 3')
    assert main(["run", "sweep.toml", "--out", "o"]) == 0
    tried = {line["setting"]: line["is_best"] for line in read_csv(Path("o/tuning.csv"))}
    assert tried == {"smoothing = 1.0": "False", "smoothing = 0.0": "True"}
    assert "smoothing = 0.0" in Path("o/best.toml").read_text()


@pytest.mark.usefixtures("assemble_at_once")
def test_the_option_on_a_device(tmp_path):
    accuracies = []
    for smoothing in (0, 1):
        Path("e.toml").write_text(EXPERIMENT + f"smoothing = {smoothing}\nrounds = 6")
        serve(tmp_path / "e.toml", tmp_path / f"run{smoothing}", tmp_path / "node")
        accuracies += [[e for e in written(f"run{smoothing}") if e["kind"] == "evaluate"][-1]["metrics"]["accuracy"]]
    assert accuracies[0] > 0.5 > accuracies[1], "only the devices train, and fully smoothed labels teach nothing"


def test_the_option_in_the_reference():
    page = generate.filled(generate.DOCS / "reference" / "options.md")
    assert "- **`--smoothing S`** Of the labels. A list is tuned.\n" in page
