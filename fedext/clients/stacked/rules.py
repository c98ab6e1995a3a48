"""Optimisers for a whole stack. Each does for the first clients what its namesake in `torch.optim` does for one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.optim.adam import adam
from torch.optim.adamw import adamw

Tensors: TypeAlias = Mapping[str, torch.Tensor]
Optimizer: TypeAlias = Callable[..., torch.optim.Optimizer]


@dataclass(frozen=True)
class Rates:
    """Each client's rate. A rule that `needs_one_rate` takes the first's."""

    each: torch.Tensor
    first: float


@dataclass(frozen=True)
class SGD:
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    needs_one_rate = False

    @property
    def models_kept(self) -> int:
        """Count the further copies of the weights that each step goes through."""
        return 2 if self.momentum else 0

    def apply(self, weights: Tensors, gradients: Tensors, rates: Rates, memory: dict[str, Any]) -> None:
        for name, gradient in gradients.items():
            if self.weight_decay:
                gradient = gradient.add(weights[name], alpha=self.weight_decay)
            if self.momentum:
                if name in memory:
                    velocity = memory[name][: len(gradient)].mul_(self.momentum)
                    velocity.add_(gradient, alpha=1 - self.dampening)
                else:
                    velocity = memory[name] = gradient.clone()
                gradient = gradient.add(velocity, alpha=self.momentum) if self.nesterov else velocity
            weights[name].addcmul_(gradient, column(rates.each, gradient), value=-1)


@dataclass(frozen=True)
class Adam:
    """PyTorch's fused kernel goes through the weights once, and takes a stack of them for one large array."""

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    amsgrad: bool
    is_decoupled: bool

    needs_one_rate, models_kept = True, 3

    def apply(self, weights: Tensors, gradients: Tensors, rates: Rates, memory: dict[str, Any]) -> None:
        own = [weights[name] for name in gradients]
        if not memory:
            memory["moments"] = [[torch.zeros_like(array) for array in own] for _ in range(2 + self.amsgrad)]
            memory["steps"] = [array.new_zeros((), dtype=torch.float32) for array in own]
        first, second, *largest = ([array[: len(own[0])] for array in moment] for moment in memory["moments"])
        tensors = own, [gradient.contiguous() for gradient in gradients.values()], first, second
        options = {name: value for name, value in vars(self).items() if name != "is_decoupled"}
        step: Callable[..., None] = adamw if self.is_decoupled else adam
        step(*tensors, next(iter(largest), []), memory["steps"], fused=True, lr=rates.first, maximize=False, **options)


Rule: TypeAlias = SGD | Adam


def rule_of(built: torch.optim.Optimizer) -> Rule | None:
    group = built.param_groups[0] if isinstance(built, torch.optim.Optimizer) else {}
    if type(built) is torch.optim.SGD:
        return SGD(group["momentum"], group["dampening"], group["weight_decay"], group["nesterov"])
    if type(built) in (torch.optim.Adam, torch.optim.AdamW):
        is_decoupled = group.get("decoupled_weight_decay", type(built) is torch.optim.AdamW)
        beta1, beta2 = map(float, group["betas"])
        return Adam(beta1, beta2, group["eps"], group["weight_decay"], group["amsgrad"], is_decoupled)
    return None


def column(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Shape the first clients' numbers so that each applies to its own array in `like`."""
    return values[: like.shape[0]].to(like.dtype).view(-1, *[1] * (like.ndim - 1))
