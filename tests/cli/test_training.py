"""Momentum, weight decay, schedules and augmentation, against PyTorch's own."""

import math
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

from fedext.cli import main
from fedext.clients import TorchClient
from fedext.clients.augmentation import Augmented
from fedext.experiment.options.values import schedule_of
from fedext.experiment.setup.recipe import Recipe
from fedext.runs.reading import read_history
from fedext.store.folder import read_events
from fedext.tasks.datasets import digits
from fedext.tasks.models import linear

SCHEDULERS = {
    "exponential:0.9": lambda sgd: lr_scheduler.ExponentialLR(sgd, 0.9),
    "step:2,0.5": lambda sgd: lr_scheduler.StepLR(sgd, 2, 0.5),
    "cosine:5": lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 5),
    "inverse:0.5": lambda sgd: lr_scheduler.LambdaLR(sgd, lambda version: 2 / (2 + version)),
}


@pytest.mark.parametrize(
    ("strategy", "stack", "schedule"),
    [
        ("fedavg", "on", "exponential:0.9"),
        ("fedavg", "off", "step:2,0.5"),
        ("fedbuff", "on", "cosine:5"),
        ("fedbuff", "off", "inverse:0.5"),
    ],
)
@pytest.mark.usefixtures("no_page")
def test_one_client_with_full_batches_is_pytorchs_sgd(tmp_path, strategy, stack, schedule):
    options = "--clients 1 --partition iid --model linear --batch-size 2000 --local-steps 3 --rounds 5 --lr 0.4"
    options += f" --momentum 0.5 --weight-decay 0.1 --lr-schedule {schedule} --strategy {strategy} --stack {stack}"
    assert main(["run", *options.split(), "--out", str(tmp_path)]) == 0

    torch.manual_seed(0)
    model, (inputs, targets) = linear((1, 8, 8), 10), digits(None).train.tensors
    sgd = torch.optim.SGD(model.parameters(), lr=0.4, momentum=0.5, weight_decay=0.1)
    scheduler = SCHEDULERS[schedule](sgd)
    for _ in range(5):
        sgd.state.clear()  # each task has a fresh optimiser
        for _ in range(3):
            sgd.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            sgd.step()
        scheduler.step()
    with np.load(tmp_path / f"{strategy}-seed0" / "model.npz") as trained:
        for name, expected in model.state_dict().items():
            np.testing.assert_allclose(trained[name], expected, atol=1e-5)


