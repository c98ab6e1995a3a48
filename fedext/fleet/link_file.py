"""Link speeds in a CSV file, in our columns or in those of FedScale or FLASH. docs/fleets.md gives them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedext.fleet import rows
from fedext.fleet.device import Variation
from fedext.fleet.presets import MBPS_PER_KBPS
from fedext.tables import Table

_PLAIN = ("down_mbps", "up_mbps")
_FEDSCALE = "bandwidth_kbps"
_FLASH_MEANS, _FLASH_SDS = ("down_mean_kBps", "up_mean_kBps"), ("down_sd_kBps", "up_sd_kBps")
LINK_COLUMNS = (_FEDSCALE, *_PLAIN, *_FLASH_MEANS, *_FLASH_SDS)

log = logging.getLogger("flwr.fedext")


@dataclass(frozen=True)
class Links:
    """Each row's mean speeds in 10^6 bit/s, and their standard deviation as a share of them."""

    down: NDArray[np.float64]
    up: NDArray[np.float64]
    spread: NDArray[np.float64] | None = None

    def arguments(self, row: int) -> dict[str, Any]:
        """Return those of `Device`. The factor is log-normal, since a normal one would give speeds near or below 0."""
        variance = 0.0 if self.spread is None else math.log1p(self.spread[row] ** 2)
        median = math.exp(-variance / 2)
        return {
            "down_mbps": float(self.down[row]) * median,
            "up_mbps": float(self.up[row]) * median,
            "link_variation": Variation(math.sqrt(variance), low=0.01, log=True) if variance else None,
        }


def read_bandwidth(
    path: str | PathLike[str], names: Sequence[str] | None, size: int, seed: int
) -> list[dict[str, Any]]:
    """Return the link of each device of a fleet, as arguments of `Device`."""
    table = Table(path, LINK_COLUMNS)
    table.refuse_totals()
    if (links := links_in(table)) is None:
        choices = f"{' and '.join(_PLAIN)}, or {_FEDSCALE}, or {' and '.join(_FLASH_MEANS)}"
        raise table.error(None, f"a table of links needs the columns {choices}. {table.hint()}")
    column = rows.name_column(table)
    chosen = rows.assign(table, len(table) if column is None else table.cells(column), names, size, seed, "bandwidth")
    made = {row: links.arguments(row) for row in set(chosen)}
    return [made[row] for row in chosen]


def links_in(table: Table) -> Links | None:
    forms = [form for form in (_PLAIN, (_FEDSCALE,), _FLASH_MEANS) if any(map(table.matches, form))]
    if len(forms) > 1:
        raise table.error(None, f"both {forms[0][0]} and {forms[1][0]} give the link's speed. Keep one.")
    if not forms:
        rows.refuse_slips(table, LINK_COLUMNS, others=())
        return None
    if forms[0] == _PLAIN:
        return Links(*(rows.amounts(table, table.require(name), allow_inf=True) for name in _PLAIN))
    if forms[0] != _FLASH_MEANS:
        both = _amounts(table, _FEDSCALE) * MBPS_PER_KBPS
        return Links(both, both)
    down, up = (_amounts(table, name) for name in _FLASH_MEANS)
    rows.refuse_slips(table, _FLASH_SDS, others=_FLASH_MEANS)
    spread = None
    if any(map(table.matches, _FLASH_SDS)):
        down_sd, up_sd = (_amounts(table, name, allow_zero=True) for name in _FLASH_SDS)
        spread = (down_sd / down + up_sd / up) / 2  # a device has one factor for both directions
    return Links(down * 8 * MBPS_PER_KBPS, up * 8 * MBPS_PER_KBPS, spread)


def _amounts(table: Table, name: str, allow_zero: bool = False) -> NDArray[np.float64]:
    """Case does not matter in a header, but it is all that tells bits from bytes."""
    column = table.require(name)
    if {table.names[column][-4:], name[-4:]} == {"kbps", "kBps"}:
        unit = "kilobytes" if name.endswith("kBps") else "kilobits"
        log.warning("%s: %s is read as %s, in %s a second.", table.where(), table.names[column], name, unit)
    return rows.amounts(table, column, allow_zero)
