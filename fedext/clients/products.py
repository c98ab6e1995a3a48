"""Faster products with a pretrained model's frozen weights, on AMD's processors.

PyTorch multiplies matrices with Intel's MKL, which leaves their AVX-512 unused. It convolves with oneDNN, which is more
than twice as fast there. And a linear layer is a convolution with a kernel of one pixel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TypeGuard

import torch
from torch import nn

_FEWEST_WEIGHTS, _FEWEST_ROWS = 2**16, 64  # with less, oneDNN's setting up costs more than it gains
_MOST_WEIGHTS = 2**22  # each call copies them, which costs a language model's last layer more than it gains


@contextmanager
def quick_products(model: nn.Module) -> Iterator[None]:
    layers = [module for module in model.modules() if _gains(module)] if is_slow_with_mkl() else []
    for layer in layers:
        vars(layer)["forward"] = partial(_as_convolution, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


@cache
def is_slow_with_mkl() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_wide, described = torch.backends.cpu.get_cpu_capability() == "AVX512", Path("/proc/cpuinfo")
    return has_both and is_wide and described.exists() and "AuthenticAMD" in described.read_text()


def _gains(layer: nn.Module) -> TypeGuard[nn.Linear]:
    if type(layer) is not nn.Linear or "forward" in vars(layer) or type(weight := layer.weight) is not nn.Parameter:
        return False
    is_usual = weight.is_cpu and weight.dtype == torch.float32 and weight.layout == torch.strided
    return is_usual and _FEWEST_WEIGHTS <= weight.numel() <= _MOST_WEIGHTS and not weight.requires_grad


def _as_convolution(layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    if input.is_nested or input.layout != torch.strided or input.numel() < _FEWEST_ROWS * layer.in_features:
        return nn.Linear.forward(layer, input)
    # Channels last is the rows' own order. The stride skips nothing, but makes PyTorch choose oneDNN on one thread.
    rows = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
    outputs = torch.conv2d(rows, layer.weight[:, :, None, None], layer.bias, stride=(2, 1))
    return outputs.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
