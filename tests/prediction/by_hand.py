"""Runs and predictions through the command line, and linear models in NumPy to hold them to."""

import csv
import shlex
from pathlib import Path

import numpy as np
from scipy.special import softmax

from fedext.cli import main

SAMPLES = Path(__file__).parents[1] / "data"
RUN = Path("out/fedbuff-seed0")


def train(options):
    assert main(shlex.split(f"run --clients 2 --rounds 4 --evaluations 1 --fleet equal --out out {options}")) == 0


def predict(source, options="", run="out"):
    Path("answers.csv").unlink(missing_ok=True)
    assert main(["predict", str(run), str(source), "--out", "answers.csv", *options.split()]) == 0
    with Path("answers.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def refusal(capsys, source, run="out"):
    capsys.readouterr()
    assert main(["predict", str(run), str(source), "--out", "refused.csv"]) == 2
    assert not Path("refused.csv").exists()
    return capsys.readouterr().err


def scores(inputs, run=RUN):
    with np.load(run / "model.npz") as model:
        return np.reshape(inputs, (len(inputs), -1)) @ model["1.weight"].T + model["1.bias"]


def assert_linear(rows, inputs, names, run=RUN):
    expected = softmax(scores(inputs, run), axis=1)
    assert [row["prediction"] for row in rows] == [str(names[best]) for best in expected.argmax(1)]
    given = [[float(row[f"probability_{name}"]) for name in names] for row in rows]
    np.testing.assert_allclose(given, expected, atol=2e-5)
