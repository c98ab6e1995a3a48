import sys

import numpy as np
import pytest
import torch
from PIL import Image

from fedext.core.errors import SettingError
from fedext.tasks.data import REGRESSION
from fedext.tasks.datasets import load, share_out
from tests.tasks.files import write_images

datasets = pytest.importorskip("datasets")

ROWS = np.arange(20)


def saved(folder, **columns):
    datasets.Dataset.from_dict(columns).save_to_disk(folder)
    return f"hf:{folder}"


def restored(data, dataset):
    return dataset.tensors[0] * torch.tensor(data.encoding["sds"]) + torch.tensor(data.encoding["means"])


def test_parquet_files_of_images_read_as_the_same_images_in_folders(tmp_path):
    kinds = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["dark", "light"]))
    for split in ("train", "test"):
        paths = sorted(write_images(tmp_path / "plain" / split, seed=len(split)).glob("*/*"))
        columns = {"img": [{"bytes": p.read_bytes()} for p in paths], "kind": [p.parent.name for p in paths]}
        datasets.Dataset.from_dict(columns, kinds).to_parquet(
            tmp_path / "hub" / "data" / f"{split}-00000-of-00001.parquet"
        )
    assert load(f"hf:{tmp_path / 'hub'}", tmp_path / "cache").digest == load("images", tmp_path / "plain").digest


def test_columns_of_numbers_with_named_classes_and_clients(tmp_path):
    name = saved(
        tmp_path, a=ROWS, b=np.c_[2 * ROWS, -ROWS], Label=["odd" if n % 2 else "even" for n in ROWS], site=ROWS // 10
    )
    data = load(f"{name},client=site", None)
    assert (data.classes, data.encoding["classes"]) == (2, ["even", "odd"])
    train, test = share_out(data, "natural", 2, 0)
    assert ([len(own) for own in train], [len(own) for own in test]) == ([8, 8], [2, 2])
    rows = restored(data, data.train).round().long()
    assert torch.equal(rows, rows[:, :1] * torch.tensor([1, 2, -1]))
    assert ((rows[:, 0] % 2).tolist(), (rows[:, 0] // 10).tolist()) == (data.labels[0].tolist(), data.owners.tolist())


def test_matrices_become_images(tmp_path):
    kinds = datasets.Features(x=datasets.Array2D((2, 3), "int32"), label=datasets.Value("bool"))
    columns = {"x": np.arange(120).reshape(20, 2, 3), "label": ROWS >= 10}
    datasets.Dataset.from_dict(columns, kinds).save_to_disk(tmp_path)
    data = load(f"hf:{tmp_path}", None)
    images = restored(data, data.train).round()
    assert (images - images[..., :1, :1]).tolist() == [[[[0, 1, 2], [3, 4, 5]]]] * 16
    assert (images[:, 0, 0, 0] >= 60).tolist() == data.labels[0].tolist()


def test_floats_are_a_regression(tmp_path):
    data = load(saved(tmp_path, x=ROWS, note=["a"] * 20, y=ROWS / 2) + ",label=y,input=x", None)
    assert data.classes == REGRESSION
    assert torch.allclose(data.test.tensors[1], restored(data, data.test) / 2, atol=1e-5)


def test_the_validation_split_stands_in_for_a_test_split_without_labels(tmp_path):
    kinds = datasets.Features(x=datasets.Value("int64"), label=datasets.ClassLabel(names=["a", "b", "c"]))
    labels = {"train": [0, 2, 0], "test": [-1] * 4, "validation": [2, 0]}
    splits = {n: datasets.Dataset.from_dict({"x": range(len(y)), "label": y}, kinds) for n, y in labels.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    data = load(f"hf:{tmp_path}", None)
    assert (data.classes, [y.tolist() for y in data.labels]) == (3, [[0, 2, 0], [2, 0]])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": ROWS, "y": ROWS % 2}, "", "label=COLUMN. The columns are x, y"),
        ({"x": ROWS, "y": ROWS % 2}, ",label=z", "no column 'z'"),
        ({"x": ROWS, "y": ROWS % 2}, ",lable=y", "keys from config, label"),
        ({"x": ["word"] * 20, "label": ROWS % 2}, "", "neither images nor finite numbers"),
        ({"x": [[0] * (n + 1) for n in ROWS], "label": ROWS % 2}, "", "neither images nor finite numbers"),
        ({"x": [None, *range(19)], "label": ROWS % 2}, "", "1 empty cells in 'x'"),
        ({"x": ROWS, "label": [[0, 1]] * 20}, "", "one name or whole number"),
        ({name: [Image.new("L", (2, 2))] * 20 for name in "ab"} | {"label": ROWS % 2}, "", "input=a"),
    ],
)
def test_what_cannot_be_learnt_from_is_refused(tmp_path, columns, options, message):
    with pytest.raises(SettingError, match=message):
        load(saved(tmp_path, **columns) + options, None)


def test_a_folder_without_data_and_a_missing_extra_get_one_line(tmp_path, monkeypatch):
    with pytest.raises(SettingError, match=r"^[^\n]* could not be loaded[^\n]*$"):
        load(f"hf:{tmp_path}", None)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(SettingError, match=r"pip install '\.\[huggingface\]'"):
        load(f"hf:{tmp_path}", None)
