"""A table's columns, and messages that name the file and the line."""

import csv
import difflib
import re
import unicodedata
from array import array
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedext.core.errors import SettingError
from fedext.tables import numerals
from fedext.tables.layout import Text, canonical, find_header
from fedext.tables.numerals import BOUNDARY

_ROWS_AT_ONCE = 128  # few enough to stay in the processor's cache
_LISTED_COLUMNS = 30
_SAMPLED_CELLS = 1000
_TOTAL = re.compile(r"\0[^\w\0]{0,4}((?:grand ?|sub)?totals?|sum|average|mean)[^\w\0]{0,4}(?=\0)", re.IGNORECASE)


class Table:
    """A text table whose header names one of the `expected` columns. Columns and rows are counted from 0.

    The rows are read when they are first needed. Each column is then one string, which takes about as much memory
    as it did in the file, where a string for each cell would take ten times that.
    """

    def __init__(self, path: str | PathLike[str], expected: Sequence[str]) -> None:
        self.path = path
        self._text = Text(Path(path))
        self._header = find_header(self._text, expected)
        self.names = [" ".join(name.split()) for name in self._header.names]
        while not self.names[-1]:
            self.names.pop()
        self._by_key: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            if name:
                self._by_key.setdefault(canonical(name), []).append(column)
        self._lines = array("i")
        self._first_short_row: int | None = None

    def __len__(self) -> int:
        return len(self._lines) if self._columns else 0

    def where(self, row: int | None = None) -> str:
        """Name the file and a row's line, or the header's."""
        return f"{self.path}, line {self._header.line if row is None else self._lines[row]}"

    def error(self, row: int | None, problem: str) -> SettingError:
        return SettingError(f"{self.where(row)}: {problem}")

    def matches(self, name: str) -> list[int]:
        return self._by_key.get(canonical(name), [])

    def find(self, *spellings: str) -> int | None:
        """Return the column with the first of these names that there is, in any case and spacing."""
        for name in spellings:
            if len(columns := self.matches(name)) > 1:
                raise self.error(None, f"the column {name} appears twice.")
            if columns:
                return columns[0]
        return None

    def require(self, *spellings: str) -> int:
        if (column := self.find(*spellings)) is None:
            raise SettingError(f"{self.path} has no column named {spellings[0]}. {self.hint(spellings[0])}")
        return column

    def nearest(self, name: str, taken: Collection[str] = ()) -> str | None:
        """Return the column's name that looks like a slip for this one, unless it is one of `taken`."""
        keys = self._by_key.keys() - set(map(canonical, taken))
        near = difflib.get_close_matches(canonical(name), keys, 1, cutoff=0.7)
        return self.names[self._by_key[near[0]][0]] if near else None

    def hint(self, name: str | None = None) -> str:
        if name and (near := self.nearest(name)):
            return f"Did you mean {near!r}?"
        names = [name for name in self.names if name]
        if len(names) > _LISTED_COLUMNS:
            names[_LISTED_COLUMNS - 5 : -5] = ["..."]
        return f"The columns on line {self._header.line} are {', '.join(name[:40] for name in names)}."

    def cells(self, column: int) -> list[str]:
        return numerals.cells_of(self._columns[column])

    def categories(self, column: int) -> tuple[list[str], NDArray[np.int64]]:
        """Return a column's different values in order, and each row's place among them."""
        cells = numerals.cells_of(unicodedata.normalize("NFC", self._columns[column]))
        places = {name: place for place, name in enumerate(sorted(set(cells)))}
        return list(places), np.fromiter(map(places.__getitem__, cells), np.int64, len(cells))

    def is_numeric(self, column: int) -> bool:
        """Say whether most of a column is meant as numbers, so that one slip does not turn it into text."""
        if numerals.has_only_digits(self._columns[column]):
            return True
        cells = self.cells(column)
        for sample in (cells[:: max(1, len(cells) // _SAMPLED_CELLS)], cells):
            if filled := [cell for cell in sample if cell.lower() not in numerals.GAPS]:
                return 2 * sum(map(numerals.is_quantity, filled)) > len(filled)
        return False

    def numbers(self, column: int, name: str | None = None, allow_gaps: bool = False) -> NDArray[np.float64]:
        """Return a column's numbers. A gap, such as an empty cell or NA, is refused or else NaN."""
        try:
            return numerals.parse(self._columns[column], lambda: self._decimal_marks, allow_gaps)
        except numerals.BadNumberError as error:
            raise self.error(error.row, f"{name or self.names[column]} {error}") from None

    def refuse_short_rows(self) -> None:
        if len(self) and self._first_short_row is not None:
            raise self.error(self._first_short_row, f"there are fewer values than the {len(self.names)} columns.")

    def refuse_totals(self, only_last: int | None = None) -> None:
        """Refuse a row of sums. Where "average" may be a category, look only for a lone one in the last rows."""
        for column in self._columns:
            if numerals.has_only_digits(column):
                continue
            start = 0
            if only_last is not None and len(self) > only_last:
                start = len(column) - 1
                for _ in range(only_last):
                    start = column.rindex(BOUNDARY, 0, start)
            for found in _TOTAL.finditer(column, start):
                if only_last is None or column.count(found[0] + BOUNDARY) == 1:
                    row = column.count(BOUNDARY, 0, found.start())
                    raise self.error(row, "this looks like a total or an average. Remove or rename the row.")

    @cached_property
    def _decimal_marks(self) -> set[str]:
        proofs = [(column, numerals.decimal_marks(text)) for column, text in enumerate(self._columns)]
        marks = {mark for column, found in proofs if found and self.is_numeric(column) for mark in found}
        # Semicolons are how spreadsheets save where the point marks thousands.
        return marks or (set() if self._header.separator == ";" else {"."})

    @cached_property
    def _columns(self) -> list[str]:
        pieces: list[list[str]] = [[""] for _ in self.names]
        rows = self._rows()
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            for column, cells in zip(pieces, zip(*batch, strict=True), strict=True):
                column.append(BOUNDARY.join(map(str.strip, cells)))
        if not self._lines:
            raise SettingError(f"{self.path} has a header but no rows.")
        del self._text
        pieces.reverse()
        return [BOUNDARY.join([*pieces.pop(), ""]) for _ in self.names]

    def _rows(self) -> Iterator[list[str]]:
        header, width = self._header, len(self.names)
        keys, last_name = list(map(canonical, self.names)), header.names[width - 1]
        lines = islice(self._text, header.line, None)
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
        following = header.line + 1
        try:
            for row in reader:
                line, following = following, header.line + reader.line_num + 1
                if not (row and row[0].strip()) and not "".join(row).strip():
                    continue
                if len(row) > width:
                    if "".join(row[width:]).strip():
                        problem = "there are more values than columns. Name every column, and quote any value with"
                        raise SettingError(f"{self.path}, line {line}: {problem} {header.separator!r}.")
                    del row[width:]
                elif len(row) < width:
                    if self._first_short_row is None:
                        self._first_short_row = len(self._lines)
                    row += [""] * (width - len(row))
                if row[-1].strip() == last_name and list(map(canonical, row)) == keys:
                    continue  # the header again, as in files that were joined
                self._lines.append(line)
                yield row
        except csv.Error as error:
            problem = f"a quote is not closed, or a cell is too long ({error})"
            raise SettingError(f"{self.path}, line {following}: {problem}.") from None
