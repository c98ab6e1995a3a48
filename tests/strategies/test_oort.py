import math
from collections import Counter

import pytest
import torch
from flwr.app import ConfigRecord
from torch import nn
from torch.utils.data import TensorDataset

from fedext import Fleet, simulate
from fedext.clients import TorchClient
from fedext.core.errors import RunError
from fedext.core.oort import OortState, _pace
from fedext.strategies import FedBuff, FedOpt, Oort
from tests.helpers import client, play


def useful(utilities):
    return client(lambda call: call.reply(utility=utilities[call.node]))


def test_scores_follow_utility_recency_and_speed():
    # T is the middle duration, 10. The utilities scale to 0.0005, 0.5002 and 1, and the last node takes twice T.
    state = OortState(50, {0: (10, 1, 5), 1: (20, 9, 10), 2: (30, 9, 20)})
    assert Oort().scores(state, [0, 1, 2], 10) == pytest.approx([0.4804, 0.6602, 0.2900], abs=1e-4)


def test_the_share_of_untried_nodes_decays_to_its_floor():
    played = play(FedOpt(concurrency=10, selector=Oort()), [1] * 400, useful([1] * 400), num_rounds=40)
    seen, new = set(), []
    for nodes in played.of("aggregate", "nodes"):
        new.append(len(set(nodes) - seen))
        seen.update(nodes)
    assert new == [10, *(10 - math.floor(10 * (1 - max(0.2, 0.9 * 0.95**done))) for done in range(1, 40))]


@pytest.mark.parametrize("strategy", [FedOpt, FedBuff])
def test_useful_and_fast_nodes_get_the_work(strategy):
    fleet, utilities = [1] * 8 + [5] * 4, [100] * 4 + [1] * 4 + [100] * 4
    played = play(strategy(concurrency=3, selector=Oort()), fleet, useful(utilities), num_rounds=150)
    tasks = Counter(played.of("dispatch", "node"))
    assert tasks.keys() == set(range(12))
    assert sum(tasks[node] for node in range(4)) > 0.8 * tasks.total()


@pytest.mark.parametrize(("utility", "percentile"), [(109, 15), (150, 10), (601, 5)])
def test_the_pacer_waits_longer_once_the_utility_stalls(utility, percentile):
    _pace(state := OortState(10, utility=utility, utility_before=100), 2)
    assert (state.percentile, state.utility, state.utility_before) == (percentile, 0, utility)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_a_client_reports_its_examples_times_the_root_of_their_mean_squared_loss(loss):
    # The scores (0, ln(e^L - 1)) give the first class a loss of L: here 1 and 7.
    inputs, model = torch.tensor([[0, math.log(math.exp(one) - 1)] for one in (1, 7)]), nn.Linear(2, 2, bias=False)
    model.weight.data = torch.eye(2)
    options = {"loss": loss} if loss else {}
    app = TorchClient(model, [TensorDataset(inputs, torch.zeros(2, dtype=torch.long))], device="cpu", **options)
    config = ConfigRecord({"lr": 0, "local-steps": 3, "batch-size": 2})
    strategy = FedOpt(selector=Oort())
    result = simulate(strategy, app, app.initial_arrays(), Fleet.equal(1), num_rounds=1, train_config=config)
    assert result.train_metrics_clientapp[1]["utility"] == pytest.approx(2 * math.sqrt(25))


def test_a_client_that_reports_no_loss_is_named():
    with pytest.raises(RunError, match="Oort needs the metric 'utility' or 'train-loss'"):
        play(FedOpt(selector=Oort()), [1], num_rounds=1)
