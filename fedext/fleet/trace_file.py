"""An availability trace as a CSV file, with a row for each spell online. docs/fleets.md gives the columns."""

import math
from collections.abc import Sequence
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from fedext.fleet import rows
from fedext.fleet.availability import Availability
from fedext.tables import Table
from fedext.tables.numerals import GAPS

_START, _END, _PERIOD = ((f"{word}_s", f"{word}_seconds", word) for word in ("start", "end", "period"))


def read_trace(
    path: str | PathLike[str], names: Sequence[str] | None, size: int, seed: int, start: float
) -> list[Availability]:
    """Return the availability of each device of a fleet, with `start` seconds of the trace already past."""
    table = Table(path, _START)
    columns = table.require(*_START), table.require(*_END), table.require(*rows.NAME_COLUMNS)
    if (period_column := table.find(*_PERIOD)) is None:
        rows.refuse_slips(table, _PERIOD[:2], [*_START, *_END])
    table.refuse_totals()
    starts = rows.amounts(table, columns[0], allow_zero=True)
    ends = rows.amounts(table, columns[1], allow_zero=True, allow_inf=True)
    periods = np.full(len(table), math.inf) if period_column is None else rows.amounts(table, period_column)
    devices, owners = table.categories(columns[2])
    _, first_rows = np.unique(owners, return_index=True)
    unnamed = [device for device, name in enumerate(devices) if name.lower() in GAPS]
    for wrong, problem in (
        (np.isin(owners, unnamed), f"{table.names[columns[2]]} has no value. Name the device in every row."),
        (ends < starts, "the window ends before it starts."),
        (ends > periods, "the window ends after the period. Split it in two at the period's end."),
        (periods != periods[first_rows][owners], "the period differs from that in this device's first row."),
    ):
        if wrong.any():
            raise table.error(int(wrong.argmax()), problem)

    as_listed = np.argsort(first_rows)
    places = rows.assign(table, [devices[device] for device in as_listed], names, size, seed, "availability")
    chosen = as_listed[places].tolist()
    by_device, bounds = np.argsort(owners, kind="stable"), np.r_[0, np.cumsum(np.bincount(owners))]
    made = {}
    for device in set(chosen):
        own = by_device[bounds[device] : bounds[device + 1]]
        made[device] = _availability(starts[own], ends[own], float(periods[own[0]]), start)
    return [made[device] for device in chosen]


def _availability(starts: NDArray[np.float64], ends: NDArray[np.float64], period: float, past: float) -> Availability:
    windows = np.column_stack([starts, ends]) - past % period
    if period == math.inf:
        return Availability(windows.clip(0).tolist())
    # What is past comes again at the period's end.
    return Availability(np.concatenate([windows, windows + period]).clip(0, period).tolist(), period)
