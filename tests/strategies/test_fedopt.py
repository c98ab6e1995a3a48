import numpy as np
import pytest
from flwr.serverapp import strategy as flower

from fedext.strategies import Adagrad, Adam, FedOpt, Momentum, Yogi
from tests.helpers import assert_lawful, client, descending, play, trace

OPTIONS = {"app": descending([[1, -2], [3, 0.5], [-1, 4]], examples=[5, 20, 75]), "model": [0, 0], "num_rounds": 8}


class FlowersAdam(Adam):
    """Flower's exponent is one ahead of the number of steps."""

    def _correction(self, t):
        return super()._correction(t + 1)


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        (None, flower.FedAvg(fraction_evaluate=0)),
        (Momentum(1, 0), flower.FedAvg(fraction_evaluate=0)),
        (Momentum(0.7, 0.9), flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.9, fraction_evaluate=0)),
        (Adagrad(initial_variance=0), flower.FedAdagrad(fraction_evaluate=0)),
        (Yogi(initial_variance=0), flower.FedYogi(fraction_evaluate=0)),
        (FlowersAdam(0.1, initial_variance=0, bias_correction=True), flower.FedAdam(fraction_evaluate=0)),
    ],
    ids=type,
)
def test_agreement_with_flower(optimizer, reference):
    ours, theirs = (trace(strategy, [1, 2, 3], **OPTIONS)[1] for strategy in (FedOpt(optimizer), reference))
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_the_worked_example_of_flowers_adam():
    app = client(lambda call: call.w + [0.1, -0.05, 0.02][call.task])
    _, models = trace(
        FedOpt(FlowersAdam(0.1, initial_variance=0, bias_correction=True)), [1], app, model=1, num_rounds=3
    )
    assert models.ravel() == pytest.approx([1.067496, 1.088458, 1.114826], abs=1e-6)


def test_uniform_weights():
    app = client(lambda call: call.reply(4 * call.node, num_examples=1 + 2 * call.node))
    assert [play(FedOpt(weight_by_examples=flag), [1, 1], app, num_rounds=1).w for flag in (True, False)] == [3, 2]


@pytest.mark.parametrize(
    ("deadline", "closed", "misses"), [(20, (20, [0, 1]), [(2, "deadline")]), (39, (30, [0, 1, 2]), [])]
)
def test_a_deadline_closes_the_round_and_the_miss_is_logged(deadline, closed, misses):
    played = play(FedOpt(deadline=deadline), [5, 15, 30], num_rounds=1)
    assert played.of("aggregate", "time", "nodes") == [closed]
    assert played.of("failure", "node", "reason") == misses


def test_a_round_that_all_miss_leaves_the_model_and_the_optimiser_alone():
    played, models = trace(FedOpt(Momentum(beta=0.5), deadline=5), [[1, 7, 1]], num_rounds=2)
    assert (models.ravel().tolist(), played.result.times[2]) == ([1, 2.5], 9)


def test_over_selection_closes_the_round_without_the_slowest():
    played = play(FedOpt(concurrency=2, over_selection=0.5), [1, 2, 3], num_rounds=2)
    assert_lawful(played.events)
    assert played.of("aggregate", "time", "nodes") == [(2, [0, 1]), (4, [0, 1])]
    assert played.of("drop", "time", "node") == [(3, 2)]


def test_a_round_waits_for_min_train_nodes_to_be_idle():
    played = play(FedOpt(deadline=2, min_train_nodes=2), [1, [5, 1]], num_rounds=2)
    assert played.of("dispatch", "time") == [0, 0, 5, 5]


def test_adam_leaves_a_variance_between_the_old_and_the_new():
    model = {"w": np.float32([0]), "bn.running_var": np.float32([0.02])}
    app = client(lambda call: call.reply({"w": call.w + 1, "bn.running_var": np.float32([0.01])}))
    variance = play(FedOpt(Adam(0.1)), [1, 1], app, model, num_rounds=1).arrays["bn.running_var"]
    assert (variance.dtype, variance) == (np.float32, np.float32(0.01))


@pytest.mark.parametrize("settings", [{"deadline": 0}, {"over_selection": -1}, {"server_optimizer": Adam}])
def test_settings_out_of_range_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        FedOpt(**settings)


def test_a_surplus_that_is_rounded_up_raises_no_goal():
    played = play(FedOpt(concurrency=3, over_selection=0.1), [1, 2, 3, 4], num_rounds=1)
    assert len(played.of("dispatch")) == 4
    assert played.of("aggregate", "time", "nodes") == [(3, [0, 1, 2])]
