"""What users stored with release 0.1.0 opens whole, and goes on as it did there. Only public entry points are used."""

import csv
import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import assert_lawful
from tests.release.logs import EXPECTED, assert_same, released, written
from tests.release.scenarios import COMMANDS, DEPLOYED, SIMULATIONS, SWEEP, evaluate_at_one_site, fedext, serve


def results_in(folder):
    return {path: path.read_bytes() for name in ("events.jsonl", "model.npz") for path in Path(folder).rglob(name)}


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def assert_still_says(path, rows):
    """A table may gain columns."""
    assert [{column: row[column] for column in rows[0]} for row in rows_of(path)] == rows


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_run_is_kept_when_its_study_grows(name, enter):
    enter(f"commands/{name}")
    options, seconds, _ = COMMANDS[name]
    (run,), before = Path("out").glob("*-seed*"), results_in("out")
    # Unlike a lone run, one among several is kept only if its digest is the same.
    own = "" if "--strategy" in options else "--strategy own_parts:Pairs"
    fedext(f"compare {options} {own} --strategy fedavg --max-seconds {seconds} --out out --resume")
    assert not Path("out/superseded").exists()
    assert results_in(run) == before


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_of_the_command_line_is_extended_as_it_was(name, enter):
    enter(f"commands/{name}")
    options, _, seconds = COMMANDS[name]
    (run,) = Path("out").glob("*-seed*")
    facts = {path: json.loads(path.read_bytes()) for path in (run / "label.json", *Path("out").glob("encoding.json"))}
    fedext(f"run {options} --max-seconds {seconds} --out out --resume")
    assert not Path("out/superseded").exists()
    assert_same(written(run), released(f"commands/{name}"))
    for path, before in facts.items():
        kept = before.keys() & {"strategy", "task", "sites", "columns", "label", "clients"}
        assert {key: json.loads(path.read_bytes())[key] for key in kept} == {key: before[key] for key in kept}


@pytest.mark.parametrize("name", ["traces", "gradients", "stacked"])
def test_a_simulation_with_tasks_in_flight_is_extended_as_it_was(name, enter):
    enter(f"simulations/{name}")
    run, stopped_at, seconds = SIMULATIONS[name]
    resumed = run(max_seconds=seconds, out="out", resume=True)
    assert resumed.events[0]["time"] > stopped_at
    assert_same(written("out"), released(f"simulations/{name}"))
    with np.load(EXPECTED / "simulations" / f"{name}.npz") as model:
        assert resumed.arrays.keys() == model.keys()
        for key, array in resumed.arrays.items():
            np.testing.assert_allclose(array, model[key], rtol=1e-3, atol=1e-6)


def test_over_selection_on_equal_devices_goes_on_whoever_wins_the_ties(enter):
    enter("simulations/ties")
    run, stopped_at, seconds = SIMULATIONS["ties"]
    before = written("out")[:-1]
    resumed = run(max_seconds=seconds, out="out", resume=True)
    assert resumed.events[0]["time"] > stopped_at
    assert written("out")[: len(before)] == before
    assert_lawful(written("out"))
    # Each round takes a second and adds 1.
    assert (resumed.result.times, resumed.w) == ({version: version for version in range(9)}, [8])


@pytest.mark.usefixtures("blank_figures")
def test_a_finished_sweep_is_neither_tuned_nor_run_again(enter):
    enter("sweep")
    before, tables = results_in("out"), {path: rows_of(path) for path in Path("out").glob("*/tuning.csv")}
    scores = {path: json.loads(path.read_bytes())["scores"] for path in Path("out").glob("*/study.json")}
    assert len(tables) == len(scores) == 2
    fedext(f"{SWEEP} --out out --resume")
    assert results_in("out") == before
    for path, rows in tables.items():
        assert_still_says(path, rows)
    assert {path: json.loads(path.read_bytes())["scores"] for path in scores} == scores


@pytest.mark.usefixtures("blank_figures")
def test_a_sweeps_best_settings_give_its_runs_again(enter):
    enter("sweep")
    fedext("compare out/concurrency=2/best.toml --code-dir . --out again")
    for run in ("fedavg-seed0", "buffered-seed0"):
        assert_same(written(f"again/{run}"), written(f"out/concurrency=2/{run}"))


def test_a_report_is_written_again_in_its_own_folder(enter):
    enter("report")
    ours = [Path("out/report.html"), *Path("out/report-figures").iterdir()]
    for number, path in enumerate(ours):
        os.link(path, f"old-{number}")
    tables = {path: rows_of(path) for path in Path("out").glob("*.csv")}
    fedext("report out")
    assert [path for path in ours if path.stat().st_nlink > 1] == []
    for path, rows in tables.items():
        assert_still_says(path, rows)


@pytest.mark.usefixtures("blank_figures")
def test_a_server_knows_that_its_run_is_complete(enter, capsys):
    enter("deployed")
    before = results_in("run")
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so a server that starts fails, and does not wait
        fedext(f"deploy init bundles one two --host 127.0.0.1 --port {taken.getsockname()[1]}")
        shutil.copytree("state", "bundles/server/state")
        fedext(f"deploy server bundles/server {DEPLOYED} --out run")
    assert "is complete" in capsys.readouterr().out
    assert results_in("run") == before


@pytest.mark.usefixtures("assemble_at_once")
def test_a_deployed_run_is_extended_in_words_that_its_devices_know(enter):
    enter("deployed")
    experiment = Path("state/experiment.toml").resolve()
    experiment.write_text(experiment.read_text().replace("rounds = 2", "rounds = 4"))
    requests = serve(experiment, Path("run").resolve(), Path("node").resolve())
    events = written("run")
    assert_lawful(events)
    assert [event["version"] for event in events if event["kind"] == "resume"] == [2]
    assert [event["version"] for event in events if event["kind"] == "aggregate"] == [1, 2, 3, 4]
    assert {request.content["config"]["task"] for request in requests} == {Path("task.json").read_text()}


def test_a_device_reads_its_table_as_an_older_server_describes_it(enter):
    enter("commands/table")
    metrics = evaluate_at_one_site(Path("task.json").read_text())
    assert metrics == pytest.approx(json.loads((EXPECTED / "one-site.json").read_bytes()), rel=1e-4)


@pytest.mark.usefixtures("no_page")
def test_a_seed_that_is_added_now_is_a_repeat_of_the_stored_one(enter):
    enter("commands/momentum")
    options, seconds, _ = COMMANDS["momentum"]
    fedext(f"run {options} --seed 0 --seed 7 --max-seconds {seconds} --out out --resume")
    assert [row["runs"] for row in rows_of("out/report-table.csv")] == ["2"]
