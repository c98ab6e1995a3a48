import sys

import pytest


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def no_pages(no_page, monkeypatch):
    monkeypatch.setattr("fedext.report.page.write_index", lambda *_: None)


@pytest.fixture
def small():
    """The options of a run that takes a few hundredths of a second."""
    task = {"model": "linear", "clients": 4, "partition": "iid", "fleet": "silos", "local_steps": 4}
    return task | {"max_seconds": 2, "evaluations": 10, "target": 0.7, "strategy": "fedbuff", "quiet": True}
