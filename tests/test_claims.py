"""The files in studies/ take too long to run here, but they must stay readable, and fair."""

from pathlib import Path

import pytest

from fedext.experiment.options.file import read_experiment
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.candidates import candidates

STUDIES = sorted((Path(__file__).parents[1] / "studies").glob("*.toml"))


@pytest.fixture(params=STUDIES, ids=lambda path: path.stem)
def spec(request):
    return Spec(**read_experiment(request.param))


def test_every_strategy_tries_the_same_rates(spec):
    rates = {frozenset(one.training.get("lr") for one in candidates(spec, name)) for name in spec.strategies}
    assert len(rates) == 1


def test_at_least_three_seeds_are_reported_and_none_was_tuned_on(spec):
    assert len(spec.seeds) >= 3
    if spec.lists:
        assert spec.tuning_seeds
        assert set(spec.tuning_seeds).isdisjoint(spec.seeds)
