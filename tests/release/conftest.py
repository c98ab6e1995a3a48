import shutil
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

SAMPLES = Path(__file__).parents[1] / "data" / "format-1"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Go into a copy of a sample's folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda sample, among=SAMPLES: monkeypatch.chdir(shutil.copytree(among / sample, tmp_path / "sample"))
    for name in ("halving_app", "own_parts"):  # or the next test would find them in this one's folder
        sys.modules.pop(name, None)


@pytest.fixture
def blank_figures(monkeypatch):
    """Rendering is most of the time of a small command."""

    def save(_figure, file, **_options):
        if hasattr(file, "write"):
            file.write("<svg></svg>")
        else:
            Path(file).touch()

    monkeypatch.setattr(Figure, "savefig", save)
