"""A table's lines, its separator and where its header is."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from fedext.core.errors import SettingError
from fedext.core.text import decode

MAX_BYTES = 2**30
MAX_LINES = 20_000_000
MAX_COLUMNS = 100_000
MAX_CELLS = 500_000_000
MAX_LINE_CHARACTERS = 2**22
_BLOCK_CHARACTERS = 2**16
_HEADER_WITHIN_LINES = 50
_SEPARATORS = ",;\t|"
_OTHER_FORMATS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")  # xlsx or zip, xls, gzip, Parquet


def canonical(name: str) -> str:
    """Reduce a column's name to what stays when its case, spacing and punctuation change."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


class Text:
    """A file's lines, whatever its encoding and line ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                too_large = path.stat().st_size > MAX_BYTES
                data = b"" if too_large else file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
        if too_large or len(data) > MAX_BYTES:
            raise SettingError(f"{path} is larger than {MAX_BYTES / 2**30:g} GiB, the limit for a table.")
        if data.startswith(_OTHER_FORMATS):
            raise SettingError(f"{path} is a workbook or a compressed file. Save the table as CSV.")
        self.line_count = max(data.count(b"\n"), data.count(b"\r"))
        if self.line_count > MAX_LINES:
            raise SettingError(f"{path} has more than {MAX_LINES:,} lines, the limit for a table.")
        text = decode(data, path)
        del data
        self._text = text.replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in text:
            raise self._error(self._text.index("\0"), "this is not text. Save the table as CSV in UTF-8.")

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(map(io.StringIO, self._blocks()))

    def _blocks(self) -> Iterator[str]:
        """Yield many whole lines at a time, since StringIO takes four bytes for each character."""
        text, start = self._text, 0
        while start < len(text):
            end = text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(text)
            if end - text.rfind("\n", 0, end - 1) - 1 > MAX_LINE_CHARACTERS:
                raise self._error(end - 1, f"this is longer than {MAX_LINE_CHARACTERS:,} characters, the limit.")
            yield text[start:end]
            start = end

    def _error(self, position: int, problem: str) -> SettingError:
        line = self._text.count("\n", 0, position) + 1
        return SettingError(f"{self.path}, line {line}: {problem}")


@dataclass(frozen=True)
class Header:
    """`line` is the header's last line. `fits` says whether the row below has as many cells."""

    names: list[str]
    separator: str
    line: int
    fits: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


def find_header(text: Text, expected: Sequence[str]) -> Header:
    """Find the row that names an expected column. Failing that, return the likeliest, for a message to list."""
    head = list(islice(text, _HEADER_WITHIN_LINES + 1))
    keys = set(map(canonical, expected))
    rows = [row for separator in _SEPARATORS for row in _rows(head, separator)]
    if not rows:
        lacks = f"column named {expected[0]}" if expected else "header"
        raise SettingError(f"{text.path} has no {lacks}: its first {_HEADER_WITHIN_LINES} lines are empty.")
    found = [row for row in rows if _names_one_of(row, keys)]
    found = found or [row for row in _rows(head, " ") if row.fits and _names_one_of(row, keys)]
    if found:
        # A title may be the name of a column too, but fills few cells.
        most = max(row.filled for row in found)
        wide = [row for row in found if row.filled == most or (row.fits and 2 * row.filled > most)]
        header = min(wide, key=lambda row: (row.line, -row.filled))
    else:
        header = max(rows, key=lambda row: (row.fits * sum(map(_has_letter, row.names)), -row.line))
    if len(header.names) > MAX_COLUMNS:
        raise SettingError(f"{text.path} has more than {MAX_COLUMNS:,} columns, the limit for a table.")
    if len(header.names) * text.line_count > MAX_CELLS:
        raise SettingError(f"{text.path} has more than {MAX_CELLS:,} cells, the limit for a table.")
    # One column has no separator, so a comma in it is a decimal comma.
    return header if len(header.names) > 1 else Header(header.names, "\t", header.line, header.fits)


def _rows(lines: list[str], separator: str) -> list[Header]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    while True:
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:  # with the wrong separator, a long line is one cell past csv's limit
            continue
        except StopIteration:
            break
        if any(cells):
            rows.append((cells, reader.line_num))
    below = [len(cells) for cells, _ in rows[1:]] + [0]
    return [
        Header(cells, separator, line, len(cells) == size) for (cells, line), size in zip(rows, below, strict=False)
    ]


def _names_one_of(row: Header, keys: set[str]) -> bool:
    return any(name and canonical(name) in keys for name in dict.fromkeys(row.names))


def _has_letter(name: str) -> bool:
    return any(map(str.isalpha, name))
