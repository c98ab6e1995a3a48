"""What a column becomes depends on its values. An input is treated as follows:

- **A column that is mostly numbers** becomes one input, standardised by the mean and deviation of the training rows.
  Any text in it, other than a missing value, is refused with its line.
- **A column of texts** becomes one input for each different value in the file (one-hot). To have codes such as 1, 2
  and 3 read so, put a letter before them.
- **Numbers with a unit**, or among a text such as `unknown`, are refused if the unit is a common one (`52 kg`,
  `USD 5`) or if over ten different numbers share it. Otherwise they are texts, with a warning (`36 months`).
- **A column that looks like an id** is refused until `--ignore-column` names it. That is a column of texts that all
  differ, or of over 1,000 different ones, or of over both 20 and half the rows. It is also a column of whole numbers
  that all differ, under a name such as `id`, `PatientID` or `index`.
- **Row numbers without a name**, as pandas and R write them, are left out. Under a name such as `X` or `...1` they are
  an input, with a warning. Other values without a name are refused until `--ignore-column ''` leaves them out.

A label of texts or whole numbers gives classes, in sorted order. A label with fractions is a quantity to predict. It is
standardised too, so a mean squared error of 1 is about that of guessing the mean. Many different whole numbers, such as
prices, are also a quantity, with a warning. Many means over 1,000, or over both 20 and a fifth of the rows.

Two values, or two columns, stay different even if they differ only in case, spacing, invisible characters, Unicode
form or a number's leading zeros. A warning shows both.
"""

# Each column has a description in plain JSON, which `describe_*` makes from the server's file. The server and the
# devices then encode by that description with the same code.

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedext.core.errors import SettingError
from fedext.tables import Table
from fedext.tables.names import appearance, lookalikes
from fedext.tables.numerals import GAPS, is_quantity, quoted
from fedext.tasks.data import Indices
from fedext.wire.flower import log

Description: TypeAlias = dict[str, Any]

MAX_CATEGORIES = 1000
_FEW_CATEGORIES = 20
_ROWS_FOR_A_CLASS = 5
_FAR_DEVIATIONS = 5
_LARGEST = 1e30  # its square is still a float64
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|row)$|^unnamed)|[a-z]I[dD]$")
_ROW_NAMES = ("X", "V1", "...1", "#", "No", "No.", "Nr", "Nr.")  # R gives the first three to a column without a name
_CODE = re.compile(r"-[1-9]|-?(9+[78]?|77+|88+|9+\.9+)")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_CURRENCY = r"USD|EUR|GBP|CHF|JPY|[A-Z]{0,2}[$€£¥₹]"
_UNIT = r"(?!st$|nd$|rd$|th$)[^\d.,' /:-]\D{0,15}[23]?"
_WITH_UNIT = re.compile(rf"({_CURRENCY})?[ \u200b-\u200f]?[-+<>]?\d[\d.,' ]{{0,30}}({_UNIT})?")
_SURE_UNIT = re.compile(rf"{_CURRENCY}|kg|lbs?|[ckm]m|m[sl]|°[CF]?|mmHg|[kmµμ]?(g|mol|m)/\w+")


def describe_input(table: Table, column: int, train: Indices) -> Description:
    name = table.names[column]
    leave_out = f"--ignore-column {shlex.quote(name)}"
    if not table.is_numeric(column):
        categories, _ = table.categories(column)
        if categories == [""]:
            raise SettingError(f"{table.path}: {name} is empty in every row. Leave it out with {leave_out}.")
        _check_for_numbers(table, column, categories)
        if len(categories) == len(table) or _are_too_many(len(categories), len(table), rows_for_each=2):
            raise SettingError(
                f"{table.path}: {name} has {len(categories):,} different texts in {len(table):,} rows, like an id or "
                f"a date. Leave it out with {leave_out}."
            )
        warn_of_spellings(table, column, categories)
        return {"name": name, "categories": categories}
    try:
        values = _numbers(table, column, allow_gaps=True)
    except SettingError as error:
        raise SettingError(f"{error} Declare a code with --missing-value, or use {leave_out}.") from None
    if _ID_NAME.search(name) and _are_whole(values) and len(np.unique(values)) == len(values):
        raise SettingError(f"{table.path}: {name} numbers the rows, like an id. Leave it out with {leave_out}.")
    if (name in _ROW_NAMES or _ID_NAME.search(name)) and counts_rows(values):
        log.warning("%s: %s seems to number the rows. If it does, leave it out with %s.", table.path, name, leave_out)
    if np.isnan(values[train]).all():
        raise SettingError(f"{table.path}: {name} has no number in any training row. Leave it out with {leave_out}.")
    return {"name": name, **_statistics(values[train]), "gaps": bool(np.isnan(values).any())}


