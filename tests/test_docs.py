import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from docs import generate
from fedext import strategies
from fedext.cli import main
from fedext.store.folder import read_events
from fedext.strategies import EventStrategy
from tests.report.runs import read_csv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("[de]*/README.md"), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS = [
    (page, code) for page in PAGES for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
]


@pytest.mark.parametrize(("page", "code"), BLOCKS, ids=[page.name for page, _ in BLOCKS])
def test_every_python_block_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})


def test_a_complete_strategy_takes_under_60_lines():
    (code,) = (code for page, code in BLOCKS if page.name == "writing-a-strategy.md")
    assert len(code.splitlines()) < 60


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", sorted((ROOT / "docs" / "algorithms").glob("*.md")), ids=lambda page: page.name)
def test_an_algorithms_page_names_all_its_parameters(page):
    text = page.read_text()
    for name in text.partition("\n")[0].removeprefix("# ").split(" and "):
        own = inspect.signature(getattr(strategies, name)).parameters.keys()
        own -= inspect.signature(EventStrategy).parameters.keys()
        assert {name for name in own if f"`{name}`" not in text} == set()


@pytest.mark.slow
@pytest.mark.parametrize(("page", "index"), [("experiment-files.md", 0), ("studies.md", 0), ("studies.md", 1)])
def test_an_experiment_file_runs(page, index, tmp_path):
    text = re.findall(r"^```toml\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)[index]
    (tmp_path / "experiment.toml").write_text(text)
    assert main(["compare", str(tmp_path / "experiment.toml"), "--out", str(tmp_path / "out")]) == 0


COMMANDS = [
    line
    for page in PAGES
    if page.name != "tutorial.md"  # its commands depend on one another: see test_tutorial.py
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M)
    for line in block.splitlines()
    if line.startswith("fedext ") and not re.search(r"\[OPTIONS|FOLDER|path/to", line)
]


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_every_complete_command_runs(line, tmp_path, monkeypatch):
    arguments = shlex.split(line)[1:]
    if "--data-dir" in arguments:
        pytest.skip("tests/cli/test_fashion_mnist.py runs this one")
    if "--lora-rank" in arguments:
        pytest.skip("the next test runs this one")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert main(arguments) == 0


@pytest.mark.slow
def test_the_fine_tuning_command_learns_and_its_adapter_answers(tmp_path):
    """It is cut short, and has a process of its own, which may download the model."""
    (line,) = (line for line in COMMANDS if "--lora-rank" in line)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "new.csv").write_text("message\nThe courier has lost my parcel.\nI cannot log in with my password.\n")
    shorter = "--partition iid --clients 2 --concurrency 1 --strategy fedavg --rounds 4 --evaluate-every 0"
    for command in (f"{line} {shorter}", "fedext predict runs/tickets new.csv --out answers.csv"):
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
        subprocess.run(
            [sys.executable, "-m", *shlex.split(command)], cwd=tmp_path, env=environment, check=True, timeout=900
        )
    assert [row["prediction"] for row in read_csv(tmp_path / "answers.csv")] == ["delivery", "account"]
    events = list(read_events(tmp_path / "runs/tickets/fedavg-seed0"))
    assert [event["metrics"]["accuracy"] for event in events if event["kind"] == "evaluate"][-1] > 0.6  # chance is 0.2
    weights = 6 * 2 * (2 * 8 * 768) + 769 * 768 + 769 * 5  # two adapters in each of six blocks, and the head
    for event in (event for event in events if event["kind"] in ("dispatch", "arrival")):
        assert event["bytes"] == pytest.approx(4 * weights, rel=0.01)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_is_made_from_the_code_is_up_to_date(page):
    assert generate.filled(page) == page.read_text(), "run: make docs"
