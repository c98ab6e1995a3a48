"""Batches from a user's own DataLoader."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import torch
from flwr.app import MetricRecord, RecordDict
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fedext.clients.batches import Batch, endless, map_tensors, pair_on
from fedext.core.errors import SettingError

_POSITION_KEY = "fedext-loader"  # in a node's `context.state`
_NOT_A_PAIR = "A batch must be (inputs, targets). Pass unpack=lambda b: (b['x'], b['y'])."
_NO_BATCH = "The loader gave no batch. With drop_last, it needs a full batch of examples."


class LoaderBatches:
    """Serves a loader's batches on a device. `unpack` makes a pair (inputs, targets) of one.

    A loader whose order may be the same in every task goes on where the node's last task stopped.
    """

    def __init__(
        self, loader: DataLoader[Any], unpack: Callable[[Any], Batch] | None, device: torch.device, state: RecordDict
    ) -> None:
        if not isinstance(loader.dataset, Sized):
            raise SettingError("The loader's data set must have a length, which is the client's num-examples.")
        if type(loader.batch_sampler).__name__ == "BatchSplittingSampler":
            raise SettingError(
                "Under Opacus's BatchMemoryManager a batch is no step, so steps cannot be counted. Pass the loader "
                'itself, and save memory with grad_sample_mode="ghost" or a smaller batch.'
            )
        self._loader, self._unpack, self._device, self._state = loader, unpack, device, state
        sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if isinstance(sampler, list | tuple) and sampler is loader.batch_sampler:
            sampler = set(chain.from_iterable(sampler))
        elif isinstance(sampler, BatchSampler):
            sampler = sampler.sampler
        elif sampler is loader.batch_sampler:  # it counts batches, and only drawing them would tell their examples
            sampler = None
        draws_from_all = isinstance(sampler, RandomSampler | WeightedRandomSampler) or not isinstance(sampler, Sized)
        self.examples = len(loader.dataset) if draws_from_all else min(len(sampler), len(loader.dataset))
        is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        # A shuffle is new unless the handler seeds PyTorch each time.
        is_shuffled = is_random and sampler.generator is None
        self._order = zlib.crc32(torch.get_rng_state().numpy().data) if is_shuffled else 0
        stored: Any = state.get(_POSITION_KEY, {"order": None})
        self._first = stored["batch"] % max(1, len(loader)) if stored["order"] == self._order else 0

    @property
    def batch_size(self) -> int:
        return self._loader.batch_size or math.ceil(self.examples / max(1, len(self._loader)))

    def repeated(self) -> Iterator[Batch]:
        return map(self._pair, chain(self._rest() if self._first else (), endless(self._loader, _NO_BATCH)))

    def advance(self, steps: int) -> None:
        position = (self._first + steps) % len(self._loader)
        if position != self._first:
            self._state[_POSITION_KEY] = MetricRecord({"batch": position, "order": self._order})

    def sample(self, count: int, size: int) -> Iterator[Batch]:
        with torch.random.fork_rng(devices=[]):  # leave the training's shuffle as it would have been
            return iter(list(islice(self._examples() if size == 1 else self.repeated(), count)))

    def everything(self) -> Iterator[tuple[Batch, int]]:
        for batch in self._loader:
            yield (pair := self._pair(batch)), _size_of(pair)

    def _pair(self, batch: Any) -> Batch:
        return pair_on(self._device, self._unpack(batch) if self._unpack else batch, _NOT_A_PAIR)

    def _rest(self) -> Iterable[Any]:
        """Skip the batches that are done, if possible without loading them."""
        loader = self._loader
        if (
            type(loader) is not DataLoader
            or loader.batch_sampler is None
            or isinstance(loader.dataset, IterableDataset)
        ):
            return islice(loader, self._first, None)
        kept = ("collate_fn", "generator", "num_workers", "worker_init_fn", "pin_memory")
        rest = islice(loader.batch_sampler, self._first, None)
        return DataLoader(loader.dataset, batch_sampler=rest, **{name: getattr(loader, name) for name in kept})

    def _examples(self) -> Iterator[Batch]:
        for batch in self.repeated():
            for row in range(_size_of(batch)):
                yield tuple(map_tensors(batch, itemgetter(slice(row, row + 1))))


def _size_of(batch: Batch) -> int:
    tensors: list[Any] = []
    map_tensors(batch, tensors.append)
    return len(tensors[0])
