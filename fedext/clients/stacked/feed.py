"""Batches for a whole stack at once: for each client, the same that it would draw by itself."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from fedext.clients.augmentation import Augmentation, Augmented
from fedext.clients.batches import PADDING, shuffled_indices
from fedext.clients.stacked.streams import Streams

_STEPS_AT_ONCE = 32
_SHARE_OF_GPU = 0.25


@dataclass(frozen=True)
class Rows:
    """A data set that is some rows of two tensors."""

    inputs: torch.Tensor
    targets: torch.Tensor
    indices: torch.Tensor
    augmentation: Augmentation | None = None

    @classmethod
    def of(cls, dataset: Dataset[Any]) -> Self | None:
        # Exact types: a subclass may transform its examples, and draw random numbers for that.
        if type(dataset) is Subset and (whole := cls.of(dataset.dataset)):
            with suppress(IndexError, TypeError, ValueError):  # the plain path reports that for this client alone
                chosen = torch.tensor([int(index) for index in dataset.indices], dtype=torch.long)
                return replace(whole, indices=whole.indices[chosen])
        if type(dataset) is Augmented and (plain := cls.of(dataset.examples)) and not plain.augmentation:
            return replace(plain, augmentation=dataset.augmentation)
        if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
            return cls(dataset.tensors[0], dataset.tensors[1], torch.arange(len(dataset)))
        return None

    @cached_property
    def size(self) -> int:
        return len(self.indices)

    @cached_property
    def has_padding(self) -> bool:
        return self.targets.dtype == torch.long and bool((self.targets[self.indices] == PADDING).any())

    @cached_property
    def form(self) -> tuple[Any, ...]:
        return self.augmentation, *((t.shape[1:], t.dtype, t.device) for t in (self.inputs, self.targets))

    @property
    def source(self) -> tuple[int, int]:
        return id(self.inputs), id(self.targets)


def moved_to(device: torch.device, data: Sequence[Rows | None]) -> Sequence[Rows | None]:
    """Put all partitions into one pair of tensors on a GPU, so that one call there gathers a stack's batches.

    Data that would crowd the GPU, or whose partitions are unlike, stays where it is.
    """
    sources = {rows.source: rows for rows in data if rows}
    size = sum(rows.inputs.nbytes + rows.targets.nbytes for rows in sources.values())
    is_alike = len({rows.form for rows in sources.values()}) == 1
    if not is_alike or size > _SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory:
        return data
    pairs = [(rows.inputs, rows.targets) for rows in sources.values()]
    inputs, targets = ((torch.cat(own) if own[1:] else own[0]).to(device) for own in zip(*pairs, strict=True))
    starts, start = {}, 0
    for source, rows in sources.items():
        starts[source], start = start, start + len(rows.inputs)

    def moved(rows: Rows) -> Rows:
        there = Rows(inputs, targets, rows.indices + starts[rows.source], rows.augmentation)
        vars(there)["has_padding"] = rows.has_padding  # to look on the GPU would be to wait for it
        return there

    return [rows and moved(rows) for rows in data]


@dataclass(frozen=True)
class Feed:
    data: Sequence[Rows]
    streams: Streams
    device: torch.device

    def for_training(self, steps: Sequence[int], batch_size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield for each step the batches of the clients that take it."""
        return self._batches(self.streams.order_seeds, steps, batch_size)

    def sample(self, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each client's first examples for measurements."""
        return next(self._batches(self.streams.sample_seeds, [1] * len(self.data), size))

    def _batches(
        self, seeds: Sequence[int], steps: Sequence[int], size: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        data, first, at_once = self.data, self.data[0], min(steps[0], _STEPS_AT_ONCE)
        orders = [shuffled_indices(rows.size, size, seed, at_once) for rows, seed in zip(data, seeds, strict=True)]
        is_shared = all(rows.source == first.source for rows in data)
        for start in range(0, steps[0], at_once):
            count = sum(own > start for own in steps)
            chosen = torch.stack([data[own].indices.index_select(0, next(orders[own])) for own in range(count)])
            picks = chosen.view(count, at_once, size).transpose(0, 1).contiguous()
            picks = picks.to(first.inputs.device, non_blocking=True)
            for step, picked in zip(range(start, steps[0]), picks, strict=False):
                while steps[count - 1] <= step:
                    count -= 1
                if is_shared:  # as for Subsets of one data set: one call then serves all clients
                    flat, tensors = picked[:count].view(-1), (first.inputs, first.targets)
                    inputs, targets = (t.index_select(0, flat).view(count, size, *t.shape[1:]) for t in tensors)
                else:
                    pairs = list(zip(data[:count], picked, strict=False))
                    inputs = torch.stack([rows.inputs.index_select(0, own) for rows, own in pairs])
                    targets = torch.stack([rows.targets.index_select(0, own) for rows, own in pairs])
                inputs, targets = (t.to(self.device, non_blocking=t.is_cpu) for t in (inputs, targets))
                if first.augmentation:
                    inputs = first.augmentation.stacked(inputs, self.streams.generators[:count])
                yield inputs, targets
