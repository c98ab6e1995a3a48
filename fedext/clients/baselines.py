"""The client's parts of SCAFFOLD, FedNova, Oort and training alone."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fedext.clients.batches import Batch
from fedext.clients.losses import classification_loss
from fedext.clients.parts import keep_personal, restore_personal
from fedext.clients.stepping import PlainSGD
from fedext.clients.training import Part, Training
from fedext.core import keys
from fedext.core.errors import SettingError


def _sgd_options(training: Training, strategy: str) -> dict[str, Any]:
    """Return those that decide how far a gradient moves a weight."""
    if not isinstance(optimizer := training.optimizer, torch.optim.SGD | PlainSGD):
        raise SettingError(
            f"{strategy}'s rule holds for SGD, and not for {type(optimizer).__name__}. Change one of them."
        )
    names = ("lr", "momentum", "dampening", "nesterov")
    first, *others = ({name: group.get(name, 0) for name in names} for group in optimizer.param_groups)
    if any(other != first for other in others):
        raise SettingError(f"{strategy} needs the same rate and momentum for all the weights.")
    return first


class Corrected(Part):
    """Adds the server's c - c_i to each gradient."""

    key = keys.ADD_CORRECTION

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        training.follow(self.key)
        if (options := _sgd_options(training, "Scaffold"))["momentum"]:
            raise SettingError("Scaffold's rule holds for plain SGD. Leave out the clients' momentum.")
        if (correction := training.received.get(keys.CORRECTION)) is None:
            raise SettingError('Scaffold sends a correction: pass train attachments=message.content["attachments"].')
        training.metrics[keys.STEP_RATE] = float(options["lr"])
        self._corrected = [
            (p, correction[name].to(p)) for name, p in training.trainable().items() if name in correction
        ]

    def after_backward(self) -> None:
        for parameter, correction in self._corrected:
            parameter.grad = correction.clone() if parameter.grad is None else correction + parameter.grad


class MeasuredReach(Part):
    key = keys.MEASURE_REACH

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._options, self._steps = _sgd_options(training, "FedNova"), 0

    def after_step(self, batch: Batch) -> None:
        self._steps += 1

    def finish(self) -> None:
        pull = float(self._options["lr"]) * self.training.config.get(keys.PROXIMAL_MU, 0)
        self.training.metrics[keys.REACH] = reach_of(self._steps, pull, self._options)


def reach_of(steps: int, pull: float, sgd: Mapping[str, Any]) -> float:
    """FedNova's a_i. It follows one weight whose gradient is 1 through the task's steps, in units of the rate."""
    reach, velocity, momentum = 0.0, 0.0, sgd["momentum"]
    for step in range(steps):
        gradient = 1 - pull * reach
        velocity = momentum * velocity + (1 - sgd["dampening"]) * gradient if step and momentum else gradient
        reach += gradient + momentum * velocity if sgd["nesterov"] else velocity
    return reach


class MeasuredUtility(Part):
    """Oort's U, from the outputs that the steps have made anyway. Where those are no tensor, it reports none."""

    key = keys.MEASURE_UTILITY

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._outputs: Any = None
        self._losses: list[torch.Tensor] = []
        self._hook = training.model.register_forward_hook(lambda _, __, outputs: setattr(self, "_outputs", outputs))

    @torch.no_grad()
    def after_step(self, batch: Batch) -> None:
        outputs, targets, loss = self._outputs, batch[1], self.training.loss
        if not (isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor) and len(targets)):
            return
        if loss is not classification_loss:
            each = [loss(*pair) for pair in zip(outputs.split(1), targets.split(1), strict=True)]
            self._losses.append(torch.stack(each).float())
        elif outputs.ndim == 2 and targets.dtype == torch.long:
            self._losses.append(torch.nn.functional.cross_entropy(outputs.float(), targets, reduction="none"))

    def finish(self) -> None:
        self._hook.remove()
        if self._losses:
            losses = torch.cat(self._losses)
            examples = min(len(losses), self.training.examples)
            self.training.metrics[keys.UTILITY] = examples * math.sqrt(losses.square().nanmean())


class Alone(Part):
    """Goes on from the node's own model, whatever it is sent."""

    key = keys.TRAIN_ALONE

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        training.follow(self.key)
        restore_personal(training.model, training.state)

    def finish(self) -> None:
        keep_personal(self.training.model, self.training.state)
