"""New images, sounds and arrays, encoded as the training data was."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord

from fedext.core.errors import SettingError
from fedext.prediction.blueprint import RESUME, Blueprint
from fedext.prediction.examples import BATCH, Examples
from fedext.tasks.encoding import is_same_shape, means_and_sds
from fedext.tasks.loaders import images, leaf, speech
from fedext.tasks.loaders.folders import files_under
from fedext.wire.flower import log


def read_images(source: Path, blueprint: Blueprint) -> Examples:
    read = partial(images.read_in_shape, shape=blueprint.recipe.input_shape, source=source)
    return _read_files(source, listed(source, images.SUFFIXES, "images"), read, blueprint)


def read_sounds(source: Path, blueprint: Blueprint) -> Examples:
    read = partial(speech.read_clips, features=speech.FEATURES[blueprint.dataset])
    return _read_files(source, listed(source, [".wav"], "WAV files"), read, blueprint)


def _read_files(
    source: Path, paths: Sequence[Path], read: Callable[[Sequence[Path]], torch.Tensor], blueprint: Blueprint
) -> Examples:
    batches = (scaled(read(paths[start : start + BATCH]), blueprint) for start in range(0, len(paths), BATCH))
    return Examples(batches, [("file", names_of(paths, source))])


def listed(source: Path, suffixes: Collection[str], kind: str) -> list[Path]:
    paths = files_under(source, suffixes) if source.is_dir() else [source] * (source.suffix.lower() in suffixes)
    if not paths:
        raise SettingError(f"The model takes {kind}, and {source} {'holds none' if source.is_dir() else 'is not one'}.")
    return paths


def names_of(paths: Sequence[Path], source: Path) -> list[str]:
    return [path.name if path == source else path.relative_to(source).as_posix() for path in paths]


def scaled(inputs: torch.Tensor, blueprint: Blueprint) -> torch.Tensor:
    if "means" not in blueprint.encoding:
        return inputs
    means, sds = means_and_sds(blueprint.encoding, inputs)
    return inputs.sub_(means).div_(sds)


def sized_by(source: Path, blueprint: Blueprint, arrays: ArrayRecord) -> Blueprint:
    """Give an older run the size that training would have given these images, or else the one for mixed sizes."""
    _, own = images.layout_of(listed(source, images.SUFFIXES, "images"), source)
    sized = blueprint.with_size_among([*filter(None, [own]), (images.COMMON_SIDE,) * 2], arrays)
    _, height, width = sized.recipe.input_shape
    text = "%s is from a release that did not keep the size of its images, and %d by %d is assumed. %s"
    log.warning(text, blueprint.folder, width, height, RESUME)
    return sized


def read_leaf(path: Path, blueprint: Blueprint) -> Examples:
    users, inputs = leaf.numbers_in(path)
    if inputs.shape[1:] != (shape := blueprint.recipe.input_shape):
        raise SettingError(f"Each x of {path} has {inputs[0].numel()} numbers, and the model takes {math.prod(shape)}.")
    return Examples(scaled(inputs, blueprint).split(BATCH), [("row", list(range(1, len(users) + 1))), ("user", users)])


def read_array(path: Path, blueprint: Blueprint) -> Examples:
    """As in a device's .npz file, x holds inputs that are scaled already."""
    shape, takes_tokens = blueprint.recipe.input_shape, blueprint.recipe.training.get("takes_tokens")
    try:
        if isinstance(x := np.load(path, mmap_mode="r", allow_pickle=False), np.lib.npyio.NpzFile):
            with x as file:
                x = np.asarray(file["x"])
    except (MemoryError, PermissionError):
        raise
    except Exception:  # damage shows as an error of zipfile, zlib, NumPy or Python's own parser
        raise SettingError(
            f"{path} is damaged, or has no array x of numbers. Write it with savez(path, x=x)."
        ) from None
    if not x.ndim or not x.size or not is_same_shape(x.shape[1:], shape):
        raise SettingError(f"{path} has the shape {list(x.shape)}, and the model takes any number of {list(shape)}.")
    if x.dtype.kind not in ("iu" if takes_tokens else "f") or not np.isfinite(x).all():
        wanted = "integer tokens" if takes_tokens else "finite floats, scaled as the model takes them"
        raise SettingError(f"{path} must hold {wanted}.")
    parts = (
        x[start : start + BATCH].astype("int64" if takes_tokens else "float32") for start in range(0, len(x), BATCH)
    )
    return Examples((torch.tensor(part).reshape(-1, *shape) for part in parts), [("row", list(range(1, len(x) + 1)))])
