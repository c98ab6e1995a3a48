"""Numbers and names as people read them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedext.core.target import is_accuracy

_MOST_LISTED = 3


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def format_wait(seconds: float) -> str:
    """Give an estimate no more digits than it deserves."""
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            return f"about {float(f'{seconds / size:.2g}'):.0f} {unit}"
    return f"about {round(seconds, -1):.0f} seconds" if seconds > 10 else "about 10 seconds or less"


def format_metric(metric: str | None, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if is_accuracy(metric) and 0 <= value <= 1 else f"{value:.4g}"


def format_bytes(size: float) -> str:
    return _with_prefix(size, "B")


def format_joules(joules: float) -> str:
    return _with_prefix(joules, "J")


def _with_prefix(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:,.1f} T{unit}"


def as_text(value: Any) -> Any:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def format_count(count: float) -> str:
    return f"{count:,.0f}"


def format_setting(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} = {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in values.items()
    )


def listed(names: Sequence[str]) -> str:
    """Name a few, and count the rest."""
    if len(names) > _MOST_LISTED + 1:
        names = [*names[:_MOST_LISTED], f"{len(names) - _MOST_LISTED} others"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def in_natural_order(name: str) -> str:
    """A sort key that puts pi-2 before pi-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def printable(text: str) -> str:
    """A node's error is a stranger's text, and must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
