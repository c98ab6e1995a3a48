"""The one training loop. What an algorithm adds to it is a `Part`."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import torch
from flwr.app import RecordDict
from torch import nn

from fedext.clients.batches import Batch
from fedext.clients.losses import Loss, is_torchs, loss_on, option_of
from fedext.clients.models import set_training
from fedext.clients.stepping import PlainSGD, StepOptions, Stepper
from fedext.core import keys
from fedext.core.errors import SettingError


@dataclass
class Training:
    """One task on a client.

    `sample(count, size)` gives batches for measurements, from a stream of their own, so that measuring leaves the
    training's batches as they were. `everything()` goes through the data once, giving each batch with its size.
    `received` holds what the server attached, as {attachment: {name: tensor}}.
    Parts add to `metrics`, call `attach`, and name arrays to be `withheld`.
    """

    model: nn.Module
    loss: Loss
    optimizer: torch.optim.Optimizer | PlainSGD
    batches: Iterator[Batch]
    sample: Callable[[int, int], Iterator[Batch]]
    batch_size: int
    examples: int
    epoch_steps: int
    config: Mapping[str, Any]
    state: RecordDict
    received: Mapping[str, Mapping[str, torch.Tensor]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    attachments: dict[str, Mapping[str, torch.Tensor]] = field(default_factory=dict)
    withheld: set[str] = field(default_factory=set)
    everything: Callable[[], Iterable[tuple[Batch, int]]] = tuple
    options: StepOptions = field(default_factory=StepOptions)

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the weights that need a gradient, but for any that the optimiser was not given."""
        moved = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        unfrozen = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        return {name: p for name, p in unfrozen.items() if id(p) in moved} or unfrozen

    def follow(self, key: str) -> Any:
        """Read an instruction, and confirm it in the reply."""
        value = self.config[key]
        self.metrics[key] = len(value) if isinstance(value, list) else value
        return value

    def attach(self, attachment: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Upload what the task `collects`, by the model's names. An array that is left out is sent as zeros."""
        self.attachments[attachment] = tensors


class Part:
    """An addition to the loop. It is built before the first step, if the config holds its `key`.

    Its constructor calls `training.follow(key)`, which returns the instruction's value and confirms it to the server.
    """

    key: ClassVar[str]

    def __init__(self, training: Training) -> None:
        self.training = training

    def after_backward(self) -> None:
        """The batch's gradients are there, and the optimiser has yet to use them."""

    def penalty(self) -> torch.Tensor | float:
        """Return the term whose gradient `after_backward` adds. Only an optimiser that reads the loss asks for it."""
        return 0.0

    def after_step(self, batch: Batch) -> None:
        """The optimiser has moved the model."""

    def finish(self) -> None:
        """The last step has been taken."""


def take_steps(training: Training, steps: int, known_parts: Sequence[type[Part]]) -> None:
    """Take `steps` steps, or as many as fit the config's `stop-seconds`, and at least one.

    A GPU loads its libraries and kernels in the first step, which says nothing of its speed. So there, that
    step is counted as no longer than the others' mean, and a probe takes one more step, which is not counted.
    """
    started = time.perf_counter()
    stop_at = started + training.config.get(keys.STOP_SECONDS, math.inf)
    if is_torchs(training.loss) and option_of(training.loss, "reduction") == "none":
        raise SettingError('The loss must give one number for a batch: leave out reduction="none".')
    set_training(training.model)
    device = next(training.model.parameters()).device
    autocast, warms_up = partial(training.options.autocast, device), device.type != "cpu"
    spare_steps = int(warms_up and keys.is_probe(training.config))
    with autocast():  # parts run the model too
        parts = [part(training) for part in known_parts if part.key in training.config]

    def adjust() -> None:
        for part in parts:
            part.after_backward()

    stepper = Stepper(training.optimizer, training.options, adjust, lambda: sum(part.penalty() for part in parts))
    losses: list[torch.Tensor] = []
    began = first_ended = time.perf_counter()
    with stepper.attached():
        for batch in islice(training.batches, steps + spare_steps):
            losses.append(stepper.step(partial(loss_on, training.model, batch, training.loss)))
            for part in parts:
                with autocast():
                    part.after_step(batch)
            if warms_up and len(losses) == 1:
                first_ended = _time_after(losses[0])
            if time.perf_counter() >= stop_at and len(losses) > spare_steps:
                break
    if warms_up and len(losses) > 1:
        usual = 0 if spare_steps else (_time_after(losses[-1]) - first_ended) / (len(losses) - 1)
        started += max(0, first_ended - began - usual)
        del losses[:spare_steps]
    for part in parts:
        with autocast():
            part.finish()
    # A batch that is empty, or all padding, has no mean. Reading the losses also waits for a GPU.
    known = [loss for loss in _read(losses) if not math.isnan(loss)]
    training.metrics[keys.LOCAL_STEPS] = len(losses)
    training.metrics[keys.TRAIN_LOSS] = sum(known) / len(known) if known else math.nan
    training.metrics[keys.COMPUTE_SECONDS] = time.perf_counter() - started


def _read(losses: Sequence[torch.Tensor]) -> list[float]:
    """All at once, since each read is a round trip to a GPU."""
    return torch.stack([loss.reshape(()) for loss in losses]).tolist() if losses else []


def _time_after(loss: torch.Tensor) -> float:
    float(loss)  # waits for all that a GPU has been given
    return time.perf_counter()
