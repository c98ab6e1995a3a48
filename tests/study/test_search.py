"""`--tune`. Most of this runs on an app whose best setting is known."""

import shlex
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from fedext import compare, strategies
from fedext.cli import main
from fedext.core import ranges
from fedext.core.errors import SettingError
from fedext.experiment.options.names import STRATEGIES
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.catalog import Setting, as_python
from fedext.experiment.setup.space import final_round
from fedext.experiment.study import runner, spread
from fedext.strategies import FedAsync
from tests.plugin.test_compare_app import APP, PROJECT
from tests.report.runs import read_csv

pytestmark = pytest.mark.usefixtures("no_pages")


def spaces(**fields):
    (comparison,) = runner.prepare(Spec(tune=8, model="linear", **fields)).values()
    return {name: comparison.first.space(name) for name in fields["strategies"]}


def paths(space):
    return [axis.path for axis in space.axes]


def test_ladders_are_round_numbers_between_their_ends():
    assert ranges.rates(0.05, 0.5) == [0.05, 0.07, 0.1, 0.14, 0.2, 0.3, 0.5]
    assert ranges.counts(1, 25) == [1, 2, 3, 5, 10, 20, 25]


@pytest.mark.parametrize(("runs", "expected"), [(7, (0, 0)), (8, (2, 1)), (16, (2, 2)), (24, (3, 2)), (48, (4, 3))])
def test_at_most_a_quarter_of_the_runs_repeat_the_leaders(runs, expected):
    assert final_round(runs) == expected


def test_every_strategy_can_be_built_at_both_ends_of_each_of_its_ranges():
    (comparison,) = runner.prepare(Spec(tune=8, model="linear", strategies=tuple(STRATEGIES))).values()
    for space in map(comparison.first.space, STRATEGIES):
        assert "lr" in paths(space)
        for point in ((0,) * len(space.axes), tuple(len(axis.values) - 1 for axis in space.axes)):
            comparison.first.strategy(space.candidate(point), 10)


def test_what_the_user_sets_is_not_searched_and_a_list_takes_the_place_of_a_range():
    parameters = {"fedbuff": {"buffer_size": [7, 4], "server_optimizer": {"type": "Adam", "tau": 0.1}}}
    found = spaces(strategies=("fedbuff", "fedavgm", "fedadm"), local_epochs=1, parameters=parameters)
    assert paths(found["fedbuff"]) == ["lr", "server_optimizer.lr", "buffer_size"]
    assert found["fedbuff"].axes[-1].values == [4, 7]
    assert paths(found["fedavgm"]) == ["lr", "server_optimizer.beta"]
    assert paths(spaces(strategies=("fedadm",), lr=0.1)["fedadm"]) == ["phi", "tolerated_drift"]


def test_each_strategy_gets_the_same_runs_and_its_leaders_fresh_seeds(small):
    study = compare(**small | {"strategy": ["fedavgm", "fedbuff"], "seed": [0, 1000], "tune": 8, "out": "o"})
    for name in ("fedavgm", "fedbuff"):
        lines = [line for line in read_csv(Path("o/tuning.csv")) if line["strategy"] == name]
        assert [line["seed"] for line in lines] == ["1001"] * 6 + ["1002"] * 2
        assert len({line["setting"] for line in lines}) == 6
        (best,) = {line["setting"] for line in lines if line["is_best"] == "True"}
        assert best in {line["setting"] for line in lines[6:]}
        assert {(line["chosen"], line["tried"]) for line in study.table if line["strategy"] == name} == {(best, 6)}


def test_a_search_names_the_settings_that_it_never_varied(small, capsys):
    compare(**small | {"tune": 2, "out": "o", "quiet": False})
    # The second run moves the first setting, which is the rate. The length of a task is given.
    assert "The search for fedbuff never varied buffer_size, server_lr. Raise --tune." in capsys.readouterr().err
    assert "fault" not in Path("o/best.toml").read_text()
    compare(**small | {"tune": 2, "strategy": "fedavg", "quiet": False})
    assert "never varied" not in capsys.readouterr().err


