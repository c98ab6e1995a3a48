import tracemalloc

import pytest
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet, simulate_timing
from fedext.cli import main
from fedext.core.errors import RunError, SettingError
from fedext.fleet import Availability
from fedext.strategies import FedADM, FedAsync, FedBuff, FedOpt
from tests.helpers import play, record
from tests.strategies.contenders import CONFIG, MODEL, STRATEGIES, obedient

FLEETS = {
    "tied": Fleet.scripted([1, 1, 2, 4, 0.5]).replace([1], availability=Availability([(0, 20), (40, 50)], period=60)),
    "wild": Fleet.phones(9).replace(dropout=0.1, latency=0.2, up_mbps=0.001).with_churn(60, 15),
}
ONE_STEP = {"local-steps": 1}


@pytest.mark.parametrize("fleet", FLEETS)
@pytest.mark.parametrize("name", sorted(STRATEGIES.keys() - {"fedadm", "oort", "fedbuff-oort"}))
def test_it_has_the_times_staleness_and_traffic_of_a_full_simulation(name, fleet):
    make, limits = STRATEGIES[name], {"seed": 3, "max_seconds": 300, "timeout": 19}
    full = play(make(concurrency=4), FLEETS[fleet], obedient(), MODEL, CONFIG, **limits)
    timing = simulate_timing(
        make(concurrency=4), record(MODEL), FLEETS[fleet], train_config=CONFIG, examples=8, **limits
    )
    staleness = [value for values in full.of("aggregate", "staleness") for value in values]
    assert timing.versions > 5
    assert timing.times == list(full.result.times.values())
    assert (timing.updates, timing.total_staleness, timing.max_staleness) == (
        len(staleness),
        sum(staleness),
        max(staleness),
    )
    assert (timing.lost, timing.dropped) == (len(full.of("failure")), len(full.of("drop")))
    assert timing.bytes_down == sum(full.of("dispatch", "bytes"))
    assert timing.bytes_up == sum(full.of("arrival", "bytes") + full.of("late", "bytes"))


def test_the_server_does_one_thing_at_a_time():
    costs = {"message_seconds": 1, "aggregation_seconds": 5}
    timing = simulate_timing(FedOpt(), 100, Fleet.scripted([10, 9, 8]), train_config=ONE_STEP, num_rounds=2, **costs)
    # The tasks leave at 1, 2 and 3 s, so all return at 11 s. Taking them in lasts until 14 s, and the step until 19 s.
    assert (timing.times, timing.server_seconds) == ([0, 19, 38], 22)


def test_a_slow_server_caps_the_rate_of_updates():
    fleet = Fleet.scripted([1] * 100)
    timing = simulate_timing(FedAsync(), 100, fleet, train_config=ONE_STEP, max_seconds=1000, message_seconds=0.5)
    # After the 100 first sends, each update costs two messages.
    assert timing.updates == pytest.approx((1000 - 50) / (2 * 0.5), abs=1)


def test_a_models_size_takes_link_time_and_no_memory():
    tracemalloc.start()
    fleet = Fleet.scripted([1]).replace(down_mbps=8000, up_mbps=4000)
    timing = simulate_timing(FedBuff(1), 10**10 + 3, fleet, train_config=ONE_STEP, num_rounds=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (timing.seconds, timing.bytes_up, peak < 10**6) == (pytest.approx(10 + 1 + 20), 10**10 + 3, True)


@pytest.mark.parametrize(
    ("strategy", "options", "error", "words"),
    [
        (FedAvg(), {}, SettingError, r"FedOpt\(\) is FedAvg"),
        (FedADM(100), {}, SettingError, "needs a real simulation"),
        (FedBuff(), {"train_config": {}}, SettingError, "local-steps"),
        (FedBuff(), {"num_rounds": None}, SettingError, "no end"),
        (FedBuff(), {"message_seconds": -1}, SettingError, "message_seconds"),
        (FedBuff(min_available_nodes=3), {}, RunError, "stuck at version 0"),
        (FedBuff(), {"timeout": 0.5}, RunError, "without a version"),
    ],
)
def test_what_cannot_work_is_refused(strategy, options, error, words):
    with pytest.raises(error, match=words):
        simulate_timing(strategy, 100, Fleet.scripted([1, 1]), **{"train_config": ONE_STEP, "num_rounds": 1} | options)


def test_the_command_gives_each_strategy_the_first_ones_time(capsys):
    options = "--model-mb 2 --fleet equal --clients 8 --local-steps 10 --batch-size 32 --rounds 5"
    assert main(["timing", "--strategy", "fedavg", "--strategy", "fedasync", *options.split()]) == 0
    heading, *lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if "fed" in line]
    assert heading == "In 5 s of simulated time, on 8 devices:"
    assert [row[:3] for row in rows] == [["fedavg", "5", "40"], ["fedasync", "40", "40"]]
    assert rows[0][-2:] == ["160", "MB"]


def test_the_servers_queue_counts_towards_no_timeout_and_its_work_ends_with_the_run():
    fleet, costs = Fleet.scripted([1] * 20), {"train_config": ONE_STEP, "message_seconds": 1}
    assert simulate_timing(FedOpt(), 1, fleet, num_rounds=1, timeout=5, **costs).lost == 0
    cut_short = simulate_timing(FedOpt(), 1, fleet, max_seconds=50, aggregation_seconds=20, **costs)
    assert (cut_short.versions, cut_short.seconds, cut_short.server_seconds) == (0, 50, 50)
