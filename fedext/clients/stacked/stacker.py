"""Decides which of a `TorchClient`'s tasks can train together, and turns their requests into replies."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from flwr.app import Message, MessageType, MetricRecord
from torch.utils.data import Dataset

from fedext.clients.batches import Batches, Rows, stacked_batches
from fedext.clients.parts import Frozen, MeasuredStart, Probe, Proximal, ScaledRate
from fedext.clients.stacked.examination import StackableModel
from fedext.clients.stacked.stack import Stack
from fedext.clients.trainer import draw_seeds, merged_config, steps_of
from fedext.clients.training import Part
from fedext.core import checks, keys
from fedext.core.errors import SettingError
from fedext.grids.jobs import Job, StackMember
from fedext.wire import records

# The most clients in a stack, bytes of their weights, and bytes of their activations. A CPU has its caches to fit.
_LIMITS = {"cpu": (64, 4 * 2**20, 8 * 2**20), "cuda": (256, 2**29, 2**31)}
_SMALLEST_FOR_THREADS = 2**18  # bytes: with less to do in each call, threads mostly wait for the interpreter
# A task for any other part goes through the client itself.
_SERVED = (ScaledRate, Probe, Frozen, Proximal, MeasuredStart)
_CONFIRMED_KEYS = (keys.LR_SCALE, keys.PROBE, keys.PROXIMAL_MU, keys.MEASURE_START)


@dataclass(frozen=True)
class _Task(StackMember):
    config: Mapping[str, Any]
    rows: Rows
    batch_size: int
    epoch_steps: int
    steps: int
    rate: float
    mu: float
    frozen: frozenset[str]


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
        self._unserved, self._other_keys = {part.key for part in parts if part not in _SERVED}, set(other_keys)
        self._model, self._data, self._device = model, data, device
        self._rows_of = lru_cache(maxsize=4096)(lambda partition: Rows.of(data[partition]))
        step_bytes = model.bytes + keys.DEFAULT_BATCH_SIZE * model.bytes_per_example
        self.gains_from_threads = device.type == "cpu" and step_bytes >= _SMALLEST_FOR_THREADS

    @torch.no_grad()
    def train(self, members: Sequence[_Task]) -> list[Message]:
        started, order = time.perf_counter(), sorted(range(len(members)), key=lambda index: -members[index].steps)
        tasks = [members[index] for index in order]
        stack = self._stack(tasks)
        step, totals = self._model.step(stack, tasks[0].frozen), torch.zeros(len(tasks), device=self._device)
        seeds = [draw_seeds(torch.Generator().manual_seed(task.job.seed))[0] for task in tasks]
        data, steps = [task.rows for task in tasks], [task.steps for task in tasks]
        unlabelled = torch.zeros_like(totals)  # batches, which a task's mean loss leaves out
        for inputs, targets in stacked_batches(data, seeds, steps, tasks[0].batch_size, self._device):
            losses = step(inputs, targets)
            if stack.has_padding:
                unlabelled[: len(losses)].add_(losses.isnan())
                losses = losses.where(~losses.isnan(), 0)
            (totals if len(losses) == len(totals) else totals[: len(losses)]).add_(losses)
        trained = {name: array.numpy(force=True) for name, array in stack.arrays.items() if name not in tasks[0].frozen}
        seconds = (time.perf_counter() - started) / len(tasks)
        replies: dict[int, Message] = {}
        for row, (task, total, skipped) in enumerate(zip(tasks, totals.tolist(), unlabelled.tolist(), strict=True)):
            arrays = {} if task.config.get(keys.PROBE) else {name: array[row, ...] for name, array in trained.items()}
            (name, sent), at_start = records.model_of(task.job.request), {}
            if keys.MEASURE_START in task.config:
                dataset = self._data[int(task.job.context.node_config["partition-id"])]
                at_start = self._model.start_metrics(sent, Batches(dataset, self._device))
            metrics = _metrics(task, at_start, total / (task.steps - skipped or math.nan), seconds)
            content = records.content_of({name: records.encode(arrays), "metrics": metrics})
            replies[order[row]] = Message(content, reply_to=task.job.request)
        return [replies[index] for index in range(len(members))]

    def admit(self, job: Job) -> _Task | None:
        """A request that is wrong in any way is left to the client itself, which has the words for it."""
        if job.request.metadata.message_type != MessageType.TRAIN:
            return None
        request, node = records.config_of(job.request.content), job.context.node_config
        config = merged_config(request, job.context)
        is_served = self._unserved.isdisjoint(config) and self._other_keys.isdisjoint(request)
        if node["num-partitions"] != len(self._data) or not is_served:
            return None
        rows, frozen = self._rows_of(node["partition-id"]), config.get(keys.FROZEN_ARRAYS, [])
        if rows is None or not rows.size or not isinstance(frozen, list) or not self._model.state.keys() >= set(frozen):
            return None
        try:
            batch_size = checks.whole(keys.BATCH_SIZE, config.get(keys.BATCH_SIZE, keys.DEFAULT_BATCH_SIZE))
            epoch_steps = math.ceil(rows.size / batch_size)
            rate = float(config[keys.LEARNING_RATE] * config.get(keys.LR_SCALE, 1))
            mu, steps = float(config.get(keys.PROXIMAL_MU, 0) + 0), steps_of(config, epoch_steps)
        except (SettingError, KeyError, TypeError, ValueError):
            return None
        if not (0 <= rate < math.inf and mu >= 0 and isinstance(config[keys.LEARNING_RATE], int | float)):
            return None
        batch_size, (clients, weights, activations) = min(batch_size, rows.size), _LIMITS[self._device.type]
        fitting = min(weights // self._model.bytes, activations // (batch_size * self._model.bytes_per_example))
        most = max(1, min(clients, fitting))
        kind = (batch_size, frozenset(frozen), mu > 0, rows.form)
        return _Task(job, kind, most, config, rows, batch_size, epoch_steps, steps, rate, mu, frozenset(frozen))

    def _stack(self, tasks: Sequence[_Task]) -> Stack:
        models = [records.decode(records.model_of(task.job.request)[1]) for task in tasks]
        arrays = {}
        for name, like in self._model.state.items():
            arrays[name] = torch.from_numpy(np.stack([model.pop(name) for model in models])).to(like).contiguous()
            if arrays[name].shape[1:] != like.shape:
                raise ValueError(f"{name} has another shape")
        if any(models):
            raise ValueError("the request has arrays that the model lacks")
        rates, mus = torch.tensor([(task.rate, task.mu) for task in tasks], dtype=torch.float64, device=self._device).T
        trained = [name for name in self._model.trainable if name not in tasks[0].frozen]
        has_padding = any(task.rows.has_padding for task in tasks)
        return Stack(arrays, trained, rates, mus if tasks[0].mu else None, self._model.rule, has_padding)


def _metrics(task: _Task, at_start: Mapping[str, float], loss: float, seconds: float) -> MetricRecord:
    """Those of the plain path, in its order."""
    config = task.config
    metrics: dict[str, Any] = {keys.NUM_EXAMPLES: task.rows.size}
    metrics |= {key: config[key] for key in _CONFIRMED_KEYS if key in config}
    if config.get(keys.PROBE):
        metrics[keys.EPOCH_STEPS] = task.epoch_steps
    if keys.FROZEN_ARRAYS in config:
        metrics[keys.FROZEN_ARRAYS] = len(config[keys.FROZEN_ARRAYS])
    measured = {keys.LOCAL_STEPS: task.steps, keys.TRAIN_LOSS: loss, keys.COMPUTE_SECONDS: seconds}
    return records.metric_record({**metrics, **at_start, **measured})
