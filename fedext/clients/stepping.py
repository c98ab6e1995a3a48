"""One step of any optimiser, in the order of a plain loop: the gradients, whatever adds to them, and then `step`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedext.core import checks, keys
from fedext.core.errors import SettingError

# Read from the request alone: in an app's run config, a momentum may as well be the server's.
OPTIMIZER_KEYS = {"momentum": "momentum", "weight-decay": "weight_decay", "weight_decay": "weight_decay"}
_FIRST_SCALE = 2.0**16


class PlainSGD:
    """`torch.optim.SGD` without options. That one imports PyTorch's compiler, which a SuperNode would pay for with
    seconds in every task."""

    def __init__(self, parameters: list[nn.Parameter], lr: float) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": lr}]

    def zero_grad(self) -> None:
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.add_(parameter.grad, alpha=-group["lr"])


def make_optimizer(
    own: Callable[..., torch.optim.Optimizer] | None,
    model: nn.Module,
    config: Mapping[str, Any],
    request: Mapping[str, Any],
) -> torch.optim.Optimizer | PlainSGD:
    """Build a `TorchClient`'s optimiser for one task. `config` is the request over the run config."""
    rate: dict[str, Any] = {}
    if keys.LEARNING_RATE in config:
        rate["lr"] = checks.number("lr", config[keys.LEARNING_RATE], at_least=0)
    elif own is None:
        raise SettingError("There is no learning rate: pass train_config=ConfigRecord({'lr': 0.1}).")
    given = {
        name: checks.number(key, request[key], at_least=0) for key, name in OPTIMIZER_KEYS.items() if key in request
    }
    build = own or (torch.optim.SGD if given else PlainSGD)
    optimizer = build([p for p in model.parameters() if p.requires_grad], **rate)
    decays_some = any(group.get("weight_decay") for group in optimizer.param_groups)
    for group in optimizer.param_groups if given else ():
        for name in given.keys() - group.keys():
            raise SettingError(f"The config sets {name}, which {type(optimizer).__name__} lacks. Leave it out.")
        is_exempt = decays_some and not group.get("weight_decay")  # as biases often are
        group.update(given | ({"weight_decay": 0.0} if is_exempt else {}))
    return optimizer


@dataclass(frozen=True)
class StepOptions:
    clip_norm: float | None = None
    precision: torch.dtype | None = None

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, self.precision) if self.precision else nullcontext()


def is_private(optimizer: object) -> bool:
    """Say whether it is Opacus's, which makes each gradient anew from those of single examples."""
    return hasattr(optimizer, "original_optimizer") and hasattr(optimizer, "noise_multiplier")


class Stepper:
    """`adjust` changes the gradients before the optimiser uses them, and `penalty` is what that adds to the loss."""

    def __init__(
        self, optimizer: Any, options: StepOptions, adjust: Callable[[], None], penalty: Callable[[], Any]
    ) -> None:
        self._optimizer, self._options, self._adjust, self._penalty = optimizer, options, adjust, penalty
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._scale, self._is_private = _FIRST_SCALE, is_private(optimizer)
        is_known = type(optimizer) is PlainSGD or self._is_private or type(optimizer).__module__.startswith("torch.")
        self._takes_closure = isinstance(optimizer, torch.optim.LBFGS) or (
            not is_known and bool(inspect.signature(optimizer.step).parameters)
        )

    @contextmanager
    def attached(self) -> Iterator[None]:
        """What is added to Opacus's gradients must come after its noise, or it would be lost."""
        inner = self._optimizer.original_optimizer if self._is_private else None
        with inner.register_step_pre_hook(lambda *_: self._finish_gradients()) if inner else nullcontext():
            yield

    def step(self, loss_of_batch: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return the batch's loss before the step."""
        loss = self._backward(loss_of_batch)
        if not self._takes_closure:
            self._optimizer.step()
            return loss
        unused = [self._stamp()]

        def closure() -> Any:
            is_current = bool(unused) and unused.pop() == self._stamp()
            with torch.enable_grad():
                return (loss if is_current else self._backward(loss_of_batch)) + self._penalty()

        self._optimizer.step(closure)
        return loss

    def _stamp(self) -> list[tuple[int, bool]]:
        """It changes if an optimiser moves the weights or drops the gradients before it asks for them, as SAM does."""
        return [(parameter._version, parameter.grad is None) for parameter in self._parameters]

    def _backward(self, loss_of_batch: Callable[[], torch.Tensor]) -> torch.Tensor:
        precision = self._options.precision
        self._optimizer.zero_grad()
        with self._options.autocast(self._parameters[0].device):
            loss = loss_of_batch()
        if getattr(loss, "requires_grad", True):  # it does not if all that it depends on is frozen
            self._backward_scaled(loss) if precision is torch.float16 else loss.backward()
        if not self._is_private:
            self._finish_gradients()
        return loss.detach()

    def _backward_scaled(self, loss: torch.Tensor) -> None:
        """PyTorch's GradScaler skips each step that overflows, which could be every step of a short task."""
        while True:
            (loss * self._scale).backward(retain_graph=True)
            gradients = [p.grad.div_(self._scale) for p in self._parameters if p.grad is not None]
            if self._scale <= 1 or all(gradient.sum().isfinite() for gradient in gradients):
                return
            self._scale /= 2
            self._optimizer.zero_grad()

    def _finish_gradients(self) -> None:
        self._adjust()
        if self._options.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._options.clip_norm)
