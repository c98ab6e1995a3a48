"""Models for text and speech."""

import torch
from torch import nn


class _Recurrent(nn.Module):
    """One layer to a module, so that TimelyFL can freeze each by itself."""

    def __init__(self, cells: nn.RNNBase) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        states: torch.Tensor = self.cells(x)[0]
        return states


class _SwapTimeAndChannels(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2)


def lstm(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The Shakespeare network of McMahan et al. (arXiv 1602.05629). It maps (N, T) to (N, classes, T)."""
    return nn.Sequential(
        nn.Embedding(classes, 8),
        _Recurrent(nn.LSTM(8, 256, batch_first=True)),
        _Recurrent(nn.LSTM(256, 256, batch_first=True)),
        *(nn.Linear(256, classes), _SwapTimeAndChannels()),
    )


def keyword(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Two convolutions over time, a GRU whose states are averaged, and two linear layers."""
    channels, coefficients, _ = shape
    return nn.Sequential(
        nn.Flatten(1, 2),
        *(nn.Conv1d(channels * coefficients, 64, 5, stride=2, padding=2), nn.GroupNorm(4, 64), nn.ReLU()),
        *(nn.Conv1d(64, 96, 5, stride=2, padding=2), nn.GroupNorm(4, 96), nn.ReLU()),
        *(_SwapTimeAndChannels(), _Recurrent(nn.GRU(96, 64, batch_first=True)), _SwapTimeAndChannels()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, classes)),
    )
