import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg, FedProx

from fedext import Fleet
from fedext.strategies import FedADM, Resource
from fedext.strategies.fedadm_budget import Account, Bound, Estimates, measure_costs
from tests.helpers import client, play, trace

CONFIG = {"lr": 0.1, "local-steps": 2}


def bound(mus, rule="corrected", divergence=2.0, smoothness=10.0):
    return Bound(Estimates(1.5, smoothness, divergence), mus, 0, 0.01, 0.1, 0.025, [Account(60, 0.01, 0.1)], rule)


def test_the_worked_example_of_the_drift():
    assert [bound([0, 0]).drift(x) for x in (0, 1, 2, 5, 10)] == pytest.approx([0, 0, 0.002, 0.022102, 0.11874849])
    assert [bound([0, 2]).drift(x) for x in (2, 5, 10)] == pytest.approx([0.0022, 0.0245572, 0.13450841])


@pytest.mark.parametrize("mu", [0, 3])
def test_with_equal_mus_the_drift_is_that_of_wang_et_al(mu):
    beta = 10 + mu
    assert bound([mu] * 3).drift(7) == pytest.approx(2 / beta * ((1 + 0.01 * beta) ** 7 - 1) - 0.01 * 2 * 7)


@pytest.mark.parametrize(
    ("mus", "rule", "at_1", "at_10", "best", "least"),
    [
        ([0, 0], "corrected", 7.346802, 9.313314, 2, 5.171276),
        ([0, 2], "corrected", 7.351799, 9.892864, 2, 5.268424),
        ([0, 0], "printed", 1.833333, 1.289716, 4, 0.911745),
        ([0, 2], "printed", 1.949284, 1.392766, 4, 0.941166),
    ],
)
def test_the_worked_example_of_the_bound(mus, rule, at_1, at_10, best, least):
    g = bound(mus, rule)
    assert g.best_steps(100) == best
    assert [g(1), g(10), g(best)] == pytest.approx([at_1, at_10, least], abs=1e-6)


def test_an_overflowing_bound_is_infinite():
    assert bound([0], smoothness=1e9)(100) == math.inf
    assert bound([0], smoothness=1e300).best_steps(100) == 1


def quadratics(curvatures=(1, 2), centres=(1, -3), examples=(3, 1), fails=lambda call: False):
    """F_i = (a_i / 2) * (w - c_i)^2."""

    def train(call):
        if fails(call):
            raise OSError
        a, c, config = curvatures[call.node], centres[call.node], call.config
        mu = config.get("proximal-mu", 0)
        w = start = call.w
        for _ in range(config["local-steps"]):
            w = w - config["lr"] * (a * (w - c) + mu * (w - start))
        f0, f1 = (float(a / 2 * ((x - c) ** 2).sum()) for x in (start, w))
        metrics = {
            key: config[key] for key in ("local-steps", "proximal-mu", "measure-ends", "send-gradient") if key in config
        }
        metrics |= {"start-loss": f0, "loss-change": abs(f1 - f0), "gradient-change": float(a * abs(w - start).sum())}
        arrays = {"w": w} | ({"gradient/w": a * (start - c)} if "send-gradient" in config else {})
        return call.reply(arrays, num_examples=examples[call.node], compute_seconds=1.0, **metrics)

    return client(train)


