"""A new example may hold something of which the model has learnt nothing. It is then refused, with its place.

`--fill-unknown` predicts all the same, and adds a column `note` that says what was unknown in each row.

| Refused | With `--fill-unknown`, the model gets |
|---|---|
| A new category. `Yes` is not `yes` | None of that column's categories |
| A gap in a column of numbers that had none | The mean of the training rows |
| A character that the training text lacks | The text without it |

A gap in a column that had gaps in training is encoded as those were, and the codes of `--missing-value` still count. A
warning names a column whose median lies over five deviations from the training mean, as when its unit has changed.
"""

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
    """New examples, as a model takes them and as the user knows them.

    `shown` tells the user which is which. `notes` says, by position, what had to be filled in.
    """

    batches: Iterable[torch.Tensor]
    shown: Shown
    notes: Mapping[int, str] = field(default_factory=dict)


def columns_of(table: Table) -> Shown:
    return [(name, table.cells(column)) for column, name in enumerate(table.names)]
