"""`--dataset images` classifies the images in `--data-dir`, which has a folder for each class.

The layout is `CLASS/*.jpg`, or `train/CLASS/*.jpg` beside `test/CLASS/*.jpg`. If there is no `test`, a folder named
`val`, `valid` or `validation` takes its place. JPEG, PNG, BMP, GIF, TIFF, WebP and PPM files are read as a viewer shows
them: turned as their EXIF data says, and with white behind what is transparent. HEIC is refused. If all images are
grey, the input has one channel. Each channel is standardised by the training set.

Images keep their size if all have the same and no side is above 256. Otherwise each is cut to its central square and
scaled to 64 x 64, with a warning. For another size, use [your own function](docs/reference/data.md#your-own-function).
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedext.core.errors import SettingError
from fedext.tasks.data import Data, hold_out, refuse_too_large, standardised
from fedext.tasks.loaders.folders import existing, files_under, name_of, subfolders
from fedext.wire.flower import log

# Pillow cannot read the last, and a refusal is better than leaving a phone's photos out.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".heic"}
_TRAIN_NAMES, _TEST_NAMES = ("train", "training"), ("test", "testing", "val", "valid", "validation")
Picture: TypeAlias = Path | bytes
LARGEST_KEPT_SIDE, COMMON_SIDE = 256, 64
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def images(folder: Path | None) -> Data:
    folder = existing(folder, "images", "CLASS/*.jpg")
    by_name = {place.name.lower(): place for place in subfolders(folder)}
    # "train" can also be a class, beside "car" and "ship". Then it has no folders in it.
    train_folder = next((by_name[n] for n in _TRAIN_NAMES if n in by_name and subfolders(by_name[n])), folder)
    test_folder = next((by_name[n] for n in _TEST_NAMES if n in by_name and train_folder != folder), None)
    train = _labelled(train_folder)
    classes = {name: label for label, name in enumerate(dict.fromkeys(name for _, name in train))}
    if len(classes) < 2:
        raise SettingError(f"{train_folder} must have a folder of images for each class, and at least two classes.")
    if test_folder is None:
        train, test = ([train[index] for index in part] for part in hold_out(len(train)))
    elif not (test := _labelled(test_folder)):
        raise SettingError(f"{test_folder} has no folder of images for each class. Sort them, or move it away.")
    if unknown := [name for _, name in test if name not in classes]:
        raise SettingError(f"{test_folder} has the class {unknown[0]!r}, and {train_folder} does not. Rename it.")
    inputs = read_pictures([[path for path, _ in part] for part in (train, test)], folder)
    labels = [torch.tensor([classes[name] for _, name in part]) for part in (train, test)]
    return standardised(inputs, labels, list(classes))


def _labelled(folder: Path) -> list[tuple[Path, str]]:
    return [(path, name_of(place)) for place in subfolders(folder) for path in files_under(place, SUFFIXES)]


def read_pictures(parts: Sequence[Sequence[Picture]], source: object) -> list[torch.Tensor]:
    """Return for each part a tensor (N, channels, height, width) of values from 0 to 1."""
    channels, size = layout_of([picture for part in parts for picture in part], source)
    if size is None:
        size = (COMMON_SIDE, COMMON_SIDE)
        log.warning("The images of %s are large or differ in size, and are cut and scaled to %d by %d.", source, *size)
    refuse_too_large(sum(map(len, parts)) * channels * size[0] * size[1], source)
    return [read_in_shape(part, (channels, *size), source) for part in parts]


def layout_of(pictures: Sequence[Picture], source: object) -> tuple[int, tuple[int, int] | None]:
    """Return the channels that they need, and their height and width if they can keep them."""
    sides, channels = set(), 1
    for picture in pictures:
        with _opened(picture, source) as image:
            sides.add(tuple(sorted(image.size)))
            channels = 3 if image.mode == "P" or Image.getmodebase(image.mode) != "L" else channels
    with _opened(pictures[0], source) as image:
        width, height = (ImageOps.exif_transpose(image) or image).size
    return channels, None if len(sides) > 1 or max(width, height) > LARGEST_KEPT_SIDE else (height, width)


def read_in_shape(pictures: Sequence[Picture], shape: Sequence[int], source: object) -> torch.Tensor:
    """Cut, scale and colour each to (channels, height, width)."""
    channels, height, width = shape
    pixels = np.empty((len(pictures), channels, height, width), np.float32)
    for row, picture in zip(pixels, pictures, strict=True):
        with _opened(picture, source) as image:
            converted = _converted(image, "RGB" if channels == 3 else "L", (width, height))
            row[:] = np.atleast_3d(converted).transpose(2, 0, 1)
    return torch.from_numpy(pixels).div_(255)


def _converted(image: Image.Image, mode: str, size: tuple[int, int]) -> NDArray[np.uint8]:
    image.draft(None, (2 * max(size),) * 2)  # a large JPEG can be decoded at a fraction of its size
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or not 0 <= values.min() <= values.max() < 2**16:
            raise ValueError("it has more than 16 bits a pixel")
        image = Image.fromarray(np.round(values / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    return np.asarray(image if image.size == size else ImageOps.fit(image, size))


@contextmanager
def _opened(picture: Picture, source: object) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = f"an image of {source}" if isinstance(picture, bytes) else picture
        reason = "it is not an image" if isinstance(error, UnidentifiedImageError) else str(error).rstrip(".")
        raise SettingError(f"Cannot read {name}: {reason}. Remove it, or save it again as PNG or JPEG.") from None
