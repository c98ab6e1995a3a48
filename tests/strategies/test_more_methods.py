"""CA2FL, FADAS, Delayed Nesterov, SCAFFOLD and FedNova, on numbers that are worked out by hand."""

from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord
from torch import nn
from torch.utils.data import TensorDataset

from fedext import Fleet, simulate
from fedext.clients import TorchClient
from fedext.core.errors import RunError, SettingError
from fedext.strategies import CA2FL, FADAS, DelayedNesterov, FedNova, FedOpt, Median, Scaffold
from tests.helpers import client, descending, play, trace

NEVER = 1000


def sending(deltas):
    """Each node sends the deltas of its list in turn."""
    return client(
        lambda call: call.reply(call.w - deltas[call.node][call.task], local_steps=call.config["local-steps"])
    )


def test_ca2fl_adds_the_mean_of_the_cache_to_what_has_changed():
    # Four nodes. 0.4 and 0.8 give 1 - 0.6, and H = 1.2 / 4. Then 0.2 replaces 0.4, and a third node sends 0.6.
    fleet, app = [[1, 2, NEVER], [2, NEVER], 4, NEVER], sending([[0.4, 0.2], [0.8], [0.6], []])
    _, models = trace(CA2FL(2), fleet, app, model=1.0, num_rounds=2)
    assert models.ravel() == pytest.approx([0.4, 0.4 - (0.3 + (-0.2 + 0.6) / 2)])


def test_ca2fl_counts_a_node_that_comes_twice_by_its_latest_update():
    # B = 0.4 + (0.2 - 0.4), so w = 1 - 0.1 and H = 0.2 / 2. The same again changes nothing in the cache.
    _, models = trace(CA2FL(2), [1, NEVER], sending([[0.4, 0.2, 0.2, 0.2], []]), model=1.0, num_rounds=2)
    assert models.ravel() == pytest.approx([0.9, 0.8])


def test_ca2fl_finds_the_mean_of_unlike_nodes_although_one_is_fast():
    played = play(CA2FL(1, server_lr=0.3), [1, 3, 3], descending([0, 3, 6]), num_rounds=600)
    assert played.w == pytest.approx(3, abs=1e-3)


