"""Frozen linear layers as convolutions, whatever the processor that the tests run on."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedext.clients import TorchClient, products
from tests.clients import kinds
from tests.clients.test_stacked_kinds import INSTRUCTIONS
from tests.clients.test_torch_client import ask


@pytest.fixture
def convolutions(monkeypatch):
    monkeypatch.setattr(products, "is_slow_with_mkl", lambda: True)
    with patch.object(torch, "conv2d", wraps=torch.conv2d) as watched:
        yield watched


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("shape", "calls"), [((64,), 1), ((5, 13), 1), ((2, 3, 20), 1), ((63,), 0), ((), 0)], ids=str)
def test_the_product_and_its_gradient_are_the_layers_own(shape, calls, bias, convolutions):
    layer, x = nn.Linear(200, 400, bias).requires_grad_(False), kinds.drawn(*shape, 400)[..., ::2].requires_grad_()
    with products.quick_products(layer):
        outputs = layer(x)
    outputs.view(-1).sum().backward()
    torch.testing.assert_close(outputs, x @ layer.weight.T + (layer.bias if bias else 0))
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand_as(x))
    assert convolutions.call_count == calls
    assert "forward" not in vars(layer)


def test_a_layer_that_trains_or_has_a_forward_of_its_own_is_left_alone(convolutions):
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256).requires_grad_(False))
    model[1].forward = torch.zeros_like
    with products.quick_products(model):
        assert not model(torch.ones(64, 256)).any()
    assert model[1].forward is torch.zeros_like
    assert not convolutions.called


@pytest.mark.parametrize("outputs", [255, 16_385])
def test_so_is_a_small_layer_and_one_as_large_as_a_vocabulary(outputs, convolutions):
    with products.quick_products(layer := nn.Linear(256, outputs).requires_grad_(False)):
        layer(torch.ones(64, 256))
    assert not convolutions.called


@pytest.mark.parametrize("exchange", ["all", "trainable"])
@pytest.mark.parametrize("told", [{}, INSTRUCTIONS["personal"], INSTRUCTIONS["ends"]], ids=str)
def test_a_task_changes_by_rounding_only(told, exchange, convolutions, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256).requires_grad_(False), nn.Tanh(), nn.Linear(256, 3))
    data = TensorDataset(kinds.drawn(64, 4), torch.arange(64) % 3)
    app, config = TorchClient(model, [data], exchange=exchange, device="cpu"), {"lr": 0.1, "local-steps": 3} | told
    quick = ask(app, config | {"batch-size": 64})[0]
    assert convolutions.call_count >= 3
    monkeypatch.setattr(products, "is_slow_with_mkl", lambda: False)
    for name, array in ask(app, config | {"batch-size": 64})[0].items():
        np.testing.assert_allclose(quick[name], array, atol=1e-5)
