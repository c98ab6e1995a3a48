"""A report replaces and removes only what fedext wrote."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from flwr.serverapp.strategy import FedAvg

from fedext.cli import main, output
from fedext.core.errors import SettingError
from fedext.report import page
from fedext.report.publish import RECORD_FILE, publish, refuse_foreign
from tests.helpers import client
from tests.report.runs import make_run, pair, read_csv

FIRST_RELEASE = Path(__file__).parent / "unrecorded"  # as version 0.1.0 wrote it, with no record of its files


@pytest.fixture(autouse=True)
def _without_drawing(monkeypatch):
    def write_page(ranking, path, figures):
        names = [standing.name for standing in ranking.standings]
        for file in (path, figures / "ranking.png", *(figures / f"timeline-{name}.png" for name in names)):
            file.write_text(" ".join(names))

    monkeypatch.setattr(page, "write_page", write_page)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def report(*arguments):
    return main(["report", *map(str, arguments)])


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("name", ["report.html", "summary.csv", "report-table.csv", "report-table.tex"])
def test_a_users_page_or_table_stops_the_report_until_it_is_renamed(tmp_path, capsys, name, is_edited):
    pair(tmp_path)
    assert not is_edited or report(tmp_path) == 0
    with (tmp_path / name).open("a") as file:
        file.write("mine")
    before = contents(tmp_path)
    with pytest.raises(SettingError, match=name):
        refuse_foreign(tmp_path)
    assert report(tmp_path) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"replace {name} in {tmp_path}, which you made or changed. Rename or remove it first.")
    assert contents(tmp_path) == before
    (tmp_path / name).rename(tmp_path / "mine")
    assert report(tmp_path) == 0


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("report-figures", Path.touch),
        ("summary.csv", Path.mkdir),
        ("summary.csv", lambda path: path.symlink_to("nowhere")),
        (RECORD_FILE, lambda path: path.write_text('{"format": 1, "files": 3}')),
        (RECORD_FILE, lambda path: path.write_text('{"format": 2, "files": {}}')),
    ],
)
def test_anything_else_in_the_way_is_named(tmp_path, capsys, name, make):
    pair(tmp_path)
    make(tmp_path / name)
    before = contents(tmp_path)
    assert report(tmp_path) == 2
    assert name in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_users_figures_stay_whatever_their_names(tmp_path, capsys):
    runs, figures = pair(tmp_path), tmp_path / "report-figures"
    figures.mkdir()
    for name in ("ranking", "timeline-edited"):
        (figures / f"{name}.png").write_text("mine")
    assert report(tmp_path) == 0
    assert f"{figures / 'ranking.png'}. Rename it to get a new one." in capsys.readouterr().out
    (figures / "timeline-fedbuff.png").write_text("mine")
    assert publish(runs[:1], tmp_path)[1] == ["report-figures/ranking.png"]
    assert {path.stem: path.read_text() for path in figures.iterdir()} == {
        **dict.fromkeys(("ranking", "timeline-edited", "timeline-fedbuff"), "mine"),
        "timeline-fedavg": "fedavg",
    }


def test_outdated_client_scores_go_unless_they_are_the_users(tmp_path):
    scored = make_run(tmp_path / "c", FedAvg(), "fedavg", app=client(evaluate=lambda call: {"accuracy": 0.5}))
    runs, scores = pair(tmp_path), tmp_path / "per_client.csv"
    publish([scored], tmp_path)
    assert len(read_csv(scores)) == 2
    publish(runs, tmp_path)
    assert not scores.exists()
    scores.write_text("mine")
    assert [publish(some, tmp_path)[1] for some in (runs, [scored])] == [[], ["per_client.csv"]]
    assert scores.read_text() == "mine"


def test_a_study_is_refused_before_any_condition_is_written(tmp_path):
    for condition in ("x=1", "x=2"):
        pair(tmp_path / condition)
    (tmp_path / "summary.csv").write_text("a study's top has no such file of ours")
    for name in ("report.html", "x=2/summary.csv"):
        (tmp_path / name).write_text("mine")
        before = contents(tmp_path)
        assert report(tmp_path) == 2
        assert contents(tmp_path) == before
        (tmp_path / name).unlink()
    assert report(tmp_path) == 0


def test_the_first_releases_report_is_rewritten_in_place(tmp_path):
    shutil.copytree(FIRST_RELEASE, tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    figures, table = tmp_path / "report-figures", tmp_path / "report-table.tex"
    shutil.copy(figures / "timeline-old.png", figures / "timeline-edited.png")
    runs = pair(tmp_path)
    os.utime(table, (0, table.stat().st_mtime + 3600))
    with pytest.raises(SettingError, match=r"replace report-table\.tex in"):
        refuse_foreign(tmp_path)
    os.utime(table, (0, 0))
    assert publish(runs, tmp_path)[1] == []
    assert [line["strategy"] for line in read_csv(tmp_path / "summary.csv")] == ["fedavg", "fedbuff"]
    assert {path.stem for path in figures.iterdir()} == {
        *("ranking", "timeline-edited", "timeline-fedavg", "timeline-fedbuff")
    }
    assert not (tmp_path / "per_client.csv").exists()


@pytest.mark.parametrize("earlier", [None, "ours", "first release"])
def test_after_a_kill_at_any_step_the_same_command_gives_the_whole_report(tmp_path, monkeypatch, earlier):
    runs, out = pair(tmp_path / "runs"), tmp_path / "out"
    command = (tmp_path / "runs", "--out", out)
    if earlier:
        command = (out,)
        shutil.copytree(tmp_path / "runs", out)
        if earlier == "ours":
            publish([make_run(tmp_path / "old", FedAvg(fraction_evaluate=0), "old"), runs[1]], out)
        else:
            shutil.copytree(FIRST_RELEASE, out, dirs_exist_ok=True, copy_function=shutil.copy)
    numbers = count()

    def after_a_copy(change):
        """The copy is what a kill would leave, with no cleaning up."""

        def copy_and_change(*arguments, **options):
            with suppress(FileNotFoundError):
                shutil.copytree(out, tmp_path / f"killed-{next(numbers)}")
            return change(*arguments, **options)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "write_bytes"):
            patch.setattr(Path, name, after_a_copy(getattr(Path, name)))
        assert report(*command) == 0
    whole, states = contents(out), list(tmp_path.glob("killed-*"))
    assert len(states) > 20
    for state in states:
        shutil.rmtree(out)
        state.rename(out)
        assert report(*command) == 0
        assert contents(out) == whole


def test_another_report_in_out_is_not_replaced(tmp_path, capsys):
    pair(tmp_path / "runs")
    assert report(tmp_path / "runs" / "a", "--out", tmp_path / "out") == 0
    assert report(tmp_path / "runs" / "b", "--out", tmp_path / "out") == 2
    assert "already holds report.html" in capsys.readouterr().err


def test_a_full_disk_is_named_and_leaves_the_earlier_report(tmp_path, monkeypatch, capsys):
    def write_bytes(path, data):
        if "timeline" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    runs, write = pair(tmp_path), Path.write_bytes
    publish(runs[:1], tmp_path)
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes)
        assert report(tmp_path) == 1
    assert f"Cannot write to {tmp_path}: No space left on device." in capsys.readouterr().err
    assert contents(tmp_path) | {Path(RECORD_FILE): None} == before | {Path(RECORD_FILE): None}
    assert report(tmp_path) == 0


def test_output_that_cannot_be_printed_costs_no_file(tmp_path, monkeypatch):
    def console():
        raise BrokenPipeError

    for condition in ("x=1", "x=2"):
        pair(tmp_path / condition)
    monkeypatch.setattr(output, "console", console)
    assert report(tmp_path / "x=1") == 1
    assert (tmp_path / "x=1" / "report.html").exists()
    assert report(tmp_path) == 1
    assert len(list(tmp_path.rglob("report.html"))) == 3
