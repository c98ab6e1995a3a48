"""The PyTorch client's side of each algorithm."""

import copy

import numpy as np
import pytest
import torch
from flwr.app import RecordDict
from torch import nn
from torch.utils.data import TensorDataset

from fedext.clients import TorchClient
from fedext.clients.parts import personal_step
from fedext.strategies import AsyPFL, FedADM, TimelyFL
from tests.clients.test_torch_client import ask, assert_same, blobs, reference, small_net
from tests.helpers import arrays_of, play

PERSONAL = {"personal-lambda": 2.0, "personal-lr-scale": 0.5, "fisher-examples": 64}


def linear(*weights):
    model = nn.Linear(len(weights), 1, bias=False)
    model.weight.data = torch.tensor([weights])
    return model


def half_squared_error(outputs, targets):
    return ((outputs[:, 0] - targets) ** 2).mean() / 2


def test_an_offset_of_3_and_4_at_mu_one_tenth_pulls_with_three_and_four_tenths(device):
    # A constant gradient of (-3, -4) makes that offset in the first step, so the second shows the pull.
    data = TensorDataset(torch.tensor([[-3.0, -4.0]]), torch.zeros(1))
    app = TorchClient(linear(0.0, 0.0), [data], loss=lambda outputs, _: outputs.sum(), device=device)
    arrays, _ = ask(app, {"local-steps": 2, "lr": 1.0, "proximal-mu": 0.1})
    pull = np.array([6, 8]) - arrays["weight"][0]
    assert pull == pytest.approx([0.3, 0.4], abs=1e-6)
    assert pull @ pull / (2 * 0.1) == pytest.approx(1.25, abs=1e-5), "the penalty of which it is the gradient"


def test_frozen_layers_cost_no_backward_pass_keep_their_statistics_and_are_not_uploaded(device):
    model, data, needs_gradient = small_net(), blobs(), []
    frozen = [name for name in model.state_dict() if name[0] in "01"]
    spied = copy.deepcopy(model)
    spied[2].register_forward_hook(lambda module, inputs, output: needs_gradient.append(output.requires_grad))
    arrays, metrics = ask(
        TorchClient(spied, [data], device=device), {"local-steps": 3, "lr": 0.5, "frozen-arrays": frozen}
    )
    assert (needs_gradient, metrics["frozen-arrays"]) == ([False] * 3, 6)
    model[1].eval()
    expected = reference(model, data, 3, torch.optim.SGD(model[3].parameters(), 0.5))
    assert_same(arrays, {name: expected[name] for name in ("3.weight", "3.bias")})


def test_a_tied_weight_trains_under_its_unfrozen_name(device):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    arrays, _ = ask(TorchClient(model, [blobs()], device=device), {"lr": 0.5, "frozen-arrays": ["0.weight"]})
    assert not np.allclose(arrays["1.weight"], model[1].weight.detach())


def test_a_probe_is_timed_and_uploads_nothing(device):
    config = {"local-steps": 1, "lr": 0.1, "batch-size": 10, "probe": 1}
    arrays, metrics = ask(TorchClient(small_net, [blobs()], device=device), config)
    assert (arrays, metrics["probe"], metrics["epoch-steps"]) == ({}, 1, 3)


def test_a_task_that_is_out_of_time_stops_after_a_step(device):
    _, metrics = ask(
        TorchClient(small_net, [blobs()], device=device), {"local-steps": 50, "lr": 0.1, "stop-seconds": 0.0}
    )
    assert metrics["local-steps"] == 1


def test_the_rate_is_scaled(device):
    app = TorchClient(small_net, [blobs()], device=device)
    arrays, metrics = ask(app, {"lr": 0.4, "lr-scale": 0.25})
    assert_same(arrays, {name: torch.tensor(array) for name, array in ask(app, {"lr": 0.1})[0].items()})
    assert metrics["lr-scale"] == 0.25


def test_the_ends_of_a_task_are_measured_on_the_plain_loss(device):
    # F = (w + 3)^2, as in FedADM's worked example: w goes from 0 to -1.02.
    data = TensorDataset(torch.tensor([[2**0.5]]), torch.tensor([-3 * 2**0.5]))
    app = TorchClient(linear(0.0), [data], loss=half_squared_error, device=device)
    arrays, metrics = ask(app, {"local-steps": 2, "lr": 0.1, "proximal-mu": 1.0, "measure-ends": 1, "send-gradient": 1})
    assert (arrays["weight"].item(), arrays["gradient/weight"].item()) == pytest.approx((-1.02, 6))
    measured = [metrics[key] for key in ("start-loss", "loss-change", "gradient-change")]
    assert measured == pytest.approx([9, 9 - 1.98**2, 2 * 1.02], rel=1e-5)


