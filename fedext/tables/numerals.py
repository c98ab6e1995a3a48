"""Numbers may have a decimal point or comma, as in `0.5`, `0,5` and `5e-1`, but no unit, currency or percent sign.

Thousands may be marked, as in `1,234.5`, `1.234,5`, `1 234,5` and `1'234.5`. That leaves `1,234` and `1.234` open to
two readings, which other cells of the column settle: `0,5` proves a decimal comma, and `2,345.5` a thousands comma.
Failing that, the mark is decimal if the other columns prove it so. If they prove nothing either, a point is decimal,
unless the separator is a semicolon. Any other case is refused:

    speeds.csv, line 2: down_mbps is '1,000', which may mean thousands or decimals. Write 1000 or 1,0000.
"""

import math
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# A column comes as one string with this around each cell, so that one search in C covers all of them.
BOUNDARY = "\0"
GAPS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"})

_FLAGS = re.IGNORECASE | re.ASCII
_PLAIN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf", _FLAGS)
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_IS_AMBIGUOUS = re.compile(_AMBIGUOUS, _FLAGS)
_HAS_AMBIGUOUS = re.compile(rf"\0{_AMBIGUOUS}\0", _FLAGS)
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([., '\u00a0\u202f\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?", _FLAGS)
_SURELY_DECIMAL = {
    mark: re.compile(rf"\0(?!{_AMBIGUOUS}\0)[+-]?(?:\d+\{mark}\d*|\{mark}\d+)(?:e[+-]?\d+)?\0", _FLAGS) for mark in ".,"
}
_SURELY_THOUSANDS = {
    mark: re.compile(rf"\0[+-]?[1-9]\d{{0,2}}\{mark}\d{{3}}(?:\{mark}\d{{3}}|\{other}\d)", _FLAGS)
    for mark, other in (".,", ",.")
}
_SIGNS = r"\s%$€£¥()<>~'\"=+\u2212-"
_QUANTITY = re.compile(rf"[{_SIGNS}]*[.,]?\d[\d.,\s'\u2019]*(e[+-]?\d+)?[{_SIGNS}]*|[+-]?inf(inity)?", re.IGNORECASE)
_LONGEST_NUMBER = 400


def cells_of(column: str) -> list[str]:
    return column[1:-1].split(BOUNDARY)


def has_only_digits(column: str) -> bool:
    """Say whether there are digits, and nothing else but their marks and leading signs."""
    return _without(column.replace(BOUNDARY + "-", BOUNDARY), b".,\0").isdigit()


def is_quantity(cell: str) -> bool:
    """Say whether a cell is meant as a number, even if it is one that `parse` refuses, such as 12%."""
    return len(cell) < _LONGEST_NUMBER and bool(_QUANTITY.fullmatch(cell))


def decimal_marks(column: str) -> set[str]:
    """Return the marks that some cell proves to be decimal, as 0,5 and 1,25 do and 1,250 does not."""
    return {mark for mark, pattern in _SURELY_DECIMAL.items() if mark in column and pattern.search(column)}


def parse(
    column: str, marks_of_table: Callable[[], set[str]], allow_gaps: bool, error: Callable[[int, str], Exception]
) -> NDArray[np.float64]:
    """Return a column's numbers, with NaN for a gap. The table's marks count if the column's own cells prove none."""
    marks, decimal = {mark for mark in ".," if mark in column}, decimal_marks(column)
    thousands: set[str] = set()
    is_plain = BOUNDARY * 2 not in column and not _without(column, b"0123456789eE.,+-\0")
    if marks and not (is_plain and len(marks) == 1 and decimal) and _HAS_AMBIGUOUS.search(column):
        thousands = {mark for mark, pattern in _SURELY_THOUSANDS.items() if pattern.search(column)}
        decimal = decimal or (set() if thousands else marks_of_table())
        is_plain = is_plain and not thousands and len(marks) == 1 and decimal == marks
    if is_plain:
        try:
            return np.loadtxt([column[1:-1].replace(",", ".").replace(BOUNDARY, ";")], delimiter=";", ndmin=1)
        except ValueError:
            pass  # the slow way finds the cell
    cells = cells_of(column)
    values = dict.fromkeys(cells, math.nan)
    for cell in values:
        if not (allow_gaps and cell.lower() in GAPS):
            try:
                values[cell] = _number(cell.replace("\N{MINUS SIGN}", "-"), decimal, thousands)
            except ValueError as problem:
                raise error(cells.index(cell), str(problem)) from None
    return np.fromiter(map(values.__getitem__, cells), np.float64)


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")


def _without(text: str, characters: bytes) -> bytes:
    return text.encode().translate(None, characters)


def _number(cell: str, decimal: set[str], thousands: set[str]) -> float:
    if not cell:
        raise ValueError("is empty. Fill it in, or remove the row.")
    if _IS_AMBIGUOUS.fullmatch(cell):
        mark, digits = cell[-4], cell[:-4] + cell[-3:]
        if mark in thousands and mark not in decimal:
            return float(digits)
        if mark in thousands or decimal != {mark}:
            raise ValueError(f"is {cell!r}, which may mean thousands or decimals. Write {digits} or {cell}0.")
    if _PLAIN.fullmatch(cell):
        return float(cell.replace(",", "."))
    if grouped := _GROUPED.fullmatch(cell):
        return float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    raise ValueError(f"is {quoted(cell)}, which is not a plain number.")
