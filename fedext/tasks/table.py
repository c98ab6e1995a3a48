"""Each row of a table is an example, and `--label` names the column to predict.

`--client-column` may name a column that says whose each row is. All other columns are inputs, unless `--ignore-column`
leaves them out. The file's name must end in `.csv`, `.tsv` or `.txt`. For a column of free text, see
docs/reference/pretrained.md.

The client column gives the `natural` [split](docs/reference/data.md#splits). Clients are numbered from 0 in the order
of their names as text, so `10` comes before `2`. A [fleet file](docs/reference/fleets.md#a-file-of-devices) that uses
these names is matched to the clients by them, and any other in order. The test set is a fifth of each client's rows,
rounded down, and is the same whatever the seed. So at least one client needs five rows.

An option finds its column in any case, spacing and punctuation, but signs count: `cd4+` is `CD4+` and never `CD4-`. A
name that fits two columns equally well is refused. So is a row with fewer or more values than the header, and a total
among the last three rows of the table, or of one that was joined into it.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tables import Table
from fedext.tables.names import lookalikes
from fedext.tasks import table_columns as columns
from fedext.tasks.data import HELD_OUT, Data, Indices, hold_out_each, zeros
from fedext.tasks.encoding import classes_of
from fedext.tasks.table_columns import Description
from fedext.wire.flower import log

_FOOTER_ROWS = 3


def read_table_data(
    path: Path,
    label: str | None,
    client_column: str | None,
    ignored_columns: Sequence[str] = (),
    missing_values: Sequence[str] = (),
) -> Data:
    """Read a table whose `label` is to be predicted from all other columns but the client's and the ignored ones.

    A label that is a quantity is standardised like the inputs, so a squared error of 1 is that of guessing the mean.
    Each of `missing_values` is CODE or COLUMN=CODE, and makes the cells that hold it gaps.
    """
    table = Table(path, [name for name in (label, client_column, *ignored_columns) if name])
    if label is None:
        raise SettingError(f"{path} needs --label COLUMN, the column to predict. {table.hint()}")
    target = column_of(table, label, "--label")
    client = None if client_column is None else column_of(table, client_column, "--client-column")
    left_out = {column for name in ignored_columns for column in _columns(table, name, "--ignore-column")}
    if target == client or target in left_out:
        other = "--client-column" if target == client else "--ignore-column"
        raise SettingError(f"--label and {other} both name {table.names[target]}. Change one of them.")
    refuse_broken_rows(table)
    inputs = _input_columns(table, left_out | {target, client})
    required = [target] if client is None else [target, client]
    if pair := lookalikes(table.names[column] for column in (*required, *inputs)):
        log.warning("%s: the columns %r and %r count as different.", table.where(), *pair)
    missing = _clear_missing(table, missing_values, inputs, required)
    clients, owners = None, None
    if client is not None:
        clients, owners = columns.filled_categories(table, client)
        columns.warn_of_spellings(table, client, clients)
    train, test = split_rows(table, owners)
    described = [columns.describe_label(table, target, train)]
    described += [columns.describe_input(table, column, train) for column in inputs]
    for column, description in zip([target, *inputs], described, strict=True):
        description.update({"missing": missing[column]} if missing[column] else {})
    encoding: dict[str, Any] = {
        "version": _version_for(described),
        "label": described[0],
        "columns": described[1:],
        "client_column": None if client is None else table.names[client],
        "clients": clients,
    }
    examples = _encode(table, inputs, target, encoding, (train, test))
    classes = classes_of(encoding["label"])
    train_owners, test_owners = (None, None) if owners is None else (owners[train], owners[test])
    return Data(*examples, classes, train_owners, test_owners, encoding)


def read_device_table(path: Path, encoding: Mapping[str, Any]) -> tuple[TensorDataset, TensorDataset]:
    """A real device reads its own file in the way that the server read its table.

    For that, the server sends its columns, means, scales, categories, classes and codes for missing values, as JSON.
    The device's columns may come in any order, and the client column may be absent. It refuses:

    - a category or a class that the server's table lacks
    - a gap in a column that has none in the server's table
    - a file that names several clients, if the server's table has a client column

    It warns of a column whose median lies over five deviations from the server's mean, as when its unit differs.

    A device holds out a fifth of its rows too. If its file has just its rows of the server's table, in the same order,
    these are the rows that the server holds out for that client. So nothing is tested that was trained on.
    """
    wanted: list[Description] = [encoding.get("label", {}), *encoding.get("columns", ())]
    if encoding.get("version") != _version_for(wanted):
        raise SettingError(f"Cannot read {path}: the server has no table, or another release of fedext. Match them.")
    table = Table(path, [encoding["label"]["name"]])
    found: dict[int, Description] = {}
    for description in wanted:
        column = column_of(table, description["name"], "the server's table")
        if (first := found.setdefault(column, description)) is not description:
            both = f"{first['name']!r} or {description['name']!r}"
            raise table.error(None, f"{table.names[column]!r} may be the server's {both}. Name each exactly so.")
    target, *inputs = found
    refuse_broken_rows(table)
    for column, description in found.items():
        columns.clear_codes(table, column, description.get("missing", ()), is_required=column == target)
    refuse_several_clients(table, encoding["client_column"])
    return _encode(table, inputs, target, encoding, split_rows(table, None))


def refuse_broken_rows(table: Table) -> None:
    table.refuse_totals(only_last=_FOOTER_ROWS)
    table.refuse_short_rows()


def refuse_several_clients(table: Table, client_column: str | None) -> None:
    if client_column and table.matches(client_column):
        names, codes = columns.filled_categories(table, column_of(table, client_column, "the server's table"))
        if len(names) > 1:
            row = int((codes != codes[0]).argmax())
            several = f"{client_column} names several clients, {names[codes[0]]!r} and here {names[codes[row]]!r}"
            raise table.error(row, f"{several}. A device's file must hold its own rows only.")


def _version_for(descriptions: Sequence[Description]) -> int:
    """A device that knows no codes for missing values must refuse the encoding, or it would train on them."""
    return 2 if any("missing" in description for description in descriptions) else 1


def _clear_missing(table: Table, texts: Sequence[str], inputs: list[int], required: list[int]) -> dict[int, list[str]]:
    """Empty the cells that hold a code, and return the codes of each column."""
    codes: dict[int, list[str]] = {column: [] for column in (*required, *inputs)}
    declared = []
    for text in texts:
        name, _, code = (part.strip() for part in text.rpartition("="))
        scope = [column_of(table, name, "--missing-value")] if name else list(codes)
        declared.append((text, code, scope))
        for column in codes.keys() & scope:
            codes[column].append(code)
    found = {column: columns.clear_codes(table, column, own, column in required) for column, own in codes.items()}
    for text, code, scope in declared:
        if not any(code in found.get(column, ()) for column in scope):
            raise SettingError(f"--missing-value {text} is in no cell that is read from {table.path}. Correct it.")
    return codes


def _columns(table: Table, name: str, source: str) -> list[int]:
    """Names that differ only in case or punctuation, such as x and X, are told apart by their exact spelling."""
    if not (found := table.closest(name)):
        raise SettingError(f"{table.path} has no column {name!r}, which {source} names. {table.hint(name)}")
    if len(spellings := dict.fromkeys(repr(table.names[column]) for column in found)) > 1:
        raise table.error(None, f"{name!r}, which {source} names, may be {' or '.join(spellings)}. Spell it exactly.")
    return found


def column_of(table: Table, name: str, source: str) -> int:
    first, *others = _columns(table, name, source)
    if others:
        raise table.error(None, f"the column {name} appears twice. Rename one.")
    return first


def _input_columns(table: Table, taken: set[int | None]) -> list[int]:
    inputs = []
    for column, name in enumerate(table.names):
        if column in taken:
            continue
        if name:
            inputs.append(column_of(table, name, "the header"))
        elif not _is_blank_or_row_numbers(table.cells(column)):
            raise table.error(None, f"column {column + 1} has values but no name. Name it, or add --ignore-column ''.")
    if not inputs:
        raise SettingError(f"{table.path} has no column left to predict from. {table.hint()}")
    return inputs


def _is_blank_or_row_numbers(cells: list[str]) -> bool:
    """pandas and R write their index as a column without a name."""
    if not all(map(str.isdecimal, cells)):
        return not any(cells)
    return len(set(cells)) == len(cells) or columns.counts_rows(np.array(cells, float))


def split_rows(table: Table, owners: Indices | None) -> tuple[Indices, Indices]:
    train, test = hold_out_each(len(table), owners)
    if not len(test):
        whose = "" if owners is None else " of one client"
        raise SettingError(f"{table.path} has too few rows to hold out a fifth: it takes at least {HELD_OUT}{whose}.")
    return train, test


def _encode(
    table: Table, inputs: Sequence[int], target: int, encoding: Mapping[str, Any], parts: tuple[Indices, Indices]
) -> tuple[TensorDataset, TensorDataset]:
    widths = [columns.width_of(description) for description in encoding["columns"]]
    widest = f"{max(widths):,} of them from {table.names[inputs[widths.index(max(widths))]]}"
    matrix = zeros((len(table), sum(widths)), f"{table.path}, as {sum(widths):,} inputs a row and {widest},")
    rows = np.concatenate(parts)
    labels = columns.encode_label(table, target, encoding["label"])[rows]
    blocks = np.split(matrix, np.cumsum(widths)[:-1], axis=1)
    for column, description, block in zip(inputs, encoding["columns"], blocks, strict=True):
        columns.encode_input(table, column, description, rows, block)
    train, test = (
        TensorDataset(torch.from_numpy(matrix[part]), torch.from_numpy(labels[part]))
        for part in (slice(len(parts[0])), slice(len(parts[0]), None))
    )
    return train, test
