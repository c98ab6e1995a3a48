"""`--partition` says how the training set is split among the clients. The split follows from the run's seed.

| `--partition` | Each client gets | Needs |
|---|---|---|
| `iid` | An equal share, at random | |
| `dirichlet[:ALPHA]` | Of each class, a share drawn from Dirichlet(`ALPHA`), 0.5 by default | Classes |
| `shards:K` | `K` equal shards of the examples sorted by class (McMahan et al., arXiv 1602.05629) | Classes |
| `unequal[:SIGMA]` | A random share of log-normal size. `SIGMA` is 1 by default | |
| `natural` | One owner's examples, or several owners' if there are fewer clients than owners | Owners |
| `flwr:Name(key=value, ...)` | What that partitioner of `flwr-datasets` gives | The `huggingface` extra |

The default is `natural` if the data has owners, `dirichlet:0.5` if it has classes, and otherwise `iid`. A smaller
`ALPHA` makes the clients' classes more unlike. The first four splits give every client at least two examples.

Each client also gets a share of the test set. Under `natural` that is its own owners' test examples. Otherwise it is a
share with the client's own mix of classes, as it also is for speech with a `testing_list.txt`, because Speech Commands
tests on other speakers.

A Flower partitioner sees the columns `label` and `owner`. fedext fills in its `num_partitions`, `partition_by` and
`seed` unless you give them, so `--partition "flwr:PathologicalPartitioner(num_classes_per_partition=2)"` is enough.
"""

import ast
import heapq
import inspect
import math
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from fedext.core.draws import derive_seed
from fedext.core.errors import SettingError
from fedext.grids.seeding import seeded
from fedext.tasks.data import Data, Indices, group_by
from fedext.tasks.references import import_extra

Partitioner: TypeAlias = Callable[[Indices, int, np.random.Generator], list[Indices]]

MIN_EXAMPLES = 2  # batch norm cannot train on one
DEFAULT_ALPHA = 0.5
DEFAULT_SIGMA = 1.0
_BY_OWNER = ("NaturalIdPartitioner", "GroupedNaturalIdPartitioner")


def share_out(data: Data, partition: str, clients: int, seed: int) -> tuple[list[Subset[Any]], list[Subset[Any]]]:
    """Split a data set among clients, as the command line does.

    Parameters
    ----------
    data
        What to split.
    partition
        Any value of [`--partition`](docs/reference/data.md#splits).
    clients
        The number of shares.
    seed
        The same seed gives the same shares.

    Returns
    -------
    train : list
        A training set for each client, as `TorchClient` takes them.
    test : list
        A test set for each client, from the same owners or with the same mix of classes.

    Examples
    --------
    >>> from fedext.tasks.datasets import load, share_out
    >>> train, test = share_out(load("digits", None), "iid", clients=2, seed=0)
    >>> [len(own) for own in train]  # half of 1,438 each
    [719, 719]
    """
    rng = np.random.default_rng(derive_seed(seed, "partition"))
    labels, test_labels = data.labels or (np.zeros(len(data.train), int), np.zeros(len(data.test), int))
    parts = _split(data, labels, partition, clients, rng)
    if partition == "natural" and data.owners is not None and data.test_owners is not None:
        test_parts = _with_their_owners(data.test_owners, data.owners, parts)
    else:
        test_parts = matching(test_labels, [labels[part] for part in parts], rng)
    return [Subset(data.train, p.tolist()) for p in parts], [Subset(data.test, p.tolist()) for p in test_parts]


def _split(data: Data, labels: Indices, partition: str, clients: int, rng: np.random.Generator) -> list[Indices]:
    kind, _, detail = partition.partition(":")
    if kind == "flwr":
        return _split_by_flower(detail, data, clients, rng)
    split = partitioner(partition)
    if data.labels is None and kind in ("dirichlet", "shards"):
        others = "iid or unequal" if data.owners is None else "natural, iid or unequal"
        raise SettingError(f"--partition {partition} splits by class, and this data has no labels. Choose {others}.")
    if (split_by := data.owners if kind == "natural" else labels) is None:
        raise SettingError("This data does not say which client each example is from. Choose another --partition.")
    return split(split_by, clients, rng)


def _with_their_owners(test_owners: Indices, owners: Indices, parts: list[Indices]) -> list[Indices]:
    nobody = len(parts)  # for an owner who has test examples alone
    client_of = np.full(max(owners.max(), test_owners.max()) + 1, nobody)
    for client, part in enumerate(parts):
        client_of[owners[part]] = client
    return group_by(client_of[test_owners], nobody + 1)[:nobody]


def partitioner(name: str) -> Partitioner:
    """Parse a --partition other than flwr:. The result takes each example's label or, for "natural", its owner."""
    kind, colon, text = name.partition(":")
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


def _split_by_flower(call: str, data: Data, clients: int, rng: np.random.Generator) -> list[Indices]:
    """Use a partitioner of flwr-datasets. It sees a shuffled table of `label` and `owner`, and no inputs."""
    name, given = _parse(call)
    kind = _flower_partitioner(name)
    _refuse_too_many(clients, len(data.train), each=1)
    order, seed = rng.permutation(len(data.train)), int(rng.integers(2**31))
    known = {"label": data.labels[0] if data.labels else None, "owner": data.owners}
    columns = {column: values[order] for column, values in known.items() if values is not None}
    usual = {"num_partitions": clients, "partition_by": "owner" if name in _BY_OWNER else "label", "seed": seed}
    arguments = {key: value for key, value in usual.items() if key in inspect.signature(kind).parameters} | given
    if "partition_by" in arguments and arguments["partition_by"] not in list(columns):
        raise SettingError(
            f"{name} splits by {arguments['partition_by']!r}, and this data has "
            f"{' and '.join(map(repr, columns)) or 'neither labels nor owners'}. "
            "Set partition_by, or choose another --partition."
        )
    datasets = import_extra("datasets", "--partition flwr:")
    try:
        with seeded(seed):  # some draw from NumPy's global generator
            made = kind(**arguments)
            made.dataset = datasets.Dataset.from_dict({"index": order, **columns})
            count = made.num_partitions
            parts = [np.array(made.load_partition(i)[:]["index"], int) for i in range(min(count, clients))]
    except Exception as error:
        reason = " ".join(str(error).split())
        raise SettingError(f"{name} cannot split this data: {type(error).__name__}: {reason}") from error
    if count != clients:
        raise SettingError(f"{name} makes {count} partitions, not {clients}. Set --clients {count}.")
    if empty := sum(not len(part) for part in parts):
        raise SettingError(f"{name} leaves {empty} of {clients} clients without data. Use fewer --clients.")
    return parts


def _flower_partitioner(name: str) -> Any:
    module = import_extra("flwr_datasets.partitioner", "--partition flwr:")
    names = [other for other in module.__all__ if not inspect.isabstract(getattr(module, other))]
    if name not in names:
        nearest = get_close_matches(name, names, n=1, cutoff=0)[0]
        raise SettingError(f"flwr-datasets has no partitioner {name!r}. The nearest is {nearest}.")
    return getattr(module, name)


def _parse(call: str) -> tuple[str, dict[str, Any]]:
    try:
        match ast.parse(call.strip(), mode="eval").body:
            case ast.Name(name):
                return name, {}
            case ast.Call(ast.Name(name), [], keywords) if all(keyword.arg for keyword in keywords):
                return name, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
    except (SyntaxError, ValueError, TypeError):
        pass
    raise SettingError(
        f"Write the partition as flwr:Name(key=value, ...), with plain numbers, strings or lists, not flwr:{call}."
    )
