"""A seed gives the event log that it gave in release 0.1.0, under the defaults of that release."""

import pytest

from tests.release.logs import EXPECTED, assert_same, released, written
from tests.release.scenarios import DEMO, contest, fedext


def stored_in(folder):
    return sorted(path.name.removesuffix(".jsonl.gz") for path in (EXPECTED / folder).iterdir())


@pytest.mark.parametrize("name", stored_in("contest"))
def test_a_strategy_on_unreliable_phones(name):
    assert_same(contest(name), released(f"contest/{name}"))


@pytest.mark.usefixtures("blank_figures")
def test_the_start_of_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = stored_in("demo")
    (tmp_path / "former.toml").write_text("[parameters]\nfedbuff.server_lr = 1\ncompass.step_ratio = 5")
    fedext(f"{DEMO} former.toml --out out {' '.join(f'--strategy {name}' for name in names)}")
    for name in names:
        assert_same(written(f"out/{name}-seed0"), released(f"demo/{name}"))
