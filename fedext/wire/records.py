"""Between Flower's records and NumPy arrays."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, cast
from unittest.mock import patch

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedext.core import checks, keys
from fedext.core.arrays import BLOCK_SIZE, Arrays, Tensor, blocks, narrow
from fedext.wire.flower import Record, entries, record_like, shallow_copy

_NUMPY = "numpy.ndarray"
_NO_ARRAYS, _NO_METRICS, _NO_CONTENT = ArrayRecord(), MetricRecord(), RecordDict()
_NPY_1_0 = b"\x93NUMPY\x01\x00"


# RecordDict's views of the same names are reference cycles: each would keep a model until the collector runs.
# And isinstance is slow on these abstract classes.
def array_records(content: RecordDict) -> dict[str, ArrayRecord]:
    return {name: record for name, record in entries(content).items() if ArrayRecord in type(record).__mro__}


def metric_records(content: RecordDict) -> dict[str, MetricRecord]:
    return {name: record for name, record in entries(content).items() if MetricRecord in type(record).__mro__}


def config_records(content: RecordDict) -> dict[str, ConfigRecord]:
    return {name: record for name, record in entries(content).items() if ConfigRecord in type(record).__mro__}


def model_of(request: Message) -> tuple[str, ArrayRecord]:
    """Return the name and the arrays of a request's first ArrayRecord, which is its model."""
    return next(iter(array_records(request.content).items()))


def decode(record: ArrayRecord) -> dict[str, Tensor]:
    """Return read-only arrays that share the record's memory."""
    return {name: _view(array) for name, array in entries(record).items()}


def decode_distinct(models: Sequence[ArrayRecord]) -> tuple[list[dict[str, Tensor]], list[int]]:
    """Decode only once the records that share their bytes. Also return the place of each record among these."""
    marks = [(*own, *[id(array.data) for array in own.values()]) for own in map(entries, models)]
    distinct = dict(zip(marks, models, strict=True))
    places = {mark: place for place, mark in enumerate(distinct)}
    return [decode(model) for model in distinct.values()], [places[mark] for mark in marks]


def encode(arrays: Arrays) -> ArrayRecord:
    """Give what `Array(ndarray)` does. For small arrays, most of its time goes into the header."""
    return record_like(_NO_ARRAYS, {name: _encoded(array) for name, array in arrays.items()})


def encode_rows(stacked: Arrays, count: int) -> list[ArrayRecord]:
    """Return a record for each index of the arrays' first dimension."""
    rows: list[dict[str, Array]] = [{} for _ in range(count)]
    for name, array in stacked.items():
        blank, values = _blank(array.dtype, array.shape[1:]), np.ascontiguousarray(array).reshape(count, -1)
        for row, own in zip(rows, values.view(np.uint8), strict=True):
            row[name] = shallow_copy(blank, data=b"".join((blank.data, own.data)))
    return [record_like(_NO_ARRAYS, row) for row in rows]


def encode_like(arrays: Arrays, model: Arrays) -> ArrayRecord:
    """Encode arrays in the model's dtypes, with no copy of them between."""
    return record_like(_NO_ARRAYS, {name: _narrowed(array, model[name].dtype) for name, array in arrays.items()})


def described(array: Array) -> Array:
    """Fill in the dtype and shape that a NumPyClient's arrays lack. Damaged ones are left for the reply checks."""
    with suppress(Exception):
        view = _view(array)
        return Array(str(view.dtype), view.shape, array.stype, array.data)
    return array


def payload_bytes(content: RecordDict) -> int:
    """Count the values of arrays, of byte strings and of lists of numbers. Names, headers and settings are free."""
    total = 0
    for record in entries(content).values():
        if ArrayRecord in type(record).__mro__:
            total += sum(len(array.data) - _header_length(array) for array in entries(record).values())
        else:
            total += bulk_bytes(entries(record))
    return total


def size_of(message: Message) -> int:
    return payload_bytes(message.content) if message.has_content() else 0


def bulk_bytes(values: Mapping[str, Any]) -> int:
    """Count what a config or metrics carry beyond single settings."""
    lists = ([value] if type(value) is bytes else value for value in values.values() if type(value) in (bytes, list))
    return sum(len(item) if type(item) is bytes else 8 * (type(item) is not str) for items in lists for item in items)


def detach(content: RecordDict) -> RecordDict:
    """Copy records, so that neither end sees what the other changes. Array bytes are immutable, and shared."""
    return record_like(content, {name: detach_record(record) for name, record in entries(content).items()})


def detach_record(record: Any) -> Any:
    copied = entries(record).copy()
    for key, value in copied.items():
        if type(value) is Array:
            copied[key] = shallow_copy(value)
        elif isinstance(value, list):
            copied[key] = value.copy()
    return record_like(record, copied)


def metric_record(checked: Mapping[str, Any]) -> MetricRecord:
    """Make a record of numbers that have been in one, or are known to fit."""
    return record_like(_NO_METRICS, dict(checked))


