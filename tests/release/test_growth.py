"""A later release is played by a copy of the source that has gained a field of each kind, and an option."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A file, one of its lines, and what to add after it.
GROWTH = [
    ("strategies/fedbuff.py", "    flush: bool = False\n", "    patience: int = 3\n"),
    ("runtime/settings.py", "    max_update_norm: float | None = None\n", "    shared_too: str = 'yes'\n"),
    ("core/optimizers.py", "    tau: float = 1e-3\n", "    amsgrad: bool = False\n"),
    (
        "strategies/fedbuff.py",
        "    discounted_weight: float = 0.0\n",
        "    heard: list = field(default_factory=list)\n",
    ),
    ("strategies/fedbuff.py", "        state.weight += weight\n", "        state.heard.append(update.node)\n"),
    ("core/optimizers.py", "    beta: float = 0.9\n", "    nesterov: bool = False\n"),
    ("core/buffer.py", "    weights: dict[str, float] = field(default_factory=dict)\n", "    largest: float = 0.0\n"),
    (
        "runtime/pool.py",
        '    _saved = ("_busy", "_resting", "_empty", "_seen")\n',
        '    _saved += ("_fruitless_events",)\n',
    ),
    ("fleet/device.py", "    dropout: float = 0.0\n", "    volts: float = 5.0\n"),
    ("fleet/device.py", "    log: bool = False\n", "    skew: float = 0.0\n"),
    # An option is one declaration, and the line that uses it.
    (
        "experiment/options/spec.py",
        "    # fmt: off\n",
        '    smoothing: float = _training(float, "S", "of the labels", default=0.0, on_client=True)\n',
    ),
    (
        "experiment/setup/recipe.py",
        '            arguments["loss"] = loss\n',
        '        if s := options.smoothing: arguments["loss"] = torch.nn.CrossEntropyLoss(label_smoothing=s)\n',
    ),
]
RUNNER = """
import sys, fedext, pytest
assert fedext.__file__.startswith(sys.argv[1])
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_a_later_release_resumes_every_sample_and_its_option_works_everywhere(tmp_path):
    shutil.copytree(ROOT / "fedext", tmp_path / "fedext", ignore=shutil.ignore_patterns("__pycache__"))
    for name, line, addition in GROWTH:
        text = (tmp_path / "fedext" / name).read_text()
        assert text.count(line) == 1, line
        (tmp_path / "fedext" / name).write_text(text.replace(line, line + addition))
    names = ("release/test_samples.py", "release/test_later_samples.py", "runtime/test_stored_formats.py")
    tests = [ROOT / "tests" / name for name in names]
    arguments = [tmp_path, "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'work'}", *tests]
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, *arguments, ROOT / "tests/release/later_release.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
