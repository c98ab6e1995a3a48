"""A step for any model that `vmap` can run. A stack of one needs no `vmap`, and may keep its channels last."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedext.clients.losses import Loss, set_measuring
from fedext.clients.parts import freeze
from fedext.clients.stacked.rules import Tensors
from fedext.clients.stacked.stack import Stack, Step
from fedext.clients.stacked.streams import Streams

# For each kind of dropout, the dimensions along which its mask varies.
_DROPOUTS = {functional.dropout: None, functional.dropout1d: 2, functional.dropout2d: 2, functional.dropout3d: 2}


class Mapped:
    """`is_special` says that the model has dropout or an embedding, whose calls must be caught."""

    def __init__(self, model: nn.Module, loss: Loss, is_special: bool, has_channels_last: bool = False) -> None:
        self.loss, self.is_special, self.has_channels_last = loss, is_special, has_channels_last

        @lru_cache(maxsize=64)
        def copy_for(thread: int, frozen: frozenset[str], batch_statistics: bool | None) -> nn.Module:
            freeze(own := copy.deepcopy(model), frozen)
            if batch_statistics is not None:
                set_measuring(own, batch_statistics)
            return own

        self._copy_for = copy_for

    def step(self, stack: Stack, frozen: frozenset[str]) -> Step:
        # functional_call swaps a module's tensors, so threads cannot share one.
        return _MappedStep(self, partial(self._copy_for, threading.get_ident(), frozen), stack)


class _MappedStep(Step):
    def __init__(self, mapped: Mapped, model_in: Callable[[bool | None], nn.Module], stack: Stack) -> None:
        self._mapped, self._model_in, self._stack = mapped, model_in, stack

    def take(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        arrays = {name: array[: len(inputs)] for name, array in self._stack.arrays.items()}
        losses, self.outputs, gradients = self._backward(self._model_in(None), arrays, inputs, targets)
        self._stack.step(gradients)
        return losses

    def measure(
        self, inputs: torch.Tensor, targets: torch.Tensor, batch_statistics: bool = False
    ) -> tuple[torch.Tensor, Tensors]:
        model, arrays = self._model_in(batch_statistics), self._stack.arrays
        buffers = {name: arrays[name].clone() for name, _ in model.named_buffers() if name in arrays}
        losses, _, gradients = self._backward(model, arrays | buffers, inputs, targets)
        return losses, gradients

    @torch.enable_grad()
    def _backward(
        self, model: nn.Module, arrays: dict[str, torch.Tensor], inputs: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, Tensors]:
        count, mapped, streams = len(inputs), self._mapped, self._stack.streams

        def run(own: Tensors, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            with _AsIfAlone(streams, count, x) if mapped.is_special else nullcontext():
                outputs = torch.func.functional_call(model, dict(own), (x,), tie_weights=False)
            loss = mapped.loss(outputs, y)
            return loss, (outputs if isinstance(outputs, torch.Tensor) else loss).detach()

        if is_alone := count == 1:
            arrays = {name: array[0] for name, array in arrays.items()}
        leaves = {name: arrays[name].detach().requires_grad_() for name in self._stack.trained}
        if is_alone:
            x = inputs[0].clone(memory_format=torch.channels_last) if mapped.has_channels_last else inputs[0]
            losses, outputs = (tensor.unsqueeze(0) for tensor in run(arrays | leaves, x, targets[0]))
        else:
            losses, outputs = torch.func.vmap(run)(arrays | leaves, inputs, targets)
        # No client's loss depends on another's weights, so the sum's gradient is each one's own.
        gradients = torch.autograd.grad(losses.sum(), list(leaves.values()))
        named = {name: g.unsqueeze(0) if is_alone else g for name, g in zip(leaves, gradients, strict=True)}
        return losses.detach(), outputs, named


class _Drawn(torch.autograd.Function):
    """Steps out of `vmap`, which forbids random numbers, to draw a tensor for each client."""

    @staticmethod
    def forward(inputs: torch.Tensor, draw: Callable[[], torch.Tensor]) -> torch.Tensor:
        return draw()[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[torch.Tensor, int]:
        return arguments[1](), 0


class _AsIfAlone(TorchFunctionMode):
    """`vmap` has one generator for all clients, and would train the padding of every embedding but the first."""

    def __init__(self, streams: Streams, count: int, inputs: torch.Tensor) -> None:
        super().__init__()
        self._streams, self._count, self._inputs = streams, count, inputs

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}  # these functions hand on all but their tensors by name
        if func in _DROPOUTS and options["training"] and 0 < options["p"] < 1:
            x, varied = args[0], _DROPOUTS[func] or args[0].ndim
            shape = [*x.shape[:varied], *[1] * (x.ndim - varied)]
            fuses = func is functional.dropout and not options["inplace"]
            mask = _Drawn.apply(self._inputs, partial(self._streams.masks, self._count, shape, options["p"], x, fuses))
            return x.mul_(mask) if options["inplace"] else x * mask
        if func is functional.embedding and (padding := options["padding_idx"]) is not None:
            vectors = func(*args, **dict[str, Any](options, padding_idx=None))
            return vectors.where((args[0] != padding % len(args[1])).unsqueeze(-1), vectors.detach())
        return func(*args, **options)
