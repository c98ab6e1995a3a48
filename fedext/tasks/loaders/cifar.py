"""Reads a batch of CIFAR-10 or CIFAR-100, in the binary version or the Python one.

The Python version is a pickle, and loading a pickle can run any code. So its opcodes are only listed, and the
labels and pixels are picked from that list.
"""

import pickletools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedext.core.errors import SettingError

_SHAPE, _PIXELS = (3, 32, 32), 3072
_MAX_BYTES = 2**31
_LABEL_KEYS = ("labels", "fine_labels")


def read_batch(path: Path, classes: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the images, with their channels first, and the labels."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 2**30} GiB")
        pixels, labels = _read_binary(path, classes) if path.suffix == ".bin" else _read_opcodes(path)
        if not 0 <= min(labels) <= max(labels) < classes:
            raise ValueError(f"its labels are not from 0 to {classes - 1}")
    except (OSError, ValueError) as error:
        raise SettingError(f"{path} is not a batch of CIFAR-{classes}: {error}. Download it again.") from None
    return pixels.reshape(-1, *_SHAPE), np.array(labels, np.uint8)


def _read_binary(path: Path, classes: int) -> tuple[NDArray[np.uint8], list[int]]:
    label_bytes = 2 if classes == 100 else 1  # the coarse label comes first
    values = np.fromfile(path, np.uint8)
    if not len(values) or len(values) % (label_bytes + _PIXELS):
        raise ValueError("it does not hold a whole number of images")
    rows = values.reshape(-1, label_bytes + _PIXELS)
    return rows[:, label_bytes:], rows[:, label_bytes - 1].tolist()


def _read_opcodes(path: Path) -> tuple[NDArray[np.uint8], list[int]]:
    labels: list[int] = []
    pixels, last_string = b"", ""
    last_flag = is_by_column = False
    for opcode, argument, _ in pickletools.genops(path.read_bytes()):
        if isinstance(argument, str | bytes | bytearray) and len(argument) >= _PIXELS:
            pixels = argument.encode("latin-1") if isinstance(argument, str) else bytes(argument)
            is_by_column = last_flag  # NumPy writes whether an array is in Fortran's order just before its bytes
        elif isinstance(argument, str | bytes):
            last_string = argument if isinstance(argument, str) else argument.decode("latin-1")
            is_by_column |= last_string == "F"  # or, in protocol 5, after them
        elif opcode.name in ("NEWTRUE", "NEWFALSE"):
            last_flag = opcode.name == "NEWTRUE"
        elif opcode.name.startswith("BININT") and isinstance(argument, int) and last_string in _LABEL_KEYS:
            labels.append(argument)
    if not labels or len(pixels) != len(labels) * _PIXELS:
        raise ValueError("it does not hold one label for each image")
    return np.frombuffer(pixels, np.uint8).reshape(-1, _PIXELS, order="F" if is_by_column else "C"), labels
