"""`digits` comes with scikit-learn. MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100 are read from `--data-dir`.

For the first two, that folder holds the four idx files, gzipped or not. For CIFAR it holds the unpacked Python or
binary version. The Python batches are read without unpickling them, so they cannot run code. Without `--data-dir`, the
files are downloaded into `./data`, which needs [torchvision](docs/how-to/install.md).
"""

import gzip
import math
import pickletools
import socket
import zlib
from http.client import HTTPException
from itertools import product
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import Data, refuse_too_large
from fedext.tasks.loaders.published import IMAGE_SETS, ImageSet
from fedext.tasks.references import import_torchvision
from fedext.wire.flower import log

DOWNLOAD_FOLDER = Path("data")
_DOWNLOAD_TIMEOUT_SECONDS = 60
_UNSIGNED_BYTES = b"\0\0\x08"
_IDX_FILES, _MAX_IDX_BYTES = 4, 2**32
_SHAPE, _PIXELS = (3, 32, 32), 3072
_MAX_BATCH_BYTES = 2**31
_LABEL_KEYS = ("labels", "fine_labels")


def digits(folder: Path | None) -> Data:
    """scikit-learn's 1,797 handwritten digits of 8 by 8 pixels. The same fifth is always the test set."""
    from sklearn.datasets import load_digits

    if folder is not None:
        raise SettingError("digits comes with scikit-learn: leave out --data-dir, or add --dataset fashion-mnist.")
    bundle = load_digits()
    images = torch.tensor(bundle.images / IMAGE_SETS["digits"].white, dtype=torch.float32).unsqueeze(1)
    return Data.holding_out(TensorDataset(images, torch.tensor(bundle.target, dtype=torch.long)), classes=10)


def mnist(folder: Path | None) -> Data:
    return _from_idx_files(folder, "MNIST", IMAGE_SETS["mnist"])


def fashion_mnist(folder: Path | None) -> Data:
    """Xiao et al., arXiv 1708.07747."""
    return _from_idx_files(folder, "FashionMNIST", IMAGE_SETS["fashion-mnist"])


def cifar10(folder: Path | None) -> Data:
    batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    return _from_batches(folder, batches, IMAGE_SETS["cifar10"])


def cifar100(folder: Path | None) -> Data:
    return _from_batches(folder, ["train", "test"], IMAGE_SETS["cifar100"])


def _from_batches(folder: Path | None, names: list[str], known: ImageSet) -> Data:
    classes = len(known.classes)
    if folder is None and not _find_batches(DOWNLOAD_FOLDER, classes, names):
        _download(f"CIFAR{classes}")
    folder = folder or DOWNLOAD_FOLDER
    if not (paths := _find_batches(folder, classes, names)):
        raise SettingError(
            f"{folder} lacks some of {', '.join(names)}. Point --data-dir at CIFAR-{classes}'s unpacked archive."
        )
    refuse_too_large(sum(path.stat().st_size for path in paths), folder)
    *train, test = (_read_batch(path, classes) for path in paths)
    images, labels = map(np.concatenate, zip(*train, strict=True))
    return Data(_normalised(images, labels, known), _normalised(*test, known), classes)


def _find_batches(folder: Path, classes: int, names: list[str]) -> list[Path]:
    for place in (folder, *sorted(folder.glob(f"cifar-{classes}-*"))):
        for suffix in ("", ".bin"):
            paths = [place / f"{name}{suffix}" for name in names]
            if all(path.is_file() for path in paths):
                return paths
    return []


def _from_idx_files(folder: Path | None, name: str, known: ImageSet) -> Data:
    if folder is None:
        is_there = len(list(DOWNLOAD_FOLDER.glob(f"{name}/raw/*-ubyte"))) == _IDX_FILES
        folder = DOWNLOAD_FOLDER if is_there else _download(name)
    if not folder.is_dir():
        raise SettingError(f"The data folder {folder} does not exist. Point --data-dir at the idx files.")
    sets = []
    for split in ("train", "t10k"):
        images = _read_idx(_find(folder, name, f"{split}-images-idx3-ubyte"), dimensions=3)
        labels = _read_idx(_find(folder, name, f"{split}-labels-idx1-ubyte"), dimensions=1)
        if len(images) != len(labels) or labels.max() > 9:
            raise SettingError(f"The {split} files in {folder} do not hold one label from 0 to 9 for each image.")
        refuse_too_large(images.size, folder)
        sets.append(_normalised(images[:, None], labels, known))
    return Data(sets[0], sets[1], classes=10)


def _normalised(images: NDArray[np.uint8], labels: NDArray[np.uint8], known: ImageSet) -> TensorDataset:
    pixels = torch.from_numpy(images.astype(np.float32, order="C")).div_(known.white)
    for channel, mean, sd in zip(pixels.unbind(1), known.means, known.sds, strict=True):
        channel.sub_(mean).div_(sd)
    return TensorDataset(pixels, torch.tensor(labels, dtype=torch.long))


def _find(folder: Path, name: str, stem: str) -> Path:
    """Find a file such as train-images-idx3-ubyte, gzipped or not. Some unpackers put a dot before "idx"."""
    places = (folder, folder / "raw", folder / name / "raw")
    for place, spelling, suffix in product(places, (stem, stem.replace("-idx", ".idx")), ("", ".gz")):
        if (path := place / f"{spelling}{suffix}").is_file():
            return path
    raise SettingError(f"{folder} lacks {stem} and {stem}.gz. Point --data-dir at the four idx files.")


def _download(name: str) -> Path:
    torchvision = import_torchvision(f"Without --data-dir, {name} is downloaded. That")
    source, before = getattr(torchvision.datasets, name), socket.getdefaulttimeout()
    if not (DOWNLOAD_FOLDER / name).exists():
        log.warning("Downloading %s into %s.", name, DOWNLOAD_FOLDER.resolve())
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)  # torchvision sets none
    try:
        if name.startswith("CIFAR"):  # making torchvision's data set would unpickle the batches
            fetch = torchvision.datasets.utils.download_and_extract_archive
            fetch(source.url, DOWNLOAD_FOLDER, filename=source.filename, md5=source.tgz_md5)
        else:
            source(DOWNLOAD_FOLDER, download=True)
    except (OSError, RuntimeError, HTTPException) as error:
        raise SettingError(f"{name} could not be downloaded. Point --data-dir at its files.") from error
    finally:
        socket.setdefaulttimeout(before)
    return DOWNLOAD_FOLDER


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        with path.open("rb") as raw:
            # By content, not by name: browsers unpack a download and keep its ".gz".
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            magic = file.read(4)
            shape = [int.from_bytes(file.read(4), "big") for _ in range(dimensions)]
            size = math.prod(shape)
            if magic != _UNSIGNED_BYTES + bytes([dimensions]) or not 0 < size <= _MAX_IDX_BYTES:
                raise SettingError(f"{path} is not an idx file with {dimensions} dimensions. Download it again.")
            data = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise SettingError(f"Cannot read {path}: {error}. Download it again.") from None
    if len(data) != size:
        raise SettingError(f"{path} does not hold the {size} values that its header promises. Download it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _read_batch(path: Path, classes: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the images, with their channels first, and the labels."""
    try:
        if path.stat().st_size > _MAX_BATCH_BYTES:
            raise ValueError(f"it is larger than {_MAX_BATCH_BYTES // 2**30} GiB")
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
    """Loading a pickle can run any code. So its opcodes are only listed, and the labels and pixels picked from them."""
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
