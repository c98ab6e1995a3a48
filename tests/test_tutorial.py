"""docs/tutorial.md, block by block, as a reader would follow it."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from fedext.store.folder import read_events
from tests.processes import quiet_port
from tests.report.runs import read_csv

ROOT = Path(__file__).parents[1]
STEP_SECONDS = 900


def summary(folder):
    return read_csv(folder / "summary.csv")


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"PATH": path}, start_new_session=True) as process:
        try:
            assert process.wait(STEP_SECONDS) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


@pytest.mark.slow
def test_a_table_becomes_a_report_and_then_a_deployment(tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text().replace("9092", str(quiet_port()))
    for before, kind, text in re.findall(r"(.*?)^```(\w+)\n(.*?)^```", page, re.S | re.M):
        if saved := re.search(r"Save this as `(.*?)`", before):
            (tmp_path / saved[1]).write_text(text)
        else:
            run([sys.executable, "-c", text] if kind == "python" else ["bash", "-ec", text], tmp_path)

    simulated = summary(tmp_path / "study")
    assert len(simulated) == len(summary(tmp_path / "measured")) == 4 * 3
    assert all(float(row["final_accuracy"]) > 0.9 for row in simulated)
    (real,) = summary(tmp_path / "real")
    assert (real["versions"], real["failures"]) == ("9", "0")
    assert float(real["final_accuracy"]) > 0.8, "guessing gives 0.63"
    rows = [len((tmp_path / f"{site}.csv").read_text().splitlines()) - 1 for site in ("east", "north", "west")]
    reported = {event["examples"] for event in read_events(tmp_path / "real") if event["kind"] == "arrival"}
    assert reported == {count - count // 5 for count in rows}
    right = [row["prediction"] == row["diagnosis"] for row in read_csv(tmp_path / "answers.csv")]
    assert len(right) == sum(rows)
    assert sum(right) > 0.75 * len(right)
