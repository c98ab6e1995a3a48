import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from fedext.tasks.datasets import load
from fedext.tasks.loaders.synthetic import synthetic


def test_it_has_the_papers_dimensions_and_never_changes():
    data = load("synthetic:1,1", None)
    sizes = np.bincount(data.owners) + np.bincount(data.test_owners)
    assert (data.input_shape, data.classes, len(sizes)) == ((60,), 10, 30)
    assert sizes.tolist() == (np.random.RandomState(0).lognormal(4, 2, 30).astype(int) + 50).tolist()
    assert np.bincount(data.owners).tolist() == [int(0.9 * size) for size in sizes]
    assert data.digest == load("synthetic:1.0, 1", None).digest


@pytest.mark.parametrize(("setting", "between", "within"), [("iid", 0, 0), ("0,0", 0, 1), ("0,3", 3, 1)])
def test_inputs_have_the_papers_moments(setting, between, within):
    data = synthetic(setting, owners=200)
    x = data.train.tensors[0].numpy()
    centres = np.array([x[data.owners == owner].mean(0) for owner in range(200)])
    np.testing.assert_allclose((x - centres[data.owners]).var(0), np.arange(1, 61) ** -1.2, rtol=0.03)
    assert centres.mean(1).std() == pytest.approx(np.sqrt(between**2 + within / 60), rel=0.15, abs=0.01)
    assert centres.std(1).mean() == pytest.approx(within, abs=0.04)


def test_only_the_iid_version_has_one_linear_rule_for_all():
    def agreement(setting):
        data = load(f"synthetic:{setting}", None)
        x, y = (tensor.numpy() for tensor in data.train.tensors)
        rule = LogisticRegression(C=100, max_iter=500).fit(x[data.owners == 3], y[data.owners == 3])
        return rule.score(x[data.owners != 3], y[data.owners != 3])

    assert agreement("iid") > 0.9
    assert agreement("0,0") < 0.4