def test_a_search_that_is_interrupted_goes_on_to_the_same_result(small, monkeypatch):
    compare(**small, tune=10, out="unbroken")
    measure, calls = spread.measure, count(1)

    def interrupted(*arguments):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(spread, "measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compare(**small, tune=10, out="broken")
    compare(**small, tune=10, out="broken", resume=True)
    assert next(calls) == 10 + 2
    for name in ("tuning.csv", "best.toml", "summary.csv"):
        assert Path("broken", name).read_text() == Path("unbroken", name).read_text()


@pytest.mark.broad
def test_workers_change_nothing_and_get_a_class_that_no_module_holds(small):
    class Local(FedAsync):
        pass

    options = small | {"strategy": ["fedbuff", Local()], "tune": 8}
    assert compare(**options, workers=2, out="a").table == compare(**options, out="b").table
    assert Path("a/tuning.csv").read_text() == Path("b/tuning.csv").read_text()


def test_the_answer_ends_with_a_call_and_a_file_that_give_the_same_run(capsys):
    options = "--model linear --clients 4 --fleet silos --max-seconds 2 --evaluations 10 --target 0.7"
    assert main(["run", "--strategy", "fedavgm", *options.split(), "--tune", "4", "--out", "o"]) == 0
    *_, call, deploy = capsys.readouterr().out.splitlines()
    assert deploy == "To deploy it: fedext deploy local o/best.toml --strategy fedavgm"
    call, clients = call.removeprefix("FedAvgM, as tuned: ").split(", and for its clients ")
    chosen = f"{clients}, server_optimizer.beta = {eval(call, vars(strategies)).server_optimizer.beta}"
    assert sorted(chosen.split(", ")) == sorted(read_csv(Path("o/summary.csv"))[0]["chosen"].split(", "))
    assert main(["run", "o/best.toml", "--out", "again"]) == 0
    assert Path("again/fedavgm-seed0/model.npz").read_bytes() == Path("o/fedavgm-seed0/model.npz").read_bytes()


def test_the_call_is_python_although_a_file_may_write_hyphens():
    parameters = {"server_optimizer": {"type": "adam", "bias-correction": True}}
    call = as_python("fedbuff", Setting(clients=4, concurrency=2, fraction_evaluate=None), parameters)
    assert call == "FedBuff(server_optimizer=Adam(bias_correction=True), concurrency=2)"


def test_no_runs_switch_a_files_search_off(small):
    Path("study.toml").write_text("tune = 8")
    assert compare("study.toml", **small, tune=0, out="o").table[0]["chosen"] is None


def test_a_strategy_of_ones_own_declares_its_ranges(small):
    @dataclass(eq=False)
    class Mine(FedAsync):
        @classmethod
        def tuning_ranges(cls, concurrency):
            return {"alpha": [1e-6, 1e-5, 0.5], "lr": []}

    assert compare(**small | {"strategy": Mine, "tune": 7}).table[0]["chosen"] == "alpha = 0.5"
    Mine.tuning_ranges = classmethod(lambda cls, concurrency: {"alfa": [0.1]})
    with pytest.raises(SettingError, match=r"Mine\.tuning_ranges names alfa, which is none of its parameters"):
        compare(**small | {"strategy": Mine, "tune": 7})


@pytest.fixture
def app(tmp_path, request):
    """A task goes the share of the way to the goal that the app's config says, so 1 is best and above 2 diverges."""
    code = APP.replace('{"share": 0.5}', '{"share": context.run_config["step.share"]}').replace("]), 3,", "]), 30,")
    (tmp_path / "pyproject.toml").write_text(PROJECT.format(name="tunable") + "step.share = 0.2\n")
    (tmp_path / "tunable.py").write_text(code)
    yield ["compare", "--app", ".", "--fleet", "equal", "--clients", "2", "--out", "o"]
    sys.modules.pop("tunable", None)


def test_an_apps_key_is_searched_and_poor_values_are_stopped_early(app, capsys):
    command = [*app, "--strategy", "fedavg", "--tune", "12", "--tune-key", "step.share=0.01:3", "--target", "0.001"]
    assert main([*command, "--max-seconds", "60"]) == 0
    assert read_csv(Path("o/summary.csv"))[0]["chosen"] == "step.share = 1.0"
    stopped = [float(line["given_up_at_s"]) for line in read_csv(Path("o/tuning.csv")) if line["given_up_at_s"]]
    assert stopped
    assert max(stopped) < 30
    assert "by the app's own scores" in capsys.readouterr().out


def test_an_app_is_told_what_to_paste_and_its_target_comes_from_its_own_run(app, capsys):
    strategies = ["--strategy", "fedavg", "--strategy", "fedbuff"]
    assert main([*app, *strategies, "--tune", "4", "--tune-key", "step.share=0.05:0.3"]) == 0
    advice = capsys.readouterr().out.splitlines()[-1]
    assert shlex.split(advice.partition("--run-config ")[2].rstrip(".")) == ["step.share=0.3"]
    before = Path("o/study.json").read_text()
    assert main([*app, *strategies, "--tune", "4", "--tune-key", "step.share=0.05:0.3", "--resume"]) == 0
    assert Path("o/study.json").read_text() == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--tune 4 --tune-key step.shar", "Did you mean step.share?"),
        ("--tune 4 --tune-key step.share=3:1", "Give the range to try"),
        ("--tune-key step.share", "Give --app and --tune too"),
        ("--strategy central", "cannot set the training or take the data"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(app, capsys, options, words):
    assert main([*app, *options.split()]) == 2
    assert (words in capsys.readouterr().err, Path("o").exists()) == (True, False)
