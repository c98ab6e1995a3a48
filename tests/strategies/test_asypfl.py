import math
from dataclasses import replace

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet
from fedext.core.speed import Speed
from fedext.fleet import Availability, Device
from fedext.strategies import AsyPFL
from fedext.strategies.asypfl_periods import Constants, choose_periods, ideal_base_steps, ideal_periods, recommend
from tests.helpers import assert_lawful, client, descending, play, trace
from tests.strategies.contenders import MODEL, obedient

APP = descending([[1, -2], [3, 0.5], [-1, 4]], examples=[5, 20, 75])


def shared_only(*arguments, **settings):
    return AsyPFL(*arguments, personal_lambda=None, **settings)


def adding(examples=(1, 1, 1)):
    def train(call):
        steps = call.config["local-steps"]
        return call.reply(call.w + 1, local_steps=steps, compute_seconds=1.0, num_examples=examples[call.node])

    return client(train)


def periods_of(links, steps, shares, *arguments):
    speeds = {node: Speed(step, link) for node, (link, step) in enumerate(zip(links, steps, strict=True))}
    return list(choose_periods(speeds, dict(enumerate(shares)), *arguments).values())


@pytest.mark.parametrize(("link_scale", "step_scale"), [(1, 1), (7, 1), (1, 0.3)])
def test_the_worked_example_of_periods_at_any_scale(link_scale, step_scale):
    given = (link_scale * np.array([0.1, 0.1, 2]), step_scale * np.array([0.01, 0.02, 0.01]), [0.5, 0.3, 0.2])
    assert periods_of(*given, "linear", 100) == [1, 1, 60]
    assert periods_of(*given, "linear") == [1, 1, 8]
    assert periods_of(*given, "cube_root") == [1, 1, 4]


def test_equal_costs_give_periods_of_one_and_a_node_without_data_is_left_out():
    assert periods_of([1, 2, 4, 1e-9], [1, 2, 1, 1], [1, 1, 4, 0], "linear") == [1, 1, 1]


@pytest.mark.parametrize("speeds", [[1, 1], [1, 0.1], [0.1, 1]])
def test_the_worked_example_of_lockstep_at_any_speeds(speeds):
    _, models = trace(shared_only(1, periods=[1, 2]), speeds, descending([1, -1], lr=0.5), num_rounds=4)
    assert models.ravel().tolist() == [0.25, 0.0625, 0.296875, 0.07421875]


@pytest.mark.parametrize("period", [1, 3])
def test_equal_periods_are_fedavg_with_longer_tasks(period):
    _, ours = trace(shared_only(2, periods=[period] * 3), [1, 5, 2], APP, model=[0, 0], num_rounds=3 * period)
    options = {"model": [0, 0], "config": {"local-steps": 2 * period}, "num_rounds": 3}
    np.testing.assert_allclose(
        ours[period - 1 :: period], trace(FedAvg(fraction_evaluate=0), [1] * 3, APP, **options)[1]
    )


@pytest.mark.parametrize("mode", ["lockstep", "free"])
def test_the_model_is_the_sum_of_the_uploads_by_their_shares_not_renormalised(mode):
    played = play(shared_only(1, mode=mode, periods=[1, 2, 3]), [1, 1, 1], adding([4, 4, 4]), num_rounds=12)
    assert played.w == pytest.approx(played.result.updates / 3)


def test_periods_follow_the_measured_links_from_the_second_job_on_and_all_jobs_end_by_the_last_round():
    fleet = Fleet([Device(0.01, latency=0.05), Device(0.02, latency=0.05), Device(0.01, latency=1)])
    played = play(shared_only(10), fleet, adding([5, 3, 2]), num_rounds=7)
    assert_lawful(played.events)
    assert [steps for node, steps in played.of("dispatch", "node", "steps") if node == 2] == [10, 40, 20]
    assert played.w == pytest.approx(7 * 0.8 + 3 * 0.2)
    assert played.result.unapplied == 0


def test_the_time_for_which_a_reply_is_held_does_not_count():
    played = play(shared_only(1), Fleet([Device(1, latency=1), Device(100, latency=100)]), adding(), num_rounds=3)
    assert set(played.of("dispatch", "steps")) == {1}


def test_fixed_timings_replace_measurements():
    strategy = shared_only(1, period_rule="linear", timings={0: (1, 1), 1: (1, 3)})
    assert play(strategy, [1, 1], descending([0, 0]), num_rounds=4).of("dispatch", "steps")[:4] == [1, 1, 1, 3]


def test_free_running_favours_the_fast_unless_balanced():
    # Node 0 delivers four updates to node 1's one. Its first four come before the slower pace is known.
    assert play(shared_only(1, mode="free", max_period=1), [1, 4], adding(), max_seconds=12).w == (12 + 3) / 2
    balanced = shared_only(1, mode="free", max_period=1, balance=True)
    assert play(balanced, [1, 4], adding(), max_seconds=12).w == (4 + 8 / 4 + 3) / 2


def test_shares_are_taken_over_a_sampled_cohort_and_over_the_nodes_that_remain():
    assert play(
        shared_only(1, concurrency=2, max_period=1), [1] * 3, adding([1, 2, 7]), num_rounds=5
    ).w == pytest.approx(5)
    fleet = Fleet.scripted([1, 1]).replace([1], availability=Availability([(0, 1.5)]))
    assert play(shared_only(1), fleet, adding(), num_rounds=3).w == 3


