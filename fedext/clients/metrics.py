"""Metrics of a model's outputs on a whole test set."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Metric: TypeAlias = Callable[[Any, Any], float]  # of (outputs, targets)


def macro_f1(outputs: torch.Tensor, targets: torch.Tensor) -> float:
    """Return the mean F1 of the classes that occur or are predicted."""
    from sklearn.metrics import f1_score

    return float(f1_score(targets.numpy(), outputs.argmax(1).numpy(), average="macro", zero_division=0))


def auc(outputs: torch.Tensor, targets: torch.Tensor) -> float:
    """Return the area under the ROC curve, as a mean over the classes that occur, each against the rest."""
    from sklearn.metrics import roc_auc_score

    chances, classes = outputs.double().log_softmax(1), targets.unique().tolist()
    if len(classes) < 2 or not chances.isfinite().all():
        return math.nan
    return sum(float(roc_auc_score((targets == c).numpy(), chances[:, c].numpy())) for c in classes) / len(classes)
