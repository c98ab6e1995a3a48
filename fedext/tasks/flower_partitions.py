"""Any partitioner of flwr-datasets, written as a call: "DirichletPartitioner(alpha=0.3)"."""

import ast
import inspect
from difflib import get_close_matches
from typing import Any

import numpy as np

from fedext.core.errors import SettingError
from fedext.grids.seeding import seeded
from fedext.tasks.data import Indices
from fedext.tasks.extras import import_extra

_BY_OWNER = ("NaturalIdPartitioner", "GroupedNaturalIdPartitioner")


class FlowerPartitioner:
    """It sees a shuffled table with the columns `label` and `owner`, where the data has them, and no inputs."""

    def __init__(self, call: str) -> None:
        self._name, self._arguments = _parse(call)
        module = import_extra("flwr_datasets.partitioner", "--partition flwr:")
        names = [name for name in module.__all__ if not inspect.isabstract(getattr(module, name))]
        if self._name not in names:
            nearest = get_close_matches(self._name, names, n=1, cutoff=0)[0]
            raise SettingError(f"flwr-datasets has no partitioner {self._name!r}. The nearest is {nearest}.")
        self._class = getattr(module, self._name)

    def __call__(self, labels: Indices, clients: int, rng: np.random.Generator) -> list[Indices]:
        return self.split({"label": labels}, len(labels), clients, rng)

    def split(self, columns: dict[str, Any], size: int, clients: int, rng: np.random.Generator) -> list[Indices]:
        order, seed = rng.permutation(size), int(rng.integers(2**31))
        column = "owner" if self._name in _BY_OWNER else "label"
        usual = {"num_partitions": clients, "partition_by": column, "seed": seed}
        accepted = inspect.signature(self._class).parameters
        arguments = {key: value for key, value in usual.items() if key in accepted} | self._arguments
        if "partition_by" in arguments and arguments["partition_by"] not in list(columns):
            raise SettingError(
                f"{self._name} splits by {arguments['partition_by']!r}, and this data has "
                f"{' and '.join(map(repr, columns)) or 'neither labels nor owners'}. "
                "Set partition_by, or choose another --partition."
            )
        table = {"index": order} | {name: values[order] for name, values in columns.items()}
        datasets = import_extra("datasets", "--partition flwr:")
        try:
            with seeded(seed):  # some draw from NumPy's global generator
                made = self._class(**arguments)
                made.dataset = datasets.Dataset.from_dict(table)
                parts = [np.array(made.load_partition(i)[:]["index"], int) for i in range(made.num_partitions)]
        except Exception as error:
            reason = " ".join(str(error).split())
            raise SettingError(f"{self._name} cannot split this data: {type(error).__name__}: {reason}") from error
        if len(parts) != clients:
            raise SettingError(
                f"{self._name} makes {len(parts)} partitions, not {clients}. Set --clients {len(parts)}."
            )
        if empty := sum(not len(part) for part in parts):
            raise SettingError(f"{self._name} leaves {empty} of {clients} clients without data. Use fewer --clients.")
        return parts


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
