"""Reads the idx files in which MNIST and Fashion-MNIST are published."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedext.core.errors import SettingError

_UNSIGNED_BYTES = b"\0\0\x08"
_MAX_BYTES = 2**32


def find_idx(folder: Path, stem: str) -> Path | None:
    """Find a file such as train-images-idx3-ubyte, gzipped or not. Some unpackers put a dot before "idx"."""
    names = [name + suffix for name in (stem, stem.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        with path.open("rb") as raw:
            # By content, not by name: browsers unpack a download and keep its ".gz".
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            magic = file.read(4)
            shape = [int.from_bytes(file.read(4), "big") for _ in range(dimensions)]
            size = math.prod(shape)
            if magic != _UNSIGNED_BYTES + bytes([dimensions]) or not 0 < size <= _MAX_BYTES:
                raise SettingError(f"{path} is not an idx file with {dimensions} dimensions. Download it again.")
            data = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise SettingError(f"Cannot read {path}: {error}. Download it again.") from None
    if len(data) != size:
        raise SettingError(f"{path} does not hold the {size} values that its header promises. Download it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)
