"""A task is left out of the stacks if it needs a `Part` of your own, or its request sets a momentum or weight decay.

On a CPU, a stack must fit the caches. It holds up to 8 MiB of weights and optimiser state, 8 MiB of activations, and 32
clients, or 64 if the model is tiny. Where fewer than four clients of a convolutional network fit, each trains alone
with its channels last, which is faster.

On a GPU the limits are 512 MiB, 2 GiB and 256 clients. The data stays there if it takes at most a quarter of the GPU's
memory, so that a step sends only the indices of its batch. On either, at most 256 MiB of replies are made before they
are needed.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from flwr.app import MessageType
from torch.utils.data import Dataset

from fedext.clients.stacked.examination import StackableModel
from fedext.clients.stacked.feed import Rows, moved_to
from fedext.clients.stacked.lot import Lot, StackedPart, Task
from fedext.clients.stacked.mapped import Mapped
from fedext.clients.stacked.parts import SERVED
from fedext.clients.trainer import batch_size_of, merged_config, steps_of
from fedext.clients.training import Part
from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.grids.jobs import Job, Outcome
from fedext.wire import records

# The most clients in a stack, bytes of their weights, and bytes of their activations. A CPU has its caches to fit.
_LIMITS = {"cpu": (64, 8 * 2**20, 8 * 2**20), "cuda": (256, 2**29, 2**31)}
_MOST_IN_A_THREAD = 32  # so that a usual round makes more than one stack
_FEWEST_WORTH_MAPPING = 4  # with fewer, convolutions gain more from keeping their channels last
_SMALLEST_FOR_THREADS = 2**16  # bytes: with less to do in each call, threads mostly wait for the interpreter


class TorchStacker:
    """`parts` and `other_keys` are what the client follows beyond a task's size and rate."""

    def __init__(
        self,
        model: StackableModel,
        data: Sequence[Dataset[Any]],
        device: torch.device,
        parts: Sequence[type[Part]],
        other_keys: Collection[str],
    ) -> None:
        self._served = {part.key: SERVED[part] for part in parts if part in SERVED}
        self._unserved, self._other_keys = {part.key for part in parts} - self._served.keys(), set(other_keys)
        self._model, self._data, self._device = model, data, device
        self._rows_of: Callable[[int], Rows | None] = lru_cache(maxsize=4096)(lambda own: Rows.of(data[own]))
        if device.type == "cuda":
            self._rows_of = moved_to(device, list(map(Rows.of, data))).__getitem__
        step_bytes = model.bytes + keys.DEFAULT_BATCH_SIZE * model.bytes_per_example
        self.gains_from_threads = device.type == "cpu" and step_bytes >= _SMALLEST_FOR_THREADS

    @torch.no_grad()
    def train(self, members: Sequence[Task]) -> list[Outcome]:
        order = sorted(range(len(members)), key=lambda index: -members[index].steps)
        lot = Lot(self._model, [members[index] for index in order], self._device)
        outcomes = dict(zip(order, lot.train(self._parts_of(members[0].config)), strict=True))
        return [outcomes[index] for index in range(len(members))]

    def admit(self, job: Job) -> Task | None:
        """A request that is wrong in any way is left to the client itself, which has the words for it."""
        if job.request.metadata.message_type != MessageType.TRAIN:
            return None
        request, node, model = records.config_of(job.request.content), job.context.node_config, self._model
        config = merged_config(request, job.context)
        is_served = self._unserved.isdisjoint(config) and self._other_keys.isdisjoint(request)
        if node["num-partitions"] != len(self._data) or not is_served:
            return None
        rows, frozen = self._rows_of(partition := int(node["partition-id"])), config.get(keys.FROZEN_ARRAYS, [])
        if rows is None or not rows.size or (rows.augmentation and model.build_draws is None):
            return None
        if not isinstance(frozen, list) or not model.state.keys() >= set(frozen):
            return None
        parts = self._parts_of(config)
        try:
            batch_size = batch_size_of(config)
            epoch_steps = math.ceil(rows.size / batch_size)
            rate = float(config[keys.LEARNING_RATE] * config.get(keys.LR_SCALE, 1))
            steps, wishes = steps_of(config, epoch_steps), [part.kind_of(model, config, rows) for part in parts]
        except (SettingError, KeyError, TypeError, ValueError):
            return None
        if None in wishes or not (0 <= rate < math.inf and isinstance(config[keys.LEARNING_RATE], int | float)):
            return None
        size, frozen = min(batch_size, rows.size), frozenset(frozen)
        kind = (size, frozen, rows.form, model.rule.needs_one_rate and rate, *parts, *wishes)
        most = self._most(size, 1 + model.rule.models_kept + sum(part.models_kept for part in parts))
        return Task(job, kind, most, config, self._data[partition], rows, size, epoch_steps, steps, rate, frozen)

    def _parts_of(self, config: Mapping[str, Any]) -> list[type[StackedPart]]:
        return [part for key, part in self._served.items() if key in config]

    def _most(self, batch_size: int, models: int) -> int:
        model, (clients, weights, activations) = self._model, _LIMITS[self._device.type]
        clients = min(clients, _MOST_IN_A_THREAD) if self.gains_from_threads else clients
        fitting = min(clients, weights // (models * model.bytes), activations // (batch_size * model.bytes_per_example))
        is_turned = isinstance(model.way, Mapped) and model.way.has_channels_last
        return 1 if is_turned and fitting < _FEWEST_WORTH_MAPPING else max(1, fitting)
