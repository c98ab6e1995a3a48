"""With `--dataset text`, the model predicts each next character of your text files.

`--data-dir` is one file, or a folder with `.txt` files at any depth. Each file is one owner. It is cut into windows of
81 characters that do not overlap, and its last fifth is for testing. A file that is shorter than one window is left
out, with a warning. The classes are the characters that occur. A [pretrained model](docs/reference/pretrained.md#text)
predicts the words of each line instead.

UTF-8, and UTF-16 with a byte order mark, give the same data, as do all line ends and both Unicode forms of accents. A
file in neither encoding is read as Windows-1252, with a warning.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import HELD_OUT, Data, Indices, hold_out_each, refuse_too_large
from fedext.tasks.loaders.folders import existing, files_under, read_text
from fedext.tasks.tokens import Tokenizer
from fedext.wire.flower import log

LENGTH = 80  # as in McMahan et al. (arXiv 1602.05629)
_WINDOW = LENGTH + 1  # the last input needs a target too


def text(folder: Path | None, tokenizer: Tokenizer | None = None) -> Data:
    """Cut each file into windows that share no character, or for a tokenizer into lines. The last fifth is to test."""
    if folder is not None and folder.is_file():
        paths = [folder]
    elif not (paths := files_under(existing(folder, "text", ".txt files"), [".txt"])):
        raise SettingError(f"{folder} has no .txt files. Point --data-dir at a folder with one for each client.")
    refuse_too_large(2 * sum(path.stat().st_size for path in paths), folder)  # a token takes 8 bytes
    if tokenizer:
        lines = [np.array([*filter(None, map(str.strip, read_text(path).split("\n")))], object) for path in paths]
        if all(len(own) < HELD_OUT for own in lines):
            raise SettingError(f"{folder} has too little text: one file must have {HELD_OUT} lines or more.")
        parts, owners = _last_fifths(lines)
        return tokenizer.data([part.tolist() for part in parts], None, owners, {})
    windows = [_windows(path) for path in paths]
    if short := [path for path, own in zip(paths, windows, strict=True) if not len(own)]:
        log.warning("Left out %d files with under %d characters, such as %s.", len(short), _WINDOW, short[0])
    windows = [own for own in windows if len(own)]
    if all(len(own) < HELD_OUT for own in windows):
        raise SettingError(f"{folder} has too little text: one file must have {HELD_OUT * _WINDOW} characters or more.")
    return from_windows(*_last_fifths(windows), folder)


def from_windows(parts: list[NDArray[np.uint32]], owners: list[Indices], source: object) -> Data:
    """Each row of code points is one example. Of each pair, the first is for training."""
    is_used = np.zeros(sys.maxunicode + 1, bool)
    for part in parts:
        is_used[part] = True
    characters, token_of = "".join(map(chr, np.flatnonzero(is_used))), np.cumsum(is_used, dtype=np.int64) - 1
    if len(characters) < 2:
        raise SettingError(f"{source} has only the character {characters!r}, so there is nothing to predict.")
    tokens = (torch.from_numpy(token_of[part]) for part in parts)
    train, test = (TensorDataset(own[:, :-1], own[:, 1:]) for own in tokens)
    return Data(train, test, len(characters), owners[0], owners[1], {"characters": characters})


def _last_fifths(by_owner: list[NDArray[Any]]) -> tuple[list[NDArray[Any]], list[Indices]]:
    """Return what is kept and what is held out, and the owners of both."""
    examples, owners = np.concatenate(by_owner), np.repeat(np.arange(len(by_owner)), [*map(len, by_owner)])
    parts = hold_out_each(len(examples), owners, in_order=True)
    return [examples[rows] for rows in parts], [owners[rows] for rows in parts]


def _windows(path: Path) -> NDArray[np.uint32]:
    points = np.frombuffer(read_text(path).encode("utf-32-le"), "<u4")
    return points[: len(points) - len(points) % _WINDOW].reshape(-1, _WINDOW)
