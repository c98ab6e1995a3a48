import pytest

from fedext import Fleet
from fedext.strategies import AdaptiveFedProx
from tests.helpers import client, play


def reporting(loss, steps=lambda call: call.config["local-steps"]):
    def train(call):
        metrics = {"train_loss": float(loss(call)), "local_steps": steps(call), "compute_seconds": 1.0}
        return call.reply(call.w + 1, proximal_mu=call.config["proximal-mu"], num_examples=1 + 2 * call.node, **metrics)

    return client(train)


def mus_after(losses, **settings):
    played = play(
        AdaptiveFedProx(**settings), [1], reporting(lambda c: [*losses, 0][c.task]), num_rounds=len(losses) + 1
    )
    return [note["mu"] for note in played.of("aggregate", "note")[1:]]


def test_the_worked_example():
    assert mus_after([1, 1.1, 1, 0.9, 0.8, 0.7, 0.6]) == [0, 0.1, 0.1, 0.1, 0.1, 0.1, 0]


def test_a_tie_or_a_cut_restarts_the_count_and_mu_stays_at_zero():
    assert mus_after([9, 8, 8, 7, 6, 5, 4, 3, 2], mu=0.15, patience=2) == [0.15] * 4 + [0.05] * 2 + [0] * 3


def test_without_a_step_it_is_fedprox():
    assert mus_after([1, 2, 3], mu=0.5, mu_step=0) == [0.5] * 3


def test_the_loss_is_weighted_by_examples():
    # The plain mean falls from 2 to 1.5, and the weighted one rises from 1 to 1.75.
    app = reporting(lambda call: [[4, 0], [1, 2], [0, 0]][call.task][call.node])
    assert play(AdaptiveFedProx(), [1, 1], app, num_rounds=3).of("aggregate", "note")[-1] == {"mu": 0.1}


def test_stragglers_get_the_steps_that_fit_and_their_work_is_kept():
    fleet = Fleet.scripted([0.25, 1, 50]).replace(latency=1)
    played = play(
        AdaptiveFedProx(round_seconds=10), fleet, reporting(lambda _: 1), config={"local-steps": 20}, num_rounds=2
    )
    assert played.of("dispatch", "steps") == [4, 4, 4, 20, 8, 1]
    assert played.result.updates == 6


def test_a_client_may_stop_early():
    app = reporting(lambda _: 1, steps=lambda _: 2)
    assert play(AdaptiveFedProx(round_seconds=10), [1], app, config={"local-steps": 20}, num_rounds=1).w == 1


def test_a_time_for_the_round_needs_a_full_size():
    with pytest.raises(ValueError, match="local-steps"):
        play(AdaptiveFedProx(round_seconds=10), [1], config={}, num_rounds=1)


def measuring(start_loss):
    def train(call):
        measured = {"start_loss": float(start_loss(call)), "extra_examples": 20, "train_loss": float(call.task)}
        return call.reply(call.w + 1, proximal_mu=call.config["proximal-mu"], **measured)

    return client(train)


@pytest.mark.parametrize("concurrency", [4, 2])
def test_mu_does_not_rise_while_the_global_loss_falls_whatever_the_sample_and_the_loss_in_training(concurrency):
    app = measuring(lambda call: 100 * call.node - call.w[0])
    played = play(AdaptiveFedProx(concurrency=concurrency), [1] * 4, app, num_rounds=12)
    assert {note["mu"] for note in played.of("aggregate", "note")} == {0}


def test_mu_follows_the_loss_of_the_model_sent():
    played = play(AdaptiveFedProx(patience=1), [1], measuring(lambda c: [3, 4, 5, 1, 0][c.task]), num_rounds=5)
    assert [note["mu"] for note in played.of("aggregate", "note")] == [0, 0, 0.1, 0.2, 0.1]


def test_only_a_client_that_measures_is_charged_for_it():
    config = {"local-steps": 3, "batch-size": 10}
    for app, seconds in ((measuring(lambda _: 1), 3 + 20 / 10), (reporting(lambda _: 1), 3)):
        played = play(AdaptiveFedProx(), [1], app, config=config, num_rounds=2)
        assert played.of("aggregate", "time") == [seconds, 2 * seconds]
