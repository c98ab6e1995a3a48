"""New rows of a table, encoded as the training rows were."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fedext.core.errors import SettingError
from fedext.prediction.blueprint import Blueprint
from fedext.prediction.examples import BATCH, FILL, Examples, Shown, columns_of
from fedext.tables import Table
from fedext.tables.names import canonical
from fedext.tables.numerals import is_quantity, quoted
from fedext.tasks import table_columns
from fedext.tasks.data import zeros
from fedext.wire.flower import log

_NO_INPUTS = ("", "id", "label", "target", "class", "y")


def read_rows(path: Path, blueprint: Blueprint, fill_unknown: bool) -> Examples:
    descriptions = blueprint.encoding["columns"]
    table, columns = open_table(path, [one["name"] for one in descriptions], blueprint)
    shown, widths = columns_of(table), [table_columns.width_of(one) for one in descriptions]
    matrix = zeros((len(table), sum(widths)), path)
    notes: dict[int, str] = {}
    for column, one, block in zip(columns, descriptions, np.split(matrix, np.cumsum(widths)[:-1], 1), strict=True):
        table_columns.clear_codes(table, column, one.get("missing", ()), is_required=False)
        name, cells = shown[column]
        for row in np.flatnonzero(table_columns.encode_new(table, column, one, block)).tolist():
            fault = f"{name} is {quoted(cells[row]) if cells[row] else 'empty'}"
            if not fill_unknown:
                had = table_columns.some_of(one["categories"]) if "categories" in one else "a number in every row"
                raise table.error(row, f"{fault}, and the training data had {had}. Correct it. {FILL}")
            notes[row] = f"{notes[row]}; {fault}" if row in notes else fault
    return Examples(torch.from_numpy(matrix).split(BATCH), shown, notes)


def open_table(path: Path, names: Sequence[str], blueprint: Blueprint) -> tuple[Table, list[int]]:
    """Return it, and where it has each of these columns."""
    table, found = Table(path, names), {}
    label = blueprint.encoding.get("label", {}).get("name")  # X is not the input x, if it is the label
    for name in names:
        columns = [column for column in table.closest(name) if table.names[column] != label or name == label]
        if not columns:
            raise SettingError(f"{path} has no column {name!r}, which the model needs. {table.hint(name)}")
        if len(columns) > 1 or columns[0] in found:
            raise table.error(None, f"it is not clear which column is {name!r}. Name exactly one so.")
        found[columns[0]] = name
    table.refuse_short_rows()
    return table, list(found)


def read_numbers(path: Path, blueprint: Blueprint) -> tuple[torch.Tensor, Shown]:
    """Read a row for each example of data that was no table. Return its unscaled inputs, and the other columns."""
    size = math.prod(shape := blueprint.recipe.input_shape)
    if len(blueprint.input_columns) == size:
        table, columns = open_table(path, blueprint.input_columns, blueprint)
    else:
        table, columns = _in_order(path)
        if len(columns) != size:
            raise SettingError(
                f"{path} has {len(columns)} columns of inputs, and the model takes {size} numbers in the shape "
                f"{list(shape)}. Any other column must be named id or label."
            )
    values: NDArray[np.float32] = zeros((len(table), size), path)
    for place, column in enumerate(columns):
        values[:, place] = table.numbers(column)
    if (white := blueprint.encoding.get("white", 255 if blueprint.dataset == "images" else None)) is not None:
        if values.min() < 0 or not 1 < values.max() <= white:
            text = "%s has pixels from %g to %g, and those of %s go from 0 to %d. Are they scaled already?"
            log.warning(text, path, values.min(), values.max(), blueprint.dataset, white)
        values /= white
    others = sorted(set(range(len(table.names))) - set(columns))
    shown = [(table.names[column], table.cells(column)) for column in others]
    return torch.from_numpy(values).view(-1, *shape), [("row", list(range(1, len(table) + 1))), *shown]


def _in_order(path: Path) -> tuple[Table, list[int]]:
    """Without a header, the first example would be lost. One of 0, 1, 2 and so on, as pandas writes it, will do."""
    table = Table(path, [])
    if has_numbers_on_top := 2 * sum(map(is_quantity, table.names)) > len(table.names):
        table = Table(path, ["1"])
    columns = [column for column, name in enumerate(table.names) if canonical(name) not in _NO_INPUTS]
    names = [table.names[column] for column in columns]
    if has_numbers_on_top and all(names != [str(first + n) for n in range(len(names))] for first in (0, 1)):
        raise SettingError(f"{path} starts with numbers, and its first line must name the columns. Add a header.")
    return table, columns
