import math

import pytest
from flwr.serverapp.strategy import FedAvg

from fedext import Target
from fedext.core.errors import SettingError
from fedext.core.target import lower_is_better
from fedext.report import answer, table
from fedext.strategies import FedBuff
from tests.report.runs import make_run, pair, ranked, repeats


def texts(ranking, *headings):
    return [[line[heading].text for heading in headings or line] for line in table.cells(ranking)]


def test_the_table_and_the_headline(tmp_path):
    ranking = ranked(pair(tmp_path))
    # Up to the third version, FedBuff has sent 2 + 2 models and got 3 back, and FedAvg 6 and 6.
    # Each of FedBuff's versions holds one of the two devices.
    assert texts(ranking) == [
        ["FedBuff", "3 s", "4.00x", "1.5", "3", f"{7 * 8} B", "50%"],
        ["FedAvg", "12 s", "1.00x", "30.0%", "6", f"{12 * 8} B", "100%"],
    ]
    assert answer.headline(ranking) == (
        "With this seed, FedBuff reached 30.0% accuracy first, after 3 s of simulated time: "
        "4.0 times as fast as FedAvg."
    )
    assert "may be luck" in answer.caveat(ranking)


def test_a_missed_target_gives_only_a_bound_on_the_speed_up(tmp_path):
    runs = pair(tmp_path, level=0.6)
    assert texts(ranked(runs), "Time to target", "Speed-up over FedAvg") == [["5 s", "> 2.40x"], ["missed", "-"]]
    assert ranked(runs).rows[1].speedup is None
    assert [line["speedup_over_fedavg"] for line in table.numbers(ranked(runs))] == [None, None]
    assert answer.headline(ranked(runs)).endswith("and FedAvg missed it.")


def test_if_all_miss_the_nearest_is_named_and_the_totals_shown(tmp_path):
    runs = pair(tmp_path, level=2)
    assert answer.headline(ranked(runs)) == "The target of 2 accuracy was missed."
    assert answer.caveat(ranked(runs)).startswith("FedBuff ended nearest, at 1.5.")
    # FedAvg: three rounds, and a fourth sent. FedBuff: 12 + 3 updates, and 2 tasks out.
    assert texts(ranked(runs), "Updates", "Bytes moved") == [["15", f"{(17 + 15) * 8} B"], ["6", f"{(8 + 6) * 8} B"]]
    assert answer.advisable(ranked(runs)) is None


@pytest.mark.parametrize(
    ("others", "caveat"),
    [
        # The ratios are 4, 4 and 3.5. Their logarithms have the mean 1.3418, and 4.303 standard errors are 0.1915.
        ([4, 2, 3.5], "It beats every other strategy seed by seed, and FedAvg by 3.83x (95%: 3.16 to 4.63)."),
        ([0.75, 4, 3.5], "These seeds do not tell quick from FedAvg."),
    ],
)
def test_seeds_give_a_median_and_a_range_and_may_not_settle_the_order(tmp_path, others, caveat):
    ranking = ranked(repeats(tmp_path, "fedavg", others) + repeats(tmp_path, "quick", [1, 0.5, 1]))
    assert table.cells(ranking)[0]["Time to target"][:2] == ("3 s", ("1.5", "3 s"))
    assert answer.headline(ranking).endswith("3 s of simulated time: 3.5 times as fast as FedAvg (median of the runs).")
    assert answer.caveat(ranking) == caveat


def test_a_miss_counts_against_the_median_and_is_owned_up_to(tmp_path):
    # At 5 s for a version, the 12 s are too few. Without its misses, "lucky" would win.
    ranking = ranked(repeats(tmp_path, "lucky", [0.5, 5, 5]) + repeats(tmp_path, "steady", [2, 3, 5]))
    assert [line["Time to target"][:2] for line in table.cells(ranking)] == [
        ("9 s", ("6 s", "missed")),
        ("missed", ("1.5 s", "missed")),
    ]
    assert texts(ranking, "Strategy", "Reached") == [["steady", "2 of 3"], ["lucky", "1 of 3"]]
    assert answer.caveat(ranking) == (
        "steady missed the target in 1 of 3 runs. The runs ended too soon to prove lucky slower. Raise --max-seconds."
    )
    line = table.numbers(ranking)[0]
    assert [line[f"time_to_target_s_{part}"] for part in ("median", "min", "max")] == [9, 6, None]