def test_a_failed_node_still_has_its_share_and_restarts_from_the_current_model():
    def train(call):
        lost = (call.node, call.task) == (1, 1)
        return call.reply(math.nan if lost else call.w + 1, local_steps=1, compute_seconds=1.0)

    assert trace(shared_only(1), [1, 1], client(train), num_rounds=3)[1].ravel().tolist() == [1, 1.5, 2.5]


@pytest.mark.parametrize(("delay", "applied"), [(3.5, True), (9.5, False)])
def test_an_overdue_job_is_applied_once_unless_it_is_too_old(delay, applied):
    played = play(shared_only(1, max_period=1, round_timeout=2), [1, [delay, 1]], adding(), num_rounds=12)
    assert_lawful(played.events)
    assert played.of("aggregate", "time", "nodes")[0] == (2, [0])
    assert any(1 in tasks for tasks in played.of("aggregate", "tasks")) == applied
    assert played.of("drop", "task") == ([] if applied else [1])


def test_the_rate_decays_by_round():
    def train(call):
        scales.append(call.config["lr-scale"])
        return call.reply(local_steps=1, compute_seconds=1.0, lr_scale=scales[-1])

    scales = []
    play(shared_only(1, decay=0.5), [1], client(train), num_rounds=3)
    assert scales == [1, 1 / 1.5, 1 / 2]


def test_the_second_gradient_and_the_fisher_pass_are_charged():
    played = play(AsyPFL(10, fisher_examples=16), [1], obedient(), MODEL, {"batch-size": 4}, num_rounds=2)
    assert played.of("arrival", "compute_seconds") == [2 * 10 + 16 / 4, 2 * 10 + 8 / 4], "the node has 8 examples"


def constants(gap=0.5):
    return Constants(
        [0.5, 0.5], [1, 1], smoothness=4, convexity=1, gradient_gap=gap, optimum_gap=0.5, squared_distance=25
    )


def test_the_worked_example_of_the_theorems():
    assert constants().error_term == 212.5
    assert ideal_base_steps(constants(), [1, 2]) == pytest.approx(6.519202)
    assert ideal_base_steps(constants(gap=1), [1, 2]) == pytest.approx(6.519202 / 2)
    assert ideal_periods(constants(), 5, [5, 100], [1, 2]) == pytest.approx([1.822154, 4.530655])
    assert recommend(constants(), [5, 100], passes=1) == (10, [1, 2])
    assert recommend(constants(gap=0), [5, 100]) == (100, [8, 8])


def test_the_estimates_of_the_constants():
    estimated = Constants.estimate([0.75, 0.25], [[4, 0], [0, 0]], [[4, 2], [0, 0]], [2, -1], [3, 5], convexity=0.5)
    assert estimated == Constants([0.75, 0.25], [2, 0], 5, 0.5, gradient_gap=3, optimum_gap=1.5, squared_distance=36)


def test_a_node_with_a_fixed_period_that_does_not_time_itself_sets_no_others():
    def train(call):
        return call.reply(local_steps=call.config["local-steps"], **({"compute_seconds": 1.0} if call.node else {}))

    played = play(shared_only(1, periods={0: 1}), Fleet([Device(1, latency=1)] * 3), client(train), num_rounds=12)
    assert set(played.of("dispatch", "steps")) == {1}


def test_a_link_that_takes_no_time_counts_as_a_microsecond():
    assert periods_of([0, 4e-6], [1, 1], [1, 1], "linear") == [1, 4]


def test_each_nodes_noise_counts_by_the_square_of_its_share():
    noisy = replace(constants(), shares=[0.75, 0.25], noise_variances=[16, 32])
    assert noisy.error_term == (9 + 2) + 6 * 4 * 0.5 + 2 * 4 * 1 * 25


def test_a_node_whose_job_was_too_old_gets_a_new_one():
    played = play(shared_only(1, max_period=1, round_timeout=2), [1, [9.5, 1]], adding(), num_rounds=12)
    assert played.of("drop", "node") == [1]
    assert played.of("aggregate", "nodes")[-1] == [0, 1]


def test_free_running_jobs_are_not_shortened_towards_the_last_version():
    played = play(shared_only(1, mode="free", periods=[3]), [1], adding(), num_rounds=2)
    assert played.of("dispatch", "steps") == [3, 3]


@pytest.mark.parametrize(("node", "is_warned"), [(0, False), (7, True)])
def test_periods_that_name_no_node_are_warned_of(node, is_warned, caplog):
    play(shared_only(1, periods={node: 1}), [1], adding(), num_rounds=1)
    assert ("periods names no node" in caplog.text) == is_warned


def test_the_personal_model_has_the_documented_defaults():
    metrics = play(AsyPFL(), [1], obedient(), MODEL, {"batch-size": 4}, num_rounds=1).result.train_metrics_clientapp[1]
    assert [metrics[key] for key in ("personal-lambda", "personal-lr-scale", "fisher-examples")] == pytest.approx(
        [0.1, 1, 64]
    )
