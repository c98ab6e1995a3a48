"""All these files may be [saved in any usual way](docs/reference/tables.md#ways-of-saving).

A missing value is refused with its line, and so is a column whose name looks like a slip for a known one. Any other
column is ignored, with a warning if it holds numbers or is named like a setting, such as `latency`.
"""

import logging
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedext.tables import Table
from fedext.tables.names import canonical

log = logging.getLogger("flwr.fedext")

NAME_COLUMNS = ("device", "name", "device_id", "client", "client_id", "user", "id")
_SETTING = re.compile(
    r"bps|bit|byte|band|link|load|speed|laten|delay|rtt|ping|jitter|drop|loss|fail|o(n|ff)line|avail|period|repeat"
    r"|batch|overhead|compute|slow|step|second|time|start|^(up|down|end)"
)


def amounts(table: Table, column: int, allow_zero: bool = False, allow_inf: bool = False) -> NDArray[np.float64]:
    """Check a whole column, so that a fault is reported whichever rows a seed draws."""
    values = table.numbers(column)
    wrong = (values < 0 if allow_zero else values <= 0) | (np.isinf(values) & (not allow_inf))
    if wrong.any():
        row = int(wrong.argmax())
        kind = f"{'' if allow_inf else 'finite '}number {'of at least' if allow_zero else 'above'} 0"
        raise table.error(row, f"{table.names[column]} must be a {kind}, not {values[row]:g}.")
    return values


def check_columns(table: Table, known: Sequence[str], optional: Sequence[str]) -> None:
    """Refuse a slip for an optional column, and warn of any other that is not read and may be meant as a setting."""
    for name in optional:
        if not table.matches(name) and (near := table.nearest(name, taken=known)):
            raise table.error(None, f"is {near!r} meant to be {name}? Rename it, and convert it if its unit differs.")
    # fedext calibrate notes the number of tasks that it measured.
    read = {column for name in (*known, *NAME_COLUMNS, "tasks") for column in table.matches(name)}
    for column, name in enumerate(table.names):
        if name and column not in read and (_SETTING.search(canonical(name)) or table.is_numeric(column)):
            advice = f"The columns that count here are {', '.join(known)}."
            if re.search("latency|pertask", canonical(name)) and "overhead_seconds" in known:
                advice = "Give the seconds that each task loses as overhead_seconds."
            log.warning("%s: %s is ignored. %s", table.where(), name, advice)
