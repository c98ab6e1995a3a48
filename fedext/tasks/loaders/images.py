"""A folder of images for each class, perhaps under train/ and test/."""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import Data, hold_out
from fedext.tasks.loaders.folders import existing, files_under, name_of, subfolders
from fedext.tasks.loaders.pictures import read_pictures
from fedext.tasks.loaders.scaling import standardise

# Pillow cannot read the last, and a refusal is better than leaving a phone's photos out.
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".heic"}
_TRAIN_NAMES, _TEST_NAMES = ("train", "training"), ("test", "testing", "val", "valid", "validation")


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
    encoding = {"classes": list(classes), **standardise(inputs[0], inputs[1], axis=1)}
    return Data(
        TensorDataset(inputs[0], labels[0]), TensorDataset(inputs[1], labels[1]), len(classes), encoding=encoding
    )


def _labelled(folder: Path) -> list[tuple[Path, str]]:
    return [(path, name_of(place)) for place in subfolders(folder) for path in files_under(place, _SUFFIXES)]