@pytest.mark.parametrize(
    ("metric", "headline"),
    [
        ("f1", "With this seed, FedBuff ended with the highest f1, 15, against 3 for FedAvg."),
        ("perplexity", "With this seed, FedAvg ended with the lowest perplexity, 3."),
    ],
)
def test_without_a_target_the_final_metric_ranks(tmp_path, metric, headline):
    runs = pair(tmp_path, None, labelled={"metric": metric}, score=lambda version: {metric: version})
    assert answer.headline(ranked(runs)) == headline


def test_a_diverged_run_comes_last(tmp_path):
    runs = pair(tmp_path, None, labelled={"metric": "loss"}, score=lambda v: {"loss": 9 - v if v < 5 else math.nan})
    assert texts(ranked(runs), "Strategy", "Final loss") == [["FedAvg", "6"], ["FedBuff", "diverged"]]


def test_fedavg_is_known_under_an_alias(tmp_path):
    runs = [make_run(tmp_path / "a", FedAvg(fraction_evaluate=0), "plain"), make_run(tmp_path / "b", FedBuff(1), "new")]
    assert answer.headline(ranked(runs)).endswith("4.0 times as fast as FedAvg.")


def test_other_settings_are_no_repeats(tmp_path):
    runs = [make_run(tmp_path / f"k{size}", FedBuff(size), "fedbuff") for size in (1, 3)]
    assert answer.headline(ranked(runs)).startswith(
        "With this seed, FedBuff (k1) reached 30.0% accuracy first, after 3 s"
    )


@pytest.mark.parametrize("difference", [{"level": 0.1}, {"speeds": (2, 2)}, {"labelled": {"task": {"dataset": "x"}}}])
def test_runs_on_other_tasks_are_neither_ranked_nor_averaged(tmp_path, difference):
    runs = [make_run(tmp_path / "a", FedBuff(), "fedavg"), make_run(tmp_path / "b", FedBuff(), "fedavg", **difference)]
    assert "differ in task, fleet or target" in answer.headline(ranked(runs))
    assert texts(ranked(runs), "Strategy") == [["FedAvg (a)"], ["FedAvg (b)"]]


def test_runs_with_other_seeds_or_unmeasured_or_unfinished_are_not_ranked(tmp_path):
    baseline, other = runs = pair(tmp_path)
    other.settings["seed"] = 1
    assert "different seeds" in answer.headline(ranked(runs))
    assert "Speed-up over FedAvg" not in table.cells(ranked(runs))[0]
    other.settings["seed"] = baseline.seed
    other.scores.clear()
    assert answer.headline(ranked(runs)) == "FedBuff did not measure accuracy, so the runs are not ranked."
    other.stop_reason = "interrupted"
    assert "Not every run has finished" in answer.headline(ranked(runs))
    assert texts(ranked(runs), "Time to target", "State")[1] == ["not yet", "interrupted"]


def test_seeds_that_change_nothing_and_a_target_met_at_once_are_no_evidence(tmp_path):
    copies = ranked(repeats(tmp_path / "a", "fedavg", [3, 3]) + repeats(tmp_path / "a", "quick", [1, 1]))
    assert answer.caveat(copies) == "The seeds changed nothing, so these are copies of one run."
    assert "too easy to rank by" in answer.caveat(ranked(pair(tmp_path / "b", level=0.1)))


@pytest.mark.parametrize(("seconds", "every", "is_in_doubt"), [(1, 2, True), (1.25, 2, False), (1.25, 0, True)])
def test_a_lead_that_falls_between_two_evaluations_is_in_doubt(tmp_path, seconds, every, is_in_doubt):
    # "often" is seen to meet the target with its third version, at 3.6 s. Scored at every second version, "seldom" is
    # seen to with its fourth, and might have with its third: at 3 s, or at 3.75 s. Scored only at the end, at any time.
    runs = repeats(tmp_path, "often", [1.2]) + repeats(tmp_path, "seldom", [seconds], evaluate_every=every)
    assert answer.headline(ranked(runs)).startswith("With this seed, often reached 30.0% accuracy first, after 3.6 s")
    doubt = "seldom may have met the target sooner than often, between two evaluations. Raise --evaluations"
    assert (doubt in answer.caveat(ranked(runs))) == is_in_doubt


