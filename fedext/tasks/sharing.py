"""Gives each client its training set and its test set."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from fedext.core.draws import derive_seed
from fedext.core.errors import SettingError
from fedext.tasks import partitions
from fedext.tasks.data import Data, Indices, group_by
from fedext.tasks.flower_partitions import FlowerPartitioner


def share_out(data: Data, partition: str, clients: int, seed: int) -> tuple[list[Subset[Any]], list[Subset[Any]]]:
    """Return each client's training set, and a test set from the same owners or with the same mix of classes."""
    rng = np.random.default_rng(derive_seed(seed, "partition"))
    labels, test_labels = data.labels or (np.zeros(len(data.train), int), np.zeros(len(data.test), int))
    split = partitions.partitioner(partition)
    if isinstance(split, FlowerPartitioner):
        columns = {"label": data.labels and labels, "owner": data.owners}
        parts = split.split({name: v for name, v in columns.items() if v is not None}, len(labels), clients, rng)
    elif partition == "natural":
        if data.owners is None:
            raise SettingError("This data does not say which client each example is from. Choose another --partition.")
        parts = split(data.owners, clients, rng)
    elif data.labels is None and partition.partition(":")[0] in ("dirichlet", "shards"):
        others = "iid or unequal" if data.owners is None else "natural, iid or unequal"
        raise SettingError(f"--partition {partition} splits by class, and this data has no labels. Choose {others}.")
    else:
        parts = split(labels, clients, rng)
    if partition == "natural" and data.owners is not None and data.test_owners is not None:
        test_parts = _with_their_owners(data.test_owners, data.owners, parts)
    else:
        test_parts = partitions.matching(test_labels, [labels[part] for part in parts], rng)
    return [Subset(data.train, p.tolist()) for p in parts], [Subset(data.test, p.tolist()) for p in test_parts]


def _with_their_owners(test_owners: Indices, owners: Indices, parts: list[Indices]) -> list[Indices]:
    nobody = len(parts)  # for an owner who has test examples alone
    client_of = np.full(max(owners.max(), test_owners.max()) + 1, nobody)
    for client, part in enumerate(parts):
        client_of[owners[part]] = client
    return group_by(client_of[test_owners], nobody + 1)[:nobody]
