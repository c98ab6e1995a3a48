"""Stacked training against the plain path, which is `torch.optim` and autograd on one model at a time."""

import logging
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import Subset, TensorDataset

from fedext import Fleet, simulate
from fedext.clients import TorchClient
from fedext.clients.stacked import stacker
from fedext.clients.stacked.stacker import TorchStacker
from fedext.core.errors import SettingError
from fedext.grids import in_process
from fedext.strategies import AsyPFL, EventStrategy, FedADM, FedBuff, FedCompass, Send, TimelyFL, Version
from fedext.tasks.models import cnn, linear, mlp, resnet20, vgg11
from tests.helpers import play

SHAPE, SIZES = (1, 8, 8), [40, 23, 5, 64, 31, 17]
CONFIG = {"lr": 0.05, "batch-size": 8, "local-steps": 4}


def datasets(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    whole = TensorDataset(torch.randn(200, *SHAPE, generator=generator).to(dtype), torch.arange(200) % 3)
    parts = [Subset(whole, torch.randperm(200, generator=generator)[:size].tolist()) for size in SIZES]
    return [TensorDataset(*whole[:40]), Subset(parts[1], range(23)), *parts[2:]]


@pytest.fixture
def stacks(monkeypatch):
    """The size of each stack that has trained."""
    sizes, train = [], TorchStacker.train

    def counted(self, jobs):
        replies = train(self, jobs)
        sizes.append(len(jobs))
        return replies

    monkeypatch.setattr(TorchStacker, "train", counted)
    return sizes


@dataclass(eq=False)
class Varied(EventStrategy):
    """Gives each task its own steps, rate, mu and frozen layers, and the model of the update before it."""

    def initial_state(self, run):
        return []

    def assign(self, run):
        first_layers = [name for name in run.model if name.split(".")[0] in ("0", "1")]
        for node in run.draw(run.free_slots):
            instructions = {"proximal-mu": [0.0, 0.5, 2.0][node % 3], "lr-scale": 1 / (1 + node)}
            frozen = first_layers if node in (1, 4) and len(first_layers) < len(run.model) else []
            instructions |= {"frozen-arrays": frozen} if frozen else {}
            returns = [name for name in run.model if name not in frozen]
            yield Send(node=node, steps=[3, 1, 7, 35, 4, 2][node], instructions=instructions, returns=returns)

    def on_update(self, run, update):
        self.state.append(update)
        return Version(update.arrays, [update.receipt])


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(64, 9), nn.LayerNorm(9), nn.Linear(9, 3)
        self.body.bias.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)

    def forward(self, x):
        return self.head(torch.tanh(self.norm(self.body(x.flatten(1))))) * self.scale


def normed():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))


