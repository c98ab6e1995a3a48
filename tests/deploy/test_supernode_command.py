"""What `fedext supernode` does before it joins."""

import subprocess
import sys
from pathlib import Path

import pytest

from fedext.cli import main
from fedext.deploy.warm import command
from fedext.wire import flower

ROOT = Path(__file__).parents[2]


@pytest.fixture
def replaced_by(monkeypatch):
    def execve(program, arguments, environment):
        raise SystemExit([program.name, *arguments[1:]])

    def replaced_by(*flags):
        with pytest.raises(SystemExit) as replacement:
            main(["supernode", *flags])
        return replacement.value.code

    monkeypatch.setattr(command.os, "execve", execve)
    return replaced_by


def test_on_a_release_that_it_does_not_know_flowers_node_runs_with_its_flags(replaced_by, monkeypatch, capsys):
    monkeypatch.setattr(flower, "FLEET_API_RELEASES", ("0.1",))
    flags = ["--insecure", "--node-config", "a=1 b=2"]
    assert replaced_by("--max-memory", "9", *flags) == ["flower-supernode", *flags]
    assert "so flower-supernode runs" in capsys.readouterr().err


def test_with_a_runner_of_ones_own_flowers_node_runs(replaced_by):
    assert replaced_by("--insecure", "--isolation", "process")[0] == "flower-supernode"


@pytest.mark.skipif(not flower.knows_fleet_api(), reason="needs a Flower that the warm node knows")
def test_the_help_has_flowers_flags_and_a_mistake_is_refused(capsys):
    assert main(["supernode", "--help"]) == 0
    assert {"--max-memory", "--auth-supernode-private-key"} <= set(capsys.readouterr().out.split())
    assert main(["supernode", "--task-timeout", "0"]) == 2
    done = subprocess.run([sys.executable, "-m", "fedext", "supernode", "--insecur3"], capture_output=True, cwd=ROOT)
    assert (done.returncode, b"--insecur3" in done.stderr) == (2, True)


def test_the_warm_node_takes_flowers_private_parts_from_one_module():
    wire = [ROOT / "fedext" / "wire" / f"{name}.py" for name in ("direct", "freight", "parcel")]
    lines = [line for file in (*wire, *ROOT.glob("fedext/deploy/warm/*.py")) for line in file.read_text().splitlines()]
    assert {line.split()[1] for line in lines if line.split()[:1] in (["from"], ["import"]) and "flwr" in line} == {
        "flwr.app"
    }
