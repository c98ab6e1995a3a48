"""The standard image sets: from a folder of their published files, or else downloaded by torchvision."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import Data, refuse_too_large
from fedext.tasks.loaders.cifar import read_batch
from fedext.tasks.loaders.idx import find_idx, read_idx
from fedext.wire.flower import log

DOWNLOAD_FOLDER = Path("data")
_DOWNLOAD_TIMEOUT_SECONDS = 60


def digits(folder: Path | None) -> Data:
    """scikit-learn's 1,797 handwritten digits of 8 by 8 pixels. The same fifth is always the test set."""
    from sklearn.datasets import load_digits

    if folder is not None:
        raise SettingError("digits comes with scikit-learn: leave out --data-dir, or add --dataset fashion-mnist.")
    bundle = load_digits()
    images = torch.tensor(bundle.images / 16, dtype=torch.float32).unsqueeze(1)
    return Data.holding_out(TensorDataset(images, torch.tensor(bundle.target, dtype=torch.long)), classes=10)


def mnist(folder: Path | None) -> Data:
    return _from_idx_files(folder, "MNIST", mean=0.1307, sd=0.3081)


def fashion_mnist(folder: Path | None) -> Data:
    """Xiao et al., arXiv 1708.07747."""
    return _from_idx_files(folder, "FashionMNIST", mean=0.286, sd=0.353)


def cifar10(folder: Path | None) -> Data:
    batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    return _from_batches(folder, 10, batches, means=[0.4914, 0.4822, 0.4465], sds=[0.2470, 0.2435, 0.2616])


def cifar100(folder: Path | None) -> Data:
    return _from_batches(folder, 100, ["train", "test"], means=[0.5071, 0.4865, 0.4409], sds=[0.2673, 0.2564, 0.2762])


def _from_batches(folder: Path | None, classes: int, names: list[str], means: list[float], sds: list[float]) -> Data:
    if folder is None and not _find_batches(DOWNLOAD_FOLDER, classes, names):
        _download_cifar(f"CIFAR{classes}")
    folder = folder or DOWNLOAD_FOLDER
    if not (paths := _find_batches(folder, classes, names)):
        raise SettingError(
            f"{folder} lacks some of {', '.join(names)}. Point --data-dir at CIFAR-{classes}'s unpacked archive."
        )
    refuse_too_large(sum(path.stat().st_size for path in paths), folder)
    *train, test = (read_batch(path, classes) for path in paths)
    images, labels = map(np.concatenate, zip(*train, strict=True))
    return Data(_normalised(images, labels, means, sds), _normalised(*test, means, sds), classes)


def _find_batches(folder: Path, classes: int, names: list[str]) -> list[Path]:
    for place in (folder, *sorted(folder.glob(f"cifar-{classes}-*"))):
        for suffix in ("", ".bin"):
            paths = [place / f"{name}{suffix}" for name in names]
            if all(path.is_file() for path in paths):
                return paths
    return []


def _from_idx_files(folder: Path | None, name: str, mean: float, sd: float) -> Data:
    folder = _download_mnist(name) if folder is None else folder
    if not folder.is_dir():
        raise SettingError(f"The data folder {folder} does not exist. Point --data-dir at the idx files.")
    sets = []
    for split in ("train", "t10k"):
        images = read_idx(_find(folder, name, f"{split}-images-idx3-ubyte"), dimensions=3)
        labels = read_idx(_find(folder, name, f"{split}-labels-idx1-ubyte"), dimensions=1)
        if len(images) != len(labels) or labels.max() > 9:
            raise SettingError(f"The {split} files in {folder} do not hold one label from 0 to 9 for each image.")
        refuse_too_large(images.size, folder)
        sets.append(_normalised(images[:, None], labels, [mean], [sd]))
    return Data(sets[0], sets[1], classes=10)


def _normalised(
    images: NDArray[np.uint8], labels: NDArray[np.uint8], means: list[float], sds: list[float]
) -> TensorDataset:
    pixels = torch.from_numpy(images.astype(np.float32, order="C")).div_(255)
    for channel, mean, sd in zip(pixels.unbind(1), means, sds, strict=True):
        channel.sub_(mean).div_(sd)
    return TensorDataset(pixels, torch.tensor(labels, dtype=torch.long))


def _find(folder: Path, name: str, stem: str) -> Path:
    for place in (folder, folder / "raw", folder / name / "raw"):
        if path := find_idx(place, stem):
            return path
    raise SettingError(f"{folder} lacks {stem} and {stem}.gz. Point --data-dir at the four idx files.")


def _download_mnist(name: str) -> Path:
    import torchvision

    if not (DOWNLOAD_FOLDER / name).exists():
        log.warning("Downloading %s into %s.", name, DOWNLOAD_FOLDER.resolve())
    with _downloading(name):
        getattr(torchvision.datasets, name)(DOWNLOAD_FOLDER, download=True)
    return DOWNLOAD_FOLDER


def _download_cifar(name: str) -> None:
    """Only fetch and unpack it: making torchvision's data set would unpickle the batches."""
    import torchvision

    source = getattr(torchvision.datasets, name)
    log.warning("Downloading %s into %s.", name, DOWNLOAD_FOLDER.resolve())
    with _downloading(name):
        torchvision.datasets.utils.download_and_extract_archive(
            source.url, DOWNLOAD_FOLDER, filename=source.filename, md5=source.tgz_md5
        )


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)  # torchvision sets none
    try:
        yield
    except (OSError, RuntimeError, HTTPException) as error:
        raise SettingError(f"{name} could not be downloaded. Point --data-dir at its files.") from error
    finally:
        socket.setdefaulttimeout(before)
