import math
from collections import Counter
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from flwr.app import ConfigRecord
from scipy.stats import norm

from fedext import Fleet, simulate_timing
from fedext.core.errors import RunError, SettingError
from fedext.store.folder import read_events
from fedext.strategies import (
    CA2FL,
    FADAS,
    Adam,
    Constant,
    DelayedNesterov,
    FedAsync,
    FedBuff,
    FedNova,
    FedOpt,
    Median,
    Oort,
    Privacy,
    Scaffold,
)
from tests.fake_grid import ThreadGrid
from tests.helpers import arrays_of, assert_lawful, client, play, record, trace

BUDGET = Privacy(epsilon=4.377178, clip_norm=1, participations=4)  # for which z is 2
MAKERS = {
    "fedbuff": lambda privacy, **own: FedBuff(3, privacy=privacy, **own),
    "fedbuff-adam": lambda privacy, **own: FedBuff(3, server_optimizer=Adam(), max_staleness=1, privacy=privacy, **own),
    "fadas": lambda privacy, **own: FADAS(3, privacy=privacy, **own),
    "fedopt": lambda privacy, **own: FedOpt(over_selection=0.3, privacy=privacy, **own),
}
every_strategy = pytest.mark.parametrize("make", MAKERS.values(), ids=list(MAKERS))
FLEET = Fleet.phones(9).replace(dropout=0.1).with_churn(60, 15)


def plain(privacy=BUDGET, size=3, **own):
    return FedBuff(size, server_lr=1, staleness_weight=Constant(), privacy=privacy, **own)


@pytest.mark.parametrize("participations", [1, 2, 4])
def test_epsilon_is_that_of_the_closed_form_and_of_the_numerical_accountant(participations):
    epsilon, mu = BUDGET.epsilon_after(participations), math.sqrt(participations) / 2
    assert BUDGET.noise_multiplier == pytest.approx(2)
    delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert delta == pytest.approx(1e-5, rel=1e-4)
    assert epsilon == pytest.approx(PLDAccountant().compose(GaussianDpEvent(2), participations).get_epsilon(1e-5), 1e-4)


