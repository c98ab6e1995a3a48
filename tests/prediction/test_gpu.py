"""From the command line to a prediction, on a GPU."""

from pathlib import Path

import numpy as np
import pytest

from fedext import load_run
from fedext.cli import main
from tests.helpers import arrays_of
from tests.report.runs import read_csv
from tests.tasks.tiny import save_model, save_reviews


def digits():
    np.savez("new.npz", x=np.random.default_rng(0).random((5, 1, 8, 8)))
    return "--model svm", "new.npz"


def reviews(label):
    save_reviews(Path("reviews.csv"))
    Path("new.txt").write_text("good\nthe cats")
    model = save_model(Path("base"), "gpt2")
    return f"--dataset reviews.csv --text-column review --model {model} --lora-rank 2 {label}", "new.txt"


@pytest.mark.parametrize(
    "task", [digits, lambda: reviews("--label mood"), lambda: reviews("")], ids=["digits", "moods", "next words"]
)
def test_a_run_trains_and_predicts_as_on_the_cpu(task, gpu, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a GPU must need no kernel from the Hub
    options, source = task()
    for device in ("cpu", gpu):
        command = f"run {options} --clients 2 --rounds 1 --local-steps 2 --partition iid --device {device}"
        assert main([*command.split(), "--out", device]) == 0
        assert main(["predict", "cpu", source, "--device", device, "--out", f"{device}.csv"]) == 0
    if task is digits:  # a transformer's dropout draws other numbers on a real GPU
        for name, array in arrays_of(load_run("cpu").arrays).items():
            np.testing.assert_allclose(load_run(gpu).arrays[name].numpy(), array, atol=1e-5)
    for here, there in zip(read_csv(Path("cpu.csv")), read_csv(Path("cuda.csv")), strict=True):
        chances = [name for name in here if name.startswith("probability")]
        assert there["prediction"] == here["prediction"]
        assert [float(there[n]) for n in chances] == pytest.approx([float(here[n]) for n in chances], abs=1e-5)
