"""A study's table, and what goes into it."""

import json
import math
import statistics
from pathlib import Path

import pytest
from scipy import stats

from fedext import compare, load_run
from fedext.cli import main
from fedext.core.errors import RunError, SettingError
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.conditions import conditions
from fedext.experiment.setup.data_trial import DataTrial
from fedext.report import answer, table
from fedext.report import study as studies
from fedext.runs.titles import titles
from fedext.runs.verdict import verdict
from fedext.strategies import FedAsync
from fedext.tasks import datasets
from tests.report.runs import Page, ranked, read_csv, repeats

STUDY = """\
strategy = ["fedavg", "fedbuff", "central"]
model = "linear"
clients = 4
local-steps = [4, 2]
evaluations = 10
seed = [0, 1, 2]
tuning-seed = 9

[conditions."R&D silos"]
fleet = "silos"
local-epochs = 0.1
max-seconds = 3
target = [0.5, 0.7]

[conditions.phones]
partition = ["iid", "shards:2"]
local-steps = 3
max-seconds = 30
target = "none"
parameters.fedbuff = { buffer_size = 2 }
"""


def two(folder, fast, slow, **options):
    return ranked([*repeats(folder, "fedbuff", fast, **options), *repeats(folder, "fedasync", slow, **options)])


def test_a_lead_is_the_paired_interval_of_the_log_times_although_the_ranges_overlap(tmp_path):
    fast, slow = [1, 2, 3, 1.5], [1.3, 2.4, 3.9, 2.1]
    ranking = two(tmp_path, fast, slow)
    winner, close, lead = verdict(ranking)
    interval = stats.ttest_rel([math.log(t) for t in slow], [math.log(t) for t in fast]).confidence_interval()
    assert (winner.name, close) == ("fedbuff", [])
    assert (lead.low, lead.high) == pytest.approx([math.exp(end) for end in interval])
    assert lead.size == pytest.approx(statistics.geometric_mean(slow) / statistics.geometric_mean(fast))
    assert answer.headline(ranking).startswith("FedBuff reached")


@pytest.mark.parametrize(
    ("fast", "slow", "opening"),
    [
        ([1, 2, 3], [1.1, 2.6, 2.9], "No clear winner."),
        ([1, 1.1], [3, 3.1], "No clear winner."),
        ([1, 1, 1], [3, 3, 3], "No clear winner."),  # the seeds changed nothing
        ([1, 1.1, 1.2, 1, 9], [3, 3.1, 3.2, 3, 3], "No clear winner."),  # it missed once
        ([1], [3], "With this seed,"),
    ],
)
def test_no_winner_is_named_where_the_seeds_do_not_support_one(tmp_path, fast, slow, opening):
    ranking = two(tmp_path, fast, slow)
    assert (verdict(ranking).winner, answer.headline(ranking).startswith(opening)) == (None, True)
    assert not any(line["is_winner"] for line in table.numbers(ranking))


def test_a_rival_that_missed_counts_as_just_in_time(tmp_path):
    lead = verdict(two(tmp_path, [1, 1.1, 1.2], [9, 9, 9])).nearest
    assert (lead.size, lead.is_bound) == (pytest.approx(12 / (3 * statistics.geometric_mean([1, 1.1, 1.2]))), True)


def test_a_rival_whose_runs_ended_too_soon_is_said_to_be_unproven_and_gets_no_mark(tmp_path):
    # Against the 12 s that FedAvg had, the ratios are 4, 2 and 1.33: too far apart. Against FedAsync, all are near 1.2.
    speeds = {"fedbuff": [1, 2, 3], "fedasync": [1.2, 2.4, 3.7], "fedavg": [9, 9, 9]}
    ranking = ranked([run for name, own in speeds.items() for run in repeats(tmp_path, name, own)])
    assert answer.caveat(ranking) == "The runs ended too soon to prove FedAvg slower. Raise --max-seconds."
    columns = studies.conditions_of({Path("silos"): ranking})
    assert [line["silos"].mark for line in studies.blocks(columns)[1]] == ["front", "", ""]
    *_, marks, why = studies.notes(columns, studies.IN_PRINT)
    assert marks.endswith("are underlined.")
    assert why.endswith("do not prove the first better than FedAvg in silos.")
    for run in ranking.standings[-1].runs:
        run.stop_reason = "privacy"  # more time would not help
    assert answer.caveat(ranking) == "These seeds do not tell FedBuff from FedAvg."