def describe_label(table: Table, column: int, train: Indices) -> Description:
    name = table.names[column]
    if table.is_numeric(column):
        values = _numbers(table, column)
        distinct = np.unique(values)
        if not _are_whole(distinct):
            return {"name": name, **_statistics(values[train])}
        if _are_too_many(len(distinct), len(table), _ROWS_FOR_A_CLASS):
            text = "%s: %s has %d different whole numbers, too many for classes, so the model predicts it as a number."
            log.warning(text, table.path, name, len(distinct))
            return {"name": name, **_statistics(values[train])}
        label: dict[str, Any] = {"name": name, "classes": [int(value) for value in distinct]}
    else:
        label = {"name": name, "classes": filled_categories(table, column)[0]}
        _check_for_numbers(table, column, label["classes"])
        if _are_too_many(len(label["classes"]), len(table), rows_for_each=2):
            count = f"{len(label['classes']):,} different texts in {len(table):,} rows"
            raise SettingError(f"{table.path}: {name} has {count}, too many for classes. Check --label.")
        warn_of_spellings(table, column, label["classes"])
    if len(label["classes"]) < 2:
        raise SettingError(f"{table.path}: {name} is the same in every row, which teaches nothing. Check --label.")
    return label


def width_of(description: Description) -> int:
    return len(description["categories"]) if "categories" in description else 1 + description["gaps"]


def encode_input(table: Table, column: int, description: Description, rows: Indices, out: NDArray[np.float32]) -> None:
    """Write a column's inputs, in the order of `rows`, into `out`, which is all zeros."""
    if "categories" in description:
        places = _places(table, column, *table.categories(column), description["categories"])
        out[np.arange(len(table)), places[rows]] = 1
        return
    values = _numbers(table, column, allow_gaps=True)
    if (gaps := np.isnan(values)).any() and not description["gaps"]:
        cause = "has no value, and the server's table has no gap in that column. Fill it in, or give that one a gap"
        raise table.error(int(gaps.argmax()), f"{table.names[column]} {cause}.")
    _warn_of_codes(table, column, values[~gaps])
    out[:, 0] = _scaled(table, column, values, description, "the server's table")[rows]
    if gaps.any():
        out[:, 1] = gaps[rows]
        text = "%s: %s has no value, in %d of %d rows. The model gets the mean there, and an input that marks the gap."
        log.warning(text, table.where(int(gaps.argmax())), table.names[column], gaps.sum(), len(table))