def test_text_gets_an_lstm_and_a_perplexity_and_refuses_a_model_for_numbers(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("abc" * 200)
    command = ["run", "--dataset", "text", "--data-dir", str(tmp_path), "--rounds", "1", "--local-steps", "1"]
    assert main([*command, "--model", "mlp", "--out", str(tmp_path / "o")]) == 2
    assert "lstm" in capsys.readouterr().err
    assert main([*command, "--out", str(tmp_path / "o")]) == 0
    run = read_history(tmp_path / "o" / "fedbuff-seed0")
    assert run.curves[run.metric][0][1] == pytest.approx(3, rel=0.01), "an untrained model guesses among three"


def test_a_cosine_does_not_rise_again():
    cosine = schedule_of("cosine:3")
    assert [cosine(version) for version in (0, 1, 2, 3, 6)] == pytest.approx([1, 0.75, 0.25, 0.25, 0.25])


def test_a_crop_shifts_by_up_to_an_eighth_and_a_flip_mirrors():
    image = torch.zeros(1, 16, 16)
    image[0, 8, 3] = 1
    torch.manual_seed(0)
    for how, places in {
        "flip": {(8, 3), (8, 12)},
        "crop": {(row, column) for row in range(6, 11) for column in range(1, 6)},
    }.items():
        examples = Augmented([(image, 7)], Recipe("cnn", (1, 16, 16), 10)._augmentation(how))
        assert {tuple(examples[0][0][0].nonzero()[0].tolist()) for _ in range(400)} == places


@pytest.mark.usefixtures("no_page")
def test_augmentation_is_repeatable_and_leaves_evaluation_alone(tmp_path):
    def run(name, *options):
        assert main(["run", "--clients", "2", "--rounds", "2", *options, "--out", str(tmp_path / name)]) == 0
        folder = tmp_path / name / "fedbuff-seed0"
        return (folder / "events.jsonl").read_text().splitlines()[1], (folder / "model.npz").read_bytes()

    plain, once, again = run("plain"), run("once", "--augment", "crop-flip"), run("again", "--augment", "crop-flip")
    assert "evaluate" in plain[0]
    assert plain[0] == once[0]
    assert plain[1] != once[1] == again[1]


@pytest.mark.parametrize("change", ["--momentum 0.5", "--lr-schedule step:1,0.5", "--augment flip"])
@pytest.mark.usefixtures("no_page")
def test_a_run_does_not_resume_with_other_training(tmp_path, capsys, change):
    command = ["run", "--clients", "2", "--out", str(tmp_path)]
    assert main([*command, "--rounds", "2"]) == 0
    assert main([*command, "--rounds", "4", "--resume", *change.split()]) == 2
    assert f"{change.split()[0][2:]} was None" in capsys.readouterr().err


def test_perplexity_counts_each_token_that_is_not_padding():
    class Fixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = nn.Parameter(torch.tensor([0.5, 0.25, 0.25]).log())

        def forward(self, inputs):
            return self.scores.view(1, 3, 1).expand(len(inputs), 3, inputs.shape[1])

    targets = torch.tensor([[0, 0, 1], [2, -100, -100]])
    client = TorchClient(Fixed, [])
    scores = client.evaluate_fn(TensorDataset(targets.clamp(min=0), targets))(0, client.initial_arrays())
    assert scores["perplexity"] == pytest.approx(math.pow(2 * 2 * 4 * 4, 1 / 4))


@pytest.mark.parametrize("strategy", ["compass", "asypfl"])
def test_epochs_are_refused_where_they_would_be_ignored(tmp_path, capsys, strategy):
    assert main(["run", "--strategy", strategy, "--local-epochs", "2", "--out", str(tmp_path)]) == 2
    assert "counts in steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "kind", "keywords"),
    [
        ("--optimizer adam --weight-decay 0.1", torch.optim.Adam, {"lr": 1e-3, "weight_decay": 0.1}),
        ("--optimizer adamw --weight-decay 0.1 --lr 0.01", torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}),
        ("--optimizer adamw --lr 0.1", torch.optim.AdamW, {"lr": 0.1, "weight_decay": 0}),
        ("--clip-norm 0.05 --lr 1", torch.optim.SGD, {"lr": 1}),
        ("--mixed-precision bfloat16 --lr 1", torch.optim.SGD, {"lr": 1}),
    ],
)
@pytest.mark.usefixtures("no_page")
def test_optimisers_clipping_and_mixed_precision_are_pytorchs(tmp_path, monkeypatch, options, kind, keywords):
    # One example, so that no order of a sum can change a rounding.
    inputs, targets = torch.linspace(-1, 1, 6)[None], torch.tensor([1])
    same = TensorDataset(inputs.repeat(10, 1), targets.repeat(10))
    monkeypatch.setattr(sys.modules[__name__], "same", lambda: same, raising=False)
    options += f" --dataset {__name__}:same --clients 1 --model linear --batch-size 1 --local-steps 3 --rounds 2"
    assert main(["run", *options.split(), "--strategy", "fedavg", "--out", str(tmp_path)]) == 0

    torch.manual_seed(0)
    model = linear((6,), 2)
    for _ in range(2):
        optimizer = kind(model.parameters(), **keywords)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in options):
                loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05 if "clip" in options else math.inf)
            optimizer.step()
    with np.load(tmp_path / "fedavg-seed0" / "model.npz") as trained:
        for name, expected in model.state_dict().items():
            np.testing.assert_allclose(trained[name], expected, atol=1e-6)


@pytest.mark.usefixtures("no_page")
def test_a_list_of_compressions_makes_conditions_with_smaller_uploads(tmp_path, capsys):
    (file := tmp_path / "e.toml").write_text('compression = ["none", "float16", "int8"]\nrounds = 1\nclients = 2')
    assert main(["run", str(file), "--out", str(tmp_path / "out")]) == 0
    weights = 64 * 64 + 64 + 64 * 10 + 10
    for name, size in {"none": 4, "float16": 2, "int8": 1}.items():
        events = read_events(tmp_path / "out" / f"compression={name}" / "fedbuff-seed0")
        assert 0 <= next(event["bytes"] for event in events if event["kind"] == "arrival") - size * weights < 1500
    assert main(["run", "--compression", "topk:2"]) == 2
    assert "topk:0.01" in capsys.readouterr().err