def as_metrics(returned: Record) -> Record:
    """Accept from a user's function a dict with NumPy's or PyTorch's numbers in the place of a record."""
    return cast(Record, checks.python_numbers(returned)) if isinstance(returned, dict) else returned


def content_of(named: dict[str, Any]) -> RecordDict:
    return record_like(_NO_CONTENT, named)


def config_of(content: RecordDict) -> dict[str, Any]:
    """Merge a message's ConfigRecords, whatever their names."""
    return {key: value for record in config_records(content).values() for key, value in entries(record).items()}


def metrics_of(content: RecordDict) -> dict[str, Any]:
    """Merge a message's MetricRecords, whatever their names."""
    return {key: value for record in metric_records(content).values() for key, value in entries(record).items()}


def take_transfers(reply: Message) -> dict[str, float]:
    """Remove from a reply what its node measured of its link, which is no metric of the app's, and return it."""
    found = map(entries, metric_records(reply.content).values()) if reply.has_content() else ()
    taken = {key: metrics.pop(key) for metrics in found for key in keys.TRANSFERS if key in metrics}
    return {key: value for key, value in taken.items() if type(value) is not list and 0 <= value < math.inf}


def scores_in(content: RecordDict) -> dict[str, float]:
    """Return a reply's single numbers, but for those that only say how large its task was."""
    sizes = (keys.NUM_EXAMPLES, keys.LOCAL_STEPS, keys.COMPUTE_SECONDS)
    return {key: value for key, value in metrics_of(content).items() if key not in sizes and type(value) is not list}


def mean_metrics(contents: Sequence[RecordDict], weighted_by_key: str) -> MetricRecord:
    """Average each metric over the replies that have it. Unlike Flower's, this allows them to differ."""
    terms: dict[str, list[tuple[float, Any]]] = {}
    for metrics in map(metrics_of, contents):
        weight = metrics.pop(weighted_by_key)
        for key, value in metrics.items():
            if weight > 0:
                terms.setdefault(key, []).append((weight, value))
    mean = MetricRecord()
    for key, pairs in terms.items():
        weights, values = zip(*pairs, strict=True)
        if len({len(value) if isinstance(value, list) else None for value in values}) == 1:
            shares = np.array(weights) / sum(weights)
            mean[key] = np.sum(np.array(values, dtype=float).T * shares, axis=-1).tolist()
    return mean


@contextmanager
def quick_reading() -> Iterator[None]:
    """Make `Array.numpy` parse each header once. That is most of what Flower's strategies spend on a small model."""

    def numpy(array: Array) -> Tensor:
        with suppress(ValueError):  # Flower has its own words for a damaged one
            if _header_length(array):
                return view_of(array.data).copy(order="K")
        return own(array)

    own = Array.numpy
    with patch.object(Array, "numpy", numpy):
        yield


def view_of(data: bytes) -> Tensor:
    """Read a .npy file's bytes without copying them."""
    if not (offset := _npy_header_length(data)):
        array: Tensor = np.load(io.BytesIO(data), allow_pickle=False)
        return array
    shape, fortran_order, dtype = _parse_header(data[len(_NPY_1_0) : offset])
    return np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape, order="F" if fortran_order else "C")


def bytes_behind(array: Tensor | np.generic) -> bytes | None:
    """Return what `view_of` made this array from, if it did."""
    data = getattr(array.base, "base", None)
    if isinstance(data, bytes) and _npy_header_length(data):
        return data if view_of(data).__array_interface__ == array.__array_interface__ else None
    return None


def _encoded(array: Tensor) -> Array:
    blank, values = _blank(array.dtype, array.shape), np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return shallow_copy(blank, data=b"".join((blank.data, values.data)))


def _narrowed(array: Tensor, dtype: np.dtype[Any]) -> Array:
    if array.size <= BLOCK_SIZE:
        return _encoded(narrow(array, dtype))
    blank = _blank(dtype, array.shape)
    file = io.BytesIO(bytes(len(blank.data) + array.size * dtype.itemsize))  # `getvalue` gives these very bytes
    file.write(blank.data)
    file.writelines(narrow(array[block], dtype).tobytes() for block in blocks(array.shape))
    return shallow_copy(blank, data=file.getvalue())


def _view(array: Array) -> Tensor:
    return view_of(array.data) if _header_length(array) else array.numpy()


def _header_length(array: Array) -> int:
    return _npy_header_length(array.data) if array.stype == _NUMPY else 0


def _npy_header_length(data: bytes) -> int:
    length = _length_after(data[:10])
    return length if length <= len(data) else len(data)


@lru_cache(maxsize=256)
def _length_after(start: bytes) -> int:
    return 10 + int.from_bytes(start[8:], "little") if start.startswith(_NPY_1_0) else 0


@lru_cache(maxsize=4096)
def _blank(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Return an Array that has its header, and no values yet."""
    header = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return Array(str(dtype), shape, _NUMPY, header.getvalue())


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))
