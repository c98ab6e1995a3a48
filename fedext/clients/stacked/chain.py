"""A step for the commonest small models, under cross-entropy: perhaps some convolutions, and then linear layers with
ReLUs between them, and dropout anywhere.

The linear layers are written out by hand. They need no autograd, and under plain SGD each weight's gradient goes
straight into the weight. The convolutions have a group for each client, and keep their channels last, which `vmap`
cannot do and a CPU needs for speed.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import nn

from fedext.clients.batches import PADDING
from fedext.clients.losses import Loss, classification_loss
from fedext.clients.stacked.rules import Tensors
from fedext.clients.stacked.stack import Stack, Step
from fedext.clients.stacked.tracing import layers_of

_LETTERS: dict[type, str] = {
    **{nn.Conv2d: "c", nn.MaxPool2d: "m", nn.AvgPool2d: "a", nn.Dropout2d: "e", nn.Flatten: "f"},
    **{nn.Linear: "l", nn.ReLU: "r", nn.Tanh: "t", nn.Dropout: "d", nn.LogSoftmax: "s"},
}
_SHAPE = re.compile("(?:(?P<trunk>[cmaertd]*)f)?d?l(?:(?:r|rd|dr)l)*(?P<logs>s)?")


@dataclass(frozen=True)
class Chain:
    """`trunk` has the modules before the linear `layers`, and `dropped` the share of each layer's inputs that are.

    Names are the prefixes of arrays.
    """

    trunk: list[tuple[str, nn.Module]]
    layers: list[str]
    dropped: list[float]

    @classmethod
    def of(cls, model: nn.Module, loss: Loss, input_dimensions: int) -> Self | None:
        modules = [(name, module) for name, module in layers_of(model) or () if not _does_nothing(module)]
        if not (found := _SHAPE.fullmatch("".join(_letter_of(module) for _, module in modules))):
            return None
        trunk, names = modules[: len(found["trunk"] or "")], [name for name, own in modules if [*own.parameters()]]
        fits = input_dimensions == 4 if trunk else found["trunk"] == "" or input_dimensions == 2
        if not (fits and _is_cross_entropy(loss, bool(found["logs"])) and len(set(names)) == len(names)):
            return None
        layers, dropped = [], [0.0]
        for name, module in modules[len(trunk) :]:
            if isinstance(module, nn.Dropout):
                dropped[-1] = module.p
            elif isinstance(module, nn.Linear):
                layers.append(name)
                dropped.append(0.0)
        for place in (match.start() for match in re.finditer("rm", found["trunk"] or "")):
            trunk[place : place + 2] = trunk[place + 1], trunk[place]  # the same, with less to rectify
        return cls(trunk, layers, dropped[:-1])

    def step(self, stack: Stack, frozen: frozenset[str]) -> Step:
        return _ChainStep(self, stack)


def _does_nothing(module: nn.Module) -> bool:
    is_dropout = type(module) in (nn.Dropout, nn.Dropout2d)
    return type(module) is nn.Identity or (is_dropout and not (module.training and module.p))


def _letter_of(module: nn.Module) -> str:
    match module:
        case nn.Conv2d(padding_mode=mode):
            is_usual = mode == "zeros"
        case nn.Flatten():
            is_usual = (module.start_dim, module.end_dim) == (1, -1)
        case nn.Linear():
            is_usual = module.bias is not None and module.out_features > 1
        case _:
            is_usual = getattr(module, "p", 0) < 1 and getattr(module, "dim", 1) in (1, -1)
    return _LETTERS.get(type(module), "?") if is_usual else "?"


def _is_cross_entropy(loss: Loss, of_logs: bool) -> bool:
    modules = [nn.CrossEntropyLoss(), *[nn.NLLLoss()] * of_logs]
    functions = [classification_loss, nn.functional.cross_entropy, *[nn.functional.nll_loss] * of_logs]
    return loss in functions or (any(type(loss) is type(one) and vars(loss) == vars(one) for one in modules))


class _Pass(NamedTuple):
    """`changes` has each layer's gradient at its output, for those that need one, and `moves` that of each kernel."""

    losses: torch.Tensor
    values: list[torch.Tensor]
    changes: dict[int, torch.Tensor]
    moves: dict[str, torch.Tensor]


