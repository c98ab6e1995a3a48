"""The parts of the training loop, for a whole stack. Each is tested against the part that it serves."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fedext.clients import baselines, parts
from fedext.clients.batches import Batches
from fedext.clients.losses import classification_loss
from fedext.clients.stacked.examination import StackableModel
from fedext.clients.stacked.feed import Rows
from fedext.clients.stacked.lot import Lot, StackedPart
from fedext.clients.stacked.rules import SGD, Rates, Tensors, column
from fedext.clients.stacked.stack import Stack, norms
from fedext.core import keys
from fedext.wire import records


class _Confirmed(StackedPart):
    """The lot has followed it from the start."""

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        lot.follow(self.serves.key)


class ScaledRate(_Confirmed):
    serves = parts.ScaledRate


class Frozen(_Confirmed):
    serves = parts.Frozen


class Probe(_Confirmed):
    serves = parts.Probe

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        for task, metrics in zip(lot.tasks, lot.metrics, strict=True):
            if task.config[keys.PROBE]:
                metrics[keys.EPOCH_STEPS] = task.epoch_steps


class Proximal(StackedPart):
    serves = parts.Proximal

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        if any(values := lot.follow(keys.PROXIMAL_MU)):
            mus = lot.each(values)
            lot.stack.anchors = {name: (lot.stack.arrays[name].clone(), mus) for name in lot.stack.trained}

    @classmethod
    def kind_of(cls, model: StackableModel, config: Mapping[str, Any], rows: Rows) -> object:
        return config[keys.PROXIMAL_MU] > 0 if config[keys.PROXIMAL_MU] >= 0 else None


class MeasuredStart(_Confirmed):
    serves = parts.MeasuredStart

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        for task, metrics in zip(lot.tasks, lot.metrics, strict=True):
            metrics |= lot.model.start_metrics(records.model_of(task.job.request)[1], Batches(task.dataset, lot.device))

    @classmethod
    def kind_of(cls, model: StackableModel, config: Mapping[str, Any], rows: Rows) -> object:
        """Augmented data would draw from the global generator, and a node that trains alone starts elsewhere."""
        return None if rows.augmentation or keys.TRAIN_ALONE in config else ()


class MeasuredEnds(_Confirmed):
    serves = parts.MeasuredEnds

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        self._batch = lot.feed.sample(lot.tasks[0].batch_size)
        self._losses, self._gradients = lot.step.measure(*self._batch, batch_statistics=True)
        if keys.SEND_GRADIENT in lot.tasks[0].config and lot.follow(keys.SEND_GRADIENT)[0]:
            lot.attachments[keys.GRADIENT] = self._gradients

    @classmethod
    def kind_of(cls, model: StackableModel, config: Mapping[str, Any], rows: Rows) -> object:
        return keys.SEND_GRADIENT in config, bool(config.get(keys.SEND_GRADIENT))

    def finish(self) -> None:
        losses, gradients = self.lot.step.measure(*self._batch, batch_statistics=True)
        turns = norms({name: gradient - self._gradients[name] for name, gradient in gradients.items()})
        self.lot.report(keys.START_LOSS, self._losses.tolist())
        for key, changes in ((keys.LOSS_CHANGE, (losses - self._losses).abs()), (keys.GRADIENT_CHANGE, turns)):
            self.lot.report(key, changes.nan_to_num(0, 0).tolist())


def _load_personal(lot: Lot, arrays: Tensors) -> None:
    for row, task in enumerate(lot.tasks):
        if stored := parts.personal_arrays(task.job.context.state):
            own = records.decode(stored)
            for name, array in lot.stacked([own], own).items():
                arrays[name][row] = array[0]


def _keep_personal(lot: Lot, arrays: Tensors) -> None:
    frozen = lot.model.frozen | (lot.frozen & lot.model.parameters)
    kept = {name: array.numpy(force=True) for name, array in arrays.items() if name not in frozen}
    for row, task in enumerate(lot.tasks):
        own = {name: array[row, ...] for name, array in kept.items()}
        if not any(np.isnan(array).any() for array in own.values()):
            lot.states[row] = records.detach(task.job.context.state)
            lot.states[row][parts.PERSONAL_KEY] = records.encode(own)


class Personal(StackedPart):
    """A plain step and then a pull towards the shared model are `personal_step`."""

    serves, models_kept = parts.Personal, 1

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        shared, strengths = lot.stack, lot.each(lot.follow(keys.PERSONAL_LAMBDA))
        rates = shared.rates.each * lot.each(lot.follow(keys.PERSONAL_LR_SCALE))
        fisher = self._fisher(min(lot.follow(keys.FISHER_EXAMPLES)[0], lot.tasks[0].rows.size))
        self._pulls = {}
        for name in shared.trained:
            tie = column(rates * strengths, shared.arrays[name]) * fisher.get(name, 1.0)
            self._pulls[name] = tie.div_(1 + tie)
        self._arrays = {name: array.clone() for name, array in shared.arrays.items()}
        _load_personal(lot, self._arrays)
        own = Stack(self._arrays, shared.trained, Rates(rates, math.nan), shared.streams, shared.has_padding)
        self._step = lot.model.way.step(own, lot.frozen)

    @classmethod
    def kind_of(cls, model: StackableModel, config: Mapping[str, Any], rows: Rows) -> object:
        return min(config[keys.FISHER_EXAMPLES], rows.size)

    def after_step(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        self._step.take(inputs, targets)
        count = inputs.shape[0]
        for name, pull in self._pulls.items():
            self._arrays[name][:count].lerp_(self.lot.stack.arrays[name][:count], pull[:count])

    def finish(self) -> None:
        _keep_personal(self.lot, self._arrays)

    def _fisher(self, examples: int) -> Tensors:
        """As `fisher_diagonal`."""
        if not examples:
            return {}
        squares = self.lot.step.squared_gradients(*self.lot.feed.sample(examples))
        sums = torch.stack([square.reshape(len(square), -1).sum(1) for square in squares.values()])
        means = sums.sum(0) / sum(square[0].numel() for square in squares.values())
        is_usable = (means > 0) & means.isfinite()
        return {
            name: square.div_(column(means, square)).masked_fill_(column(is_usable, square) == 0, 1)
            for name, square in squares.items()
        }


class Alone(_Confirmed):
    serves = baselines.Alone

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        _load_personal(lot, lot.stack.arrays)

    def finish(self) -> None:
        _keep_personal(self.lot, self.lot.stack.arrays)


class Corrected(_Confirmed):
    serves, models_kept = baselines.Corrected, 1

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        attached = [records.decode(task.job.request.content.array_records[keys.ATTACHMENTS]) for task in lot.tasks]
        corrections = [{name: own[f"{keys.CORRECTION}/{name}"] for name in lot.stack.trained} for own in attached]
        lot.stack.corrections = lot.stacked(corrections, lot.stack.trained)
        lot.report(keys.STEP_RATE, (task.rate for task in lot.tasks))

    @classmethod
    def kind_of(cls, model: StackableModel, config: Mapping[str, Any], rows: Rows) -> object:
        return () if isinstance(model.rule, SGD) and not model.rule.momentum else None


class MeasuredReach(StackedPart):
    serves = baselines.MeasuredReach

    @classmethod
    def kind_of(cls, model: StackableModel, config: Mapping[str, Any], rows: Rows) -> object:
        return () if isinstance(model.rule, SGD) else None

    def finish(self) -> None:
        for task, metrics in zip(self.lot.tasks, self.lot.metrics, strict=True):
            pull = task.rate * task.config.get(keys.PROXIMAL_MU, 0)
            metrics[keys.REACH] = baselines.reach_of(task.steps, pull, vars(self.lot.model.rule))


class MeasuredUtility(StackedPart):
    serves = baselines.MeasuredUtility

    def __init__(self, lot: Lot) -> None:
        super().__init__(lot)
        self._squares, self._counts = torch.zeros(2, len(lot.tasks), dtype=torch.float64, device=lot.device)

    @classmethod
    def kind_of(cls, model: StackableModel, config: Mapping[str, Any], rows: Rows) -> object:
        has_labels = rows.targets.ndim == 1 and rows.targets.dtype == torch.long
        return () if model.loss is classification_loss and has_labels else None

    def after_step(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        losses = torch.nn.functional.cross_entropy(self.lot.step.outputs.float().mT, targets, reduction="none")
        self._squares[: len(losses)].add_(losses.square().nansum(1))
        self._counts[: len(losses)].add_((~losses.isnan()).sum(1))

    def finish(self) -> None:
        roots, tasks = (self._squares / self._counts).sqrt().tolist(), self.lot.tasks
        seen = (min(task.steps * task.batch_size, task.rows.size) for task in tasks)
        self.lot.report(keys.UTILITY, (count * root for count, root in zip(seen, roots, strict=True)))


_ALL: Sequence[type[StackedPart]] = (
    *(Alone, ScaledRate, Frozen, Probe, Proximal, MeasuredStart, MeasuredEnds, Personal),
    *(Corrected, MeasuredReach, MeasuredUtility),
)
SERVED = {part.serves: part for part in _ALL}
