"""Models that take their input as a flat vector."""

import math
from itertools import pairwise

from torch import nn

SMALL_INPUT = 256


def linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def svm(shape: tuple[int, ...], classes: int) -> nn.Module:
    """One linear machine for each class, which starts at zero as in Wang et al. (arXiv 1804.05271)."""
    model = linear(shape, classes)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """784-200-200-10 for Fashion-MNIST, and 64-64-10 for digits."""
    widths = [math.prod(shape), *([64] if math.prod(shape) <= SMALL_INPUT else [200, 200])]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))