def test_the_noise_has_the_deviation_of_z_times_the_norm_over_k_and_is_new_in_each_version():
    privacy = Privacy(BUDGET.epsilon, 0.6, 4)
    _, models = trace(plain(privacy), [1] * 3, client(lambda call: call.w), model=np.zeros(40_000), num_rounds=2)
    first, second = models[0], models[1] - models[0]
    assert (first.std(), second.std()) == pytest.approx((2 * 0.6 / 3,) * 2, rel=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


@pytest.mark.parametrize("strategy", [plain, lambda: FedOpt(privacy=BUDGET)])
@pytest.mark.parametrize(
    ("sent", "moved"),
    [([0.3, 0.4], [0.3, 0.4]), ([30, 40], [0.6, 0.8]), ([1e308, -1e308], [0, 0]), ([np.nan, 1], [0, 0])],
)
def test_one_node_moves_the_sum_by_at_most_the_norm_and_changes_no_schedule(strategy, sent, moved):
    """The norm is over all arrays, and its million examples count for nothing."""

    def run(update):
        def train(call):
            a, b = update if call.node == 0 else (0.0, 0.0)
            return call.reply(
                {"a": np.array([a], float), "b": np.array([b], float)}, num_examples=1 + 10**6 * (not call.node)
            )

        return play(strategy(), [1, 2, 3], client(train), {"a": np.zeros(1), "b": np.zeros(1)}, num_rounds=1)

    with_it, without = run(sent), run([0, 0])
    assert [3 * (with_it.arrays[name] - without.arrays[name]).item() for name in "ab"] == pytest.approx(moved)
    assert with_it.events == without.events


@every_strategy
def test_a_node_is_in_a_version_once_and_in_four_at_most_and_then_the_run_ends(make):
    played = play(make(BUDGET, concurrency=4), FLEET, max_seconds=10**5)
    assert_lawful(played.events)
    counts = Counter()
    for nodes, epsilon in played.of("aggregate", "nodes", "epsilon"):
        assert len(set(nodes)) == len(nodes)
        counts.update(nodes)
        assert epsilon == BUDGET.epsilon_after(max(counts.values()))
    assert (max(counts.values()), played.result.epsilon) == (4, BUDGET.epsilon)
    assert played.result.stop_reason == "privacy"
    assert counts.total() > 9 * 4 - 3 * 4


def test_a_short_run_has_spent_less():
    assert play(plain(), [1] * 3, num_rounds=1).result.epsilon == pytest.approx(1.9931, abs=1e-4)
    assert play(plain(), [1] * 3, max_seconds=0.5).result.epsilon == 0
    assert play(FedBuff(), [1] * 3, num_rounds=1).result.epsilon is None


def test_a_round_that_is_short_of_nodes_still_divides_by_its_full_size():
    strategy = FedOpt(deadline=2, privacy=BUDGET)
    played = play(strategy, [1, 9, 9, 9], client(lambda call: call.w), np.zeros(40_000), num_rounds=1)
    assert played.w.std() == pytest.approx(2 / 4, rel=0.02)


def test_counters_and_metrics_are_withheld():
    app = client(lambda call: call.reply({"w": call.w, "count": np.array(77)}, secret=77))
    played = play(plain(), [1] * 3, app, {"w": np.zeros(1), "count": np.array(0)}, num_rounds=2)
    assert (played.arrays["count"], played.result.train_metrics_clientapp) == (0, {})


@every_strategy
def test_a_simulation_resumes_as_if_it_had_never_stopped(make, tmp_path):
    def run(out, **options):
        return play(make(BUDGET, concurrency=4), FLEET, out=tmp_path / out, max_seconds=10**5, **options).result

    unbroken, resumed = run("unbroken"), None
    while resumed is None:
        arrivals = count()

        def interrupt(event, arrivals=arrivals):
            if event["kind"] == "arrival" and next(arrivals) == 7:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            resumed = run("broken", resume=True, checkpoint_seconds=0, watch=interrupt)
    assert resumed == unbroken
    assert run("broken", resume=True) == unbroken
    with pytest.raises(SettingError, match=r"privacy\.epsilon was 4\.377178, and is now 9"):
        play(make(Privacy(9, 1, 4), concurrency=4), FLEET, out=tmp_path / "broken", max_seconds=10**5, resume=True)


def on_real_nodes(out, rounds=None, **options):
    grid, config = ThreadGrid(client(lambda call: call.w), [70, 81, 92]), ConfigRecord({"local-steps": 1})
    options |= {"out": out, "resume": True, "checkpoint_seconds": math.inf, "max_seconds": 60}
    return plain().start(grid, record({"w": np.zeros(4)}), rounds, train_config=config, **options)


@pytest.mark.usefixtures("assemble_at_once")
def test_on_real_nodes_a_version_is_paid_for_before_anyone_hears_of_it(tmp_path):
    heard, result = [], None

    def crash(event):
        if event["kind"] == "aggregate":
            heard.append(event["nodes"])
            raise KeyboardInterrupt

    while result is None and len(heard) < 9:
        with suppress(KeyboardInterrupt):
            result = on_real_nodes(tmp_path, on_event=crash)
    assert (len(heard), result.stop_reason, result.epsilon) == (4, "privacy", BUDGET.epsilon)
    assert_lawful(list(read_events(tmp_path)))


@pytest.mark.usefixtures("assemble_at_once")
def test_a_version_that_cannot_be_paid_for_stays_unseen(tmp_path, monkeypatch):
    on_real_nodes(tmp_path, rounds=0)

    def full_disk(path, document, encoder):
        if document["version"]:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("fedext.store.checkpoint.write_archive", full_disk)
    with pytest.raises(RunError, match="No space left"):
        on_real_nodes(tmp_path)
    assert not np.load(tmp_path / "model.npz")["w"].any()


@pytest.mark.usefixtures("assemble_at_once")
def test_on_real_nodes_not_even_a_checkpoint_tells_the_noise(tmp_path):
    on_real_nodes(tmp_path / "a", rounds=0)
    (tmp_path / "b").mkdir()
    for file in (tmp_path / "a").iterdir():
        (tmp_path / "b" / file.name).write_bytes(file.read_bytes())
    one, other = (arrays_of(on_real_nodes(tmp_path / name, rounds=1).arrays)["w"] for name in "ab")
    assert (one != other).all()


@pytest.mark.parametrize("kind", [CA2FL, Scaffold, FedNova, DelayedNesterov, FedAsync])
def test_a_strategy_that_would_void_it_is_refused(kind):
    with pytest.raises(SettingError, match="would void privacy"):
        kind(privacy=BUDGET)


@pytest.mark.parametrize(
    "own",
    [{"selector": Oort()}, {"aggregator": Median()}, {"fraction_evaluate": 1}, {"weight_by_examples": True}],
    ids=lambda own: next(iter(own)),
)
def test_so_is_such_an_argument(own):
    with pytest.raises(SettingError, match=next(iter(own))):
        plain(**own)


@pytest.mark.parametrize(
    ("strategy", "options", "words"),
    [
        (plain(), {"model": {"w": np.zeros(1), "n.running_var": np.ones(1)}}, "group norm"),
        (plain(), {"config": {"local-epochs": 1}}, "local-steps in the place of local-epochs"),
        (plain(), {"log_train_metrics": True}, "no noise to the clients' metrics"),
        (plain(Privacy(1, 1, 1, delta=0.4)), {}, "well below 0.33"),
        (FedBuff(3, staleness_weight=lambda _: 2, privacy=BUDGET), {}, "count more than once"),
        (plain(size=4), {}, "3 nodes cannot fill it"),
    ],
)
def test_and_such_a_run(strategy, options, words):
    with pytest.raises((SettingError, RunError), match=words):
        play(strategy, [1] * 3, num_rounds=2, **options)


def test_timing_alone_does_not_pretend_to_follow_it():
    with pytest.raises(SettingError, match="privacy"):
        simulate_timing(plain(), record({"w": np.zeros(1)}), Fleet.equal(3), num_rounds=2, train_config=ConfigRecord())