@pytest.mark.parametrize(
    ("rival", "advised"),
    [([1], "fedbuff"), ([1.1], "fedasync"), ([0.9, 1.5, 1.4], "fedbuff"), ([2, 2.4, 2.9], "fedasync")],
    ids=["a tie", "one seed", "seeds that do not tell", "seeds that do"],
)
def test_fedbuff_is_advised_unless_the_runs_tell_another_from_it(tmp_path, rival, advised):
    first = repeats(tmp_path, "fedasync", [1, 1.2, 1.4][: len(rival)])
    for run in first:
        run.settings["strategy"] = "FedAsync"
    ranking = ranked(first + repeats(tmp_path, "fedbuff", rival))
    assert (ranking.standings[0].name, answer.advisable(ranking).label.strategy) == ("fedasync", advised)


def test_a_single_run_is_told_by_how_it_ended(tmp_path):
    run = make_run(tmp_path, FedBuff(1), "fedbuff", level=None, speeds=[5])  # versions at 5 and 10 s
    assert answer.headline(ranked([run])) == "FedBuff ended with 20.0% accuracy, after 2 versions in 12 s."
    run.stop_reason = "interrupted"
    assert answer.headline(ranked([run])).startswith("FedBuff has not finished. It has 20.0% accuracy so far")
    run.stop_reason, run.scores = "max_seconds", {}
    assert answer.headline(ranked([run])) == "FedBuff ended with no metric, after 2 versions in 12 s."


def test_nodes_that_failed_every_task_are_named(tmp_path):
    run = make_run(tmp_path, FedBuff(1), "fedbuff", speeds=[1, 99, 99])
    run.names[1], run.failing = "east", {1: "no file", 2: "no file"}
    assert answer.caveat(ranked([run])) == "Every task failed on 2 of 3 nodes (node 2 and east): no file."


@pytest.mark.parametrize(
    ("names", "is_lower"),
    [
        ("loss val_loss logloss testLoss brier brier_score cross_entropy CrossEntropy ece valMSE rmse wer", True),
        ("dice_loss IoULoss top1_error f1-error accuracy_loss negative_log_likelihood false_positive_rate", True),
        ("accuracy personal-accuracy acc1 top5acc macro_f1 roc_auc precision recall r2 dice mIoU mAP@50 bleu4", False),
        ("score entropy cancer_rate power piece lossless gloss access heatmap f10 r20 accent", None),
        ("loss_accuracy error_free_rate accuracy_drop accuracy_std neg_log_loss mse_r2", None),
    ],
)
def test_a_name_tells_its_direction_or_nothing(names, is_lower):
    assert {name: lower_is_better(name) for name in names.split()} == dict.fromkeys(names.split(), is_lower)


def test_a_target_takes_a_stated_direction_and_asks_for_an_unknown_one():
    assert Target.best_of("brier", [1, 2]) == Target("brier", at_most=1)
    assert Target.best_of("score", [1, 2], "lower") == Target("score", at_most=1)
    assert Target.best_of("loss", [1, 2], "higher") == Target("loss", at_least=2)
    with pytest.raises(SettingError, match="Add --better lower or --better higher"):
        Target.best_of("score", [1, 2])
    with pytest.raises(SettingError, match="lower or higher, not 'less'"):
        Target.best_of("score", [1, 2], "less")


@pytest.mark.parametrize(
    ("better", "headline"),
    [
        ("lower", "FedAvg ended with the lowest score, 3."),
        ("higher", "FedBuff ended with the highest score, 15, against 3 for FedAvg."),
        (None, "Add --better lower or --better higher."),
    ],
)
def test_the_label_gives_the_direction(tmp_path, better, headline):
    runs = pair(tmp_path, None, labelled={"metric": "score", "better": better}, score=lambda v: {"score": v})
    assert answer.headline(ranked(runs)).endswith(headline)
    assert ('"better"' in (tmp_path / "a" / "label.json").read_text()) == bool(better)


def test_the_target_gives_the_direction_in_which_a_run_diverges(tmp_path):
    goal = {"target": Target("score", at_most=-1)}
    runs = pair(tmp_path, labelled=goal, score=lambda v: {"score": 9 - v if v < 5 else math.nan})
    assert [standing.finals("score") for standing in ranked(runs).standings] == [[6], [math.inf]]
