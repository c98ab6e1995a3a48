import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import MetricRecord

from fedext import Fleet, Target
from fedext.cli import main
from fedext.runs.reading import read_history
from fedext.strategies import FedBuff
from tests.helpers import client, play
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
    assert [link for link in index.links[1:] if link[0] != "#"] == [
        "clients%3D2/report.html",
        "clients%3D10/report.html",
    ]
    for condition, seconds in (("clients=2", 3), ("clients=10", 6)):
        (line,) = read_csv(out / condition / "summary.csv")
        assert float(line["time_to_target_s"]) == seconds
        assert f"{condition.replace('=', ' ')} FedBuff reached 30.0% accuracy after {seconds} s" in index.words
    assert len(list(tmp_path.rglob("report.html"))) == 3


def test_a_study_is_not_mixed_with_other_runs(study, tmp_path, capsys):
    pair(tmp_path / "other")
    assert main(["report", str(study), str(tmp_path / "other"), "--out", str(tmp_path / "out")]) == 2
    assert f"name one of its conditions, such as {study / 'clients=2'}." in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("labelled", "options", "code", "text"),
    [
        ({"metric": "score"}, "", 0, "The runs are not ranked. The name score does not tell"),
        ({"metric": "score"}, "--target 7", 2, "Add --better lower or --better higher."),
        ({}, "--better lower", 0, "FedBuff ended with the lowest score, 5,"),
        ({"better": "lower"}, "--target 17", 0, "FedBuff reached 17 score first, after 3 s"),
        ({"target": Target("score", at_most=0)}, "--target 17", 0, "FedBuff reached 17 score first, after 3 s"),
        ({"target": Target("score", at_least=17)}, "--better lower", 0, "FedBuff reached 17 score first, after 3 s"),
    ],
)
def test_a_direction_is_stated_or_asked_for(tmp_path, capsys, monkeypatch, labelled, options, code, text):
    monkeypatch.setattr("fedext.report.page.write_page", lambda *_: None)
    pair(tmp_path, None, labelled=labelled, score=lambda version: {"score": 20 - version})
    assert main(["report", str(tmp_path), *options.split()]) == code
    assert text in "".join(capsys.readouterr())


def test_a_nodes_error_is_shown_whole(tmp_path, capsys):
    pair(tmp_path, app=client(lambda call: 1 / call.node))
    log, cause = tmp_path / "b" / "events.jsonl", "Loading failed:\n" + "so " * 100 + "the disk is gone"
    events = [json.loads(line) for line in log.read_text().splitlines()]
    log.write_text("".join(json.dumps(e | {"detail": cause} if "detail" in e else e) + "\n" for e in events))
    assert main(["report", str(tmp_path / "b")]) == 0
    assert cause.replace("\n", " ") in capsys.readouterr().out
    assert cause.replace("\n", " ") in Page(tmp_path / "b" / "report.html").words
