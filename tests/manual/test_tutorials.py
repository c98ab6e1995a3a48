"""The tutorials, block by block, as a reader would follow them."""

import re

import pytest

from docs.follow import TUTORIALS, follow, pictures
from fedext.store.folder import read_events
from tests.processes import quiet_port
from tests.report.runs import read_csv

pytestmark = pytest.mark.slow


def take(name, folder):
    """Each output must end as the page shows, but for its figures, which can differ on another processor."""

    def endings(page):
        return [
            re.sub(r"[\d.]+(e-\d+)?", "0", text) for text in re.findall(r"^```text\n.*?(\S+)\n```", page, re.S | re.M)
        ]

    page = (TUTORIALS / name).read_text().replace("9092", str(quiet_port()))
    assert endings(follow(page, folder)) == endings(page) != []
    assert [figure for figure in pictures(page).values() if not (folder / figure).exists()] == []


def median_times(folder):
    return {row["strategy"]: float(row["time_to_target_s_median"]) for row in read_csv(folder / "report-table.csv")}


def test_an_app_is_compared_changed_and_run_for_real(tmp_path):
    take("flower-app.md", tmp_path)
    # The slow site's 374 examples are 12 batches of 5 s, and a task has 2 s of overhead.
    rounds = [one["time"] for one in read_events(tmp_path / "compared/fedavg-seed0") if one["kind"] == "aggregate"]
    assert rounds == pytest.approx([62 * number for number in range(1, 11)])
    times = median_times(tmp_path / "compared")
    assert times["fedbuff"] < times["fedavg"] / 2
    (real,) = read_csv(tmp_path / "real/summary.csv")
    assert (real["versions"], real["failures"]) == ("200", "0")
    assert float(real["final_accuracy"]) > 0.8


def test_a_study_ends_in_a_papers_table(tmp_path):
    take("paper.md", tmp_path)
    assert len(read_csv(tmp_path / "study/summary.csv")) == 2 * 4 * 5
    assert len(read_csv(tmp_path / "study/Mixed_data/tuning.csv")) == 4 * 8
    times = median_times(tmp_path / "study/Mixed_data")
    assert max(times, key=times.get) == "fedavg"
    for name in re.findall(r"`([\w/-]+\.\w+)`", (TUTORIALS / "paper.md").read_text().partition("| File in")[2]):
        assert (tmp_path / "study" / name).exists()


def test_three_sites_train_on_their_own_rows_and_the_model_answers(tmp_path):
    take("devices.md", tmp_path)
    (real,) = read_csv(tmp_path / "real/summary.csv")
    assert (real["versions"], real["failures"]) == ("60", "0")
    assert float(real["final_accuracy"]) > 0.8, "guessing gives 0.63"
    rows = [len(read_csv(tmp_path / f"{site}.csv")) for site in ("east", "north", "west")]
    reported = {event["examples"] for event in read_events(tmp_path / "real") if event["kind"] == "arrival"}
    assert reported == {count - count // 5 for count in rows}
    right = [row["prediction"] == row["diagnosis"] for row in read_csv(tmp_path / "answers.csv")]
    assert len(right) == rows[-1]
    assert sum(right) > 0.85 * len(right), "guessing gives 0.63"
    assert len(read_csv(tmp_path / "planned/summary.csv")) == 2
