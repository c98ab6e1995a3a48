"""Every example runs: those on the pages, in docstrings and in the commands' help."""

import ast
import doctest
import os
import pkgutil
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest

from docs.follow import TUTORIALS, follow
from docs.generate import commands
from fedext.cli import main, make_parser
from fedext.store.folder import read_events
from tests.manual.pages import PAGES, ROOT, blocks, commands_in, name_of
from tests.report.runs import read_csv

FINE_TUNING, COMMANDS = ROOT / "docs/how-to/fine-tune.md", ROOT / "docs/reference/commands.md"
WITH_STEPS = [
    page
    for page in PAGES
    if page.parent != TUTORIALS and page not in (FINE_TUNING, COMMANDS) and blocks(page, "(?:python|sh)")
]
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "fedext").rglob("*.py"))
    if ">>> " in path.read_text()
]
PARSERS = [parser := make_parser(), *commands(parser)]


@pytest.fixture(autouse=True)
def _as_in_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "examples").symlink_to(ROOT / "examples")


@contextmanager
def calls_watched():
    called, before = set(), sys.gettrace()
    sys.settrace(lambda frame, *_: called.add(frame.f_code))
    try:
        yield called
    finally:
        sys.settrace(before)


def functions_in(code):
    return {node.name for node in ast.walk(ast.parse(code)) if isinstance(node, ast.FunctionDef)}


def in_this_process(kind, text, folder):
    if kind == "python":
        exec(compile(text, str(folder / "block"), "exec"), {"__name__": "__main__"})
        return []
    assert len(commands_in(text)) == len(text.replace("\\\n", "").splitlines()), "use a console block for the others"
    for line in commands_in(text):
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
    return []


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * bool(blocks(page, "sh"))) for page in WITH_STEPS],
    ids=name_of,
)
def test_a_pages_steps_run_and_call_every_function_that_they_define(page, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDEXT_CORES", "1")  # calls are watched in this thread alone
    defined = {name for code in blocks(page, "python") for name in functions_in(code)}
    with calls_watched() if defined else nullcontext(()) as called:
        follow(page.read_text(), tmp_path, in_this_process)
    assert defined <= {code.co_name for code in called if code.co_filename.startswith(str(tmp_path))}


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_a_docstrings_examples_give_what_they_show(module):
    failed, attempted = doctest.testmod(pkgutil.resolve_name(module), optionflags=doctest.ELLIPSIS, verbose=False)
    assert attempted
    assert not failed


def test_a_diff_adds_only_lines_of_apps_that_are_run():
    apps = "".join(path.read_text() for path in [*(ROOT / "examples").rglob("*.py"), TUTORIALS / "flower-app.md"])
    added = [
        line[1:] for page in PAGES for diff in blocks(page, "diff") for line in diff.splitlines() if line[0] == "+"
    ]
    assert added
    assert [line for line in added if line not in apps] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes_the_tests_by_its_kind(page):
    kinds = re.findall(r"^ *```(\w+)", page.read_text(), re.M)
    assert set(kinds) <= {"python", "pycon", "sh", "console", "diff", "text", "toml", "csv", "yaml", "bibtex"}


def test_commands_for_other_machines_are_understood():
    lines = [line for page in PAGES for block in blocks(page, "console") for line in commands_in(block)]
    lines += [line for one in PARSERS for line in one.examples.values() if "--help" not in line]
    for line in lines:
        arguments, unknown = make_parser().parse_known_args(shlex.split(line, comments=True)[1:])
        assert not unknown or hasattr(arguments, "passed_on"), line


@pytest.mark.parametrize("parser", PARSERS, ids=lambda parser: parser.prog)
def test_a_commands_help_opens_with_an_example_of_it(parser):
    assert commands_in("\n".join(parser.format_help().splitlines()[:16]))[0].startswith(parser.prog)


@pytest.mark.slow
def test_the_examples_in_the_help_run_in_turn(tmp_path, no_page):
    """Those that need a server are left to the tutorial on devices, which runs the same commands."""
    (tmp_path / "my-app").symlink_to(ROOT / "examples/sklearn")
    (tmp_path / "sites.csv").write_text("seconds_per_step\n0.1\n0.2\n")
    (tmp_path / "study.toml").write_text('strategy = ["fedavg", "fedbuff"]\nmax-seconds = 100\n')
    (tmp_path / "new.csv").write_text(",".join(f"p{i}" for i in range(64)) + "\n" + ",".join("3" * 64) + "\n")
    needs_a_server = ("fedext supernode", *(f"fedext deploy {name}" for name in ("server", "node", "check")))
    for line in dict.fromkeys(line for one in PARSERS[1:] for line in one.examples.values()):
        if not line.startswith(needs_a_server):
            assert main(shlex.split(line)[1:]) == 0, line
    assert len(read_csv(tmp_path / "answers.csv")) == 1
    assert len(read_csv(tmp_path / "measured.csv")) == 3


@pytest.mark.slow
def test_the_fine_tuning_command_learns_and_its_adapter_answers(tmp_path):
    """It is cut short, and has processes of its own, which may download the model."""

    def run(kind, text, folder):
        shorter = " --partition iid --clients 2 --concurrency 1 --strategy fedavg --rounds 4 --evaluate-every 0"
        if kind == "python":
            command = ["-c", text.replace("fedbuff-seed0", "fedavg-seed0") + "assert scores.argmax() == 2"]
        else:
            command = ["-m", *shlex.split(commands_in(text)[0] + shorter * ("--lora-rank" in text))]
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, *command], cwd=folder, env=environment, check=True, timeout=900)
        return []

    assert sorted({row["team"] for row in read_csv(ROOT / "examples/tickets.csv")})[2] == "delivery"
    follow(FINE_TUNING.read_text(), tmp_path, run)
    assert [row["prediction"] for row in read_csv(tmp_path / "answers.csv")] == ["delivery", "account"]
    events = list(read_events(tmp_path / "runs/tickets/fedavg-seed0"))
    assert [event["metrics"]["accuracy"] for event in events if event["kind"] == "evaluate"][-1] > 0.6  # chance is 0.2
    weights = 6 * 2 * (2 * 8 * 768) + 769 * 768 + 769 * 5  # two adapters in each of six blocks, and the head
    for event in (event for event in events if event["kind"] in ("dispatch", "arrival")):
        assert event["bytes"] == pytest.approx(4 * weights, rel=0.01)
