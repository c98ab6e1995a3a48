"""Runs of every origin: finished or not, simulated or deployed, of this release or the first."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

from fedext import FedextError, load_run
from fedext.cli import main
from fedext.deploy import client_app
from fedext.deploy.server_app import Deployment
from fedext.experiment.options.spec import Spec
from fedext.tasks.datasets import digits
from tests.fake_grid import ThreadGrid
from tests.prediction.by_hand import RUN, SAMPLES, assert_linear, predict, refusal, scores, train
from tests.tasks.files import write_images, write_speech

RELEASE = SAMPLES / "format-1"
DIGITS = load_digits().images[:20] / 16


def as_of_the_first_release(run=RUN):
    label = json.loads((run / "label.json").read_text())
    del label["recipe"]
    (run / "label.json").write_text(json.dumps(label))


def test_a_run_gives_its_log_its_arrays_and_the_model_that_it_scored():
    train("--model resnet20 --local-steps 1 --stack off")
    before, run = torch.get_rng_state(), load_run("out")
    assert run.events == [json.loads(line) for line in (RUN / "events.jsonl").read_text().splitlines()]
    model, saved = run.model(), dict(np.load(RUN / "model.npz"))
    assert torch.equal(torch.get_rng_state(), before)
    assert main(["export", "out", "--out", "new/weights.safetensors"]) == 0
    for arrays in ({name: a.numpy() for name, a in run.arrays.items()}, load_file("new/weights.safetensors")):
        assert {n: (a.dtype, a.tolist()) for n, a in arrays.items()} == {
            n: (a.dtype, a.tolist()) for n, a in saved.items()
        }
    digits, held_out = load_digits(), np.random.RandomState(0).permutation(1797)[: 1797 // 5]
    outputs = model(torch.tensor(digits.images[held_out, None] / 16).float())
    logged = [event for event in run.events if event["kind"] == "evaluate"][-1]["metrics"]["loss"]
    assert torch.nn.functional.cross_entropy(outputs, torch.tensor(digits.target[held_out])).item() == pytest.approx(
        logged, rel=1e-4
    )


def test_a_run_that_was_killed_answers_from_its_checkpoint(capsys):
    Path("copier.py").write_text(
        "import shutil, pathlib\n"
        "def follow(name):\n"
        "    def on_event(event):\n"
        "        if pathlib.Path(name, 'checkpoint.zip').exists() and not pathlib.Path('killed').exists():\n"
        "            shutil.copytree(name, 'killed')\n"
        "    return on_event\n"
    )
    train("--model linear --on-event copier:follow")
    np.save("new.npy", DIGITS)
    assert_linear(predict("new.npy", run="killed"), DIGITS, range(10), Path("killed"))
    assert "has not finished" in capsys.readouterr().err
    assert not np.array_equal(scores(DIGITS, Path("killed")), scores(DIGITS))


@pytest.mark.usefixtures("assemble_at_once")
def test_a_deployed_run_answers_with_or_without_a_recipe():
    shutil.copy(RELEASE / "commands/table/patients.csv", ".")
    grid = ThreadGrid(client_app.app, [100])
    grid.contexts[100] = Context(1, 100, {"data": "patients.csv", "state-dir": "state"}, RecordDict(), {})
    columns = {"label": "outcome", "ignored_columns": ("patient_id", "site", "age")}
    spec = Spec(strategies=("fedbuff",), dataset="patients.csv", model="linear", clients=1, rounds=2, **columns)
    Deployment(spec).start(grid, out := Path("real"))
    Path("new.csv").write_text("smoker\nyes\nno\n")
    assert_linear(rows := predict("new.csv", run=out), [[0, 1], [1, 0]], ["ill", "well"], out)
    as_of_the_first_release(out)
    assert predict("new.csv", run=out) == rows


def test_the_sample_of_a_recipe_answers():
    run = SAMPLES / "recipe-1"
    Path("new.csv").write_text("size,colour\n3,red\n")
    # It was trained on the sizes 1 and 5, in equal numbers.
    assert_linear(predict("new.csv", run=run), [[0, 0, 1]], ["large", "small"], run)


@pytest.mark.parametrize("name", ["run", "deployed/run", "commands/augment/out/fedasync-seed0", "study/fedavg-seed0"])
def test_the_first_releases_runs_on_digits_answer(name):
    np.save("new.npy", DIGITS)
    assert_linear(predict("new.npy", run=RELEASE / name), DIGITS, range(10), RELEASE / name)


def test_the_first_releases_run_on_a_table_needs_its_encoding(capsys):
    shutil.copytree(RELEASE / "commands/table", ".", dirs_exist_ok=True)
    with Path("patients.csv").open(encoding="utf-8") as file:
        rows = [(float(row["age"].replace("NA", "") or "nan"), row["smoker"]) for row in csv.DictReader(file)]
    inputs = [[np.nan_to_num((age - 50.5) / 16.994957), np.isnan(age), s == "no", s == "yes"] for age, s in rows]
    assert_linear(expected := predict("patients.csv"), inputs, ["ill", "well"])
    shutil.move(RUN, Path("elsewhere/run"))
    assert "needs encoding.json" in refusal(capsys, "patients.csv", "elsewhere")
    shutil.copy("out/encoding.json", "elsewhere/run")
    assert predict("patients.csv", run="elsewhere") == expected


@pytest.mark.parametrize("dataset", ["speech-commands", "text", "synthetic:iid", "images"])
def test_a_run_without_a_recipe_gives_the_same_answers(dataset):
    write_speech(Path("speech-commands"), speakers=2, takes=5)
    write_images(Path("images"))
    Path("text").mkdir()
    Path("text/play.txt").write_text("abc " * 250)
    np.save("inputs.npy", np.eye(60))
    folder, source = ("", "inputs.npy") if ":" in dataset else (f"--data-dir {dataset}", dataset)
    train(f"--dataset {dataset} {folder} --partition iid --local-steps 1 --batch-size 2")
    expected, model = predict(source), load_run("out").model()
    as_of_the_first_release()
    assert predict(source) == expected
    assert dataset == "images" or str(load_run("out").model()) == str(model)


def test_a_missing_size_of_images_is_named_and_a_resume_adds_it(capsys):
    write_images(Path("data"), size=(20, 20))
    write_images(Path("larger"), size=(40, 40))
    train(options := "--dataset images --data-dir data --model mlp")
    expected, log = predict("larger"), (RUN / "events.jsonl").read_bytes()
    as_of_the_first_release()
    assert load_run("out").model()[1].in_features == 3 * 20 * 20
    predict("data")
    assert "20 by 20 is assumed" in capsys.readouterr().err
    assert "did not keep the size of its images" in refusal(capsys, "larger")
    train(f"{options} --resume")
    assert (predict("larger"), (RUN / "events.jsonl").read_bytes()) == (expected, log)


def test_a_users_model_needs_its_code(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "own_parts", raising=False)
    run = Path(shutil.copytree(RELEASE / "commands/own-code", "own")) / "out/own_parts.Pairs-seed0"
    np.save("new.npy", DIGITS)
    assert "needs its model's code, own_parts:model" in refusal(capsys, "new.npy", run)
    assert_linear(predict("new.npy", "--code-dir own", run), DIGITS, range(10), run)
    assert not capsys.readouterr().err
    code = Path("own/own_parts.py")
    code.write_text(code.read_text().replace("(64, 10)", "(64, 10), nn.Linear(10, 10)"))
    del sys.modules["own_parts"]
    said = refusal(capsys, "new.npy", run)
    del sys.modules["own_parts"]
    assert "own_parts has changed" in said
    assert "do not fit --model own_parts:model" in said


@pytest.mark.parametrize(
    ("name", "words"), [("commands/app/out", "run of an app"), ("simulations/stacked/out", "started from Python")]
)
def test_a_run_of_the_users_own_code_has_weights_but_no_model(name, words):
    run = load_run(RELEASE / name)
    with pytest.raises(FedextError, match=words):
        run.model()
    run.export("weights.safetensors")
    saved = np.load(run.folder / "model.npz")
    assert {n: a.tolist() for n, a in load_file("weights.safetensors").items()} == {n: saved[n].tolist() for n in saved}


def test_what_a_folder_lacks_is_named(capsys):
    np.save("new.npy", DIGITS)
    assert "holds several runs" in refusal(capsys, "new.npy", RELEASE / "sweep/out")
    assert "nowhere does not exist" in refusal(capsys, "new.npy", "nowhere")
    assert "no run in" in refusal(capsys, "new.npy", ".")
    run = Path(shutil.copytree(RELEASE / "deployed/run", "out"))
    label = json.loads((run / "label.json").read_text())
    for change, words in (({"recipe": {"model": "linear"}}, "label.json, or"), ({"format": 2}, "newer fedext")):
        (run / "label.json").write_text(json.dumps(label | change))
        assert words in refusal(capsys, "new.npy")
    np.savez(run / "model.npz", w=np.array([{}]))
    assert "model.npz is damaged" in refusal(capsys, "new.npy")
    (run / "model.npz").unlink()
    assert "lacks model.npz" in refusal(capsys, "new.npy")
    (run / "checkpoint.zip").unlink()
    assert "no checkpoint yet" in refusal(capsys, "new.npy")
    (run / "events.jsonl").unlink()
    with pytest.raises(FedextError, match=r"lacks events\.jsonl"):
        _ = load_run(run).events


RANDOM_FEATURES = """
import torch

class Features(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.register_buffer("mixing", torch.randn(64, 64) / 8, persistent=False)

    def forward(self, x):
        return super().forward(x.flatten(1) @ self.mixing)

def build():
    return Features()
"""


def test_random_features_outside_the_state_dict_are_those_that_were_trained_on():
    Path("random_features.py").write_text(RANDOM_FEATURES)
    assert main(["run", "--model", "random_features:build", "--rounds", "5", "--out", "out"]) == 0
    run, (inputs, labels) = load_run("out"), digits(None).test.tensors
    logged = [event["metrics"]["loss"] for event in run.events if event["kind"] == "evaluate"][-1]
    assert torch.nn.functional.cross_entropy(run.model()(inputs), labels).item() == pytest.approx(logged, rel=1e-5)
