"""Counted steps, against counts made on paper. A product of m x k and k x n takes 2mkn operations."""

import pytest
import torch
from torch import nn

from fedext import Fleet, load_run
from fedext.cli import main
from fedext.clients import count_gflop
from fedext.fleet import Device


def expected(products, values, layers):
    return pytest.approx((products + 200 * values + 5e6 * layers) / 1e9, rel=0.005)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_layer_pays_for_each_gradient_that_is_needed(is_frozen):
    model = nn.Sequential(*(nn.Linear(500, 500, bias=False) for _ in range(2)))
    model[0].requires_grad_(not is_frozen)
    # Two forward, and one for the last weights. Unless the first are frozen, one for them and one to reach them.
    products, weights = (3, 1) if is_frozen else (5, 2)
    values = weights * 500**2 + 2 * 400 * 500
    assert count_gflop(model, torch.ones(400, 500)) == expected(products * 2 * 400 * 500**2, values, 2)


def test_a_grouped_convolution_is_cheap_in_both_passes():
    model, outputs = nn.Conv2d(64, 64, 9, groups=16, bias=False), 2 * 64 * 8 * 8
    assert count_gflop(model, torch.ones(2, 64, 16, 16)) == expected(2 * 2 * outputs * 4 * 81, outputs + 64 * 4 * 81, 1)


def test_a_recurrent_layers_products_are_seen():
    # Four gates from the input and from the state, at each of 10 positions, and at least the weights' gradients.
    assert count_gflop(nn.LSTM(128, 128), torch.ones(10, 64, 128)) > 2 * 2 * 640 * 256 * 512 / 1e9


def test_counting_changes_neither_the_model_nor_the_draws():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).eval()
    draws = torch.get_rng_state()
    count_gflop(model, torch.ones(4, 2))
    assert (model.training, model[0].weight.grad, model[1].num_batches_tracked) == (False, None, 0)
    assert torch.equal(torch.get_rng_state(), draws)


def test_steps_scale_from_the_model_that_they_were_given_for():
    (own,) = Fleet([Device([1, 2], batch_size=8, step_gflop=4)]).with_step_cost(2, 32).with_step_cost(6, 16)
    assert (own.seconds_per_step, own.batch_size) == ((1.5, 3), 16)
    # A preset is for 1 GFLOP an example, and this one takes 0.1 s for 32.
    assert Fleet.equal(1).with_churn(1, 1).with_step_cost(16)[0].seconds_per_step == 0.05
    with pytest.raises(ValueError, match="does not say which model"):
        Fleet.scripted([1]).with_step_cost(1)


@pytest.mark.usefixtures("no_page")
def test_a_fleet_that_was_calibrated_on_one_model_serves_another(tmp_path):
    def step_seconds(model, fleet):
        options = f"--model {model} --fleet {fleet} --step-time counted --clients 1 --rounds 1 --local-steps 1"
        assert main(["run", *options.split(), "--batch-size", "32", "--out", str(tmp_path / model)]) == 0
        return next(event["compute_seconds"] for event in load_run(tmp_path / model).events if "examples" in event)

    linear = step_seconds("linear", "equal")
    # It flattens 32 digits of 64 pixels, and has 650 weights. The preset does 320 GFLOP a second.
    assert linear * 320 == expected(2 * 2 * 32 * 64 * 10, 32 * 74 + 650, 2)
    assert main(["calibrate", str(tmp_path / "linear"), "--out", str(tmp_path / "fleet.csv")]) == 0
    mlp = step_seconds("mlp", tmp_path / "fleet.csv")
    assert mlp * 320 == pytest.approx(
        count_gflop(load_run(tmp_path / "mlp").model(), torch.ones(32, 1, 8, 8)), rel=1e-3
    )
