"""A device's .npz file that cannot be trusted."""

import io
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from fedext.core.errors import SettingError
from fedext.deploy.node.data import load_node_data

X, Y = np.random.default_rng(0).normal(size=(20, 4)), np.arange(20) % 2


def load(path):
    return load_node_data(SimpleNamespace(dataset="digits", input_shape=[4], classes=2), {"data": str(path)})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_is_refused_or_changes_nothing(tmp_path, save):
    save(path := tmp_path / "own.npz", x=X, y=Y)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            train, _ = load(path)
        except SettingError:
            continue
        assert np.array_equal(train.tensors[0], X.astype(np.float32))
        assert np.array_equal(train.tensors[1], Y)


def test_a_header_that_claims_238_gib_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 64)})
    with zipfile.ZipFile(tmp_path / "own.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(SettingError, match=r"own\.npz is damaged"):
        load(tmp_path / "own.npz")


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "own.npz", x=np.zeros((10_000, 4)), y=np.zeros(10_000, int))
    monkeypatch.setattr("fedext.tasks.data.MAX_BYTES", 200_000)
    with pytest.raises(SettingError, match="would take"):
        load(tmp_path / "own.npz")


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_double_too_large_for_a_float_is_refused(tmp_path):
    np.savez(tmp_path / "own.npz", x=X * 1e300, y=Y)
    with pytest.raises(SettingError, match="finite floats"):
        load(tmp_path / "own.npz")


def test_an_array_that_is_not_read_is_reported(tmp_path, caplog):
    np.savez(tmp_path / "own.npz", x=X, y=Y, X_test=X, Y_test=Y)
    assert len(load(tmp_path / "own.npz")[1]) == 0
    assert "X_test, Y_test is ignored" in caplog.text