def test_measuring_has_dropout_off_and_leaves_the_training_as_it_was(device):
    app = TorchClient(lambda: nn.Sequential(nn.Dropout(), small_net()), [blobs()], device=device)

    def run(**config):
        torch.manual_seed(0)
        return ask(app, {"local-steps": 3, "lr": 0.1, "batch-size": 8} | config)

    np.testing.assert_equal(run(**{"measure-ends": 1})[0], run()[0])
    _, still = run(**{"measure-ends": 1, "lr": 0.0})
    assert (still["loss-change"], still["gradient-change"]) == (0, 0)


def test_the_worked_example_of_the_personal_step(device):
    v, gradient, w, f = (torch.tensor(x, device=device) for x in ([1.0, 1], [0.2, -0.4], [0, 0.5], [1.5, 0.5]))
    assert personal_step(v, gradient, w, f, 0.1).tolist() == pytest.approx([0.852174, 1.014286])
    assert personal_step(v, gradient, w, 1e12 * f, 0.1).tolist() == pytest.approx(w.tolist(), abs=1e-6)
    assert personal_step(v, gradient, w, 0, 0.1).tolist() == pytest.approx([0.98, 1.04])


@pytest.mark.parametrize("fisher_examples", [0, 64])
def test_the_personal_model_follows_the_rule_and_lasts_from_task_to_task(device, fisher_examples):
    x, y = np.array([[1.0, 0.5], [-2.0, 1.0], [0.5, 0.2]]), np.array([1.0, 0.0, 2.0])
    data = TensorDataset(torch.tensor(x).float(), torch.tensor(y).float())
    app = TorchClient(linear(0.3, -0.2), [data], test_data=[data], loss=half_squared_error, device=device)
    state, v = RecordDict(), np.array([0.3, -0.2])
    for _ in range(2):
        w = np.array([0.3, -0.2])
        squares = (((x @ w - y)[:, None] * x) ** 2).mean(axis=0)
        f = squares / squares.mean() if fisher_examples else 1
        for _ in range(3):
            w = w - 0.2 * x.T @ (x @ w - y) / 3
            v = (v - 0.1 * x.T @ (x @ v - y) / 3 + 0.1 * 2 * f * w) / (1 + 0.1 * 2 * f)
        config = {"local-steps": 3, "lr": 0.2} | PERSONAL | {"fisher-examples": fisher_examples}
        arrays, _ = ask(app, config, state=state)
        assert arrays["weight"][0] == pytest.approx(w, abs=1e-6)
        assert arrays_of(state["personal-model"])["weight"][0] == pytest.approx(v, abs=1e-6)
    _, scores = ask(app, {"evaluate-personal": 1}, kind="evaluate", state=state)
    assert scores["personal-loss"] == pytest.approx(((x @ v - y) ** 2).mean() / 2, rel=1e-5)


def test_the_shared_model_is_the_same_for_every_lambda_and_personal_models_fit_contrary_nodes(device):
    x, labels = blobs(60).tensors
    data = [TensorDataset(x, labels), TensorDataset(x, 1 - labels)]
    app = TorchClient(lambda: nn.Sequential(nn.Dropout(0.1), small_net()), data, test_data=data, device=device)
    results = [
        play(
            AsyPFL(10, personal_lambda=tie, fraction_evaluate=1),
            [1, 1],
            app,
            app.initial_arrays(),
            {"lr": 0.2, "batch-size": 16},
            num_rounds=4,
        ).result
        for tie in (0, 0.1)
    ]
    assert_same(arrays_of(results[0].arrays), {n: torch.tensor(a) for n, a in arrays_of(results[1].arrays).items()})
    scores = results[1].evaluate_metrics_clientapp[4]
    assert scores["accuracy"] == pytest.approx(0.5)
    assert scores["personal-accuracy"] > 0.9


@pytest.mark.parametrize(
    "strategy", [TimelyFL(), AsyPFL(decay=0.1), FedADM(1e4, max_steps=3, upload_gradients=True)], ids=type
)
def test_a_node_without_data_fails_no_task(device, strategy):
    app = TorchClient(small_net, [blobs(), blobs(0)], device=device)
    config = {"local-steps": 2, "lr": 0.1, "batch-size": 8}
    played = play(strategy, [1, 3], app, app.initial_arrays(), config, num_rounds=3)
    assert not played.of("failure") + played.of("reject")


def test_sparse_gradients(device):
    data = TensorDataset(torch.arange(4), torch.arange(4) % 2)
    app, state = TorchClient(lambda: nn.Embedding(4, 2, sparse=True), [data], device=device), RecordDict()
    arrays, _ = ask(app, {"local-steps": 30, "lr": 2.0, "proximal-mu": 0.01, "measure-ends": 1} | PERSONAL, state=state)
    for weights in (arrays, arrays_of(state["personal-model"])):
        assert weights["weight"].argmax(axis=1).tolist() == [0, 1, 0, 1]
