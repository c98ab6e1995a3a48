import math

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from fedext import Target
from fedext.strategies import Adam, FedAsync, FedBuff
from tests.helpers import client, descending, play

RISE = [0.1, 0.4, 0.6, 0.7, 0.8]


@pytest.fixture
def said(caplog):
    return lambda: [record.getMessage() for record in caplog.records if "collapsed" in record.getMessage()]


def score(name, values, strategy=None, **options):
    options = {"num_rounds": len(values) - 1} | options
    return play(strategy or FedBuff(), [1], evaluate_fn=lambda version, _: {name: values[version]}, **options)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("accuracy", RISE + [0.1] * 20, "from 0.8 at its best to 0.1 at version 9"),
        ("accuracy", RISE + [0.3] * 6 + [0.8], "to 0.3 at version 9"),
        ("accuracy", [*RISE, 0.1], "to 0.1 at the end"),
        ("accuracy", [0.1, 0.24, 0.1, 0.1], "from 0.24"),
        ("val_acc", [10, 50, 80, 10, 10], "from 80"),
        ("auc", [0.5, 0.9, 0.52, 0.5], "from 0.9"),
        ("accuracy", [0.9, 0.91, 0.3], "from 0.91"),
        ("loss", [2.3, 1, 0.5, 2.3], "from 0.5 at its best to 2.3"),
        ("perplexity", [30, 40, 400], "to 400"),
        ("loss", [2.3, 1, math.nan, math.nan, 1], "loss is nan at version 2"),
        ("unheard-of", [2.3, math.inf], "is inf at version 1"),
    ],
)
def test_a_collapse_is_told_once(name, values, words, said):
    score(name, values)
    (warning,) = said()
    assert words in warning


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("accuracy", [*RISE, 0.1, 0.2, 0.1, 0.8, 0.3, 0.7]),
        ("accuracy", [0.1, 0.14, 0.06, 0.12, 0.05]),
        ("accuracy", [0.5, 0.55, 0.42]),
        ("accuracy", [0.9, 0.92, 0.8]),
        ("accuracy", [0.8] * 50 + [0.3] * 6 + [0.8]),
        ("loss", [2.3, 0.5, 0.05, 0.2, 0.4]),
        ("loss", [2.3, 2.6, 2.9, 2.4]),
        ("loss", [-1, -5, -4]),
        ("loss", [math.nan] * 3),
        ("reward", [0, 200, 50]),
        ("unheard-of", [*RISE, 0.1]),
    ],
)
def test_dips_overfitting_and_metrics_of_no_known_scale_are_left_alone(name, values, said):
    score(name, values)
    assert not said()


def test_a_noisy_rise_is_left_alone(said):
    rng = np.random.default_rng(0)
    for _ in range(10):
        score("accuracy", (0.8 - 0.7 * 0.9 ** np.arange(60) + rng.normal(0, 0.08, 60)).clip(0, 1).tolist())
    assert not said()


def test_a_target_tells_which_metric_counts_and_which_way(said):
    score("unheard-of", [*RISE, 0.1], target=Target("unheard-of", at_least=0.9))
    assert said()


@pytest.mark.parametrize(
    ("strategy", "remedy"),
    [
        (FedBuff(), "a lower server_lr, or a larger buffer_size"),
        (FedBuff(server_optimizer=Adam()), "lr in server_optimizer"),
        (FedAsync(), "a lower alpha"),
        (FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1, min_evaluate_nodes=1), "learning rate."),
    ],
)
def test_the_advice_fits_the_strategy(strategy, remedy, said):
    score("accuracy", [*RISE, 0.1], strategy)
    assert remedy in said()[0]


def test_the_nodes_own_evaluation_is_watched(said):
    app = client(evaluate=lambda call: {"accuracy": 0.8 if call.w < 4 else 0.1})
    play(FedBuff(fraction_evaluate=1), [1], app, num_rounds=12)
    assert len(said()) == 1


def test_a_resumed_run_remembers_its_best_and_what_it_has_said(tmp_path, said):
    for rounds, warnings in ((4, 0), (12, 1), (20, 1)):
        score("accuracy", RISE + [0.1] * 20, num_rounds=rounds, out=tmp_path, resume=True)
        assert len(said()) == warnings


@pytest.mark.parametrize(("rate", "warnings"), [(1, 1), (None, 0)])
def test_stale_steps_that_really_diverge_are_noticed(rate, warnings, said):
    # Nodes that train to the optimum give w' = w - a * (w of 3 versions ago), which is stable for
    # a < 2 sin(pi / 14) = 0.445. Here a is half the rate.
    strategy = FedBuff(server_lr=rate) if rate else FedBuff()
    loss = lambda _, arrays: {"loss": arrays["w"].numpy().item() ** 2}  # noqa: E731
    play(strategy, [1] * 4, descending([0] * 4, lr=1), 1.0, num_rounds=200, evaluate_fn=loss)
    assert len(said()) == warnings
