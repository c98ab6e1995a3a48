"""A network that two cores can train some thousand times."""

import math

from torch import nn


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """784-64-64-10 on Fashion-MNIST: 55,050 weights."""
    hidden = (nn.Linear(math.prod(shape), 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, classes))
