"""Tasks that train together, from their requests to their replies. `Training` is this for a single task."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from flwr.app import Message, RecordDict
from torch.utils.data import Dataset

from fedext.clients.stacked.examination import StackableModel
from fedext.clients.stacked.feed import Feed, Rows
from fedext.clients.stacked.rules import Rates, Tensors
from fedext.clients.stacked.stack import Stack
from fedext.clients.stacked.streams import Streams
from fedext.clients.training import Part
from fedext.core import keys
from fedext.core.arrays import Arrays
from fedext.grids.jobs import Outcome, StackMember
from fedext.wire import records


@dataclass(frozen=True)
class Task(StackMember):
    config: Mapping[str, Any]
    dataset: Dataset[Any]
    rows: Rows
    batch_size: int
    epoch_steps: int
    steps: int
    rate: float
    frozen: frozenset[str]


class Lot:
    """Parts add to each task's `metrics`, to the `attachments`, and to the `states` of tasks that change theirs."""

    def __init__(self, model: StackableModel, tasks: Sequence[Task], device: torch.device) -> None:
        self._started = time.perf_counter()
        self.model, self.tasks, self.device, self.frozen = model, tasks, device, tasks[0].frozen
        sent, versions = records.decode_distinct([records.model_of(task.job.request)[1] for task in tasks])
        chosen = torch.tensor(versions).to(device, non_blocking=True)
        if any(arrays.keys() != model.state.keys() for arrays in sent):
            raise ValueError("the request's arrays are not the model's")
        streams = Streams([task.job.seed for task in tasks], model.build_draws or 0)
        self.feed = Feed([task.rows for task in tasks], streams, device)
        self.stack = Stack(
            {name: array.index_select(0, chosen) for name, array in self.stacked(sent, model.state).items()},
            [name for name in model.trainable if name not in self.frozen],
            Rates(self.each(task.rate for task in tasks), tasks[0].rate),
            *(streams, any(task.rows.has_padding for task in tasks), model.rule, model.clip_norm),
        )
        self.step = model.way.step(self.stack, self.frozen)
        self.metrics: list[dict[str, Any]] = [{keys.NUM_EXAMPLES: task.rows.size} for task in tasks]
        self.attachments: dict[str, Tensors] = {}
        self.states: dict[int, RecordDict] = {}

    def stacked(self, models: Sequence[Arrays], names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Put these arrays of each client's together, as the model has them."""
        stacked = {}
        for name in names:
            like, array = self.model.state[name], torch.from_numpy(np.stack([model[name] for model in models]))
            if array.shape[1:] != like.shape:
                raise ValueError(f"{name} has another shape")
            stacked[name] = array.to(like, non_blocking=True).contiguous()
        return stacked

    def each(self, numbers: Iterable[float]) -> torch.Tensor:
        return torch.tensor(list(numbers), dtype=torch.float64).to(self.device, non_blocking=True)

    def follow(self, key: str) -> list[Any]:
        """Read each task's instruction, and confirm it in the reply."""
        values = [task.config[key] for task in self.tasks]
        self.report(key, (len(value) if isinstance(value, list) else value for value in values))
        return values

    def report(self, key: str, values: Iterable[Any]) -> None:
        for metrics, value in zip(self.metrics, values, strict=True):
            metrics[key] = value

    def train(self, kinds: Sequence[type["StackedPart"]]) -> list[Outcome]:
        parts, steps = [kind(self) for kind in kinds], [task.steps for task in self.tasks]
        totals, unlabelled = torch.zeros(2, len(steps), device=self.device)  # a mean loss leaves out such batches
        for inputs, targets in self.feed.for_training(steps, self.tasks[0].batch_size):
            losses = self.step.take(inputs, targets)
            for part in parts:
                part.after_step(inputs, targets)
            if self.stack.has_padding:
                unlabelled[: len(losses)].add_(losses.isnan())
                losses = losses.where(~losses.isnan(), 0)
            (totals if losses.shape == totals.shape else totals[: len(losses)]).add_(losses)
        for part in parts:
            part.finish()
        sums = zip(steps, totals.tolist(), unlabelled.tolist(), strict=True)
        self.report(keys.LOCAL_STEPS, steps)
        self.report(keys.TRAIN_LOSS, (total / (count - skipped or math.nan) for count, total, skipped in sums))
        return self._outcomes()

    def _outcomes(self) -> list[Outcome]:
        tensors = {name: array for name, array in self.stack.arrays.items() if name not in self.frozen}
        tensors |= {
            f"{attachment}/{name}": given[name] if name in given else torch.zeros_like(like)
            for attachment, given in self.attachments.items()
            for name, like in tensors.items()
            if like.is_floating_point()
        }
        uploads = records.encode_rows({name: t.numpy(force=True) for name, t in tensors.items()}, len(self.tasks))
        self.report(keys.COMPUTE_SECONDS, [(time.perf_counter() - self._started) / len(self.tasks)] * len(self.tasks))
        outcomes = []
        for row, (task, metrics) in enumerate(zip(self.tasks, self.metrics, strict=True)):
            arrays = records.encode({}) if task.config.get(keys.PROBE) else uploads[row]
            request = task.job.request
            named = {records.model_of(request)[0]: arrays, "metrics": records.metric_record(metrics)}
            outcomes.append(Outcome(Message(records.content_of(named), reply_to=request), self.states.get(row)))
        return outcomes


class StackedPart:
    """Does for a whole lot what the part that it `serves` does for one task."""

    serves: ClassVar[type[Part]]
    models_kept: ClassVar[int] = 0  # further copies of the weights that each step goes through

    def __init__(self, lot: Lot) -> None:
        self.lot = lot

    @classmethod
    def kind_of(cls, model: StackableModel, config: Mapping[str, Any], rows: Rows) -> object:
        """Return what the tasks of one lot must agree on, or None for a task that must train alone."""
        return ()

    def after_step(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        """The first clients have moved."""

    def finish(self) -> None:
        """The last step has been taken."""
