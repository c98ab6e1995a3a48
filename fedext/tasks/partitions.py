"""Ways to share a data set among clients. Each returns one array of indices for each client."""

import heapq
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedext.core.errors import SettingError
from fedext.tasks.data import Indices, group_by
from fedext.tasks.flower_partitions import FlowerPartitioner

Partitioner: TypeAlias = Callable[[Indices, int, np.random.Generator], list[Indices]]

MIN_EXAMPLES = 2  # batch norm cannot train on one
DEFAULT_ALPHA = 0.5
DEFAULT_SIGMA = 1.0


def partitioner(name: str) -> Partitioner:
    """Parse a --partition. The result takes each example's label or, for "natural", its owner."""
    kind, colon, text = name.partition(":")
    if kind == "flwr":
        return FlowerPartitioner(text)
    if name in ("iid", "natural"):
        return iid if name == "iid" else natural
    try:
        number = float(text) if colon else {"dirichlet": DEFAULT_ALPHA, "unequal": DEFAULT_SIGMA}[kind]
    except (ValueError, KeyError):
        number = math.nan
    if 0 < number < math.inf:
        if kind == "dirichlet":
            return partial(dirichlet, alpha=number)
        if kind == "unequal":
            return partial(unequal, sigma=number)
        if kind == "shards" and number.is_integer():
            return partial(shards, each=int(number))
    raise SettingError(
        "--partition must be iid, dirichlet[:ALPHA], shards:K, unequal[:SIGMA], natural or flwr:Name(...), "
        f"with numbers above 0 and a whole K, not {name!r}."
    )


def iid(labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
    _refuse_too_many(clients, len(labels))
    return list(np.array_split(rng.permutation(len(labels)), clients))


def dirichlet(labels: Indices, clients: int, rng: np.random.Generator, alpha: float) -> list[Indices]:
    """Share out each class in proportions drawn from Dirichlet(alpha). A smaller alpha is more skewed."""
    _refuse_too_many(clients, len(labels))
    parts = _deal(labels, rng.dirichlet([alpha] * clients, size=labels.max() + 1), rng)
    largest = [(-len(part), client) for client, part in enumerate(parts)]
    heapq.heapify(largest)
    for client in range(clients):
        while len(parts[client]) < MIN_EXAMPLES:
            _, giver = largest[0]
            parts[client], parts[giver] = np.append(parts[client], parts[giver][-1]), parts[giver][:-1]
            heapq.heapreplace(largest, (-len(parts[giver]), giver))
    return parts


def shards(labels: Indices, clients: int, rng: np.random.Generator, each: int) -> list[Indices]:
    """Sort by label, cut into equal shards, and deal `each` to a client (McMahan et al., arXiv 1602.05629)."""
    _refuse_too_many(clients, len(labels), max(each, MIN_EXAMPLES))
    order = rng.permutation(len(labels))
    pieces = np.array_split(order[np.argsort(labels[order], kind="stable")], clients * each)
    hands = rng.permutation(clients * each).reshape(clients, each)
    return [np.concatenate([pieces[piece] for piece in hand]) for hand in hands]


def unequal(labels: Indices, clients: int, rng: np.random.Generator, sigma: float) -> list[Indices]:
    """Give each client the least that it needs, and share the rest at random in log-normal proportions."""
    _refuse_too_many(clients, len(labels))
    logs = rng.normal(size=clients)
    shares = np.cumsum(np.exp(sigma * (logs - logs.max())))
    spare = np.round(shares[:-1] / shares[-1] * (len(labels) - clients * MIN_EXAMPLES)).astype(int)
    return list(np.split(rng.permutation(len(labels)), spare + MIN_EXAMPLES * np.arange(1, clients)))


def natural(owners: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
    """Keep each owner's examples together. With fewer clients than owners, each gets several, drawn at random."""
    present, numbers = np.unique(owners, return_inverse=True)
    if clients > len(present):
        raise SettingError(
            f"The data comes from {len(present)} clients, too few for {clients}. "
            f"Set --clients {len(present)} (or give the fleet's file as many rows), or choose --partition iid."
        )
    order = np.arange(clients) if clients == len(present) else rng.permutation(len(present))
    return group_by((order % clients)[numbers], clients)


def matching(labels: Indices, like: list[Indices], rng: np.random.Generator) -> list[Indices]:
    """Share out a test set so that each client's classes follow `like`, the labels that it trains on."""
    classes = max(labels.max(), *(part.max() for part in like)) + 1
    counts = np.stack([np.bincount(part, minlength=classes) for part in like], axis=1)
    counts[counts.sum(axis=1) == 0] = 1
    return _deal(labels, counts / counts.sum(axis=1, keepdims=True), rng)


def _deal(labels: Indices, shares: NDArray[np.floating[Any]], rng: np.random.Generator) -> list[Indices]:
    classes, clients = shares.shape
    dealt, takers = [], []
    for members, share in zip(group_by(labels, classes), shares, strict=True):
        cuts = np.round(np.cumsum(share)[:-1] * len(members)).astype(int)
        dealt.append(rng.permutation(members))
        takers.append(np.searchsorted(cuts, np.arange(len(members)), side="right"))
    examples = np.concatenate(dealt)
    return [examples[positions] for positions in group_by(np.concatenate(takers), clients)]


def _refuse_too_many(clients: int, examples: int, each: int = MIN_EXAMPLES) -> None:
    if clients * each > examples:
        raise SettingError(f"{examples} examples are enough for {examples // each} clients, not {clients}.")
