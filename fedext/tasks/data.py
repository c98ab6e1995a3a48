"""A data set in memory, and the part of it that is held out."""

import dataclasses
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fedext.core.errors import SettingError

Indices: TypeAlias = NDArray[np.integer[Any]]

REGRESSION = 1  # as the number of classes: the model predicts one number
MAX_BYTES = 32 * 2**30
MAX_CLASSES = 1_000_000
HELD_OUT = 5  # one example in five
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Data:
    """A data set with its test set, as `load` gives it and as a function of your own may.

    Attributes
    ----------
    train, test
        PyTorch data sets of pairs (input, target). They are `TensorDataset`s wherever that is possible.
    classes
        The number of classes, or 1 for a regression.
    owners, test_owners
        NumPy arrays of integers from 0, which say whose each example is. With None, there is no natural split.
    encoding
        How the files became inputs and targets, in values that JSON can hold. Devices and `fedext predict` read
        their own files by it.
    input_columns
        The names of the inputs, where each is a column of numbers that `encoding` does not list.
    tokens_per_word
        The test set's tokens for each word, if the model predicts words.
    """

    train: Any
    test: Any
    classes: int
    owners: Indices | None = None
    test_owners: Indices | None = None
    encoding: Mapping[str, Any] = field(default_factory=dict)
    input_columns: Sequence[str] = ()
    tokens_per_word: float | None = None

    @classmethod
    def holding_out(cls, examples: Any, classes: int, owners: Indices | None = None) -> Self:
        """Make a fifth of the examples, or of each owner's, the test set. It is the same fifth every time.

        Examples
        --------
        Three owners have ten examples each, and so two each are held out.

        >>> import numpy as np
        >>> import torch
        >>> from torch.utils.data import TensorDataset
        >>> from fedext.tasks.datasets import Data
        >>> examples = TensorDataset(torch.zeros(30, 5), torch.arange(30) % 2)
        >>> data = Data.holding_out(examples, classes=2, owners=np.arange(30) % 3)
        >>> len(data.train), data.test_owners.tolist()
        (24, [0, 0, 1, 1, 2, 2])
        """
        train, test = hold_out(len(examples), owners)
        by_owner = (None, None) if owners is None else (owners[train], owners[test])
        return cls(_select(examples, train), _select(examples, test), classes, *by_owner)

    def for_tuning(self) -> Self:
        """Put a fifth of the training set in the test set's place, so that tuning never sees the latter."""
        split = self.holding_out(self.train, self.classes, self.owners)
        return dataclasses.replace(split, encoding=self.encoding, tokens_per_word=self.tokens_per_word)

    @cached_property
    def example(self) -> torch.Tensor:
        first: torch.Tensor = self.train[0][0]
        return first

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape)

    @cached_property
    def labels(self) -> tuple[Indices, Indices] | None:
        """Return the class of each training and test example, unless targets are numbers or sequences."""
        if self.classes == REGRESSION or torch.as_tensor(self.train[0][1]).ndim:
            return None
        return targets_of(self.train), targets_of(self.test)

    @cached_property
    def digest(self) -> str:
        """Tell whether a user's files have changed. Of a data set that loads lazily, only the labels count."""
        is_loaded = type(self.train) is TensorDataset and type(self.test) is TensorDataset
        arrays = [t.numpy() for t in (*self.train.tensors, *self.test.tensors)] if is_loaded else self.labels or ()
        crc = len(self.train)
        for array in (*arrays, *([] if self.owners is None else [self.owners])):
            crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
        return f"{crc:08x}"


