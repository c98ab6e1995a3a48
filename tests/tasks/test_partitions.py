import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedext.tasks.sharing import matching, partitioner

LABELS = np.arange(600) % 10
NAMES = ["iid", "dirichlet", "dirichlet:0.01", "dirichlet:100", "shards:1", "shards:2", "unequal", "unequal:1000"]


@given(st.sampled_from(NAMES), st.integers(1, 300), st.integers(0, 9))
def test_every_example_goes_to_one_client_and_no_client_is_left_short(name, clients, seed):
    parts = partitioner(name)(LABELS, clients, np.random.default_rng(seed))
    assert len(parts) == clients
    assert sorted(np.concatenate(parts)) == list(range(600))
    assert min(map(len, parts)) >= 2


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    labels, clients = np.arange(200_000) % 200, 10
    parts = partitioner(f"dirichlet:{alpha}")(labels, clients, np.random.default_rng(0))
    shares = np.array([np.bincount(labels[part], minlength=200) / 1000 for part in parts])
    assert shares.var() == pytest.approx(0.1 * 0.9 / (clients * alpha + 1), rel=0.12)


def test_a_clients_test_data_has_the_classes_of_its_training_data():
    like = [np.array([0, 0, 0, 1]), np.array([0, 2])]
    labels = np.repeat([0, 1, 2], 8)
    parts = matching(labels, like, np.random.default_rng(0))
    assert [np.bincount(labels[part], minlength=3).tolist() for part in parts] == [[6, 8, 0], [2, 0, 8]]


def test_two_shards_each_give_equal_sizes_and_at_most_two_classes():
    parts = partitioner("shards:2")(LABELS, 100, np.random.default_rng(0))
    assert {len(part) for part in parts} == {6}
    classes = [len(set(LABELS[part])) for part in parts]
    assert max(classes) == 2
    assert np.mean(classes) == pytest.approx(2 - 19 / 199, abs=0.1)  # 19 of the other 199 shards have the same class


@pytest.mark.parametrize(("name", "sigma"), [("unequal", 1), ("unequal:0.3", 0.3)])
def test_unequal_sizes_are_log_normal(name, sigma):
    parts = partitioner(name)(np.zeros(2_000_000, int), 1000, np.random.default_rng(0))
    assert np.log([len(part) for part in parts]).std() == pytest.approx(sigma, rel=0.07)
