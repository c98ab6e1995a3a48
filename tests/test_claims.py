"""The files in studies/ take too long to run here, but they must stay readable, and fair."""

from pathlib import Path

import pytest

from fedext.experiment.options.file import read_experiment
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.candidates import candidates
from fedext.experiment.setup.conditions import conditions
from fedext.experiment.setup.trial import tuning_seeds

STUDIES = sorted((Path(__file__).parents[1] / "studies").glob("*.toml"))


@pytest.fixture(params=STUDIES, ids=lambda path: path.stem)
def specs(request):
    return conditions(Spec(**read_experiment(request.param))).values()


def test_every_strategy_tries_the_same_rates(specs):
    for spec in specs:
        assert (
            len({frozenset(one.training.get("lr") for one in candidates(spec, name)) for name in spec.strategies}) == 1
        )


def test_enough_seeds_are_reported_and_none_was_tuned_on(specs):
    for spec in specs:
        assert len(spec.seeds) >= (5 if spec.tune else 3)
        if spec.lists or spec.tune:
            assert set(tuning_seeds(spec)).isdisjoint(spec.seeds)
