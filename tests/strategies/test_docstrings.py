import inspect

import pytest

from fedext import strategies
from fedext.strategies import EventStrategy

KINDS = [getattr(strategies, name) for name in strategies.__all__]
ALGORITHMS = [kind for kind in KINDS if issubclass(kind, EventStrategy) and kind is not EventStrategy]
VALUES = ["Adagrad", "Adam", "Hinge", "Median", "Momentum", "Oort", "Polynomial", "Privacy", "Resource", "TrimmedMean"]


@pytest.mark.parametrize("kind", ALGORITHMS + [getattr(strategies, name) for name in VALUES])
def test_the_reference_explains_every_parameter_of_an_algorithm(kind):
    own = inspect.signature(kind).parameters.keys()
    if kind in ALGORITHMS:
        own -= inspect.signature(EventStrategy).parameters.keys()
    assert own - set(inspect.getdoc(kind).splitlines()) == set()
