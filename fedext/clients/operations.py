"""What a training step costs, counted and not timed, so that a seed still fixes a simulation."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fedext.clients.losses import forward
from fedext.clients.models import copy_of, set_training
from fedext.core.errors import SettingError

# Products alone would make a small model nearly free, though it waits for memory and for Python. These two charges
# are rounded from a fit to ten steps on one CPU core. benchmarks/step_cost.py shows what they leave unexplained.
_PER_VALUE, _PER_LAYER = 200, 5e6


def count_gflop(model: nn.Module, inputs: Any) -> float:
    """Return the cost of one training step, in 10^9 operations, to three significant digits.

    `Fleet.with_step_cost` uses it to [make a device's step time follow the model](docs/reference/fleets.md). The cost
    is counted and not timed, so that a seed still fixes a simulation:

        operations = products + 200 * values + 5,000,000 * calls

    `products` is what PyTorch's `FlopCounterMode` counts for the matrix products and convolutions of both passes, so
    frozen layers cost less. Small models wait for memory and for Python instead, which the other two terms stand for.
    `values` is the number of trainable weights plus that of the values that the layers put out, and `calls` is how
    often a layer is called. The two factors are rounded from a fit to steps timed on one CPU core.

    Parameters
    ----------
    model
        It is left as it is.
    inputs
        One batch. Inputs that are a list or a dict become several arguments of the model.

    Examples
    --------
    One layer has two products of 2 * 50 * 1000 * 100 operations each, and 100,000 weights and 5,000 outputs. That makes
    20 + 21 + 5 million.

    >>> import torch
    >>> from fedext.clients import count_gflop
    >>> count_gflop(torch.nn.Linear(1000, 100, bias=False), torch.zeros(50, 1000))
    0.046
    """
    if not isinstance(model, nn.Module):
        raise SettingError(f"model must be an nn.Module, not {type(model).__name__}.")
    model, outputs = copy_of(model, shares_frozen=True), []
    set_training(model)
    for layer in model.modules():
        if next(layer.children(), None) is None:
            layer.register_forward_hook(lambda _, __, out: outputs.append(sum(map(torch.numel, _tensors_in(out)))))
    with (
        torch.random.fork_rng(devices=list({p.get_device() for p in model.parameters() if p.is_cuda})),
        torch.enable_grad(),
        # The counter does not see into the fused kernels of recurrent layers and attention.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: _gradients}) as counter,
    ):
        scores = forward(model, inputs)
        if not (ends := [one.sum() for one in _tensors_in(getattr(scores, "logits", scores)) if one.requires_grad]):
            raise SettingError("The model's outputs depend on no trainable weight, so it has no step to count.")
        torch.autograd.backward(ends)
    values = sum(outputs) + sum(p.numel() for p in model.parameters() if p.requires_grad)
    return float(f"{(counter.get_total_flops() + _PER_VALUE * values + _PER_LAYER * len(outputs)) / 1e9:.3g}")


def _gradients(outputs: torch.Size, inputs: torch.Size, weights: torch.Size, *settings: Any, **_: Any) -> int:
    """Each gradient of a convolution costs what the forward pass does. PyTorch's own count overlooks the groups."""
    is_transposed, wanted = settings[4], settings[7]
    return 2 * math.prod(inputs if is_transposed else outputs) * math.prod(weights[1:]) * int(sum(wanted[:2]))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)
