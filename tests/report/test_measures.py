import math

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet, Target
from fedext.fleet import Availability
from fedext.report.charts import devices, inside, progress
from fedext.report.charts.inside import Timelines, busy_share
from fedext.runs.history import Activity
from fedext.runs.nodes import Speeds, by_speed, slow_half_share
from fedext.runs.reading import read_history
from fedext.strategies import FedBuff, FedCompass
from tests.helpers import client, descending, play
from tests.report.runs import make_run, pair, repeats


def test_the_timeline_tells_work_from_waste_and_absence(tmp_path):
    fleet = Fleet.scripted([2]).replace(availability=Availability([(0, 3), (5, 99)]))
    play(FedBuff(), fleet, max_seconds=8, out=tmp_path)
    run = read_history(tmp_path)
    assert run.spans[0] == [
        (0, 2, Activity.WORKING),
        (2, 3, Activity.WASTED),
        (3, 5, Activity.OFFLINE),
        (5, 7, Activity.WORKING),
        (7, 8, Activity.WORKING),
    ]
    assert busy_share(run) == 5 / 6


def test_a_band_is_the_median_and_range_of_step_curves(tmp_path):
    found = progress.band(repeats(tmp_path, "x", [2, 3, 12]), "accuracy", "seconds")
    assert found.x.tolist() == [0, 2, 3, 4, 6, 8, 9, 10, 12]
    for values, seconds_per_version in ((found.high, 2), (found.median, 3), (found.low, 12)):
        assert values.tolist() == pytest.approx(found.x // seconds_per_version / 10)


def test_a_long_curve_is_thinned_but_keeps_its_ends(tmp_path):
    run = make_run(tmp_path, FedBuff(1), "x", speeds=[1], max_seconds=1000)
    found = progress.band([run], "accuracy", "updates")
    assert (found.x[0], found.x[-1]) == (0, 1000)
    assert len(found.x) <= 400
    assert found.median.tolist() == pytest.approx(found.x / 10)


def test_a_diverged_seed_does_not_blank_the_median(tmp_path):
    scores = (lambda v: {"loss": 1.0}, lambda v: {"loss": 2.0}, lambda v: {"loss": math.nan})
    runs = [make_run(tmp_path / str(n), FedBuff(1), "x", None, score=score) for n, score in enumerate(scores)]
    found = progress.band(runs, "loss", "seconds")
    assert (set(found.low), set(found.median), np.isnan(found.high).all()) == ({1}, {2}, True)


def test_a_slow_devices_part_in_the_model(tmp_path):
    fedavg, fedbuff = runs = pair(tmp_path)
    speeds = Speeds(runs)
    assert devices.shares_by_speed([fedavg], speeds) == [(1, [1]), (4, [1])]
    # 12 and 3 updates, where an equal share would be 7.5.
    assert devices.shares_by_speed([fedbuff], speeds) == [(1, [12 / 7.5]), (4, [3 / 7.5])]
    assert [slow_half_share(run, speeds) for run in runs] == [0.5, 3 / 15]
    assert [run.participation for run in runs] == [1, (12 / 15 + 3 / 15) / 2]


def test_equal_devices_are_one_group_and_their_slower_half_gives_half(tmp_path):
    run = make_run(tmp_path, FedAvg(fraction_evaluate=0), "fedavg", speeds=[0.1] * 5)
    assert devices.shares_by_speed([run], Speeds([run])) == [(0.1, [1] * 5)]
    assert slow_half_share(run, Speeds([run])) == 0.5


def test_a_device_that_one_strategy_never_hears_is_known_from_another(tmp_path):
    patient = make_run(tmp_path / "a", FedBuff(1), "patient")
    hasty = make_run(tmp_path / "b", FedBuff(1), "hasty", max_seconds=3)
    assert devices.shares_by_speed([hasty], Speeds([hasty, patient])) == [(1, [2]), (4, [0])]


def test_speed_and_state_where_tasks_are_cut_to_fit(tmp_path):
    fleet = Fleet.scripted([0.1, 1])
    app = client(lambda call: call.reply(local_steps=call.config["local-steps"]))
    run = make_run(tmp_path, FedCompass(1, 20), "x", speeds=fleet, app=app, config={"local-steps": 10}, max_seconds=60)
    assert Speeds([run]).of(run) == pytest.approx({0: 1, 1: 10})
    found = {quantity.key: quantity for quantity in inside.quantities(run)}
    assert {key: one.is_by_device for key, one in found.items()} == {"steps": True, "group_size": False}
    # Both fill the 2 s that the fast device needs for the most steps.
    assert {(note.node, note.value) for note in found["steps"].notes if note.time > 30} == {(0, 20), (1, 2)}
    assert found["group_size"].notes[-1].value == 2


def test_many_devices_fall_into_ten_groups_of_equal_size():
    bins = by_speed((float(seconds), -seconds) for seconds in reversed(range(10_000)))
    assert [(own.seconds, len(own.values), own.values[0]) for own in bins] == [
        (first + 499.5, 1000, -first) for first in range(0, 10_000, 1000)
    ]


def test_a_timeline_keeps_to_what_can_be_seen(tmp_path):
    fleet = Fleet.scripted([0.125 * (59 - node) for node in range(59)])
    play(FedBuff(10), fleet, descending([0] * 59), max_seconds=8, out=tmp_path)
    run = read_history(tmp_path)
    timelines = Timelines([run], Speeds([run]).of(run))
    assert timelines.nodes == list(range(58, -1, -2))
    assert timelines.seconds == 60 * 0.125


def test_without_a_model_of_its_own_a_nodes_personal_score_is_the_shared_models(tmp_path):
    app = client(evaluate=lambda call: {"accuracy": float(call.w[0]) / 10 + call.node / 5})
    goal = {"target": Target("personal-accuracy", at_least=0.25)}
    run = make_run(tmp_path, FedAvg(), "fedavg", labelled=goal, app=app, max_seconds=None, num_rounds=3)
    # The nodes' mean is 0.1 above the server's, so the second version of 4 s each is the first to pass.
    assert (run.time_to_target, run.final(run.metric)) == (8, pytest.approx(0.4))
    assert devices.scores_by_speed([run], Speeds([run]), "accuracy") == [(1, [0.3]), (4, [0.5])]
