"""A step for the commonest small models, under cross-entropy and plain SGD: perhaps some convolutions, and then
linear layers with ReLUs between them.

The linear layers are written out by hand. They need no autograd, and each weight's gradient goes straight into the
weight. The convolutions have a group for each client, and keep their channels last, which `vmap` cannot do and a CPU
needs for speed.
"""

from dataclasses import dataclass

import torch
from torch import nn

from fedext.clients.batches import PADDING
from fedext.clients.losses import Loss, classification_loss
from fedext.clients.stacked.stack import Stack


@dataclass(frozen=True)
class Chain:
    """`trunk` has the modules before the first linear layer. Names are the prefixes of arrays."""

    trunk: list[tuple[str, nn.Module]]
    layers: list[str]


def chain_of(model: nn.Module, loss: Loss, input_dimensions: int) -> Chain | None:
    is_plain = type(loss) is nn.CrossEntropyLoss and vars(loss) == vars(nn.CrossEntropyLoss())
    modules = [("", model)]
    if type(model) is nn.Sequential:
        modules = [(f"{name}.", module) for name, module in model.named_modules(remove_duplicate=False)][1:]
    flattens = (type(m) is nn.Flatten and (m.start_dim, m.end_dim) == (1, -1) for _, m in modules)
    cut = next((index for index, flat in enumerate(flattens) if flat), -1)
    trunk, head = modules[: max(cut, 0)], modules[cut + 1 :]
    fits = (
        (is_plain or loss is classification_loss)
        and (input_dimensions == 4 if trunk else cut == 0 or input_dimensions == 2)
        and all(_works_in_groups(module) for _, module in trunk)
        and [type(module) for _, module in head] == [nn.Linear, nn.ReLU] * (len(head) // 2) + [nn.Linear]
        and all(module.bias is not None for _, module in head[::2])
        and head[-1][1].out_features != 1
    )
    return Chain(trunk, [name for name, _ in head[::2]]) if fits else None


def _works_in_groups(module: nn.Module) -> bool:
    if type(module) is nn.Conv2d:
        return module.padding_mode == "zeros"
    return type(module) in (nn.ReLU, nn.Tanh, nn.MaxPool2d, nn.AvgPool2d)


class ChainStep:
    def __init__(self, chain: Chain, stack: Stack) -> None:
        self._stack, self._trunk, self._layers = stack, chain.trunk, chain.layers
        self._learns = [(f"{name}weight" in stack.trained, f"{name}bias" in stack.trained) for name in chain.layers]
        self._kernels = [name for name in stack.trained if name.startswith(tuple(prefix for prefix, _ in chain.trunk))]
        self._first = 0 if self._kernels else min(index for index, learns in enumerate(self._learns) if any(learns))
        self._count = 0

    def __call__(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if inputs.shape[0] != self._count:
            self._narrow(*inputs.shape[:2])
        features = self._convolve(inputs) if self._trunk else inputs.flatten(2)
        values = [features.detach()]
        for transposed, bias in zip(self._transposed, self._biases, strict=True):
            values.append(torch.baddbmm(bias, values[-1] if len(values) == 1 else values[-1].relu_(), transposed))
        logs, labels, factors = values.pop().log_softmax(2), targets.unsqueeze(2), self._factors
        if self._stack.has_padding:
            is_known = labels != PADDING
            labels, counts = labels * is_known, is_known.sum(1, keepdim=True)
            losses = logs.gather(2, labels).where(is_known, 0).sum((1, 2)).neg_() / counts.flatten()
            factors = factors * is_known * labels.shape[1] / counts.clamp(min=1)
        else:
            losses = logs.gather(2, labels).mean((1, 2)).neg_()
        # The gradient at each layer's output, last layer first, and already times minus the rate.
        changes = [logs.exp_().scatter_add_(2, labels, self._minus_ones).mul_(factors)]
        for layer in range(len(values) - 1, self._first, -1):
            changes.append(torch.ops.aten.threshold_backward(changes[-1].bmm(self._weights[layer]), values[layer], 0))
        kernels = [self._leaves[name] for name in self._kernels]
        moves = torch.autograd.grad(features, kernels, changes[-1].bmm(self._weights[0])) if kernels else ()
        self._stack.pull_back(self._count)
        for kernel, move in zip(kernels, moves, strict=True):
            kernel.add_(move)
        for layer, change in zip(range(len(values) - 1, -1, -1), changes, strict=False):
            if self._learns[layer][0]:
                self._weights[layer].baddbmm_(change.mT, values[layer])
            if self._learns[layer][1]:
                self._biases[layer].add_(change.sum(1, keepdim=True))
        return losses

    @torch.enable_grad()
    def _convolve(self, inputs: torch.Tensor) -> torch.Tensor:
        x = inputs.transpose(0, 1).flatten(1, 2).clone(memory_format=torch.channels_last)
        for name, module in self._trunk:
            if isinstance(module, nn.Conv2d):
                weight, bias = self._leaves[f"{name}weight"], self._leaves.get(f"{name}bias")
                x = torch.conv2d(
                    x, weight, bias, module.stride, module.padding, module.dilation, module.groups * self._count
                )
            else:
                x = module(x)
        return torch.unflatten(x, 1, (self._count, -1)).transpose(0, 1).flatten(2)

    def _narrow(self, count: int, batch_size: int) -> None:
        """Take views of the clients that are still training."""
        arrays, self._count = {name: array[:count] for name, array in self._stack.arrays.items()}, count
        self._leaves = {
            name: a.flatten(0, 1).detach().requires_grad_(name in self._kernels) for name, a in arrays.items()
        }
        self._weights = [arrays[f"{layer}weight"] for layer in self._layers]
        self._transposed = [weight.mT for weight in self._weights]
        self._biases = [arrays[f"{layer}bias"].unsqueeze(1) for layer in self._layers]
        self._factors = (self._stack.rates[:count] / -batch_size).to(self._weights[0].dtype).view(-1, 1, 1)
        self._minus_ones = self._factors.new_full((count, batch_size, 1), -1)