def test_the_mean_and_the_deviation_stand_beside_the_median_unless_a_run_missed(tmp_path):
    ranking = two(tmp_path, [1, 1, 4], [2, 2, 9])  # 3, 3 and 12 s
    fast, slow = table.numbers(ranking)
    assert (fast["time_to_target_s_mean"], fast["time_to_target_s_sd"]) == pytest.approx((6, math.sqrt(27)))
    assert (slow["time_to_target_s_median"], slow["time_to_target_s_mean"]) == (6, None)
    assert [line[table.MEAN].text for line in table.cells(ranking)] == ["6 ± 5.2 s", "-"]


def test_names_are_written_as_in_papers_unless_two_would_read_alike():
    names = ["scaffold", "fedbuff,buffer_size=2,lr=0.1", "mine:Periodic", "my idea", "compass", "fedcompass"]
    expected = ["SCAFFOLD", "FedBuff, buffer_size=2, lr=0.1", "Periodic", "my idea", "compass", "fedcompass"]
    assert list(titles(names).values()) == expected


def test_one_file_and_one_command_give_the_table_and_the_figure(no_page, capsys):
    Path("e.toml").write_text(STUDY)
    assert main(["compare", "e.toml", "--out", "o"]) == 0
    shown, runs, page = capsys.readouterr().out, read_csv(Path("o/summary.csv")), Page(Path("o/report.html"))
    conditions = [("R&D silos", ""), ("phones", "iid"), ("phones", "shards:2")]
    assert [(run["condition"], run["partition"]) for run in runs] == [one for one in conditions for _ in range(9)]
    assert {(line["condition"], line["partition"]) for line in read_csv(Path("o/curves.csv"))} == set(conditions)
    finals = [float(run["final_accuracy"]) for run in runs[-9:] if run["strategy"] == "fedbuff"]
    mean = f"{100 * statistics.fmean(finals):.1f} ± {statistics.stdev(finals):.1%}"
    latex = Path("o/report-table.tex").read_text()
    for text in (shown.rpartition("Method")[2], page.words, latex.replace(r"\%", "%").replace(r"$\pm$", "±")):
        for words in (f"{statistics.median(finals):.1%}", mean, "FedBuff", "Centralised", "time to 70.0%"):
            assert words in text
    assert (r"R\&D" in latex, page.figures) == (True, ["conditions"])
    assert "bands run from the worst run to the best" in page.words
    assert Path("o/report-figures/conditions.pdf").exists()
    assert not Path("o/R_D_silos/tuning.csv").exists()  # a condition's own length of a task replaces the list

    before = {name: Path("o", name).read_bytes() for name in ("summary.csv", "report-table.tex")}
    Path("o/curves.csv").write_text("mine")
    assert main(["report", "o"]) == 0
    assert {name: Path("o", name).read_bytes() for name in before} == before
    assert (Path("o/curves.csv").read_text(), "Not updated" in capsys.readouterr().out) == ("mine", True)


