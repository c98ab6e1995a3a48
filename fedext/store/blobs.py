"""The byte strings of an archive. An array goes to the file, and comes back from it, without a second copy."""

import io
import math
import zipfile
from hashlib import sha256
from pathlib import Path
from typing import TypeAlias

import numpy as np

from fedext.core.arrays import Tensor
from fedext.wire import records

Blob: TypeAlias = tuple[bytes | memoryview, ...]  # the parts of one byte string

_CHUNK_BYTES = 2**18


def blob_of(array: Tensor | np.generic) -> Blob:
    """Return an array as a .npy file. This may share its memory, so it must be written before the array changes."""
    file = io.BytesIO()
    if type(array) is np.ndarray and array.dtype.kind in "biufc" and array.flags.forc:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        return file.getvalue(), _memory_of(array)
    np.save(file, array, allow_pickle=False)
    return (file.getvalue(),)


def digest_of(blob: Blob) -> str:
    digest = sha256()
    for part in blob:
        digest.update(part)
    return digest.hexdigest()[:32]


def write(archive: zipfile.ZipFile, name: str, blob: Blob) -> None:
    member = zipfile.ZipInfo(name)
    member.file_size = sum(map(len, blob))  # which tells whether it needs ZIP64
    with archive.open(member, "w") as file:
        file.writelines(blob)


class Blobs:
    """Reads an archive's members, each to its end, where zip checks it for damage."""

    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        # Nothing is written compressed, and so no small file can unpack to a huge one.
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it has been packed again")
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise ValueError("it is smaller than what it lists")
        self._archive = archive
        self._read: dict[str, bytes] = {}

    def shared(self, name: str) -> bytes:
        """Return the same object each time, so that a model that many tasks share is held once."""
        if name not in self._read:
            with self._archive.open(name) as file:  # without a size, over 1 GiB is read in parts and then joined
                self._read[name] = file.read(self._archive.getinfo(name).file_size + 1)
        return self._read[name]

    def own_array(self, name: str) -> Tensor:
        size = self._archive.getinfo(name).file_size
        with self._archive.open(name) as file:
            if size <= _CHUNK_BYTES or np.lib.format.read_magic(file) != (1, 0):
                return records.view_of(self._archive.read(name)).copy(order="K")
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype.hasobject or math.prod(shape) * dtype.itemsize != size - file.tell():
                raise ValueError("an array is not what its header says")
            array = np.empty(shape, dtype, "F" if fortran_order else "C")
            memory = _memory_of(array)
            for start in range(0, len(memory), _CHUNK_BYTES):
                memory[start : start + _CHUNK_BYTES] = file.read(_CHUNK_BYTES)
        return array


def _memory_of(contiguous: Tensor) -> memoryview:
    return np.ravel(contiguous, order="K").view(np.uint8).data
