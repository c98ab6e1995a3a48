import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "transformer" / "finetune.py"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")]


def finetune(*options):
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, SCRIPT, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)


def test_it_learns_while_slower_devices_upload_less():
    run = finetune("--rounds", 3)
    assert run.returncode == 0, run.stderr
    accuracies = [float(found) for found in re.findall(r"accuracy ([\d.]+)", run.stdout)]
    megabytes = [float(found) for found in re.findall(r"([\d.]+) MB", run.stdout)]
    assert accuracies[0] < 0.35 < 0.5 < accuracies[3]  # chance is 0.2
    assert megabytes == sorted(megabytes, reverse=True)
    assert megabytes[0] == pytest.approx(4 * 22.7, rel=0.01)  # the model card's 22.7 million weights
    assert megabytes[-1] < megabytes[0] / 10


def test_it_takes_a_users_table(tmp_path):
    rows = [f'"{word}, number {n}",{mood}' for n in range(15) for word, mood in (("Lovely", "good"), ("Awful", "bad"))]
    (path := tmp_path / "reviews.csv").write_text("\r\n".join(["review,mood", *rows]), "utf-8-sig")
    run = finetune("--csv", path, "--text", "review", "--label", "mood", "--rounds", 2)
    assert "Round 2: accuracy 1.00" in run.stdout, run.stdout + run.stderr
