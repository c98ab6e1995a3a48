import zlib

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tasks.data import REGRESSION, Data
from fedext.tasks.datasets import digits, share_out

ROWS = torch.arange(600)
LABELLED = Data.holding_out(TensorDataset(ROWS.float().view(-1, 1), ROWS % 10), 10, ROWS.numpy() // 50)
NUMBERS = Data.holding_out(TensorDataset(*[ROWS.float().view(-1, 1)] * 2), REGRESSION)


def indices(data, partition, clients, seed=0):
    return [[own.indices for own in side] for side in share_out(data, partition, clients, seed)]


@pytest.mark.parametrize(
    ("partition", "clients", "checksum"),
    [("iid", 10, 3459838153), ("dirichlet", 10, 1408287513), ("dirichlet:0.01", 500, 2728165905)],
)
def test_released_splits_stay_as_they_were(partition, clients, checksum):
    """Saved runs resume on them. The checksums are from the code that wrote checkpoints of format 1."""
    assert zlib.crc32(str(indices(digits(None), partition, clients, seed=3)).encode()) == checksum


@pytest.mark.parametrize(("clients", "owners_each"), [(12, {1}), (5, {2, 3}), (1, {12})])
def test_a_natural_split_keeps_owners_whole_in_training_and_testing(clients, owners_each):
    train, test = (
        [{int(x) // 50 for x, _ in own} for own in side] for side in share_out(LABELLED, "natural", clients, 0)
    )
    assert train == test
    assert sorted(owner for own in train for owner in own) == list(range(12))
    assert set(map(len, train)) == owners_each
    assert clients < 12 or train == [{owner} for owner in range(12)]


def test_without_labels_test_sets_follow_the_sizes_of_training_sets():
    train, test = indices(NUMBERS, "unequal", 6)
    assert all(abs(len(own) / 4 - len(held)) <= 1 for own, held in zip(train, test, strict=True))


@pytest.mark.parametrize(
    ("data", "partition", "message"),
    [
        (NUMBERS, "dirichlet", "no labels. Choose iid or unequal"),
        (NUMBERS, "shards:2", "no labels"),
        (NUMBERS, "natural", "does not say which client"),
        (LABELLED, "natural", "Set --clients 12"),
        (LABELLED, "shards:50", "enough for 9 clients"),
        *((LABELLED, name, "must be iid") for name in ("shards", "shards:1.5", "unequal:-1", "iid:2", "natural:1")),
        *((LABELLED, f"flwr:{call}", "plain numbers") for call in ("", "A(1)", "A(b=print())", "A(**{})", "a.B()")),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(data, partition, message):
    with pytest.raises(SettingError, match=message):
        share_out(data, partition, 13, 0)


class TestFlowersPartitioners:
    @pytest.fixture(autouse=True)
    def _installed(self):
        pytest.importorskip("flwr_datasets")

    @pytest.mark.parametrize(
        "call",
        [
            "IidPartitioner",
            "DirichletPartitioner(alpha=1.0, min_partition_size=2)",
            "InnerDirichletPartitioner(partition_sizes=[120, 120, 120, 120], alpha=0.5)",
            "ShardPartitioner(num_shards_per_partition=2)",
            "ExponentialPartitioner()",
            "SizePartitioner(partition_sizes=[30, 50, 100, 300])",
        ],
    )
    def test_each_shares_out_everything_as_the_seed_says(self, call):
        first, again, other = (indices(LABELLED, f"flwr:{call}", 4, seed) for seed in (0, 0, 1))
        assert first == again != other
        assert [sorted(np.concatenate(side)) for side in first] == [list(range(480)), list(range(120))]

    def test_they_see_the_labels_and_the_owners(self):
        train, _ = indices(LABELLED, "flwr:PathologicalPartitioner(num_classes_per_partition=3)", 12)
        assert {len(set(LABELLED.labels[0][own])) for own in train} == {3}
        train, _ = indices(LABELLED, "flwr:NaturalIdPartitioner", 12)
        assert {len(set(LABELLED.owners[own])) for own in train} == {1}

    @pytest.mark.parametrize(
        ("data", "call", "message"),
        [
            (LABELLED, "Dirichlet(alpha=1)", "nearest is DirichletPartitioner"),
            (LABELLED, "DirichletPartitioner", "alpha"),
            (LABELLED, "NaturalIdPartitioner", "Set --clients 12"),
            (NUMBERS, "DirichletPartitioner(alpha=1.0)", "neither labels nor owners"),
        ],
    )
    def test_a_mistake_gets_one_line(self, data, call, message):
        with pytest.raises(SettingError, match=rf"^[^\n]*{message}[^\n]*$"):
            share_out(data, f"flwr:{call}", 4, 0)


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "shards:2", "unequal", "flwr:IidPartitioner"])
def test_far_too_many_clients_are_refused(partition):
    if partition.startswith("flwr"):
        pytest.importorskip("flwr_datasets")
    with pytest.raises(SettingError, match="clients, not 1000000000"):
        share_out(digits(None), partition, 10**9, seed=0)
