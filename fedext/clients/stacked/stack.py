"""The clients of one stack, SGD on all of them at once, and a step for any model that `vmap` can run."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from fedext.clients.losses import Loss
from fedext.clients.parts import freeze


@dataclass(frozen=True)
class Rule:
    """The arguments of `torch.optim.SGD` that all clients share."""

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass
class Stack:
    """`arrays` are the models, which train in place. `mus` is None if no client has a proximal term.

    `has_padding` says that some labels may be -100. A batch with no other has a loss of NaN, and no gradient.
    """

    arrays: dict[str, torch.Tensor]
    trained: Collection[str]
    rates: torch.Tensor
    mus: torch.Tensor | None
    rule: Rule
    has_padding: bool
    _anchors: dict[str, torch.Tensor] = field(init=False)
    _velocities: dict[str, torch.Tensor] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._anchors = {} if self.mus is None else {name: self.arrays[name].clone() for name in self.trained}

    def step(self, name: str, gradient: torch.Tensor) -> None:
        """Do as `torch.optim.SGD` does after `Proximal`, for the first clients."""
        count, rule = len(gradient), self.rule
        weights = self.arrays[name][:count]
        if self.mus is not None:
            gradient = torch.addcmul(gradient, weights - self._anchors[name][:count], _column(self.mus, weights))
        if rule.weight_decay:
            gradient = gradient.add(weights, alpha=rule.weight_decay)
        if rule.momentum:
            if name in self._velocities:
                velocity = self._velocities[name][:count].mul_(rule.momentum).add_(gradient, alpha=1 - rule.dampening)
            else:
                velocity = self._velocities[name] = gradient.clone()
            gradient = gradient.add(velocity, alpha=rule.momentum) if rule.nesterov else velocity
        weights.addcmul_(gradient, _column(self.rates, weights), value=-1)

    def pull_back(self, count: int) -> None:
        """Take the proximal term's share of a plain step, w -= lr * mu * (w - anchor), for the first clients."""
        if self.mus is not None:
            for name, anchor in self._anchors.items():
                weights = self.arrays[name][:count]
                weights.lerp_(anchor[:count], _column(self.rates * self.mus, weights))


def _column(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values[: len(like)].to(like.dtype).view(-1, *[1] * (like.ndim - 1))


class MappedStep:
    def __init__(self, model: nn.Module, loss: Loss, stack: Stack, frozen: Collection[str]) -> None:
        own = copy.deepcopy(model)  # functional_call swaps a module's tensors, so threads cannot share one
        freeze(own, frozen)

        def loss_of(arrays: dict[str, torch.Tensor], inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            return loss(torch.func.functional_call(own, arrays, (inputs,), tie_weights=False), targets)

        self._losses, self._stack = torch.func.vmap(loss_of), stack

    def __call__(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        stack = self._stack
        arrays = {name: array[: len(inputs)] for name, array in stack.arrays.items()}
        leaves = {name: arrays[name].detach().requires_grad_() for name in stack.trained}
        with torch.enable_grad():
            losses: torch.Tensor = self._losses(arrays | leaves, inputs, targets)
            # No client's loss depends on another's weights, so the sum's gradient is each one's own.
            gradients = torch.autograd.grad(losses.sum(), list(leaves.values()))
        for name, gradient in zip(leaves, gradients, strict=True):
            stack.step(name, gradient)
        return losses.detach()
