"""`--bandwidth links.csv` and `Fleet.with_bandwidth` replace the link speeds of any fleet, and their variation.

Each row is one device's link, in one of three forms:

| Columns | Unit |
|---|---|
| `down_mbps`, `up_mbps` | 10^6 bit/s |
| `bandwidth_kbps` | 1,024 bit/s, in both directions, as in FedScale |
| `down_mean_kBps`, `up_mean_kBps`, and optionally `down_sd_kBps`, `up_sd_kBps` | 1,024 byte/s, as in FLASH |

The column's name sets the unit, whatever its case, so `down_mean_kbps` is read as bytes too, with a warning.
`down_MBps` is refused, since it may mean megabytes.

With deviations, each task draws one log-normal factor for both directions. It keeps the table's means, and its relative
deviation is the average of the two directions'. [FLASH](https://github.com/PKU-Chengxu/FLASH) itself draws a normal
number for each transfer.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedext.fleet.columns import amounts, check_columns, log
from fedext.fleet.device import Variation
from fedext.fleet.matching import matched, naming_columns, shared_column, unmatched
from fedext.tables import Table
from fedext.tables.names import appearance

_MBPS_PER_KBPS = 1024 / 1e6  # FedScale's kilobit has 1,024 bits
FEDSCALE_NAMES = {"computation": "compute_ms_per_sample", "communication": "bandwidth_kbps"}
_PLAIN, _FEDSCALE = ("down_mbps", "up_mbps"), ("bandwidth_kbps",)
_FLASH = ("down_mean_kBps", "up_mean_kBps", "down_sd_kBps", "up_sd_kBps")


def read_bandwidth(path: str | PathLike[str], names: Sequence[str], size: int, seed: int) -> list[dict[str, Any]]:
    """Return the link of each device of a fleet, as arguments of `Device`."""
    table = Table(path, (*_FEDSCALE, *_PLAIN, *_FLASH), FEDSCALE_NAMES)
    table.refuse_totals()
    link_of = links_in(table)
    if not link_of(0):
        choices = f"{' and '.join(_PLAIN)}, or {_FEDSCALE[0]}, or {' and '.join(_FLASH[:2])}"
        raise table.error(None, f"a table of links needs the columns {choices}. {table.hint()}")
    if (column := shared_column(table, names)) is not None:
        return matched(table, table.cells(column), names, link_of)
    named = next((column for column, is_usual in naming_columns(table).items() if is_usual), None)
    if named is not None and len(set(map(appearance, table.cells(named)))) < len(table):
        log.warning("%s names a device twice, under %s. Each row counts as a device.", path, table.names[named])
    return list(map(link_of, unmatched(len(table), size, seed, "bandwidth")))


def links_in(
    table: Table, others: Sequence[str] = (), needs_both: bool = True, exact: Sequence[str] = ()
) -> Callable[[int], dict[str, Any]]:
    """Check the header, which may also have `others`, and return what gives a row's link as arguments of `Device`.

    It may have the `exact` columns too, but nothing is taken for a slip for those: a `country` is no `count`.
    """
    forms = [form for form in (_PLAIN, _FEDSCALE, _FLASH) if any(map(table.matches, form))]
    if len(forms) > 1:
        raise table.error(None, f"both {forms[0][0]} and {forms[1][0]} give the link's speed. Keep one.")
    form = forms[0] if forms else (*_FEDSCALE, *_PLAIN, *_FLASH)
    check_columns(table, known=(*others, *exact, *form), optional=(*others[1:], *form))
    if not forms:
        return lambda row: {}
    spread = np.zeros(len(table))
    if form == _PLAIN:
        down, up = (_speeds(table, n) if needs_both or table.matches(n) else spread + math.inf for n in form)
    elif form == _FEDSCALE:
        down = up = _speeds(table, form[0]) * _MBPS_PER_KBPS
    else:
        down, up = (_speeds(table, name) for name in form[:2])
        if any(map(table.matches, form[2:])):  # a device has one factor for both directions
            spread = (_speeds(table, _FLASH[2]) / down + _speeds(table, _FLASH[3]) / up) / 2
        down, up = down * 8 * _MBPS_PER_KBPS, up * 8 * _MBPS_PER_KBPS

    @cache
    def link_of(row: int) -> dict[str, Any]:
        variance = math.log1p(spread[row] ** 2)  # of a log-normal factor: a normal one would give speeds below 0
        median = math.exp(-variance / 2)
        return {
            "down_mbps": float(down[row]) * median,
            "up_mbps": float(up[row]) * median,
            "link_variation": Variation(math.sqrt(variance), low=0.01, log=True) if variance else None,
        }

    return link_of


def _speeds(table: Table, name: str) -> NDArray[np.float64]:
    """Case does not matter in a header, but it is all that tells bits from bytes."""
    header = table.names[column := table.require(name)]
    if (written := re.search(r"([bB])ps\W*$", header)) and written[1] != name[-3]:
        if name in _PLAIN:
            raise table.error(None, f"{header} may be in megabytes. Give megabits, 8 to each, and name it {name}.")
        unit = "kilobytes" if name in _FLASH else "kilobits"
        log.warning("%s: %s is read as %s, in %s a second.", table.where(), header, name, unit)
    return amounts(table, column, allow_zero=name in _FLASH[2:], allow_inf=name in _PLAIN)
