"""Next-character prediction on text files, each of which is one owner's."""

import sys
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import Data, refuse_too_large
from fedext.tasks.loaders.folders import existing, files_under, read_text
from fedext.wire.flower import log

LENGTH = 80  # as in McMahan et al. (arXiv 1602.05629)
_WINDOW = LENGTH + 1  # the last input needs a target too


def text(folder: Path | None) -> Data:
    """Cut each file into windows that share no character. The last fifth of them is for testing."""
    if folder is not None and folder.is_file():
        paths = [folder]
    elif not (paths := files_under(existing(folder, "text", ".txt files"), [".txt"])):
        raise SettingError(f"{folder} has no .txt files. Point --data-dir at a folder with one for each client.")
    refuse_too_large(2 * sum(path.stat().st_size for path in paths), folder)  # a token takes 8 bytes
    windows = [_windows(path) for path in paths]
    if short := [path for path, own in zip(paths, windows, strict=True) if not len(own)]:
        log.warning("Left out %d files with under %d characters, such as %s.", len(short), _WINDOW, short[0])
    windows = [own for own in windows if len(own)]
    if all(len(own) < 5 for own in windows):
        raise SettingError(f"{folder} has too little text: one file must have {5 * _WINDOW} characters or more.")
    is_used = np.zeros(sys.maxunicode + 1, bool)
    for own in windows:
        is_used[own] = True
    characters, token_of = "".join(map(chr, np.flatnonzero(is_used))), np.cumsum(is_used, dtype=np.int64) - 1
    if len(characters) < 2:
        raise SettingError(f"{folder} has only the character {characters!r}, so there is nothing to predict.")
    sets, owners = [], []
    for pieces in zip(*(np.split(own, [len(own) - len(own) // 5]) for own in windows), strict=True):
        tokens = torch.from_numpy(token_of[np.concatenate(pieces)])
        sets.append(TensorDataset(tokens[:, :-1], tokens[:, 1:]))
        owners.append(np.repeat(np.arange(len(pieces)), [len(piece) for piece in pieces]))
    return Data(sets[0], sets[1], len(characters), owners[0], owners[1], {"characters": characters})


def _windows(path: Path) -> NDArray[np.uint32]:
    points = np.frombuffer(read_text(path).encode("utf-32-le"), "<u4")
    return points[: len(points) - len(points) % _WINDOW].reshape(-1, _WINDOW)
