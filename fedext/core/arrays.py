"""A model as named arrays, and which of them a gradient may move."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from fedext.core.errors import SettingError

Tensor: TypeAlias = NDArray[Any]
Arrays: TypeAlias = Mapping[str, Tensor]
Index: TypeAlias = tuple[Any, ...]

# The names that PyTorch, Keras and Flax give to running statistics.
_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance)(:\d+)?$|(^|[./])batch_stats[./]")
_VARIANCE = re.compile(r"var(iance)?(:\d+)?$")
# Neighbouring vectors of one length, each as 0, 1, + (no entry is negative) or - (some are). A mean begins at 0 and a
# variance at 1. Layer norm after a bias is 010, or once trained -+-, and neither may match.
_NEW_STATISTICS = re.compile(r"((?<=0)01|(01)+$)")
_TRAINED_STATISTICS = re.compile(r"(?:..|.(?=[0-]))(.[+1])$")

BLOCK_SIZE = 2**15  # values that are worked on at a time: their temporaries fit a processor's cache


def blocks(shape: tuple[int, ...]) -> Iterator[Index]:
    """Cut an array into views of at most `BLOCK_SIZE` values, in C order. One array may be most of a model."""
    if (size := math.prod(shape)) <= BLOCK_SIZE:
        yield (...,)
    elif rows := BLOCK_SIZE // (size // shape[0]):
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in blocks(shape[1:]))


def elementwise(function: Callable[..., Tensor], first: Tensor, *others: Tensor) -> Tensor:
    """Return `function(first, *others)`, without any temporary of the arrays' size."""
    if first.size <= BLOCK_SIZE:
        return function(first, *others)
    result = None
    for block in blocks(first.shape):
        part = function(first[block], *(other[block] for other in others))
        result = np.empty(first.shape, part.dtype) if result is None else result
        result[block] = part
    return cast(Tensor, result)


def is_finite(array: Tensor) -> bool:
    if array.size <= BLOCK_SIZE:
        return bool(np.isfinite(array).all())
    return all(np.isfinite(array[block]).all() for block in blocks(array.shape))


def widen(array: Tensor) -> Tensor:
    """Return a double-precision copy, in which sums of half-precision arrays lose nothing."""
    return array.astype(np.promote_types(array.dtype, np.float64))


def difference(array: Tensor, other: Tensor) -> Tensor:
    """Subtract in double precision."""
    result = widen(array)
    result -= other  # in place: a second copy costs as much as the subtraction
    return result


def mix(array: Tensor, other: Tensor, share: float) -> Tensor:
    """Go a `share` of the way to `other`, in double precision."""
    return elementwise(lambda a, b: (1 - share) * widen(a) + share * widen(b), array, other)


def narrow(array: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Cast to a model's dtype. A value too large for it stays finite."""
    array = np.asarray(array)
    if dtype.kind == "f" and array.dtype.itemsize > dtype.itemsize:
        with np.errstate(over="ignore"):
            if np.isfinite(narrowed := array.astype(dtype)).all():  # as nearly always, and clipping is slow
                return narrowed
        largest = float(np.finfo(dtype).max)
        array = np.where(np.isinf(array), array, np.clip(array, -largest, largest))
    return array.astype(dtype, copy=False)


def norm(arrays: Iterable[Tensor]) -> float:
    """Return the L2 norm of all the arrays as one vector."""
    return math.hypot(*map(np.linalg.norm, map(np.ravel, arrays)))  # unlike a loop, this holds one array at a time


@dataclass(frozen=True)
class Layout:
    """Some of a model's arrays are not weights, and a strategy must not step them as it does the others.

    fedext sorts the arrays when a run starts, and lists the result in the opening summary of Flower's log. Every array
    keeps its name, shape and dtype, and sums are made in double precision.

    - **Running statistics**, such as batch norm's means and variances, become the mean over a version's updates,
      because a stale update or a server optimiser could make a variance negative. If a reply holds a negative variance,
      the value that its node was sent counts instead.
    - **Integers, booleans and arrays that start with infinities**, such as counters and masks, allow no arithmetic.
      They take the values of the latest update.

    Statistics are recognised by the names that PyTorch, Keras and Flax give them. Where arrays have only numbers, as in
    a `NumPyClient`'s list, they are recognised by PyTorch's order of mean, variance and counter. Nothing marks them in
    Keras's `get_weights()`, so there their values must tell: among neighbouring vectors of one length, zeros followed
    by ones, or in a trained model a last vector with no negative entry.

    Check the summary if your model is unusual, and add what is missing with the argument `statistics`. A weight that is
    taken for a statistic is averaged, and still learns.
    """

    statistics: frozenset[str]
    carried: frozenset[str]  # taken from the latest update
    variances: frozenset[str] = frozenset()  # the statistics that must not be negative

    @classmethod
    def of(cls, model: Arrays, statistics: Collection[str | int] = ()) -> "Layout":
        """Sort arrays by name and dtype. `statistics` adds some, by name or position."""
        names = list(model)
        carried = {n for n, a in model.items() if a.dtype.kind not in "fc" or not is_finite(a)}
        numbered = dict(_numbered_batch_norms(model))
        found = {name for name in names if _STATISTIC.search(name)} | {*numbered, *numbered.values()}
        for entry in statistics:
            name = names[entry] if isinstance(entry, int) and 0 <= entry < len(names) else entry
            if not isinstance(name, str) or name not in model:
                raise SettingError(
                    f"statistics names {entry!r}, which the model lacks. Give a position below "
                    f"{len(names)} or a name such as {names[-1]!r}."
                )
            found.add(name)
        found -= carried
        # A variance begins at 1 in every framework, which tells one that has only a position.
        variances = {n for n in found if _VARIANCE.search(n) or n in numbered.values() or (model[n] == 1).all()}
        # A weight that is taken for a statistic still learns, provided that it may turn negative.
        found |= set(_likely_batch_norms(model)) - carried
        return cls(frozenset(found), frozenset(carried), frozenset(n for n in variances if "mean" not in n))

    def is_weight(self, name: str) -> bool:
        return name not in self.statistics and name not in self.carried


def _numbered_batch_norms(model: Arrays) -> Iterator[tuple[str, str]]:
    """Find PyTorch's batch norm without names: a mean, a variance, then a 0-d counter."""
    names = list(model) if all(name.isdigit() for name in model) else []
    for mean, variance, counter in zip(names, names[1:], names[2:], strict=False):
        is_counter = model[counter].ndim == 0 and model[counter].dtype.kind == "i"
        if is_counter and model[mean].ndim == 1 and model[mean].shape == model[variance].shape:
            yield mean, variance


def _likely_batch_norms(model: Arrays) -> Iterator[str]:
    """Find the statistics in a list such as Keras's: scale, offset, mean and variance, with nothing to mark them."""
    names = list(model) if all(name.isdigit() for name in model) else []
    for (shape, kind), group in groupby(names, key=lambda name: (model[name].shape, model[name].dtype.kind)):
        if len(shape) == 1 and kind == "f":
            alike = list(group)
            values = "".join(_sort_of(model[name]) for name in alike)
            for pattern in (_NEW_STATISTICS, _TRAINED_STATISTICS)[: 1 + (shape[0] > 1)]:
                for match in pattern.finditer(values):
                    yield from alike[match.start(1) : match.end(1)]


def _sort_of(vector: Tensor) -> str:
    return "0" if not vector.any() else "1" if (vector == 1).all() else "+" if (vector >= 0).all() else "-"