def test_fadas_without_delay_is_pytorchs_amsgrad():
    deltas = np.random.default_rng(0).normal(size=(12, 3)) * np.geomspace(1, 0.01, 12)[:, None]
    _, models = trace(FADAS(1, server_lr=0.1), [1], sending([deltas]), model=[1.0, 2, 3], num_rounds=12)
    w = torch.tensor([1.0, 2, 3], dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([w], 0.1, betas=(0.9, 0.99), amsgrad=True)
    for delta, model in zip(deltas, models, strict=True):
        w.grad = torch.tensor(delta)
        adam.step()
        assert model == pytest.approx(w.detach().numpy())


@pytest.mark.parametrize(("threshold", "rate"), [(1, 0.1 / 4), (3, 0.1 / 4), (4, 0.1), (None, 0.1)])
def test_fadas_divides_its_rate_by_a_staleness_above_the_threshold(threshold, rate):
    # With a constant gradient, each corrected step is the rate. Node 1's update is four versions old.
    _, models = trace(FADAS(1, None, 0.1, threshold), [1, 4.5], sending([[0.1] * 9] * 2), model=1.0, num_rounds=5)
    assert models.ravel() == pytest.approx([0.9, 0.8, 0.7, 0.6, 0.6 - rate])


def test_delayed_nesterov_moves_its_momentum_at_every_second_arrival():
    # m = 0.3 after two, and 0.9 * 0.3 + 0.1 after four.
    _, models = trace(DelayedNesterov(2, server_lr=1), [1], sending([[0.2, 0.4, 0.2, 0]]), model=1.0, num_rounds=4)
    assert models.ravel() == pytest.approx([0.9, 0.9 - 0.2 - 0.27, 0.33, 0.33 - 0.333])


def test_a_buffers_worth_of_arrivals_is_a_step_of_pytorchs_nesterov():
    deltas = np.random.default_rng(0).normal(size=12)
    _, models = trace(DelayedNesterov(3), [1], sending([deltas]), model=1.0, num_rounds=12)
    w = torch.ones(1, dtype=torch.float64, requires_grad=True)
    sgd = torch.optim.SGD([w], 0.7, momentum=0.9, nesterov=True)
    for three, model in zip(deltas.reshape(4, 3), models[2::3], strict=True):
        w.grad = torch.tensor([three.mean()])
        sgd.step()
        assert model == pytest.approx(w.item())


def test_spread_momentum_is_shared_among_the_arrivals():
    # c = 1 / 2. m is 0, 0.3, 0.3 and 0.37 at the four arrivals, and each adds 0.9 * m / 2.
    strategy = DelayedNesterov(2, server_lr=1, spread=1)
    _, models = trace(strategy, [1], sending([[0.2, 0.4, 0.2, 0]]), model=1.0, num_rounds=4)
    assert -np.diff([1, *models.ravel()]) == pytest.approx([0.1, 0.2 + 0.135, 0.1 + 0.135, 0.1665])


@pytest.mark.parametrize(("is_dynamic", "expected"), [(True, {0: 50, 1: 20, 2: 12}), (False, {0: 50, 1: 50, 2: 50})])
def test_a_node_gets_steps_in_proportion_to_its_speed(is_dynamic, expected):
    strategy, config = DelayedNesterov(beta=0, dynamic_steps=is_dynamic), {"local-steps": 50}
    played = play(strategy, [1 / 10, 1 / 4, 1 / 2.5], descending([0] * 3), config=config, max_seconds=60)
    assert dict(played.of("dispatch", "node", "steps")) == expected


class Point(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, inputs):
        return self.x.expand(len(inputs))


def on_parabolas(strategy, rounds, config, sizes=(1, 1), **options):
    """The gradients are x and 2 * (x - 2), whose mean is 0 at 4 / 3."""
    shapes = (torch.tensor([[1.0, 0.0]] * sizes[0]), torch.tensor([[2.0, 2.0]] * sizes[1]))

    def loss(x, shape):
        return (shape[:, 0] * (x - shape[:, 1]) ** 2 / 2).mean()

    app = TorchClient(Point, [TensorDataset(shape, shape) for shape in shapes], loss=loss, device="cpu", **options)
    config = ConfigRecord({"lr": 0.1, "batch-size": 1} | config)
    result = simulate(strategy, app, app.initial_arrays(), Fleet.equal(2), num_rounds=rounds, train_config=config)
    return result.arrays["x"].numpy().item(), result


@pytest.mark.parametrize(("rounds", "w", "c"), [(1, 1.085, -0.425), (2, 1.1535, -0.3425)])
def test_scaffold_on_two_parabolas(rounds, w, c):
    # The nodes reach 0.81 and 1.36, so their variates are 0.19 / 0.2 and -0.36 / 0.2.
    strategy = Scaffold()
    assert on_parabolas(strategy, rounds, {"local-steps": 2})[0] == pytest.approx(w)
    assert strategy.state.total["x"] / 2 == pytest.approx(c)


def test_scaffold_removes_the_drift_that_fedavg_keeps():
    a, b = 1 - 0.9**10, 1 - 0.8**10  # the share of the way to its own optimum that each node goes
    assert on_parabolas(FedOpt(), 60, {"local-steps": 10})[0] == pytest.approx(2 * b / (a + b))
    assert on_parabolas(Scaffold(), 60, {"local-steps": 10})[0] == pytest.approx(4 / 3)


def test_scaffold_pays_for_its_correction_on_the_way_down_only():
    app = client(lambda call: call.reply(local_steps=1, step_rate=0.1, add_correction=1))
    played = play(Scaffold(), [1], app, model=np.zeros(100), num_rounds=1)
    assert (played.of("dispatch", "bytes"), played.of("arrival", "bytes")) == ([1600], [800])


@pytest.mark.parametrize(
    ("strategy", "optimizer", "words"),
    [
        (Scaffold, partial(torch.optim.SGD, momentum=0.9), "Leave out the clients' momentum"),
        (Scaffold, torch.optim.Adam, "holds for SGD, and not for Adam"),
        (FedNova, torch.optim.Adam, "holds for SGD, and not for Adam"),
    ],
)
def test_an_optimiser_that_the_rule_does_not_hold_for_is_refused(strategy, optimizer, words):
    with pytest.raises(RunError, match=words):
        on_parabolas(strategy(), 1, {"local-steps": 1}, optimizer=optimizer)


def test_fednova_divides_each_delta_by_its_steps(caplog):
    app = client(lambda call: call.reply(call.w - [0.2, 0.4][call.node], local_steps=[1, 4][call.node]))
    played = play(FedNova(), [1, 1], app, model=1.0, config={"local-epochs": 1, "batch-size": 1}, num_rounds=1)
    assert played.w == pytest.approx(1 - 2.5 * (0.1 + 0.05))
    assert caplog.text.count("takes their steps for plain SGD's") == 1


@pytest.mark.parametrize(
    ("mu", "options", "reach"),
    [
        (0, {}, 3),
        (0, {"momentum": 0.9}, 1 + 1.9 + 2.71),
        (0, {"momentum": 0.9, "nesterov": True}, 1.9 + 2.71 + 3.439),
        (2, {}, (1 - 0.8**3) / 0.2),
    ],
)
def test_a_client_reports_how_far_its_steps_reach(mu, options, reach):
    optimizer = partial(torch.optim.SGD, **options)
    _, result = on_parabolas(FedNova(proximal_mu=mu), 1, {"local-steps": 3}, optimizer=optimizer)
    assert result.train_metrics_clientapp[1]["reach"] == pytest.approx(reach)


def test_fednova_is_fedavg_with_equal_steps_and_nearer_the_optimum_with_unequal_ones():
    equal = [on_parabolas(kind(), 3, {"local-steps": 4}, (1, 5))[0] for kind in (FedNova, FedOpt)]
    assert equal[0] == pytest.approx(equal[1])
    # With 1 and 5 examples the optimum is 20 / 11. FedAvg counts the second node's five steps too: about 100 / 51.
    nova, avg = (on_parabolas(kind(), 300, {"local-epochs": 1, "lr": 0.005}, (1, 5))[0] for kind in (FedNova, FedOpt))
    assert (nova, avg) == pytest.approx((20 / 11, 100 / 51), abs=0.01)


@pytest.mark.parametrize("kind", [CA2FL, DelayedNesterov, Scaffold, FedNova])
def test_a_rule_of_its_own_takes_no_aggregator(kind):
    with pytest.raises(SettingError, match="takes no aggregator"):
        kind(aggregator=Median())
