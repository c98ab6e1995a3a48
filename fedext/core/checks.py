"""Checks on settings. Each returns the value as a plain Python type, or says what is allowed."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from fedext.core.errors import SettingError

T = TypeVar("T")

MAX_DEVICES = 10_000_000


def whole(name: str, value: object, at_least: int = 1) -> int:
    if type(value) is int and value >= at_least:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise SettingError(f"{name} must be a whole number of at least {at_least}, not {value!r}.")
    return int(value)


def optional_whole(name: str, value: object, at_least: int = 1) -> int | None:
    return None if value is None else whole(name, value, at_least)


def number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    finite: bool = True,
) -> float:
    x = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if (
        (math.isfinite(x) if finite else not math.isnan(x))
        and (above is None or x > above)
        and (at_least is None or x >= at_least)
        and (below is None or x < below)
        and (at_most is None or x <= at_most)
    ):
        return x
    bounds = {"above": above, "of at least": at_least, "below": below, "at most": at_most}
    limits = " and".join(f" {words} {bound:g}" for words, bound in bounds.items() if bound is not None)
    kind = "finite number" if math.isinf(x) else "number"
    raise SettingError(f"{name} must be a {kind}{limits}, not {value!r}.")


def optional_positive(name: str, value: object) -> float | None:
    return None if value is None else number(name, value, above=0)


def one_of(name: str, value: T, choices: Collection[T]) -> T:
    if value not in list(choices):
        raise SettingError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def python_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn NumPy's and PyTorch's numbers and arrays, which Flower's records refuse, into Python's own."""
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in values.items()}


def suggestion(text: str, choices: Iterable[str], closeness: float = 0.6) -> str:
    near = difflib.get_close_matches(text.lower(), list(choices), 1, closeness)
    return f" Did you mean {near[0]}?" if near else ""
