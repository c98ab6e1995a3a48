"""A user's CSV file as a data set, on the server and on a device. docs/tables.md gives the rules."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.tables import Table
from fedext.tasks import table_columns as columns
from fedext.tasks.data import REGRESSION, Data, Indices, group_by, hold_out, refuse_too_large
from fedext.tasks.table_columns import Description

ENCODING_VERSION = 1
_FOOTER_ROWS = 3


def read_table_data(path: Path, label: str | None, client_column: str | None, ignored: Sequence[str] = ()) -> Data:
    """Read a table whose `label` is to be predicted from all other columns but the client's and the ignored ones.

    A label that is a quantity is standardised like the inputs, so a squared error of 1 is that of guessing the mean.
    """
    table = Table(path, [name for name in (label, client_column, *ignored) if name])
    if label is None:
        raise SettingError(f"{path} needs --label COLUMN, the column to predict. {table.hint()}")
    target = _column(table, label, "--label")
    client = None if client_column is None else _column(table, client_column, "--client-column")
    left_out = {column for name in ignored for column in _columns(table, name, "--ignore-column")}
    if target == client or target in left_out:
        other = "--client-column" if target == client else "--ignore-column"
        raise SettingError(f"--label and {other} both name {table.names[target]}. Change one of them.")
    table.refuse_totals(only_last=_FOOTER_ROWS)
    table.refuse_short_rows()
    inputs = _input_columns(table, left_out | {target, client})
    clients, owners = None, None
    if client is not None:
        clients, owners = columns.filled_categories(table, client)
        columns.warn_of_spellings(table, client, clients)
    train, test = _split(table, owners)
    encoding: dict[str, Any] = {
        "version": ENCODING_VERSION,
        "label": columns.describe_label(table, target, train),
        "columns": [columns.describe_input(table, column, train) for column in inputs],
        "client_column": None if client is None else table.names[client],
        "clients": clients,
    }
    examples = _encode(table, inputs, target, encoding, (train, test))
    classes = len(encoding["label"].get("classes", ())) or REGRESSION
    train_owners, test_owners = (None, None) if owners is None else (owners[train], owners[test])
    return Data(*examples, classes, train_owners, test_owners, encoding)


def read_device_table(path: Path, encoding: Mapping[str, Any]) -> tuple[TensorDataset, TensorDataset]:
    """Read a device's own rows as the server read its table, and return those to train on and those held out."""
    if encoding.get("version") != ENCODING_VERSION:
        raise SettingError(f"Cannot read {path}: the server has no table, or another release of fedext. Match them.")
    wanted: list[Description] = [encoding["label"], *encoding["columns"]]
    table = Table(path, [encoding["label"]["name"]])
    target, *inputs = (_column(table, description["name"], "the server's table") for description in wanted)
    table.refuse_short_rows()
    if (client_column := encoding["client_column"]) and table.matches(client_column):
        names, codes = columns.filled_categories(table, _column(table, client_column, "the server's table"))
        if len(names) > 1:
            row = int((codes != codes[0]).argmax())
            several = f"{client_column} names several clients, {names[codes[0]]!r} and here {names[codes[row]]!r}"
            raise table.error(row, f"{several}. A device's file must hold its own rows only.")
    return _encode(table, inputs, target, encoding, _split(table, None))


def _columns(table: Table, name: str, source: str) -> list[int]:
    """Names that differ only in case or punctuation, such as x and X, are told apart by their exact spelling."""
    if not (found := table.matches(name)):
        raise SettingError(f"{table.path} has no column {name!r}, which {source} names. {table.hint(name)}")
    return [column for column in found if table.names[column] == name] or found


def _column(table: Table, name: str, source: str) -> int:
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
            inputs.append(_column(table, name, "the header"))
        elif not _is_blank_or_row_numbers(table.cells(column)):
            raise table.error(None, f"column {column + 1} has values but no name. Name it, or remove it.")
    if not inputs:
        raise SettingError(f"{table.path} has no column left to predict from. {table.hint()}")
    return inputs


def _is_blank_or_row_numbers(cells: list[str]) -> bool:
    """pandas and R write their index as a column without a name."""
    return not any(cells) or (all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells))


def _split(table: Table, owners: Indices | None) -> tuple[Indices, Indices]:
    """Split each client's rows by themselves, so that a device with only those rows holds out the same ones.

    Otherwise a deployment would train on rows of the server's test set.
    """

    @cache
    def split_of(size: int) -> tuple[Indices, Indices]:
        try:
            return hold_out(size)
        except SettingError:
            return np.arange(size), np.arange(0)

    groups = [np.arange(len(table))] if owners is None else group_by(owners)
    train, test = (np.concatenate([rows[split_of(len(rows))[part]] for rows in groups]) for part in (0, 1))
    if not len(test):
        whose = "" if owners is None else " of one client"
        raise SettingError(f"{table.path} has too few rows to hold out a fifth: it takes at least 5{whose}.")
    return train, test


def _encode(
    table: Table, inputs: Sequence[int], target: int, encoding: Mapping[str, Any], parts: tuple[Indices, Indices]
) -> tuple[TensorDataset, TensorDataset]:
    widths = [columns.width_of(description) for description in encoding["columns"]]
    refuse_too_large(len(table) * sum(widths), f"{table.path}, as {sum(widths):,} inputs a row,")
    labels = columns.encode_label(table, target, encoding["label"])
    features = [np.empty((len(rows), sum(widths)), np.float32) for rows in parts]
    start = 0
    for column, description, width in zip(inputs, encoding["columns"], widths, strict=True):
        block = np.zeros((len(table), width), np.float32)
        columns.encode_input(table, column, description, block)
        for matrix, rows in zip(features, parts, strict=True):
            matrix[:, start : start + width] = block[rows]
        start += width
    train, test = (
        TensorDataset(torch.from_numpy(matrix), torch.from_numpy(labels[rows]))
        for matrix, rows in zip(features, parts, strict=True)
    )
    return train, test
