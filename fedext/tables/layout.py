"""A table may have 1 GiB, 20 million lines, 100,000 columns and 500 million cells.

All of that is checked before its rows are parsed. A line may have 4,194,304 characters, and a cell 131,072. As data, a
column may have 1,000 categories and a label 1,000 classes, and the encoded inputs must
[fit into memory](docs/reference/data.md#limits). Reading takes time and memory in proportion to the file.
"""

# This finds a table's lines, its separator and its header.

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from fedext.core.errors import SettingError
from fedext.core.text import decode
from fedext.tables.names import canonical

MAX_BYTES = 2**30
MAX_LINES = 20_000_000
MAX_COLUMNS = 100_000
MAX_CELLS = 500_000_000
MAX_LINE_CHARACTERS = 2**22
_LINE = re.compile(r".*\n|.+")
_HEADER_WITHIN_LINES = 50
_SEPARATORS = ",;\t|"
_OTHER_FORMATS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")  # xlsx or zip, xls, gzip, Parquet


def read_text(path: Path) -> str:
    """Return the same text for any of the usual encodings and line ends."""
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
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise SettingError(f"{path} has more than {MAX_LINES:,} lines, the limit for a table.")
    # Joining files leaves their byte order marks inside, in either encoding, and on Windows a Ctrl-Z at the end.
    text = decode(data, path).replace("\ufeff", "").replace("ï»¿", "").removesuffix("\x1a")
    del data
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    too_long = rf"\n.{{{MAX_LINE_CHARACTERS}}}", f"this is longer than {MAX_LINE_CHARACTERS:,} characters, the limit."
    for pattern, problem in (("\0", "this is not text. Save the table as CSV in UTF-8."), too_long):
        if found := re.search(pattern, f"\n{text}"):
            line = found.string.count("\n", 0, found.end())
            raise SettingError(f"{path}, line {line}: {problem}")
    return text


def lines_of(text: str) -> Iterator[str]:
    """Cut them off one at a time, where StringIO would take four bytes for each character."""
    return map(re.Match.group, _LINE.finditer(text))


@dataclass(frozen=True)
class Header:
    """`line` is the header's last line. `below` is the number of cells in the next row."""

    names: list[str]
    separator: str
    line: int
    below: int

    @property
    def fits(self) -> bool:
        return self.below == len(self.names)

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


def find_header(text: str, path: object, expected: Sequence[str]) -> Header:
    """Find the row that names an expected column. Failing that, return the likeliest, for a message to list."""
    head = list(islice(lines_of(text), _HEADER_WITHIN_LINES + 1))
    keys = set(map(canonical, expected))
    rows = [row for separator in _SEPARATORS for row in _rows(head, separator)]
    if not rows:
        lacks = f"column named {expected[0]}" if expected else "header"
        raise SettingError(f"{path} has no {lacks}: its first {_HEADER_WITHIN_LINES} lines are empty.")
    found = [row for row in rows if _names_one_of(row, keys)]
    # R's write.table has one more cell in each row than in the header.
    spaced = (row for row in _rows(head, " ") if row.below - len(row.names) in (0, 1))
    found = found or [row for row in spaced if _names_one_of(row, keys)]
    if found:
        # A title may be the name of a column too, but fills few cells.
        most = max(row.filled for row in found)
        wide = [row for row in found if row.filled == most or (row.fits and 2 * row.filled > most)]
        header = min(wide, key=lambda row: (row.line, -row.filled))
    else:
        header = max(rows, key=lambda row: (row.fits * sum(map(has_letter, row.names)), -row.line))
    if len(header.names) > MAX_COLUMNS:
        raise SettingError(f"{path} has more than {MAX_COLUMNS:,} columns, the limit for a table.")
    if len(header.names) * text.count("\n") > MAX_CELLS:
        raise SettingError(f"{path} has more than {MAX_CELLS:,} cells, the limit for a table.")
    # One column has no separator, so a comma in it is a decimal comma.
    return header if len(header.names) > 1 else replace(header, separator="\t")


def _rows(lines: list[str], separator: str) -> list[Header]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    for _ in lines:
        with suppress(csv.Error):  # with the wrong separator, a long line is one cell past csv's limit
            if any(cells := [cell.strip() for cell in next(reader, [])]):
                rows.append((cells, reader.line_num))
    below = [len(cells) for cells, _ in rows[1:]] + [0]
    return [Header(cells, separator, line, size) for (cells, line), size in zip(rows, below, strict=False)]


def _names_one_of(row: Header, keys: set[str]) -> bool:
    return any(name and canonical(name) in keys for name in dict.fromkeys(row.names))


def has_letter(name: str) -> bool:
    return any(map(str.isalpha, name))