def hold_out(size: int, owners: Indices | None = None) -> tuple[Indices, Indices]:
    """Return the indices that are kept, and those held out."""
    order = np.random.RandomState(0).permutation(size)
    groups = [order] if owners is None else [order[group] for group in group_by(owners[order])]
    held = np.concatenate([group[: len(group) // HELD_OUT] for group in groups])
    if not len(held):
        whose = "" if owners is None else " of one client"
        raise SettingError(f"There are too few examples to hold out a fifth: it takes at least {HELD_OUT}{whose}.")
    return np.concatenate([group[len(group) // HELD_OUT :] for group in groups]), held


def hold_out_each(size: int, owners: Indices | None, in_order: bool = False) -> tuple[Indices, Indices]:
    """Split each owner's examples by themselves, so that a device with only those holds out the same ones.

    Otherwise a deployment would train on the server's test set. With `in_order`, the last ones are held out.
    """

    @cache
    def split_of(size: int) -> Sequence[Indices]:
        return np.split(np.arange(size), [size - size // HELD_OUT]) if in_order or size < HELD_OUT else hold_out(size)

    groups = [np.arange(size)] if owners is None else group_by(owners)
    train, test = (np.concatenate([rows[split_of(len(rows))[part]] for rows in groups]) for part in (0, 1))
    return train, test


def group_by(numbers: Indices, groups: int = 0) -> list[Indices]:
    """Return the positions of 0, those of 1, and so on, in one pass."""
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers, minlength=groups))[:-1])


def is_pair(example: object) -> bool:
    """Say whether it is (tensor, target)."""
    return isinstance(example, tuple | list) and len(example) == 2 and isinstance(example[0], Tensor)


def targets_of(dataset: Any) -> NDArray[Any]:
    if type(dataset) is Subset:
        return np.take(targets_of(dataset.dataset), np.asarray(dataset.indices, dtype=int), axis=0)
    if type(dataset) is TensorDataset:
        return np.asarray(dataset.tensors[1])
    if hasattr(dataset, "targets") and getattr(dataset, "target_transform", True) is None:  # torchvision's
        return np.asarray(dataset.targets)
    return np.array([np.asarray(dataset[index][1]) for index in range(len(dataset))])


def refuse_too_large(values: int, source: object) -> None:
    """A data set may take 32 GiB in memory, or as much as the machine or container has if that is less.

    The size is worked out before the values are read: 4 bytes for each value, 8 for each byte of a text or JSON file,
    and for a pretrained model 8 for each of an example's `--max-tokens`. For more data than that, load it lazily in
    [a function of your own](docs/reference/data.md#your-own-function).

    There may be 1,000,000 classes, and 2,000,000 files in the folder of one class or of text. A WAV file may have
    64 MiB. Tables have [limits of their own](docs/reference/tables.md#limits).
    """
    limits = {"the limit is": MAX_BYTES}
    with suppress(AttributeError, OSError, ValueError):  # on a system that does not say
        limits["this machine has"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits["this container may use"] = int(Path("/sys/fs/cgroup/memory.max").read_text())
    for words, limit in limits.items():
        if 4 * values > limit:
            raise SettingError(
                f"{source} would take {round(4 * values / 2**30, 1):g} GiB in memory, and {words} {limit / 2**30:.3g}. "
                "Use less of it, or load it lazily through module:function."
            )


def zeros(shape: tuple[int, ...], source: object) -> NDArray[np.float32]:
    refuse_too_large(math.prod(shape), source)
    try:
        return np.zeros(shape, np.float32)
    except MemoryError:
        raise SettingError(f"{source} would take more memory than this process may use. Use less of it.") from None


def _select(examples: Any, indices: Indices) -> Any:
    if type(examples) is TensorDataset:
        return TensorDataset(*(tensor[torch.from_numpy(indices)] for tensor in examples.tensors))
    return Subset(examples, indices.tolist())


def standardised(
    inputs: Sequence[Tensor], targets: Sequence[Tensor], classes: list[Any], owners: Any = (None, None), axis: int = 1
) -> Data:
    """Of each pair, the first is for training. There, each slice along `axis` gets mean 0 and deviation 1, in place."""
    train = inputs[0]
    others = [other for other in range(train.ndim) if other != axis]
    count = train.numel() // train.shape[axis]
    # In doubles, so that the number of threads does not show, and never all at once.
    pieces = train.split(_ROWS_AT_ONCE)
    mean = sum(piece.double().sum(others, keepdim=True) for piece in pieces) / torch.tensor(count)
    squares = sum((piece - mean).square_().sum(others, keepdim=True) for piece in pieces)
    mean, sd = mean.float(), (squares / torch.tensor(count)).sqrt().float()
    sd[sd == 0] = 1
    train_set, test_set = (TensorDataset(x.sub_(mean).div_(sd), y) for x, y in zip(inputs, targets, strict=True))
    encoding = {"classes": classes, "means": mean.flatten().tolist(), "sds": sd.flatten().tolist()}
    return Data(train_set, test_set, len(classes) or REGRESSION, owners[0], owners[1], encoding)
