"""How TimelyFL sizes a round: its length, each node's epochs, and the layers that a slow node trains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from fedext.core.arrays import Arrays
from fedext.core.speed import FLOOR_TOLERANCE


@dataclass(frozen=True)
class Estimate:
    """Seconds for one epoch of the whole model, and for moving all of it. Only a download cannot shrink."""

    epoch: float
    upload: float
    download: float = 0.0

    @property
    def total(self) -> float:
        return self.download + self.epoch + self.upload


@dataclass(frozen=True)
class Workload:
    """`report` is when the upload must begin, counted from the plan."""

    epochs: int
    share: float
    report: float


def plan_round(
    estimates: Mapping[int, Estimate], target: int, max_epochs: int | None = None
) -> tuple[float, dict[int, Workload]]:
    """Let the round last as long as the `target`-th fastest node needs, and size everyone's work to fill it."""
    seconds = sorted(estimate.total for estimate in estimates.values())[min(target, len(estimates)) - 1]
    workloads = {}
    for node, estimate in estimates.items():
        left = seconds - estimate.download
        epochs = max(1, math.floor((left - estimate.upload) / estimate.epoch + FLOOR_TOLERANCE))
        share = min(1.0, max(0.0, left / (estimate.epoch + estimate.upload)))
        workloads[node] = Workload(min(epochs, max_epochs or epochs), share, seconds - share * estimate.upload)
    return seconds, workloads


def trained_layers(costs: Sequence[float], share: float) -> int:
    """Return how many layers, counted from the output, fit a share of the whole cost. The last is always trained."""
    total = sum(costs)
    return max(1, sum(cost / total <= share + FLOOR_TOLERANCE for cost in accumulate(reversed(costs))))


def find_layers(model: Arrays) -> list[list[str]]:
    """Group arrays into layers, taking their order as input to output.

    Named arrays go by what precedes their last dot. Among numbered ones, each matrix or kernel begins a layer.
    """
    if all(name.isdigit() for name in model):
        numbers = dict(zip(model, accumulate(int(array.ndim > 1) for array in model.values()), strict=True))
        return [list(names) for _, names in groupby(model, numbers.__getitem__)]
    layers: dict[str, list[str]] = {}
    for name in model:
        layers.setdefault(name.replace("/", ".").rpartition(".")[0], []).append(name)
    return list(layers.values())
