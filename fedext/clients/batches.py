"""Batches from any PyTorch data set."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from fedext.core.errors import SettingError

Batch: TypeAlias = tuple[Any, Any]
Collate: TypeAlias = Callable[[list[Any]], Batch]

PADDING = -100  # the label that PyTorch's losses skip
_HUGGING_FACE_INPUTS = {"input_ids", "pixel_values", "input_values", "input_features"}
_NOT_AN_EXAMPLE = (
    "An example must be a pair (inputs, target). For other data, give TorchClient a `collate` "
    "function that turns a list of examples into (inputs, targets)."
)


class Batches:
    """Serves pairs (inputs, targets) on a device. `collate` makes one from a list of examples."""

    def __init__(self, dataset: Dataset[Any], device: torch.device, collate: Collate | None = None) -> None:
        if not isinstance(dataset, Sized) or isinstance(dataset, DataLoader):
            raise SettingError(
                "A client's data must be a data set with a length. For a DataLoader, see fedext.clients.train."
            )
        self.size = len(dataset)
        self._dataset, self._device, self._collate = dataset, device, collate

    def shuffled(self, batch_size: int, seed: int) -> Iterator[Batch]:
        """Go through the data again and again, each time in a new order.

        An epoch's last batch is topped up from the next. So every step is the same work, and batch norm never
        meets a batch of one.
        """
        batch_size = min(batch_size, self.size)
        if isinstance(self._dataset, IterableDataset):  # it has no index, so only the start can be drawn
            complaint = "The data set yielded nothing. It must be possible to iterate it again."
            examples = islice(endless(self._dataset, complaint), seed % self.size, None)
            while True:
                yield self._assemble(list(islice(examples, batch_size)))
        for indices in shuffled_indices(self.size, batch_size, seed):
            yield self._take(self._dataset, indices)

    def in_order(self, batch_size: int) -> Iterator[tuple[Batch, int]]:
        """Go through the data once, yielding each batch with its size."""
        dataset: Dataset[Any] = self._dataset
        if isinstance(dataset, IterableDataset):
            examples = iter(dataset)
            while chunk := list(islice(examples, batch_size)):
                yield self._assemble(chunk), len(chunk)
            return
        for start in range(0, self.size, batch_size):
            stop = min(start + batch_size, self.size)
            if type(dataset) is TensorDataset and self._collate is None:
                copies = [tensor[start:stop].clone() for tensor in dataset.tensors]  # a model may work in place
                yield pair_on(self._device, copies, _NOT_AN_EXAMPLE), stop - start
            else:
                yield self._take(dataset, torch.arange(start, stop)), stop - start

    def _take(self, dataset: Dataset[Any], indices: torch.Tensor) -> Batch:
        # Exact types: a subclass may transform its examples in __getitem__.
        if type(dataset) is Subset:
            return self._take(dataset.dataset, torch.tensor([int(dataset.indices[i]) for i in indices.tolist()]))
        if type(dataset) is TensorDataset and self._collate is None:
            taken = [_rows(tensor, indices).to(self._device, non_blocking=tensor.is_cpu) for tensor in dataset.tensors]
            return pair_on(self._device, taken, _NOT_AN_EXAMPLE)
        return self._assemble([dataset[index] for index in indices.tolist()])

    def _assemble(self, examples: list[Any]) -> Batch:
        return pair_on(self._device, (self._collate or default_collate)(examples), _NOT_AN_EXAMPLE)


def _rows(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`index_select` is several times as fast, but takes no index from the end and keeps no unusual layout."""
    is_usual = tensor.is_cpu and tensor.is_contiguous() and int(indices.min()) >= 0
    return tensor.index_select(0, indices) if is_usual else tensor[indices]


def endless(source: Iterable[Any], complaint: str) -> Iterator[Any]:
    """Iterate again and again. Unlike `itertools.cycle` it keeps nothing, so a loader shuffles anew."""
    while True:
        is_empty = True
        for item in source:
            is_empty = False
            yield item
        if is_empty:
            raise SettingError(complaint)


def pair_on(device: torch.device, batch: Any, complaint: str) -> Batch:
    if isinstance(batch, Mapping) and {"label", "labels"} & batch.keys() and _HUGGING_FACE_INPUTS & batch.keys():
        named = {"labels" if key == "label" else key: value for key, value in batch.items()}
        batch = named, named["labels"]  # such a model takes its labels too, and some make further inputs of them
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise SettingError(complaint)
    return tuple(map_tensors(batch, lambda tensor: tensor.to(device)))


def shuffled_indices(size: int, batch_size: int, seed: int, batches: int = 1) -> Iterator[torch.Tensor]:
    """Cut one shuffle after another into pieces of `batches` batches."""
    generator, count = torch.Generator().manual_seed(seed), batches * batch_size
    order = torch.empty(0, dtype=torch.long)
    while True:
        if (missing := count - len(order)) > 0:
            order = torch.cat([order, *(torch.randperm(size, generator=generator) for _ in range(-(-missing // size)))])
        yield order[:count]
        order = order[count:]


def map_tensors(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to each tensor in nested lists and mappings, and to anything else that can be moved."""
    if isinstance(value, Mapping):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if hasattr(value, "to"):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_tensors(item, function) for item in value]
    return value
