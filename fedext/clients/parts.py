"""The small parts of the training loop, one for each instruction."""

import math
from collections.abc import Collection

import torch

from fedext.clients.objective import measure
from fedext.clients.training import Part, Training
from fedext.core import keys
from fedext.core.errors import SettingError


class ScaledRate(Part):
    key = keys.LR_SCALE

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        for group in training.optimizer.param_groups:
            group["lr"] *= training.follow(self.key)


class Probe(Part):
    """Train the whole model to be timed, and upload none of it."""

    key = keys.PROBE

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        if training.follow(self.key):
            training.metrics[keys.EPOCH_STEPS] = training.epoch_steps
            training.withheld.update(training.model.state_dict())


class Frozen(Part):
    """Autograd stops at the first layer that needs no gradient, so frozen ones cost no backward pass."""

    key = keys.FROZEN_ARRAYS

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        model, frozen = training.model, set(training.follow(self.key))
        if unknown := frozen - model.state_dict().keys():
            raise SettingError(f"{self.key} names {min(unknown)!r}, which this client's model lacks.")
        training.withheld |= frozen
        freeze(model, frozen)


def freeze(model: torch.nn.Module, frozen: Collection[str]) -> None:
    # A tied weight has several names, and trains if any of them does.
    trained = {id(p) for name, p in model.named_parameters(remove_duplicate=False) if name not in frozen}
    for parameter in model.parameters():
        if id(parameter) not in trained:
            parameter.requires_grad_(False)
    for prefix, module in model.named_modules():
        if getattr(module, "track_running_stats", False) and f"{prefix}.running_mean" in frozen:
            module.eval()


class Proximal(Part):
    """FedProx's term (mu / 2) * |x - w|^2. Its gradient mu * (x - w) is added directly, without a backward pass."""

    key = keys.PROXIMAL_MU

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._mu = training.follow(self.key)
        trained = training.trainable().values() if self._mu else ()
        self._anchored = [(parameter, parameter.detach().clone()) for parameter in trained]

    @torch.no_grad()
    def after_backward(self) -> None:
        for parameter, anchor in self._anchored:
            pull = (parameter - anchor).mul_(self._mu)
            parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)


class MeasuredEnds(Part):
    """The plain loss and its gradient on one batch, before the task and after it."""

    key = keys.MEASURE_ENDS

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        training.follow(self.key)
        self._batch = next(training.sample(1, training.batch_size))
        self._loss, self._gradient = measure(training.model, self._batch, training.loss, batch_statistics=True)
        if keys.SEND_GRADIENT in training.config and training.follow(keys.SEND_GRADIENT):
            training.attach(keys.GRADIENT, self._gradient)

    def finish(self) -> None:
        loss, gradient = measure(self.training.model, self._batch, self.training.loss, batch_statistics=True)
        turn = math.hypot(*(float((g.float() - self._gradient[name].float()).norm()) for name, g in gradient.items()))
        self.training.metrics[keys.START_LOSS] = self._loss
        for key, change in ((keys.LOSS_CHANGE, abs(loss - self._loss)), (keys.GRADIENT_CHANGE, turn)):
            self.training.metrics[key] = change if math.isfinite(change) else 0.0