@pytest.mark.usefixtures("no_pages")
class TestWithoutPages:
    def test_several_targets_come_from_one_run(self, small):
        (line,) = compare(**small | {"target": [0.3, 0.999, 0.7], "out": "o"}).table
        scores = [row for row in read_csv(Path("o/curves.csv")) if row["metric"] == "accuracy"]
        first = {level: next(float(s["seconds"]) for s in scores if float(s["value"]) >= level) for level in (0.3, 0.7)}
        assert (line["time_to_0.3_s"], line["time_to_0.999_s"], line["time_to_target_s"]) == (
            first[0.3],
            None,
            first[0.7],
        )
        with pytest.raises(SettingError, match="Give the hardest one last"):
            compare(**small | {"target": [0.8, 0.7], "stop_at_target": True})

    def test_a_resumed_study_tells_of_the_runs_that_its_report_leaves_out(self, small, capsys):
        options = small | {"out": "o", "quiet": False}
        compare(**options, seed=[0, 1])
        compare(**options, seed=[0, 1], resume=True)
        assert "leaves out" not in capsys.readouterr().out
        compare(**options, seed=2, resume=True)
        last = capsys.readouterr().out.splitlines()[-1]
        assert last.startswith("This report leaves out 2 other runs in o, such as fedbuff-seed")
        assert main(last.partition(": fedext ")[2].split()) == 0
        assert sorted(line["seed"] for line in read_csv(Path("o/summary.csv"))) == ["0", "1", "2"]

    def test_the_default_time_is_the_same_for_any_seeds(self, small):
        del small["max_seconds"]
        small |= {"fleet": "phones", "local_steps": 1}
        lengths = [{line["seconds"] for line in compare(**small, seed=seeds).table} for seeds in ([0, 1, 2], [2])]
        assert lengths[0] == lengths[1] == {next(iter(lengths[0]))}

    def test_a_study_that_began_with_a_time_for_each_seed_goes_on_so(self, small):
        del small["max_seconds"]
        small |= {"fleet": "phones", "local_steps": 1}
        spec = Spec(model="linear", clients=4, partition="iid", local_steps=1, strategies=("fedbuff",))
        own = [DataTrial(spec, datasets.digits(None), seed).max_seconds for seed in (1, 2)]
        compare(**small, seed=1, max_seconds=own[0], out="o")
        assert [line["seconds"] for line in compare(**small, seed=[1, 2], out="o", resume=True).table] == own
        assert not Path("o/superseded").exists()

    def test_an_ablation_reports_every_value_each_with_its_own_tuning(self, small):
        options = {"parameters": {"fedbuff": {"buffer_size": [1, 3]}}, "lr": [0.5, 1e-5], "ablate": "buffer-size"}
        study = compare(**small | options | {"strategy": ["fedavg", "fedbuff"]})
        assert [(line["strategy"], line["chosen"]) for line in study.table] == [
            (name, "lr = 0.5") for name in ("fedavg", "fedbuff,buffer_size=1", "fedbuff,buffer_size=3")
        ]
        assert [line["updates"] / line["versions"] for line in study.table] == [4, 1, 3]
        with pytest.raises(SettingError, match="--ablate alpha needs a list"):
            compare(**small, ablate="alpha")

    def test_an_ablation_takes_an_apps_key_as_the_app_spells_it(self):
        table = {"fedbuff": {"app_config": {"learning-rate": [0.1, 0.2]}}}
        spec = Spec(strategies=("fedbuff",), parameters=table, ablations=("app-config.learning-rate",))
        (unfolded,) = conditions(spec).values()
        assert [(title, unfolded.parameters[name]) for name, title in titles(unfolded.strategies).items()] == [
            (
                f"FedBuff, app_config.learning-rate={rate}",
                {"strategy": "fedbuff", "app_config": {"learning-rate": rate}},
            )
            for rate in (0.1, 0.2)
        ]

    def test_centralised_training_takes_a_rounds_steps_on_all_the_data_and_is_not_ranked(self, small):
        options = {"strategy": ["central", "fedbuff"], "fleet": "equal", "partition": "shards:1", "out": "o"}
        study = compare(**small | options | {"max_seconds": 10})
        arrivals = {
            name: [event for event in load_run(f"o/{name}-seed0").events if event["kind"] == "arrival"]
            for name in ("central", "fedbuff")
        }
        assert {(event["steps"], event["examples"]) for event in arrivals["central"]} == {(4 * 4, 1438)}
        assert len(arrivals["fedbuff"]) == 4 * len(arrivals["central"])
        assert [line["method"] for line in study.methods] == ["FedBuff", "Centralised"]
        assert "Centralised" not in str(study)

    def test_a_node_alone_learns_its_own_classes_and_no_others(self, small):
        options = small | {"strategy": "alone", "partition": "shards:1", "clients": 10, "target": "none"}
        assert compare(**options, metric="personal-accuracy").table[0]["final_metric"] > 0.8
        assert 0.09 < compare(**options).table[0]["final_metric"] < 0.25

    def test_a_file_may_still_use_a_new_name_as_its_own(self, small):
        parameters = {"alone": {"strategy": "fedasync"}, "median": {"strategy": "fedavg"}}
        compare(**small | {"strategy": ["alone", "median"], "parameters": parameters, "out": "o"})
        runs = [json.loads(Path(f"o/{name}-seed0/run.json").read_text()) for name in parameters]
        assert [run["settings"]["strategy"] for run in runs] == ["FedAsync", "FedAvg"]

    @pytest.mark.parametrize("tuning", [{}, {"tune": 3}, {"local_steps": [3, 4]}], ids=["untuned", "search", "lists"])
    def test_a_method_that_ends_in_nan_loses_and_the_study_goes_on(self, small, tuning, capsys):
        # Any update times this rate leaves a model on which training overflows.
        wild = {"strategy": "fedbuff", "server_lr": 1e300}
        options = small | tuning | {"strategy": ["wild", "fedbuff"], "parameters": {"wild": wild}, "target": "none"}
        options["max_seconds"] = 10  # enough for the failures in a row that end a run
        study = compare(**options | {"quiet": False}, out="o")
        assert {line["strategy"]: line["final_accuracy"] is None for line in study.table} == {
            "wild": True,
            "fedbuff": False,
        }
        assert "FedBuff ended with the highest accuracy" in capsys.readouterr().out
        log = Path("o/wild-seed0/events.jsonl")
        written = log.stat().st_mtime_ns
        assert (compare(**options, out="o", resume=True).table, log.stat().st_mtime_ns) == (study.table, written)
        with pytest.raises(RunError, match="NaN or infinity"):
            compare(**options | {"strategy": "wild"})

    def test_a_comparison_in_which_all_diverge_names_no_winner(self, small, capsys):
        wild = {name: {"strategy": "fedbuff", "server_lr": 1e300} for name in ("one", "other")}
        options = {"strategy": list(wild), "parameters": wild, "target": "none", "max_seconds": 10, "quiet": False}
        assert [line["final_accuracy"] for line in compare(**small | options).table] == [None, None]
        assert "No strategy ended with a finite accuracy." in capsys.readouterr().out

    def test_an_error_that_only_speaks_of_nan_is_no_divergence(self, small):
        class Complaining(FedAsync):
            def on_update(self, run, update):
                raise RunError("Column 3 holds NaN or infinity.")

        with pytest.raises(RunError, match="Column 3"):
            compare(**small | {"strategy": [Complaining(), "fedbuff"]})

    def test_a_share_of_the_nodes_is_faulty(self, small):
        options = {"strategy": ["fedbuff", "median"], "fleet": "equal", "clients": 6, "faulty": [0, 0.17]}
        study = compare(**small | options | {"max_seconds": 20})
        learned = {(line["faulty"], line["strategy"]): line["final_accuracy"] > 0.7 for line in study.table}
        assert learned == {(0, "fedbuff"): True, (0, "median"): True, (0.17, "fedbuff"): False, (0.17, "median"): True}

    def test_the_report_gives_the_epsilon_spent(self, small, capsys):
        options = {"strategy": "fedavg", "privacy": "epsilon=3, clip-norm=1, participations=2", "quiet": False}
        (line,) = compare(**small | options | {"max_seconds": 100}).table
        assert (line["epsilon"], line["versions"], line["stop_reason"]) == (3, 2, "privacy")
        assert "at a delta of 1e-05" in capsys.readouterr().out

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ("conditions = 3", "must hold a table for each"),
            ("[conditions.a]\nflete = 'x'", "condition a: flete is no setting. Did you mean fleet?"),
            ("[conditions.a]\napp = '.'", "the same for a whole study"),
            ("[conditions.a]\n[conditions.A]", "would share the folder"),
            ("privacy = 'epsilon=1'", "must be like epsilon=4,clip-norm=1,participations=4"),
            ("faulty = 0.01", "of 10 clients is none"),
        ],
    )
    def test_a_mistake_in_a_file_is_named(self, text, words):
        Path("e.toml").write_text(text)
        with pytest.raises(SettingError, match=words):
            compare("e.toml")