MODELS = {builder.__name__: partial(builder, SHAPE, 3) for builder in (linear, mlp, cnn, resnet20)}
MODELS |= {"normed": normed, "custom": Custom}
OPTIMIZERS = {
    "plain": None,
    "momentum": partial(torch.optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "nesterov": partial(torch.optim.SGD, momentum=0.5, nesterov=True),
}


def updates(build, stack, dtype, data=None, **options):
    app = TorchClient(lambda: build().to(dtype), data or datasets(dtype), stack=stack, **options)
    fleet = Fleet.scripted([1, 2.5, 0.5, 0.1, 1.1, 1.7])
    play(strategy := Varied(), fleet, app, app.initial_arrays(), CONFIG | {"lr": 0.02}, num_rounds=9)
    return strategy.state


# ResNet-20 has no layer that the others lack, and would take the pretend GPU half a minute.
@pytest.mark.parametrize(
    ("model", "device"),
    [(model, "cpu") for model in MODELS] + [(model, "cuda") for model in MODELS if model != "resnet20"],
    indirect=["device"],
)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.broad
def test_each_update_is_the_plain_paths(model, optimizer, device, stacks, monkeypatch):
    monkeypatch.setitem(stacker._LIMITS, "cpu", stacker._LIMITS["cuda"])
    # In double precision, so that a mistake cannot pass for rounding error.
    options = {"dtype": torch.float64, "optimizer": OPTIMIZERS[optimizer], "device": device}
    plain, stacked = (updates(MODELS[model], stack, **options) for stack in (False, True))
    assert_same_updates(plain, stacked, stacks)


@pytest.mark.parametrize("weights", [None, [1.0, 5, 2]], ids=["plain", "class weights"])
@pytest.mark.parametrize("model", ["mlp", "custom"])
def test_a_stack_skips_labels_of_minus_100_even_a_whole_batch_of_them(model, weights, device, stacks):
    inputs, labels = datasets(torch.float64)[0].tensors
    # Node 3 takes 35 steps, and has a label for one example in 20. Most of its batches of 8 thus have none.
    data = [TensorDataset(inputs, labels.where(torch.arange(40) % n == 1 % n, -100)) for n in (2, 1, 2, 20, 1, 2)]
    options = {"loss": nn.CrossEntropyLoss(weights and torch.tensor(weights).double()), "device": device}
    plain, stacked = (updates(MODELS[model], stack, torch.float64, data, **options) for stack in (False, True))
    assert 3 in [update.node for update in plain]
    assert_same_updates(plain, stacked, stacks)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_stack_on_a_gpu_takes_data_from_either_side_and_measures_its_start(place, gpu, stacks):
    def start_losses(stack, data, device):
        app = TorchClient(MODELS["mlp"], [data] * 2, stack=stack, device=device)
        result = play(FedBuff(2), [1, 1], app, app.initial_arrays(), CONFIG | {"measure-start": 1}, num_rounds=2).result
        return [metrics["start-loss"] for metrics in result.train_metrics_clientapp.values()]

    data = datasets()[0]
    there = TensorDataset(*(tensor.to(place) for tensor in data.tensors))
    assert start_losses(True, there, gpu) == pytest.approx(start_losses(False, data, "cpu"), rel=1e-4)
    assert max(stacks) == 2


def assert_same_updates(plain, stacked, stacks):
    assert sum(stacks) >= 9
    assert max(stacks) > 1
    for one, other in zip(plain, stacked, strict=True):
        assert (one.task, list(one.arrays)) == (other.task, list(other.arrays))
        assert other.receipt.metrics == pytest.approx(one.receipt.metrics, rel=1e-5)
        for name, array in one.arrays.items():
            np.testing.assert_allclose(other.arrays[name], array, rtol=1e-6, atol=1e-8, strict=True)


@pytest.mark.parametrize("model", ["mlp", "cnn", "normed"])
def test_in_single_precision_they_agree_to_rounding_error(model, stacks):
    plain, stacked = (updates(MODELS[model], stack, torch.float32, device="cpu") for stack in (False, None))
    assert sum(stacks) >= 9
    for name, array in plain[-1].arrays.items():
        np.testing.assert_allclose(stacked[-1].arrays[name], array, rtol=1e-3, atol=1e-5, strict=True)


def run(strategy, build=MODELS["mlp"], data=None, options=None, **client):
    app = TorchClient(build, data or datasets(), device="cpu", **client)
    return play(strategy, Fleet.phones(6), app, app.initial_arrays(), CONFIG, **{"num_rounds": 6} | (options or {}))


@pytest.mark.parametrize(
    "make", [FedBuff, FedCompass, TimelyFL, AsyPFL, partial(FedADM, 1e6), partial(FedAvg, fraction_evaluate=0)]
)
def test_the_schedule_is_the_same_and_instructions_that_cannot_stack_are_still_followed(make):
    plain, stacked = (run(make(), stack=stack) for stack in (False, None))
    assert stacked.of("dispatch", "time", "node", "steps") == plain.of("dispatch", "time", "node", "steps")
    for name, array in plain.arrays.items():
        np.testing.assert_allclose(stacked.arrays[name], array, atol=1e-5)


@pytest.mark.broad
def test_a_seed_gives_the_same_bits_on_any_cores_or_workers_and_across_a_resume(tmp_path, monkeypatch):
    def result(**options):
        return run(FedBuff(1), MODELS["cnn"], options={"num_rounds": 12} | options).result.arrays

    unbroken = result()
    result(num_rounds=5, out=tmp_path)
    assert result(out=tmp_path, resume=True) == result(workers=2) == unbroken
    monkeypatch.setattr("fedext.simulation.free_cores", lambda: 1)
    assert result() == unbroken


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) if x.sum() > 0 else -x.flatten(1))


class Skipping(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) * random.random())


def tied():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Linear(64, 64))
    model[2].weight = model[1].weight
    return model


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(64, 3)
        self.register_buffer("mean", torch.zeros(64))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.flatten(1).mean(0)
        return super().forward(x.flatten(1) - self.mean)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x.flatten(1)) / max(10, self.calls)


def reseeding():
    torch.manual_seed(7)
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 3))


