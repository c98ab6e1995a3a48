"""How a table's columns become a model's inputs and targets.

Each column has a description in plain JSON, which `describe_*` makes from the server's file. The server and the
devices then encode by that description with the same code.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from fedext.core.errors import SettingError
from fedext.tables import Table
from fedext.tables.numerals import GAPS, quoted
from fedext.tasks.data import Indices
from fedext.wire.flower import log

Description: TypeAlias = Mapping[str, Any]

MAX_CATEGORIES = 1000
_FEW_CATEGORIES = 20
_ROWS_FOR_A_CLASS = 5
_FAR_DEVIATIONS = 5
_LARGEST = 1e30  # its square is still a float64
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|row)$|^unnamed)|[a-z]I[dD]$")


def describe_input(table: Table, column: int, train: Indices) -> Description:
    name = table.names[column]
    leave_out = f"--ignore-column {name if name.isidentifier() else repr(name)}"
    if not table.is_numeric(column):
        categories, _ = table.categories(column)
        if categories == [""]:
            raise SettingError(f"{table.path}: {name} is empty in every row. Leave it out with {leave_out}.")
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
        raise SettingError(f"{error} Or leave the column out with {leave_out}.") from None
    if _ID_NAME.search(name) and _are_whole(values) and len(np.unique(values)) == len(values):
        raise SettingError(f"{table.path}: {name} numbers the rows, like an id. Leave it out with {leave_out}.")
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
        if _are_too_many(len(label["classes"]), len(table), rows_for_each=2):
            count = f"{len(label['classes']):,} different texts in {len(table):,} rows"
            raise SettingError(f"{table.path}: {name} has {count}, too many for classes. Check --label.")
        warn_of_spellings(table, column, label["classes"])
    if len(label["classes"]) < 2:
        raise SettingError(
            f"{table.path}: {name} is the same in every row, so there is nothing to learn. Check --label."
        )
    return label


def width_of(description: Description) -> int:
    return len(description["categories"]) if "categories" in description else 1 + description["gaps"]


def encode_input(table: Table, column: int, description: Description, out: NDArray[np.float32]) -> None:
    """Write a column's inputs into `out`, which is all zeros and `width_of(description)` wide."""
    if "categories" in description:
        out[np.arange(len(table)), _places(table, column, *table.categories(column), description["categories"])] = 1
        return
    values = _numbers(table, column, allow_gaps=True)
    if (gaps := np.isnan(values)).any() and not description["gaps"]:
        cause = "has no value, and the server's table has no gap in that column. Fill it in, or give that one a gap"
        raise table.error(int(gaps.argmax()), f"{table.names[column]} {cause}.")
    scaled = _standardised(values, description)
    if not gaps.all() and abs(shift := np.median(scaled[~gaps])) > _FAR_DEVIATIONS:
        text = "%s: %s lies %.0f deviations from the mean of the server's table. Is it in the same unit?"
        log.warning(text, table.path, table.names[column], abs(shift))
    out[:, 0] = np.where(gaps, 0, scaled)
    if gaps.any():
        out[:, 1] = gaps
        text = "%s: %s has no value, in %d of %d rows. The model gets the mean there, and an input that marks the gap."
        log.warning(text, table.where(int(gaps.argmax())), table.names[column], gaps.sum(), len(table))


def encode_label(table: Table, column: int, label: Description) -> NDArray[Any]:
    if "classes" not in label:
        return _standardised(_numbers(table, column), label).astype(np.float32)[:, None]
    if isinstance(label["classes"][0], str):
        return _places(table, column, *filled_categories(table, column), label["classes"])
    distinct, codes = np.unique(_numbers(table, column), return_inverse=True)
    return _places(table, column, distinct.tolist(), codes, label["classes"])


def filled_categories(table: Table, column: int) -> tuple[list[str], NDArray[np.int64]]:
    names, codes = table.categories(column)
    if not names[0]:
        raise table.error(int(codes.argmin()), f"{table.names[column]} is empty. Fill it in, or remove the row.")
    return names, codes


def warn_of_spellings(table: Table, column: int, values: Sequence[str]) -> None:
    """Such values are not merged or dropped: a and A may be two letters, and NA may be Namibia."""
    name = table.names[column]
    seen: dict[str, str] = {}
    for value in values:
        key = " ".join(normalize("NFKC", value).casefold().split()).rstrip(".")
        if (first := seen.setdefault(key, value)) != value:
            log.warning("%s: %s has both %r and %r, which count as different.", table.path, name, first, value)
            break
    if (gap := next((value for value in values if value.lower() in GAPS - {"none"}), None)) is not None:
        where = table.where(table.cells(column).index(gap))
        log.warning("%s: %s is %s, which counts as a value of its own.", where, name, repr(gap) if gap else "empty")


def _places(table: Table, column: int, found: Sequence[Any], codes: Indices, known: Sequence[Any]) -> NDArray[np.int64]:
    place_of = {value: place for place, value in enumerate(known)}
    places: NDArray[np.int64] = np.array([place_of.get(value, -1) for value in found], np.int64)[codes]
    if places.min() < 0:
        row = int(places.argmin())
        examples = ", ".join(quoted(str(value)) for value in known[:10]) + (", ..." if len(known) > 10 else "")
        problem = f"{table.names[column]} is {quoted(table.cells(column)[row])}, which the server's table does not have"
        raise table.error(row, f"{problem}. It has {examples}.")
    return places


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
