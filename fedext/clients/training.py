"""The one training loop. What an algorithm adds to it is a `Part`."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import torch
from flwr.app import RecordDict
from torch import nn

from fedext.clients.batches import Batch
from fedext.clients.models import Loss, loss_on
from fedext.core import keys


class PlainSGD:
    """`torch.optim.SGD` without options. That one imports PyTorch's compiler, which a SuperNode would pay for with
    seconds in every task."""

    def __init__(self, parameters: list[torch.nn.Parameter], lr: float) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": lr}]

    def zero_grad(self) -> None:
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def step(self, closure: Callable[[], torch.Tensor]) -> torch.Tensor:
        loss, (group,) = closure(), self.param_groups
        with torch.no_grad():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-group["lr"])
        return loss


@dataclass
class Training:
    """One task on a client.

    `sample(count, size)` gives batches for measurements, from a stream of their own, so that measuring leaves the
    training's batches as they were. `received` holds what the server attached, as {attachment: {name: tensor}}.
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

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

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

    def after_step(self, batch: Batch) -> None:
        """The optimiser has moved the model."""

    def finish(self) -> None:
        """The last step has been taken."""


def take_steps(training: Training, steps: int, known_parts: Sequence[type[Part]]) -> None:
    """Take `steps` steps, or as many as fit the config's `stop-seconds`, and at least one."""
    started = time.perf_counter()
    stop_at = started + training.config.get(keys.STOP_SECONDS, math.inf)
    training.model.train()
    parts = [part(training) for part in known_parts if part.key in training.config]

    def backward(batch: Batch) -> Any:
        training.optimizer.zero_grad()
        loss = loss_on(training.model, batch, training.loss)
        if loss.requires_grad:  # it does not if all that it depends on is frozen
            loss.backward()
        for part in parts:
            part.after_backward()
        return loss.detach()

    losses = []
    for batch in islice(training.batches, steps):
        losses.append(training.optimizer.step(partial(backward, batch)))  # as a closure, which some optimisers need
        for part in parts:
            part.after_step(batch)
        if time.perf_counter() >= stop_at:
            break
    for part in parts:
        part.finish()
    training.metrics[keys.LOCAL_STEPS] = len(losses)
    training.metrics[keys.TRAIN_LOSS] = sum(map(float, losses)) / len(losses)  # this also waits for a GPU
    training.metrics[keys.COMPUTE_SECONDS] = time.perf_counter() - started