def clipped():
    model = MODELS["linear"]()
    model[1].weight.register_hook(lambda gradient: gradient.clamp(-9, 9))
    return model


def hooked(parameters, lr):
    optimizer = torch.optim.SGD(parameters, lr=lr)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn_like(x), y


@pytest.mark.parametrize(
    ("client", "reason"),
    [
        ({"build": lambda: nn.Sequential(nn.Flatten(), nn.AlphaDropout(), nn.Linear(64, 3))}, "cannot be vectorised"),
        ({"build": reseeding}, "reseeds the generator"),
        ({"build": partial(Counting, 64, 3)}, "changes a number of its own"),
        ({"build": partial(Branching, 64, 3)}, "cannot be vectorised"),
        ({"build": partial(Skipping, 64, 3)}, "random numbers"),
        ({"build": Averaging}, "in a trial, mean came out differently"),
        ({"build": clipped}, "model has hooks"),
        ({"optimizer": hooked}, "optimiser has hooks"),
        ({"build": tied}, "tied weights"),
        ({"optimizer": torch.optim.RMSprop}, "not SGD, Adam or AdamW"),
        ({"optimizer": lambda parameters, lr: torch.optim.SGD(parameters, lr=2 * lr)}, "at the config's lr"),
        ({"data": [Augmented(*datasets()[0].tensors)] * 6}, "not a TensorDataset"),
        ({"mods": [lambda message, context, call_next: call_next(message, context)]}, "mods"),
    ],
)
def test_a_client_that_cannot_be_served_trains_one_at_a_time(client, reason, stacks, caplog):
    caplog.set_level(logging.INFO)
    assert run(FedBuff(), **client).result.arrays == run(FedBuff(), stack=False, **client).result.arrays
    assert (stacks, reason in caplog.text) == ([], True)
    with pytest.raises(SettingError, match=reason):
        run(FedBuff(), stack=True, **client)


@pytest.mark.parametrize("model", ["mlp", "custom"])
def test_one_clients_bad_data_fails_its_own_tasks_alone(model, stacks):
    data = datasets()
    data[2] = TensorDataset(data[0].tensors[0], torch.full((40,), 7))
    data[3] = TensorDataset(data[0].tensors[0] * torch.nan, torch.zeros(40, dtype=torch.long))
    data[4] = Subset(datasets()[0], [1000])
    data[5] = Subset(datasets()[0], np.arange(40)[::-1])
    played = run(FedBuff(), MODELS[model], data, {"num_rounds": 20})
    assert (set(played.of("failure", "node")), set(played.of("reject", "node"))) == ({2, 4}, {3})
    assert stacks


def test_what_is_trained_ahead_is_bounded(monkeypatch, stacks):
    app = TorchClient(MODELS["linear"], datasets()[:1] * 300, device="cpu")
    monkeypatch.setattr(in_process, "MAX_BYTES_AHEAD", 20 * 4 * (64 * 3 + 3))
    ahead, config = [], ConfigRecord(CONFIG)

    def count(version, arrays):
        ahead.append(sum(stacks) - version)

    simulate(
        FedBuff(1), app, app.initial_arrays(), Fleet.phones(300), num_rounds=60, train_config=config, evaluate_fn=count
    )
    assert 15 <= max(ahead) <= 20


@pytest.mark.parametrize("seed", range(3))
def test_resnet20_qualifies_at_its_real_size(seed):
    data = TensorDataset(torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(seed)), torch.arange(8))
    assert TorchClient(partial(resnet20, (3, 32, 32), 10), [data], optimizer=OPTIMIZERS["momentum"]).stacker()


@pytest.mark.parametrize("build", [resnet20, vgg11])
@pytest.mark.broad
def test_deep_models_qualify_on_a_gpu_that_convolves_in_tf32(build, gpu):
    data = TensorDataset(torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)), torch.arange(8))
    assert TorchClient(partial(build, (3, 32, 32), 10), [data], device=gpu, stack=True).stacker()
    assert (torch.backends.cudnn.enabled, torch.backends.cudnn.allow_tf32) == (True, True)


def test_resnet20_has_nineteen_convolutions_of_the_right_widths():
    pairs = 3 * 16 + 6 * 16 * 16 + 16 * 32 + 5 * 32 * 32 + 32 * 64 + 5 * 64 * 64
    norms, head = 2 * (7 * 16 + 6 * 32 + 6 * 64), 64 * 10 + 10
    assert sum(p.numel() for p in resnet20((3, 32, 32), 10).parameters()) == 9 * pairs + norms + head