def test_the_worked_example_of_a_round():
    class Midway(FedADM):
        def initial_state(self, run):
            state = super().initial_state(run)
            state.steps, state.mus = 2, {0: 0.0, 1: 1.0}
            return state

    played = play(Midway(1000, upload_gradients=True), [1, 1], quadratics(), config=CONFIG, num_rounds=2)
    first = played.of("aggregate", "note")[0]
    expected = {"lipschitz": 1.92375, "smoothness": 1.25, "divergence": 2.625, "dissimilarity": 2.428105}
    assert {key: first[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert [note["mu"] for note in played.of("dispatch", "note")] == pytest.approx([0, 1, 0.02025, 1.08075])
    assert play(Midway(1000), [1, 1], quadratics(), config=CONFIG, num_rounds=1).w == pytest.approx(-0.1125)
    assert set(played.of("arrival", "bytes")) == {16}


def test_without_uploads_one_step_gives_the_same_divergence_and_mu_has_no_effect():
    played = play(FedADM(1000, mu=3), [1, 1], quadratics(), config=CONFIG, num_rounds=1)
    assert played.of("aggregate", "note")[0]["divergence"] == pytest.approx(2.625)
    assert played.w == pytest.approx(0.75 * 0.1 + 0.25 * -0.6)


@pytest.mark.parametrize("mu", [0.0, 0.7])
def test_with_fixed_mu_and_steps_it_is_fedprox_or_fedavg(mu):
    reference = FedProx(proximal_mu=mu, fraction_evaluate=0) if mu else FedAvg(fraction_evaluate=0)
    ours, theirs = (
        trace(s, [1, 2], quadratics(), config=CONFIG, num_rounds=5)[1] for s in (FedADM(mu=mu, mu_rate=0), reference)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_mu_is_clipped():
    def second_mus(**settings):
        return [
            note["mu"]
            for note in play(FedADM(**settings), [1, 1], quadratics(), config=CONFIG, num_rounds=2).of(
                "dispatch", "note"
            )[2:]
        ]

    assert second_mus(tolerated_drift=100) == [0, 0]
    assert second_mus(mu_rate=100) == [5, 5]


@pytest.mark.parametrize("centres", [[1], [0, 0]], ids=["one node", "zero gradients"])
def test_without_divergence_the_steps_grow_as_fast_as_they_may(centres):
    played = play(FedADM(1e6, growth=4), [1] * len(centres), quadratics(centres=centres), config=CONFIG, num_rounds=6)
    assert played.of("dispatch", "steps")[:: len(centres)] == [1, 4, 16, 64, 100, 100]


def test_the_last_round_is_cut_to_the_budget_and_the_run_stops():
    budgets = [Resource(40, step_cost=1, round_cost=2), Resource(1e6, 1, 1)]
    played = play(FedADM(budgets), [1], quadratics(), config=CONFIG, num_rounds=99)
    # 3 and 12 are spent, so the third round has 40 - 15 - 2 * 2 - 1 steps.
    assert (played.of("dispatch", "steps"), played.result.stop_reason) == ([1, 10, 20], "budget")


def test_a_budget_of_seconds_is_measured_and_the_two_extra_gradients_are_charged():
    played = play(FedADM(80), Fleet.scripted([2]).replace(latency=0.5), quadratics(), config=CONFIG, max_seconds=80)
    # A step costs 2, and a round 1 + 2 * 2 besides. After 7 and 25 s, (80 - 32 - 10 - 2) / 2 steps are left.
    assert played.of("arrival", "time", "steps") == [(7, 1), (32, 10), (73, 18)]


def test_a_budget_that_buys_no_round_is_refused_and_so_is_an_unknown_rate():
    with pytest.raises(ValueError, match="buys no round"):
        Resource(3, 1, 2)
    with pytest.raises(ValueError, match="client_lr"):
        play(FedADM(), [1], quadratics(), num_rounds=1)


def test_an_absent_node_keeps_its_mu_and_one_reply_keeps_the_divergence():
    app = quadratics(fails=lambda call: (call.node, call.config["server-round"]) == (1, 2))
    played = play(FedADM(1000, tolerated_drift=0), [1, 1], app, config=CONFIG, num_rounds=3)
    mus = [note["mu"] for node, note in played.of("dispatch", "node", "note") if node == 1]
    assert mus == pytest.approx([0, 0.0525, 0.0525])
    assert [note["divergence"] for note in played.of("aggregate", "note")[:2]] == pytest.approx([2.625, 2.625])


def test_smoothing_blends_the_estimates():
    def notes(smoothing):
        played = play(FedADM(1000, max_steps=1, smoothing=smoothing), [1, 1], quadratics(), config=CONFIG, num_rounds=2)
        return [note["lipschitz"] for note in played.of("aggregate", "note")]

    first, second = notes(0)
    assert notes(0.25) == pytest.approx([first, 0.25 * first + 0.75 * second])


def test_a_rate_too_large_for_the_bound_is_warned_of_once_and_the_best_model_is_kept(caplog):
    # At this rate, each step doubles the distance from the optimum.
    played = play(FedADM(1000, max_steps=1), [1], quadratics([30]), config=CONFIG, num_rounds=3)
    assert caplog.text.count("bound assumes") == 1
    assert (played.w, played.result.best_version, played.result.best_arrays["w"].numpy()) == (pytest.approx(9), 0, 0)


def test_the_best_model_can_follow_a_real_evaluation():
    def evaluate(version, arrays):
        return MetricRecord({"error": abs(version - 2)})

    result = play(
        FedADM(best_metric="error"), [1], quadratics(), config=CONFIG, num_rounds=4, evaluate_fn=evaluate
    ).result
    assert (result.best_version, result.best_arrays["w"].numpy()) == (2, pytest.approx(1 - 0.9**4, abs=0.01))


def test_a_slower_cohort_cannot_overspend_the_budget():
    app = quadratics([1] * 10, range(10), [1] * 10)
    for seed in range(5):
        played = play(FedADM(300, concurrency=2), [0.1] * 9 + [50], app, config=CONFIG, num_rounds=1000, seed=seed)
        assert (played.result.stop_reason, played.result.seconds <= 300) == ("budget", True)


@pytest.mark.parametrize("costs", [{"step_cost": 1}, {"round_cost": 1}], ids=str)
def test_a_resource_with_one_cost_of_the_two_is_refused(costs):
    with pytest.raises(ValueError, match="both step_cost and round_cost"):
        Resource(100, **costs)


def test_the_printed_bound_stays_real_when_mu_has_fallen():
    # At one step h is 0, which leaves mean mu - first mu = -1 under the root. Floored, G is 1 / (4 * lr * phi * T).
    fallen = replace(bound([0, 0], "printed"), first_mu=1)
    assert fallen(1) == pytest.approx(1 / (4 * 0.01 * 0.025 * 60 / 0.11))


@pytest.mark.parametrize(
    ("timings", "costs"),
    [
        ([(10, 11), (5, 20)], (10 / 5, 20 - 3 * 2)),
        ([(10, 11), (None, 20)], (20 / 5, 20 - 3 * 4)),
        ([(1e-12, 1)], (1e-8, 1 - 3e-8)),
    ],
    ids=["timed", "one untimed", "instant"],
)
def test_a_step_costs_what_it_does_on_the_slowest_node_and_a_round_the_rest_of_the_longest_task(timings, costs):
    # Three steps and two measuring gradients make five passes.
    updates = [SimpleNamespace(steps=3, compute_seconds=computing, seconds=seconds) for computing, seconds in timings]
    assert measure_costs(updates) == pytest.approx(costs)


def test_the_log_gives_the_mean_mu_and_at_no_loss_a_dissimilarity_of_one():
    played = play(FedADM(1000, mu=0.5, mu_rate=0), [1, 1], quadratics(centres=[0, 0]), config=CONFIG, num_rounds=1)
    assert played.of("aggregate", "note")[0].items() >= {"mu": 0.5, "loss": 0, "dissimilarity": 1}.items()


def test_one_budget_of_two_that_the_first_round_uses_up_stops_the_run():
    result = play(FedADM([3, Resource(1e6, 1, 1)]), [1], quadratics(), config=CONFIG, num_rounds=9).result
    assert (result.times, result.stop_reason) == ({0: 0, 1: 3}, "budget")
