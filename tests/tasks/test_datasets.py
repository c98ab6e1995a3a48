import gzip
import socket

import numpy as np
import pytest
import torch
from torchvision.datasets import MNIST, FashionMNIST

from fedext.tasks.datasets import digits, fashion_mnist, load


def write_idx_files(folder, pack=lambda data: data, suffix="", size=12):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        images = np.arange(size * 784, dtype=np.uint8).reshape(size, 28, 28)
        for name, array in (("images-idx3", images), ("labels-idx1", np.arange(size, dtype=np.uint8) % 10)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{split}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_files_read_as_torchvision_reads_them(tmp_path, pack, suffix):
    write_idx_files(tmp_path / "ours", pack, suffix)
    write_idx_files(tmp_path / "FashionMNIST" / "raw")
    expected = FashionMNIST(tmp_path)
    for folder in (tmp_path / "ours", tmp_path):
        images, labels = fashion_mnist(folder).train.tensors
        assert torch.equal(labels, expected.targets)
        assert torch.allclose(images[:, 0] * 0.353 + 0.286, expected.data / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda data: data[:-1], "header promises"),
        (lambda data: data + b"\0", "header promises"),
        (lambda data: b"<html>" + data, "not an idx file"),
        (lambda data: b"", "not an idx file"),
        (lambda data: gzip.compress(data)[:-20], "Cannot read"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, pack, message):
    write_idx_files(tmp_path, pack)
    with pytest.raises(ValueError, match=message):
        fashion_mnist(tmp_path)


def test_without_a_folder_torchvision_downloads_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(FashionMNIST, "mirrors", [f"http://127.0.0.1:{closed.getsockname()[1]}/"])
        with pytest.raises(ValueError, match="could not be downloaded"):
            fashion_mnist(None)
        write_idx_files(tmp_path / "data" / "FashionMNIST" / "raw")
        assert len(fashion_mnist(None).test) == 12


def test_digits_and_its_tuning_split_keep_the_test_set_apart():
    def images(dataset):
        return {image.numpy().tobytes() for image in dataset.tensors[0]}

    data = digits(None)
    assert (len(data.train), len(data.test), data.input_shape) == (1438, 359, (1, 8, 8))
    assert not images(data.train) & images(data.test)
    assert images(data.for_tuning().train) | images(data.for_tuning().test) == images(data.train)


def test_mnist_is_read_from_beside_fashion_mnist(tmp_path):
    write_idx_files(tmp_path / "FashionMNIST" / "raw")
    write_idx_files(tmp_path / "MNIST" / "raw", size=5)
    images = load("mnist", tmp_path).train.tensors[0]
    assert torch.allclose(images[:, 0] * 0.3081 + 0.1307, MNIST(tmp_path).data / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "folder", "message"),
    [
        ("cifar", None, "--dataset must be digits, mnist"),
        ("hf:", None, "--dataset must be"),
        ("cifar10", "", "lacks some of data_batch_1"),
        ("synthetic:iid", "", "leave out --data-dir"),
        *((f"synthetic{rest}", None, "two numbers of 0 or more") for rest in ("", ":1", ":1,-1", ":nan,1", ":1,1,1")),
        *((name, None, "needs --data-dir") for name in ("text", "speech-commands", "images")),
        *((name, "nowhere", "nowhere does not exist") for name in ("text", "speech-commands", "images")),
    ],
)
def test_a_wrong_name_or_folder_is_refused(tmp_path, name, folder, message):
    with pytest.raises(ValueError, match=message):
        load(name, None if folder is None else tmp_path / folder)
