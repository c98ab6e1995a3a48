"""A CSV file with a column of text as a data set, on the server and on a device."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fedext.core.errors import SettingError
from fedext.tables import Table
from fedext.tasks import table_columns as columns
from fedext.tasks.data import Data, Indices
from fedext.tasks.table import column_of, refuse_broken_rows, refuse_several_clients, split_rows
from fedext.tasks.tokens import Tokenizer


def read_text_table(path: Path, text: str, label: str | None, client: str | None, tokenizer: Tokenizer) -> Data:
    """The `label` is predicted from the `text` alone. Without one, each next word of the text is."""
    named = {"--text-column": text, "--label": label, "--client-column": client}
    table = Table(path, [name for name in named.values() if name])
    found = {option: column_of(table, name, option) for option, name in named.items() if name is not None}
    if len(set(found.values())) < len(found):
        raise SettingError(f"{' and '.join(found)} must each name a column of its own.")
    refuse_broken_rows(table)
    encoding: dict[str, Any] = {"text": {"column": table.names[found["--text-column"]]}}
    encoding["client_column"], encoding["clients"], owners = None, None, None
    if client is not None:
        column = found["--client-column"]
        encoding["client_column"] = table.names[column]
        encoding["clients"], owners = columns.filled_categories(table, column)
        columns.warn_of_spellings(table, column, encoding["clients"])
    parts = split_rows(table, owners)
    if label is not None:
        encoding["label"] = columns.describe_label(table, found["--label"], parts[0])
    return _encoded(table, encoding, parts, owners, tokenizer)


def read_device_texts(path: Path, encoding: Mapping[str, Any], tokenizer: Tokenizer) -> Data:
    """Read a device's own rows as the server read its table."""
    table = Table(path, [encoding["text"]["column"]])
    refuse_broken_rows(table)
    refuse_several_clients(table, encoding["client_column"])
    return _encoded(table, encoding, split_rows(table, None), None, tokenizer)


def texts_of(table: Table, column: int) -> list[str]:
    if not all(texts := table.cells(column)):
        raise table.error(texts.index(""), f"{table.names[column]} is empty. Fill it in, or remove the row.")
    return texts


def _encoded(
    table: Table,
    encoding: Mapping[str, Any],
    parts: tuple[Indices, Indices],
    owners: Indices | None,
    tokenizer: Tokenizer,
) -> Data:
    texts, labels = texts_of(table, column_of(table, encoding["text"]["column"], "the server's table")), None
    if label := encoding.get("label"):
        values = columns.encode_label(table, column_of(table, label["name"], "the server's table"), label)
        labels = [torch.from_numpy(values[rows]) for rows in parts]
    by_owner = None if owners is None else [owners[rows] for rows in parts]
    return tokenizer.data([[texts[row] for row in rows] for rows in parts], labels, by_owner, encoding)
