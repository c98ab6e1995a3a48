from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import REGRESSION, Data
from fedext.tasks.datasets import load, share_out

X, Y = torch.arange(40.0).view(20, 2), torch.arange(20) % 3
PAIRS = TensorDataset(X, Y)


@pytest.fixture
def returning(monkeypatch):
    def load_from(value, folder=None):
        monkeypatch.setitem(globals(), "make", value if callable(value) else lambda: value)
        return load(f"{__name__}:make", folder)

    return load_from


def test_one_data_set_is_split_and_a_pair_or_a_data_is_kept(returning):
    single = returning(TensorDataset(X.double(), Y.int().view(-1, 1)))
    assert (len(single.train), len(single.test), single.classes) == (16, 4, 3)
    assert [(t.dtype, t.ndim) for t in single.train.tensors] == [(torch.float32, 2), (torch.long, 1)]
    pair = returning((PAIRS, [(X[0], 4)]))
    assert (len(pair.train), len(pair.test), pair.classes) == (20, 1, 5)
    assert returning(own := Data(PAIRS, PAIRS, 3, np.arange(20) % 2)) is own


def test_a_lazy_data_set_can_be_split_by_label(returning):
    train, _ = share_out(returning([(x, int(x[0]) // 20) for x in X]), "shards:1", 8, 0)
    assert sum(len({label for _, label in own}) > 1 for own in train) <= 1


def test_float_targets_are_a_regression_and_the_function_gets_the_folder(returning):
    data = returning(lambda folder: TensorDataset(X, X[:, 0].double() * int(folder.name)), Path("3"))
    assert data.classes == REGRESSION
    assert torch.equal(data.train.tensors[1], 3 * data.train.tensors[0][:, :1])


@pytest.mark.parametrize(("targets", "is_warned"), [(torch.arange(len(X)) % 3.0, True), (X[:, 0] + 0.5, False)])
def test_classes_that_come_as_floats_are_named_as_a_cause(returning, caplog, targets, is_warned):
    assert returning(lambda: TensorDataset(X, targets)).classes == REGRESSION
    assert ("whole numbers 0 to 2, but as floats" in caplog.text) == is_warned


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "gives no data set"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        ((X, Y), "must be a pair"),
        ((PAIRS,) * 3, "returned 3 values"),
        ((PAIRS, []), "at least one example"),
        (TensorDataset(X, Y - 1), "integer classes from 0"),
        (TensorDataset(X, X), "one finite float"),
        (TensorDataset(X, Y * 0), "two classes"),
        (TensorDataset(X, Y * 10**9), "from 0 without gaps"),
        (Data(PAIRS, PAIRS, 3, np.arange(19)), "one integer from 0 for each example"),
    ],
)
def test_anything_else_is_refused(returning, value, message):
    with pytest.raises(SettingError, match=message):
        returning(value)