class _ChainStep(Step):
    def __init__(self, chain: Chain, stack: Stack) -> None:
        self._stack, self._trunk, self._layers, self._dropped = stack, chain.trunk, chain.layers, chain.dropped
        self._learns = [(f"{name}weight" in stack.trained, f"{name}bias" in stack.trained) for name in chain.layers]
        prefixes = tuple(name for name, module in chain.trunk if isinstance(module, nn.Conv2d))
        self._kernels = [name for name in stack.trained if name.startswith(prefixes)]
        self._first = 0 if self._kernels else min(index for index, learns in enumerate(self._learns) if any(learns))
        self._is_plain, self._shape = stack.is_plain, (0, 0)

    def take(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        done = self._pass(inputs, targets, is_training=True, is_scaled=self._is_plain)
        if not self._is_plain:
            self._stack.step(self._gradients(done))
            return done.losses
        self._stack.drift(self._shape[0])
        for name, move in done.moves.items():
            self._leaves[name].add_(move)
        for layer, change in done.changes.items():
            if self._learns[layer][0]:
                self._weights[layer].baddbmm_(change.mT, done.values[layer])
            if self._learns[layer][1]:
                self._biases[layer].baddbmm_(self._minus_row, change, alpha=-1)
        return done.losses

    def measure(
        self, inputs: torch.Tensor, targets: torch.Tensor, batch_statistics: bool = False
    ) -> tuple[torch.Tensor, Tensors]:
        done = self._pass(inputs, targets)
        return done.losses, self._gradients(done)

    def squared_gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> Tensors:
        """A linear layer's gradient for one example is an outer product, and so is its square."""
        if self._kernels or self._stack.has_padding:
            return super().squared_gradients(inputs, targets)
        done = self._pass(inputs, targets)
        changes = {layer: change.mul_(inputs.shape[1]).square_() for layer, change in done.changes.items()}
        return self._gradients(done._replace(values=[value.square() for value in done.values], changes=changes))

    def _gradients(self, done: _Pass) -> Tensors:
        gradients = {name: move.unflatten(0, (self._shape[0], -1)) for name, move in done.moves.items()}
        for layer, change in done.changes.items():
            if self._learns[layer][0]:
                gradients[f"{self._layers[layer]}weight"] = change.mT.bmm(done.values[layer])
            if self._learns[layer][1]:
                gradients[f"{self._layers[layer]}bias"] = change.sum(1)
        return gradients

    def _pass(
        self, inputs: torch.Tensor, targets: torch.Tensor, is_training: bool = False, is_scaled: bool = False
    ) -> _Pass:
        """If `is_scaled`, gradients come times minus the rate."""
        if inputs.shape[:2] != self._shape:
            self._narrow(*inputs.shape[:2])
        dropped = self._dropped if is_training else [0.0] * len(self._layers)
        features = self._convolve(inputs, is_training) if self._trunk else inputs.flatten(2)
        if dropped[0]:
            with torch.enable_grad():
                features = features * self._masks(features.shape[1:], dropped[0], features)
        values = [features.detach() if self._trunk else features]
        for layer, transposed in enumerate(self._transposed):
            if layer:
                values[-1].relu_()
            if layer and dropped[layer]:
                values[-1].mul_(self._masks(values[-1].shape[1:], dropped[layer], features))
            values.append(torch.baddbmm(self._biases[layer], values[-1], transposed))
        self.outputs = values.pop().log_softmax(2)
        losses, change = self._errors(self.outputs, targets.unsqueeze(2), self._factors if is_scaled else self._shares)
        changes = {len(values) - 1: change}
        for layer in range(len(values) - 1, self._first, -1):
            change = torch.ops.aten.threshold_backward(change.bmm(self._weights[layer]), values[layer], 0)
            changes[layer - 1] = change.div_(1 - dropped[layer]) if dropped[layer] else change
        kernels = [self._leaves[name] for name in self._kernels]
        moves = torch.autograd.grad(features, kernels, change.bmm(self._weights[0])) if kernels else ()
        return _Pass(losses, values, changes, dict(zip(self._kernels, moves, strict=True)))

    def _errors(
        self, logs: torch.Tensor, labels: torch.Tensor, factors: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the losses, and each example's gradient at the scores times its factor."""
        if self._stack.has_padding:
            is_known = labels != PADDING
            labels, counts = labels * is_known, is_known.sum(1, keepdim=True)
            losses = logs.gather(2, labels).where(is_known, 0).sum((1, 2)).neg_() / counts.flatten()
            factors = factors * is_known * labels.shape[1] / counts.clamp(min=1)
        else:
            losses = logs.gather(2, labels).mean((1, 2)).neg_()
        return losses, logs.exp().scatter_add_(2, labels, self._minus_ones).mul_(factors)

    def _masks(self, shape: tuple[int, ...], dropped: float, like: torch.Tensor, fuses: bool = True) -> torch.Tensor:
        return self._stack.streams.masks(self._shape[0], shape, dropped, like, fuses)

    @torch.enable_grad()
    def _convolve(self, inputs: torch.Tensor, is_training: bool) -> torch.Tensor:
        (count, size), x = self._shape, _in_groups(inputs).clone(memory_format=torch.channels_last)
        for name, module in self._trunk:
            if isinstance(module, nn.Conv2d):
                weight, bias = self._leaves[f"{name}weight"], self._leaves.get(f"{name}bias")
                x = torch.conv2d(x, weight, bias, module.stride, module.padding, module.dilation, module.groups * count)
            elif not isinstance(module, nn.Dropout | nn.Dropout2d):
                x = module(x)
            elif is_training:
                sides = x.shape[2:] if (fuses := isinstance(module, nn.Dropout)) else (1, 1)
                x = x * _in_groups(self._masks((size, x.shape[1] // count, *sides), module.p, x, fuses))
        return torch.unflatten(x, 1, (count, -1)).transpose(0, 1).flatten(2)

    def _narrow(self, count: int, batch_size: int) -> None:
        """Take views of the clients that are still training."""
        arrays, self._shape = {name: array[:count] for name, array in self._stack.arrays.items()}, (count, batch_size)
        self._leaves = {
            name: array.flatten(0, 1).detach().requires_grad_(name in self._kernels)
            for name, array in arrays.items()
            if self._trunk and array.ndim > 1
        }
        self._weights = [arrays[f"{layer}weight"] for layer in self._layers]
        self._transposed = [weight.mT for weight in self._weights]
        self._biases = [arrays[f"{layer}bias"].unsqueeze(1) for layer in self._layers]
        self._factors = (self._stack.rates.each[:count] / -batch_size).to(self._weights[0].dtype).view(-1, 1, 1)
        self._shares = torch.full_like(self._factors, 1 / batch_size)
        self._minus_ones = self._factors.new_full((count, batch_size, 1), -1)
        self._minus_row = self._minus_ones.view(count, 1, batch_size)


def _in_groups(images: torch.Tensor) -> torch.Tensor:
    """Put the clients beside one another in the channels."""
    return images.transpose(0, 1).flatten(1, 2)
