"""Brings a device's examples, or those to predict, into line with the `encoding` of a run's data."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedext.core.errors import SettingError
from fedext.tasks.data import REGRESSION


def means_and_sds(encoding: Mapping[str, Any], inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Shape them for a batch. There is one of each for a channel or column, or else for a band of speech."""
    behind = inputs.ndim - 2 if len(encoding["means"]) == inputs.shape[1] else 1
    means, sds = (torch.tensor(encoding[key]).view(-1, *[1] * behind) for key in ("means", "sds"))
    return means, sds


def numbered(names: Iterable[Any], known: Iterable[Any], kind: str, source: object) -> Tensor:
    """Return the place of each class or character among the server's."""
    number_of = {name: number for number, name in enumerate(known)}
    try:
        return torch.tensor([number_of[name] for name in names])
    except KeyError as error:
        raise SettingError(
            f"{source} has the {kind} {error.args[0]!r}, which the server's data lacks. Remove it, or add it there."
        ) from None


def classes_of(label: Mapping[str, Any]) -> int:
    return len(label.get("classes", ())) or REGRESSION


def is_same_shape(one: Sequence[int], other: Sequence[int]) -> bool:
    """Axes of length 1 do not count, so that grey images may come without their channel."""
    return [size for size in one if size > 1] == [size for size in other if size > 1]
