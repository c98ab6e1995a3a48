import hashlib
import os
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from torchvision import datasets, transforms

from fedext.core.errors import SettingError
from fedext.tasks.datasets import load
from tests.tasks.files import write_cifar

STATISTICS = {
    10: ([0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]),
    100: ([0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762]),
}
FORMS = {
    "as published": {},
    "by column": {"order": "F"},
    "binary": {"is_binary": True},
    **{f"protocol {n}": {"dump": partial(pickle.dump, protocol=n)} for n in (2, 4, 5)},
    "protocol 5 by column": {"dump": partial(pickle.dump, protocol=5), "order": "F"},
}


@pytest.mark.filterwarnings("ignore:dtype")  # NumPy, on torchvision's unpickling
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("classes", [10, 100])
def test_batches_read_as_torchvision_reads_them(tmp_path, monkeypatch, classes, form):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    write_cifar(tmp_path / "theirs", classes)
    folder = write_cifar(tmp_path / "ours", classes, **FORMS[form])
    normalise = transforms.Compose([transforms.ToTensor(), transforms.Normalize(*STATISTICS[classes])])
    for data in (load(f"cifar{classes}", folder), load(f"cifar{classes}", folder.parent)):
        assert data.classes == classes
        for ours, is_train in ((data.train, True), (data.test, False)):
            theirs = getattr(datasets, f"CIFAR{classes}")(tmp_path / "theirs", is_train, normalise)
            assert ours.tensors[1].tolist() == theirs.targets
            assert torch.allclose(ours.tensors[0], torch.stack([image for image, _ in theirs]), atol=1e-5)


def test_code_in_a_batch_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_cifar(tmp_path, 100, dump=lambda batch, file: pickle.dump(batch | {"extra": MakesAFolder()}, file))
    assert len(load("cifar100", tmp_path).train) == 7
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: b"<html>Not found</html>"])
def test_a_damaged_batch_is_named(tmp_path, is_binary, damage):
    (path,) = write_cifar(tmp_path, 10, is_binary=is_binary).glob("data_batch_3*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SettingError, match=r"data_batch_3.* is not a batch of CIFAR-10"):
        load("cifar10", tmp_path)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serve a folder on this machine in place of CIFAR's site."""
    (folder := tmp_path / "mirror").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
        yield folder
        server.shutdown()


def test_without_a_folder_the_archive_is_downloaded_once(tmp_path, monkeypatch, mirror):
    monkeypatch.chdir(tmp_path)
    write_cifar(tmp_path / "source", 10)
    archive = Path(shutil.make_archive(mirror / "cifar", "gztar", tmp_path / "source"))
    with pytest.raises(SettingError, match="CIFAR10 could not be downloaded"):  # its checksum is not the real one
        load("cifar10", None)
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
    assert len(load("cifar10", None).train) == 35
    archive.unlink()
    (tmp_path / "data" / datasets.CIFAR10.filename).unlink()
    assert len(load("cifar10", None).test) == 7