def encode_new(table: Table, column: int, description: Description, out: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Do the same for rows to predict, and return those with a category or a gap that training never had.

    Such a category sets none of its column's inputs, and such a gap is the mean, with no input to mark it.
    """
    if "categories" in description:
        places = _places_or_minus_one(*table.categories(column), description["categories"])
        out[places >= 0, places[places >= 0]] = 1
        return places < 0
    values = _numbers(table, column, allow_gaps=True)
    out[:, 0] = _scaled(table, column, values, description, "the training rows")
    out[:, 1:] = np.isnan(values)[:, None]
    return np.isnan(values) & (not description["gaps"])


def _scaled(
    table: Table, column: int, values: NDArray[np.float64], description: Description, origin: str
) -> NDArray[np.float64]:
    scaled, gaps = _standardised(values, description), np.isnan(values)
    if not gaps.all() and abs(shift := np.median(scaled[~gaps])) > _FAR_DEVIATIONS:
        text = "%s: %s lies %.0f deviations from the mean of %s. Is it in the same unit?"
        log.warning(text, table.path, table.names[column], abs(shift), origin)
    return np.where(gaps, 0, scaled)


def encode_label(table: Table, column: int, label: Description) -> NDArray[Any]:
    if "classes" in label and isinstance(label["classes"][0], str):
        return _places(table, column, *filled_categories(table, column), label["classes"])
    _warn_of_codes(table, column, values := _numbers(table, column))
    if "classes" not in label:
        return _standardised(values, label).astype(np.float32)[:, None]
    distinct, codes = np.unique(values, return_inverse=True)
    return _places(table, column, distinct.tolist(), codes, label["classes"])


def filled_categories(table: Table, column: int) -> tuple[list[str], NDArray[np.int64]]:
    names, codes = table.categories(column)
    if not names[0]:
        raise table.error(int(codes.argmin()), f"{table.names[column]} is empty. Fill it in, or remove the row.")
    return names, codes


def warn_of_spellings(table: Table, column: int, values: Sequence[str]) -> None:
    """Such values are not merged or dropped: a and A may be two letters, and NA may be Namibia."""
    name = table.names[column]
    if pair := lookalikes(values):
        log.warning("%s: %s has both %r and %r, which count as different.", table.path, name, *pair)
    if (gap := next((value for value in values if value.lower() in GAPS - {"none"}), None)) is not None:
        where = table.where(table.cells(column).index(gap))
        log.warning("%s: %s is %s, which counts as a value of its own.", where, name, repr(gap) if gap else "empty")


def clear_codes(table: Table, column: int, codes: Sequence[str], is_required: bool) -> set[str]:
    """A cell is missing if it is empty or holds `NA`, `N/A`, `#N/A`, `NaN`, `null`, `None`, `?`, a dot or a dash.

    Case does not matter. What happens to such a gap depends on its column:

    - In an input of numbers, the model gets the mean, and one more input that marks the gap. A warning gives the first
      line and the count.
    - In an input of texts, it is a category of its own, with a warning for all spellings but `None`.
    - In a label of numbers, it is refused with its line.
    - In a label of texts or the client column, an empty cell is refused, and the other spellings count as names.

    Declare any other code with `--missing-value=-9` for all columns, or with `--missing-value age=-9` for one. The
    option can be repeated. A code matches in any case, and `-9` also matches `-9.0`. Its cells then count as empty, so
    a code in the label or the client column is refused. So is a code that no cell holds.

    A warning names a number that looks like an undeclared code. That is one such as -9, 99 or 999 that lies apart from
    the column's other values, or any repeated one that lies further from them than they spread. A code that lies among
    the real values cannot be noticed.
    """
    found = set()  # the codes that some cell held before it was emptied

    def clear(code: str, rows: NDArray[np.bool_]) -> None:
        if rows.any() and is_required:
            problem = f"{table.names[column]} is {code}, a --missing-value. Remove the row, or declare COLUMN={code}."
            raise table.error(int(rows.argmax()), problem)
        if rows.any():
            table.clear(column, rows)
            found.add(code)

    for code in codes:
        names, places = table.categories(column)
        clear(code, (np.array(list(map(appearance, names)), object) == appearance(code))[places])
    for code in codes:  # -9 is also written -9.0
        if _NUMBER.fullmatch(code) and table.is_numeric(column):
            clear(code, table.numbers(column, allow_gaps=True) == float(code.replace(",", ".")))
    return found


def counts_rows(values: NDArray[np.float64]) -> bool:
    """In joined files, the count starts again now and then."""
    return bool(4 * (np.diff(values) != 1).sum() < len(values))


def _check_for_numbers(table: Table, column: int, categories: Sequence[str]) -> None:
    """Texts such as 52 kg lose their order as categories. A few, such as 36 months and 60 months, may be meant so."""
    texts = [text for text in categories if text.lower() not in GAPS]
    numbers = {text: found for text in texts if (found := _WITH_UNIT.fullmatch(" ".join(text.split())))}
    units = Counter(found[1] or found[2] or "" for found in numbers.values())
    if units.total() < 2 or 2 * units.total() <= len(texts):
        return
    (unit, count), name = units.most_common(1)[0], table.names[column]
    example = next((text for text in (numbers if unit else texts) if not is_quantity(text)), texts[0])
    row = int((table.categories(column)[1] == categories.index(example)).argmax())
    remedy = "Write plain numbers, with any unit in the header, and declare a code for a gap with --missing-value."
    if count > _FEW_CATEGORIES // 2 or _SURE_UNIT.fullmatch(unit):
        raise table.error(row, f"{name} is {quoted(example)}, in a column of quantities. {remedy}")
    log.warning("%s: %s is %s, so it counts as categories. %s", table.where(row), name, quoted(example), remedy)


def _warn_of_codes(table: Table, column: int, values: NDArray[np.float64]) -> None:
    """Surveys and instruments write a missing value as a number that lies apart from the real ones, such as -9."""
    distinct, counts = np.unique(values, return_counts=True)
    for ordered, times in ((distinct, counts), (distinct[::-1], counts[::-1])):
        for size in range(min(3, len(distinct) - 2), 0, -1):  # there may be a few, such as 97, 98 and 99
            codes, rest = [f"{code:.15g}" for code in ordered[:size]], ordered[size:]
            gap, span, rows = abs(rest[0] - ordered[size - 1]), abs(rest[-1] - rest[0]), times[:size].sum()
            is_apart = gap > max(span / 4, 3 * span / (len(rest) - 1))
            if all(_CODE.fullmatch(code) or (code == "0" and len(rest) > _FEW_CATEGORIES) for code in codes):
                is_only_negative = ordered[size - 1] < 0 <= rest[0] and len(rest) >= 5
                is_code = (is_apart and gap > span) or (rows > size and (is_apart or is_only_negative))
            else:
                is_code = size == 1 and rows > 2 and len(rest) >= 5 and gap > span
            if is_code:
                name = table.names[column]
                options = " ".join(f"--missing-value {shlex.quote(f'{name}={code}')}" for code in codes)
                text = "%s: %s is %s in %d of %d rows, apart from its other values. If that means missing, add %s."
                log.warning(text, table.path, name, " or ".join(codes), rows, len(table), options)
                break


def _places(table: Table, column: int, found: Sequence[Any], codes: Indices, known: Sequence[Any]) -> NDArray[np.int64]:
    if (places := _places_or_minus_one(found, codes, known)).min() < 0:
        row = int(places.argmin())
        problem = f"{table.names[column]} is {quoted(table.cells(column)[row])}, which the server's table does not have"
        raise table.error(row, f"{problem}. It has {some_of(known)}.")
    return places


def _places_or_minus_one(found: Sequence[Any], codes: Indices, known: Sequence[Any]) -> NDArray[np.int64]:
    place_of = {value: place for place, value in enumerate(known)}
    places: NDArray[np.int64] = np.array([place_of.get(value, -1) for value in found], np.int64)[codes]
    return places


def some_of(values: Sequence[Any]) -> str:
    return ", ".join(quoted(str(value)) for value in values[:10]) + (", ..." if len(values) > 10 else "")


def _numbers(table: Table, column: int, allow_gaps: bool = False) -> NDArray[np.float64]:
    values = table.numbers(column, allow_gaps=allow_gaps)
    if (too_large := np.abs(values) > _LARGEST).any():
        row = int(too_large.argmax())
        raise table.error(row, f"{table.names[column]} is {values[row]:g}, which is too large to train on.")
    return values


def _statistics(values: NDArray[np.float64]) -> dict[str, float]:
    known = values[~np.isnan(values)]
    # Rounding gives a constant column a tiny deviation, which must not be divided by.
    return {"mean": float(known.mean()), "scale": float(known.std()) if np.ptp(known) else 1.0}


def _standardised(values: NDArray[np.float64], description: Description) -> NDArray[np.float64]:
    return (values - float(description["mean"])) / float(description["scale"])


def _are_whole(values: NDArray[np.float64]) -> bool:
    return bool((values == np.round(values)).all())


def _are_too_many(categories: int, rows: int, rows_for_each: int) -> bool:
    return categories > min(MAX_CATEGORIES, max(_FEW_CATEGORIES, rows // rows_for_each))
