"""A device's images, speech or text, numbered and scaled as the server's are rather than by its own files."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError


def recoded(
    examples: TensorDataset, own: Mapping[str, Any], wanted: Mapping[str, Any], source: object
) -> TensorDataset:
    """`own` and `wanted` are the encodings of the examples and of the server's data."""
    inputs, targets = examples.tensors
    if "characters" in wanted:
        tokens = _positions(own["characters"], wanted["characters"], "character", source)
        return TensorDataset(tokens[inputs], tokens[targets])
    if len(own["means"]) != len(wanted["means"]):
        raise SettingError(f"{source} has {len(own['means'])} channels, and the server's data {len(wanted['means'])}.")
    # There is a mean for each channel of an image, or else for each row of MFCCs.
    shape = (-1, 1, 1) if len(own["means"]) == inputs.shape[1] else (-1, 1)
    mean, sd, new_mean, new_sd = (
        torch.tensor(encoding[key]).view(shape) for encoding in (own, wanted) for key in ("means", "sds")
    )
    classes = _positions(own["classes"], wanted["classes"], "class", source)
    return TensorDataset((inputs * sd + mean - new_mean) / new_sd, classes[targets])


def _positions(names: Sequence[str], among: Sequence[str], kind: str, source: object) -> torch.Tensor:
    position = {name: index for index, name in enumerate(among)}
    for name in (name for name in names if name not in position):
        raise SettingError(
            f"{source} has the {kind} {name!r}, which the server's data lacks. Remove it, or add it there."
        )
    return torch.tensor([position[name] for name in names])
