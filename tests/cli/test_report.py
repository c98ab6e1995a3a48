import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import MetricRecord

from fedext import Fleet
from fedext.cli import main
from fedext.runs.history import read_history
from fedext.strategies import FedBuff
from tests.helpers import play
from tests.report.runs import Page, make_run, pair, read_csv

SAMPLES = Path(__file__).parents[1] / "data" / "format-1"


def test_format_1_still_opens(tmp_path):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    assert [(device.seconds_per_step, device.up_mbps) for device in Fleet.from_csv(tmp_path / "devices.csv")] == [
        (1, 2),
        (3, 2),
    ]
    run = read_history(tmp_path / "run")
    # Tasks of 2 steps take 2 and 6 s, and a 2,600-byte model 0.0026 s down and 0.0104 s up.
    assert (run.label.strategy, run.versions, run.staleness, run.bytes_up) == ("fedbuff", 3, [0, 0, 2], 3 * 2600)
    assert run.seconds == pytest.approx(6.013)
    assert len(run.curves["accuracy"]) == 4
    assert np.load(tmp_path / "run" / "model.npz")["1.weight"].shape == (10, 64)
    assert main(["report", str(tmp_path / "run")]) == 0


@pytest.mark.parametrize(("text", "message"), [(json.dumps({"format": 2}), "newer fedext"), ("{", "damaged")])
def test_an_unreadable_run_is_named(tmp_path, capsys, text, message):
    (tmp_path / "run.json").write_text(text)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_a_target_can_be_set_afterwards(tmp_path, capsys):
    play(FedBuff(), [2], num_rounds=5, out=tmp_path, evaluate_fn=lambda v, _: MetricRecord({"mse": 5.0 - v}))
    assert main(["report", str(tmp_path), "--target", "2"]) == 0
    assert "FedBuff reached 2 mse after 6 s" in capsys.readouterr().out


def test_the_terminal_shows_names_as_typed_and_the_chosen_setting(tmp_path, capsys):
    make_run(tmp_path, FedBuff(), "[bold]x\x1b[2J", labelled={"chosen": {"lr": 0.5}, "tried": 4})
    assert main(["report", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "[bold]x [2J: lr = 0.5, the best of 4 settings on validation data." in shown
    assert "\x1b" not in shown


@pytest.fixture
def study(tmp_path):
    folder = tmp_path / "study"
    for clients, speeds in ((10, (2, 8)), (2, (1, 4))):
        make_run(folder / f"clients={clients}" / "fedbuff-seed0", FedBuff(1), "fedbuff", speeds=speeds)
    for hidden in ("superseded", "superseded/clients=2/old", "clients=2/superseded"):
        make_run(folder / hidden, FedBuff(), "old")
    (folder / "study.json").write_text("{}")
    return folder


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_study_gets_a_page_for_each_condition_and_one_that_lists_them(study, tmp_path, elsewhere):
    out = tmp_path / "elsewhere" if elsewhere else study
    assert main(["report", str(study), "--out", str(out)]) == 0
    index = Page(out / "report.html")
    assert index.links[1:] == ["clients%3D2/report.html", "clients%3D10/report.html"]
    for condition, seconds in (("clients=2", 3), ("clients=10", 6)):
        (line,) = read_csv(out / condition / "summary.csv")
        assert float(line["time_to_target_s"]) == seconds
        assert f"{condition} fedbuff reached 30.0% accuracy after {seconds} s" in index.words
    assert len(list(tmp_path.rglob("report.html"))) == 3


def test_a_study_is_not_mixed_with_other_runs(study, tmp_path, capsys):
    pair(tmp_path / "other")
    assert main(["report", str(study), str(tmp_path / "other"), "--out", str(tmp_path / "out")]) == 2
    assert f"name one of its conditions, such as {study / 'clients=2'}." in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
