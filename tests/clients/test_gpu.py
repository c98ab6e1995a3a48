"""What is different on a GPU. Tests elsewhere that take `device` or `gpu` run on one too."""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from fedext.clients import TorchClient, train, training
from fedext.core.errors import SettingError
from tests.clients import kinds
from tests.clients.test_torch_client import ask, assert_same, blobs, reference
from tests.clients.test_train import run
from tests.helpers import record

WEIGHTS = torch.tensor([1.0, 5, 2])


class Weighted(nn.Module):
    """Holds its weights as a plain attribute, which `to` does not move."""

    def __init__(self):
        super().__init__()
        self.alpha = WEIGHTS

    def forward(self, outputs, targets):
        return cross_entropy(outputs, targets, self.alpha)


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(WEIGHTS), partial(cross_entropy, weight=WEIGHTS), Weighted()], ids=type
)
def test_a_loss_with_weights_trains_and_scores_and_the_users_own_stays_on_the_cpu(loss, gpu):
    model, data = nn.Linear(4, 3), kinds.points()
    app = TorchClient(model, [data], test_data=[data], loss=loss, device=gpu)
    expected = loss(model(data.tensors[0]), data.tensors[1]).item()
    metrics = ask(app, {"lr": 0.1, "measure-start": 1})[1]
    assert [metrics["train-loss"], metrics["start-loss"]] == pytest.approx([expected] * 2)
    assert ask(app, {}, kind="evaluate")[1]["loss"] == pytest.approx(expected)
    assert app.evaluate_fn(data)(0, app.initial_arrays())["loss"] == pytest.approx(expected)
    assert run(model.to(gpu), loss=loss).metrics["train-loss"] == pytest.approx(expected)
    assert loss(torch.zeros(1, 3), torch.tensor([1])).item() == pytest.approx(np.log(3))


def test_a_loss_that_the_callers_optimiser_trains_is_not_copied(gpu):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(1.0))

        def forward(self, outputs, targets):
            return self.scale * (1 + 0 * outputs.sum())

    model, loss = nn.Linear(4, 3).to(gpu), Tempered()
    run(model, None, {"local-steps": 2}, torch.optim.SGD([*model.parameters(), loss.scale], 0.25), loss=loss)
    assert loss.scale.item() == 0.5


class Dropping(nn.LSTM):
    def __init__(self):
        super().__init__(4, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0][:, -1]


def test_a_recurrent_layers_dropout_is_off_while_measuring(device):
    model, data = Dropping(), TensorDataset(kinds.drawn(12, 5, 4), torch.arange(12) % 3)
    arrays, metrics = ask(TorchClient(model, [data], device=device), {"lr": 0.0, "measure-ends": 1, "send-gradient": 1})
    (loss := cross_entropy(model.eval()(data.tensors[0]), data.tensors[1])).backward()
    assert (metrics["start-loss"], metrics["gradient-change"]) == pytest.approx((loss.item(), 0), abs=1e-6)
    np.testing.assert_allclose(arrays["gradient/weight_ih_l0"], model.weight_ih_l0.grad, atol=1e-6)
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    ("config", "seconds"),
    [({"probe": 1, "local-steps": 1}, 0.25), ({"probe": 1, "local-steps": 3}, 0.75), ({"local-steps": 4}, 1.0)],
    ids=str,
)
def test_a_gpus_warm_up_is_not_timed(config, seconds, gpu, monkeypatch):
    def slow_at_first(outputs, targets):
        clock.now += 0.25 if clock.now else 8.0
        return cross_entropy(outputs, targets)

    monkeypatch.setattr(training, "time", clock := SimpleNamespace(now=0.0, perf_counter=lambda: clock.now))
    _, metrics = ask(TorchClient(nn.Linear(4, 2), [blobs()], loss=slow_at_first, device=gpu), {"lr": 0.1} | config)
    assert (metrics["compute-seconds"], metrics["local-steps"]) == (seconds, config["local-steps"])


def test_clipping_shortens_the_step(device):
    model = nn.Linear(4, 2)
    arrays, _ = ask(TorchClient(model, [blobs()], clip_norm=0.01, device=device), {"lr": 0.5})
    moves = [arrays[name] - tensor.numpy() for name, tensor in model.state_dict().items()]
    assert np.hypot(*map(np.linalg.norm, moves)) == pytest.approx(0.5 * 0.01, rel=1e-3)


@pytest.mark.parametrize("exchange", ["all", "trainable"])
def test_a_model_and_data_that_are_on_the_gpu_already_train(exchange, gpu):
    model, data = kinds.mlp(), blobs()
    model[0].requires_grad_(False)
    there = TensorDataset(*(tensor.to(gpu) for tensor in data.tensors))
    arrays, _ = ask(TorchClient(copy.deepcopy(model).to(gpu), [there], exchange=exchange, device=gpu), {"lr": 0.1})
    expected = reference(model, data, 1, torch.optim.SGD(model[2].parameters(), 0.1))
    assert_same(arrays, {name: tensor for name, tensor in expected.items() if exchange == "all" or name[0] == "2"})


def test_auto_takes_the_gpu_for_training_and_for_the_servers_evaluation(gpu):
    def noting(outputs, targets):
        places.append(outputs.device.type)
        return cross_entropy(outputs, targets)

    places, app = [], TorchClient(nn.Linear(4, 2), [blobs()], loss=noting)
    ask(app, {"lr": 0.1})
    app.evaluate_fn(blobs())(0, app.initial_arrays())
    assert places == ["cuda", "cuda"]


def test_train_moves_batches_and_attachments_to_the_models_device(gpu):
    class Pulled(training.Part):
        key = "pulled"

        def after_backward(self):
            self.training.model.bias.grad = self.training.received["pull"]["bias"] + 0 * self.training.model.bias.grad

    model = nn.Linear(4, 3).to(gpu)
    before, attachments = model.bias.tolist(), record({"pull/bias": np.float32([1, 2, 3])})
    optimizer, context = torch.optim.SGD(model.parameters(), 1.0), Context(1, 0, {}, RecordDict(), {})
    loader = DataLoader(kinds.points(), 12)
    train(model, loader, cross_entropy, optimizer, {"pulled": 1}, context, parts=[Pulled], attachments=attachments)
    assert model.bias.tolist() == pytest.approx(np.subtract(before, [1, 2, 3]))


@pytest.mark.parametrize("name", ["mps", "xpu", "meta", "xla", "hip", "cuda:99"])
def test_a_device_that_the_machine_lacks_is_refused(name):
    if name in ("mps", "xpu") and getattr(torch, name).is_available():
        pytest.skip("this machine has it")
    with pytest.raises(SettingError, match=f"has no .*device '{name}'"):
        ask(TorchClient(nn.Linear(4, 2), [blobs()], device=name), {"lr": 0.1})
