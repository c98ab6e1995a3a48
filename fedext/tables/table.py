"""A table's columns, and messages that name the file and the line."""

import csv
import difflib
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedext.core.errors import SettingError
from fedext.tables import numerals
from fedext.tables.layout import find_header, has_letter, lines_of, read_text
from fedext.tables.names import Names, canonical
from fedext.tables.numerals import BOUNDARY

_ROWS_AT_ONCE = 128  # few enough to stay in the processor's cache
_LISTED_COLUMNS = 30
_SAMPLED_CELLS = 1000
_OTHER_HEADER = "this looks like a header with other columns. Give joined tables the same ones."
_TOO_MANY = "there are more values than columns. Name every column, R's row names too, and quote any value with {!r}."
_TOTAL = re.compile(r"\0([^\w\0]{0,4}(?:(?:grand ?|sub)?totals?|sum|average|mean)[^\w\0]{0,4})(?=\0)", re.IGNORECASE)


class Table:
    """A text table whose header names one of the `expected` columns. Columns and rows are counted from 0.

    The rows are read when they are first needed. Each column is then one string, which takes about as much memory
    as it did in the file, where a string for each cell would take ten times that.
    """

    def __init__(
        self, path: str | PathLike[str], expected: Sequence[str], synonyms: Mapping[str, str] | None = None
    ) -> None:
        """`synonyms` are read as the expected names that they stand for, in a header that has none of those."""
        self.path = path
        self._text = read_text(Path(path))
        self._header = find_header(self._text, path, [*expected, *(synonyms or ())])
        self.names = [" ".join(name.split()) for name in self._header.names]
        while not self.names[-1]:
            self.names.pop()
        if synonyms and not any(map(Names(self.names).like, expected)):
            self.names = [synonyms.get(canonical(name), name) for name in self.names]
        index = Names(self.names)
        self.matches, self.closest = index.like, index.closest
        self._keys = {canonical(name): name for name in reversed(self.names) if has_letter(name)}
        self._lines, self._short_rows = array("i"), array("i")
        self._joins: list[int] = []  # the rows that follow a repeated header
        self._like_headers: list[int] = []

    def __len__(self) -> int:
        return len(self._lines) if self._columns else 0

    def where(self, row: int | None = None) -> str:
        """Name the file and a row's line, or the header's."""
        return f"{self.path}, line {self._header.line if row is None else self._lines[row]}"

    def error(self, row: int | None, problem: str) -> SettingError:
        return SettingError(f"{self.where(row)}: {problem}")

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
        near = difflib.get_close_matches(canonical(name), self._keys.keys() - set(map(canonical, taken)), 1, cutoff=0.7)
        return self._keys[near[0]] if near else None

    def hint(self, name: str | None = None) -> str:
        if name and (near := self.nearest(name)):
            return f"Did you mean {near!r}?"
        names = [name for name in self.names if name]
        if len(names) > _LISTED_COLUMNS:
            names[_LISTED_COLUMNS - 5 : -5] = ["..."]
        return f"The columns on line {self._header.line} are {', '.join(name[:40] for name in names)}."

    def cells(self, column: int) -> list[str]:
        return numerals.cells_of(self._columns[column])

    def clear(self, column: int, rows: NDArray[np.bool_]) -> None:
        kept = ("" if is_gone else cell for cell, is_gone in zip(self.cells(column), rows, strict=True))
        self._columns[column] = BOUNDARY.join(["", *kept, ""])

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

    def numbers(self, column: int, allow_gaps: bool = False) -> NDArray[np.float64]:
        """Return a column's numbers. A gap, such as an empty cell or NA, is refused or else NaN."""
        text, name = self._columns[column], self.names[column]
        return numerals.parse(text, lambda: self._marks, allow_gaps, lambda row, why: self.error(row, f"{name} {why}"))

    def refuse_short_rows(self) -> None:
        if len(self) and self._short_rows:
            raise self.error(self._short_rows[0], f"there are fewer values than the {len(self.names)} columns.")

    def refuse_totals(self, only_last: int | None = None) -> None:
        """Refuse a row of sums. Where "average" may be a category, only one that ends the table, or a joined one."""
        ends = [len(self), *self._joins]
        footers = {end - back - 1 for end in ends for back in range(only_last or 0)}
        for column, text in enumerate(self._columns):
            for word, count in Counter([] if numerals.has_only_digits(text) else _TOTAL.findall(text)).items():
                if only_last is None or count <= len(ends):
                    rows = [row for row, cell in enumerate(self.cells(column)) if cell == word]
                    if only_last is None or footers.issuperset(rows):
                        raise self.error(rows[0], "this looks like a total or an average. Remove or rename the row.")

    @cached_property
    def _marks(self) -> set[str]:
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
        columns = [BOUNDARY.join([*pieces.pop(), ""]) for _ in self.names]
        if self._joins and all(any(f"\0{name}\0" in text for text in columns) for name in self.names):
            raise self.error(None, "a row may be this header again, since all its names are values too. Rename one.")
        # A value may be a column's name too, as "smoker" under smoker. Then other rows have that row's values.
        if 0 < (count := len(self._like_headers)) <= max(1, len(self._lines) // 10):
            row = self._like_headers[0]
            if all(cells.count(cells[row]) <= count for cells in map(numerals.cells_of, columns) if cells[row]):
                raise self.error(row, _OTHER_HEADER)
        return columns

    def _rows(self) -> Iterator[list[str]]:
        header, width = self._header, len(self.names)
        last_name, order = header.names[width - 1], None
        is_name = lru_cache(_SAMPLED_CELLS)(lambda cell: canonical(cell) in self._keys or cell.strip() == last_name)
        lines = islice(lines_of(self._text), header.line, None)
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
        following = header.line + 1
        try:
            for row in reader:
                line, following = following, header.line + reader.line_num + 1
                if not (row and row[0].strip()) and not "".join(row).strip():
                    continue
                if len(row) > width and not "".join(row[width:]).strip():
                    del row[width:]
                # Three cells are enough to tell nearly every row from the header of a file that was joined on.
                first, middle, last = row[0], row[len(row) // 2], row[-1]
                if (
                    (not first[:1].isdigit() and is_name(first))
                    or (not middle[:1].isdigit() and is_name(middle))
                    or (is_name(last) if not last[:1].isdigit() else last.strip() == last_name)
                ):
                    if places := self._places_in(row):
                        order = None if places == sorted(places) else places
                        self._joins.append(len(self._lines))
                        continue
                    if 2 * len(set(filter(is_name, row))) >= len(row) and not any(map(numerals.is_quantity, row)):
                        self._like_headers.append(len(self._lines))
                self._lines.append(line)
                if len(row) > width:
                    is_header = len(self._lines) - 1 in self._like_headers
                    raise self.error(-1, _OTHER_HEADER if is_header else _TOO_MANY.format(header.separator))
                if len(row) < width:
                    self._short_rows.append(len(self._lines) - 1)
                    row += [""] * (width - len(row))
                yield [row[place] for place in order] if order else row
        except csv.Error as error:
            problem = f"a quote is not closed, or a cell is too long ({error})"
            raise SettingError(f"{self.path}, line {following}: {problem}.") from None

    def _places_in(self, row: list[str]) -> list[int] | None:
        """If a row is the header again, in any order, return where it has each column."""
        names = [" ".join(cell.split()) for cell in row]
        free = {name: iter(self.closest(name)) for name in names}
        columns = [next(free[name], -1) for name in names]
        # Where the names are all numbers, the same in another order are a row like any other.
        is_header = (sorted(columns) if self._keys else columns) == list(range(len(self.names)))
        return np.argsort(columns).tolist() if is_header else None
