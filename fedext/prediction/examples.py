"""New examples, as a model takes them and as the user knows them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from fedext.tables import Table

Columns: TypeAlias = dict[str, list[Any]]
Shown: TypeAlias = list[tuple[str, list[Any]]]  # columns too, whose names may repeat

BATCH = 256
FILL = "To predict all the same, add --fill-unknown."


@dataclass(frozen=True)
class Examples:
    """`shown` tells the user which is which. `notes` says, by position, what had to be filled in."""

    batches: Iterable[torch.Tensor]
    shown: Shown
    notes: Mapping[int, str] = field(default_factory=dict)


def columns_of(table: Table) -> Shown:
    return [(name, table.cells(column)) for column, name in enumerate(table.names)]
