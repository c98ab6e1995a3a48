"""The losses other than cross-entropy."""

from collections.abc import Callable

import torch

from fedext.tasks.data import REGRESSION


def loss_of(name: str, classes: int) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """Return the loss that a model trains with, or None for cross-entropy."""
    if classes == REGRESSION:
        return squared_error
    return squared_hinge if name == "svm" else None


def squared_error(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (outputs - targets.view_as(outputs)).square().mean()


def squared_hinge(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Sum max(0, 1 - y * score)^2 / 2 over the classes, where y is 1 for the true class and -1 for the rest."""
    is_true = targets.unsqueeze(1) == torch.arange(outputs.shape[1], device=outputs.device)
    return torch.relu(1 - torch.where(is_true, outputs, -outputs)).square().sum(1).mean() / 2
