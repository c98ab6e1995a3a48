import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from random import Random

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedext.store.codec import Decoder, Encoder, NotPlain
from fedext.wire import records
from tests.helpers import record


def round_trip(value):
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, {}), allow_nan=False)
    return Decoder(encoder.blobs.__getitem__, {}).decode(json.loads(text))


KEYS = st.one_of(st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.floats())
VALUES = st.recursive(KEYS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner))


@given(VALUES)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {"class": ["Popen", {}]},
        [-0.0, math.inf, 2**64 - 1, {1}, frozenset("a")],
        deque([1, 2], maxlen=2),
        defaultdict(list, {2: [1]}),
        Counter("abb"),
        OrderedDict(b=1, a=2),
        [np.float32(0.1), np.float64(0.1), np.int64(3), np.array(2, np.float16), np.zeros((0, 2))],
        RecordDict({"z": record({"b": [1.0], "a": 2}), "c": ConfigRecord({"x": b"y"}), "m": MetricRecord({"x": [1]})}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_types_and_order_are_kept(value):
    assert repr(round_trip(value)) == repr(value)


def test_a_generator_goes_on_with_the_same_draws():
    generator = Random(1)
    generator.gauss()
    copy = round_trip(generator)
    assert (copy.gauss(), copy.random()) == (generator.gauss(), generator.random())


def test_a_model_is_stored_once_and_a_part_of_it_as_that_part():
    model, encoder = record({"w": np.arange(6.0).reshape(2, 3)}), Encoder()
    view = records.decode(model)["w"]
    encoder.encode([model, view, view.copy()], {})
    assert len(encoder.blobs) == 1
    for part in (view[1], view.T, view[:, ::2], view.reshape(3, 2)):
        np.testing.assert_array_equal(round_trip(part), part, strict=True)
    assert [array.flags.writeable for array in round_trip([view, view.copy()])] == [False, True]


@pytest.mark.parametrize("value", [print, np.array([{}]), defaultdict(lambda: 1), Encoder(), type])
def test_anything_else_is_refused(value):
    with pytest.raises(NotPlain):
        round_trip(value)
