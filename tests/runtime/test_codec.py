import io
import math
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedext.core.errors import SettingError
from fedext.store.codec import Encoder, NotPlain, reading_archive, write_archive
from fedext.wire import records
from tests.helpers import record


def round_trip(value):
    encoder = Encoder()
    with TemporaryDirectory() as folder:
        write_archive(path := Path(folder, "archive"), {"format": 1, "value": encoder.encode(value, {})}, encoder)
        return read(path)


def read(path):
    with reading_archive(path, 1, "") as archive:
        return archive.decode("value", {})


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


LARGE = np.arange(120_000.0).reshape(400, 300)


@pytest.mark.parametrize("array", [LARGE, LARGE.T, LARGE[::-1, ::2], LARGE.astype(">f4"), LARGE.astype("M8[s]")])
def test_a_large_array_is_stored_as_numpy_would_and_comes_back_writable(array):
    encoder, expected = Encoder(), io.BytesIO()
    encoder.encode(array, {})
    np.save(expected, array)
    assert [b"".join(blob) for blob in encoder.blobs.values()] == [expected.getvalue()]
    np.testing.assert_array_equal(back := round_trip(array), array, strict=True)
    assert back.flags.writeable


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (LARGE[-1].tobytes(), LARGE[0].tobytes(), "CRC"),
        (b"(400, 300)", b"(300, 300)", "header"),
        (b"(400, 300), }        ", b"(400000000000, 300),}", "header"),
        (b"'<f8'", b"'|O' ", "header"),
    ],
    ids=["value", "fewer", "more", "objects"],
)
def test_damage_to_a_large_array_is_found(tmp_path, old, new, reason):
    encoder, path = Encoder(), tmp_path / "archive"
    write_archive(path, {"format": 1, "value": encoder.encode(LARGE, {})}, encoder)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(SettingError, match=f"damaged .*{reason}"):
        read(path)


@pytest.mark.parametrize("value", [print, np.array([{}]), defaultdict(lambda: 1), Encoder(), type])
def test_anything_else_is_refused(value):
    with pytest.raises(NotPlain):
        round_trip(value)
