"""`--availability trace.csv` and `Fleet.with_availability` set when the devices of any fleet are online.

    device,start_s,end_s,period_s
    a,0,28800,86400
    a,79200,86400,86400
    b,3600,36000,86400

Each row is one window in seconds, from its start until just before its end. Rows may come in any order, and windows
that touch or overlap are merged. With `period_s`, which must be the same in all rows of a device, they repeat. Without
it, a device is gone after its last window.

A run begins at the trace's second 0, or in Python at `start`. A trace in which no device comes online within about
three years of that is taken to be in Unix timestamps, and refused. Subtract the earliest time, or pass it as `start`.

Flower's own strategies wait until their `min_train_nodes` are online. So where devices come and go, the command line
runs `fedavg` and `fedprox` as `FedOpt` and `AdaptiveFedProx`, which begin a round with the devices at hand, and lets
Flower's other strategies begin with one node.
"""

import math
from collections.abc import Sequence
from functools import cache
from os import PathLike

import numpy as np

from fedext.core.errors import SettingError
from fedext.fleet.columns import NAME_COLUMNS, amounts, check_columns, log
from fedext.fleet.device import Availability
from fedext.fleet.matching import matched, shared_column, unmatched
from fedext.tables import Table
from fedext.tables.names import lookalikes
from fedext.tables.numerals import GAPS

_START, _END, _PERIOD = ((f"{word}_s", f"{word}_seconds", word) for word in ("start", "end", "period"))
_YEARS = 1e8  # of waiting for a device, in seconds


def read_trace(
    path: str | PathLike[str], names: Sequence[str], size: int, seed: int, start: float
) -> list[Availability]:
    """Return the availability of each device of a fleet, with `start` seconds of the trace already past."""
    table = Table(path, _START)
    start_column, end_column, period_column = table.require(*_START), table.require(*_END), table.find(*_PERIOD)
    period_name = _PERIOD[0] if period_column is None else table.names[period_column]
    known = [table.names[start_column], table.names[end_column], period_name]
    check_columns(table, known, optional=_PERIOD[:2] if period_column is None else ())
    table.refuse_totals()
    shared = shared_column(table, names)
    column = table.require(*NAME_COLUMNS) if shared is None else shared
    starts = amounts(table, start_column, allow_zero=True)
    ends = amounts(table, end_column, allow_zero=True, allow_inf=True)
    periods = np.full(len(table), math.inf) if period_column is None else amounts(table, period_column)
    devices, owners = table.categories(column)
    rows_of = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
    first_rows = np.array([own[0] for own in rows_of])
    unnamed = [device for device, name in enumerate(devices) if name.lower() in GAPS]
    timestamps = (
        f"{known[0]} looks like a Unix timestamp, but a run begins at the trace's second {start:.15g}. "
        f"Give seconds from the earliest, {starts.min():.15g}, or in Python pass that as start."
    )
    is_late = np.array([starts[own].min() - start > _YEARS for own in rows_of])
    for wrong, problem in (
        (np.isin(owners, unnamed), f"{table.names[column]} has no value. Name the device in every row."),
        (ends < starts, "the window ends before it starts."),
        (is_late[owners] & is_late.all(), timestamps),
        (np.isinf(periods) & (0 < ends.max() <= start), f"every window has ended by start, {start:.15g}. Lower that."),
        (ends > periods, "the window ends after the period. Split it in two at the period's end."),
        (periods != periods[first_rows][owners], "the period differs from that in this device's first row."),
    ):
        if wrong.any():
            raise table.error(int(wrong.argmax()), problem)
    if is_late.any():
        text = "%s: %r first comes online after years. Is that a Unix timestamp?"
        log.warning(text, table.where(first_rows[is_late.argmax()]), devices[is_late.argmax()])
    if (pair := lookalikes(devices)) and not set(pair) <= set(names):
        raise SettingError(f"{path} has both {pair[0]!r} and {pair[1]!r}. Spell them alike, or plainly apart.")

    @cache
    def availability(device: int) -> Availability:
        period = float(periods[first_rows[device]])
        windows = np.column_stack([starts[rows_of[device]], ends[rows_of[device]]]) - start % period
        if period == math.inf:
            return Availability(windows.clip(0).tolist())
        # What is past comes again at the period's end.
        return Availability(np.concatenate([windows, windows + period]).clip(0, period).tolist(), period)

    if shared is not None:
        return matched(table, devices, names, availability)
    as_listed = np.argsort(first_rows).tolist()
    return [availability(as_listed[place]) for place in unmatched(len(devices), size, seed, "availability")]
