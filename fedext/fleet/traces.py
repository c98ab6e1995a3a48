"""Link speeds and spells online from CSV files, and which row a device gets. docs/fleets.md gives the columns."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from os import PathLike
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedext.core import draws
from fedext.core.errors import SettingError
from fedext.fleet.device import Availability, Variation
from fedext.tables import Table
from fedext.tables.names import Names, appearance, canonical, lookalikes
from fedext.tables.numerals import GAPS

T = TypeVar("T")
log = logging.getLogger("flwr.fedext")

_MBPS_PER_KBPS = 1024 / 1e6  # FedScale's kilobit has 1,024 bits
FEDSCALE_NAMES = {"computation": "compute_ms_per_sample", "communication": "bandwidth_kbps"}
_PLAIN, _FEDSCALE = ("down_mbps", "up_mbps"), ("bandwidth_kbps",)
_FLASH = ("down_mean_kBps", "up_mean_kBps", "down_sd_kBps", "up_sd_kBps")
_START, _END, _PERIOD = ((f"{word}_s", f"{word}_seconds", word) for word in ("start", "end", "period"))
_YEARS = 1e8  # of waiting for a device, in seconds
_NAME_COLUMNS = ("device", "name", "device_id", "client", "client_id", "user", "id")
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


def _check_columns(table: Table, known: Sequence[str], optional: Sequence[str]) -> None:
    """Refuse a slip for an optional column, and warn of any other that is not read and may be meant as a setting."""
    for name in optional:
        if not table.matches(name) and (near := table.nearest(name, taken=known)):
            raise table.error(None, f"is {near!r} meant to be {name}? Rename it, and convert it if its unit differs.")
    # fedext calibrate notes the number of tasks that it measured.
    read = {column for name in (*known, *_NAME_COLUMNS, "tasks") for column in table.matches(name)}
    for column, name in enumerate(table.names):
        if name and column not in read and (_SETTING.search(canonical(name)) or table.is_numeric(column)):
            advice = f"The columns that count here are {', '.join(known)}."
            if re.search("latency|pertask", canonical(name)) and "overhead_seconds" in known:
                advice = "Give the seconds that each task loses as overhead_seconds."
            log.warning("%s: %s is ignored. %s", table.where(), name, advice)


def naming_columns(table: Table) -> dict[int, bool]:
    """Return the columns that may name devices: first those with a usual header, as True, then any other of texts."""
    usual = {column: True for name in _NAME_COLUMNS for column in table.matches(name)}
    others = (column for column in range(len(table.names)) if column not in usual and any(table.cells(column)))
    return usual | {column: False for column in others if not table.is_numeric(column)}


def _shared_column(table: Table, names: Sequence[str]) -> int | None:
    """Return the column that has some of the fleet's names."""
    fleet = Names(filter(None, names))
    columns = naming_columns(table) if names else {}
    shared = next((column for column in columns if any(map(fleet.like, set(table.cells(column))))), None)
    if columns and shared is None:
        text = "%s has none of the fleet's names, such as %r, so its devices go in order, or are drawn."
        log.warning(text, table.path, names[0])
    return shared


def draw(population: int, size: int, seed: int, purpose: str) -> list[int]:
    """Draw rows, none again before all have been drawn. A smaller draw is the start of a larger one."""
    generator = np.random.RandomState(draws.derive_seed(seed, purpose) % 2**32)  # its stream is fixed for good
    rounds = -(-size // population)
    chosen: list[int] = np.concatenate([generator.permutation(population) for _ in range(rounds)])[:size].tolist()
    return chosen


def _unmatched(count: int, size: int, seed: int, purpose: str) -> Sequence[int]:
    return range(size) if count == size else draw(count, size, seed, purpose)


def _matched(table: Table, entries: Sequence[str], names: Sequence[str], make: Callable[[int], T]) -> list[T]:
    """Return for each name what `make` gives for its entry. Several entries for one name must all give the same."""
    index, exact = Names(entries), set(names)

    @cache
    def find(name: str) -> T:
        places = index.like(name)
        if not (places := [p for p in places if entries[p] == name or entries[p] not in exact] or places):
            raise SettingError(
                f"{table.path} names some of the fleet's devices, but not {name!r}. "
                "Add it, or remove the names from the fleet's file to have rows drawn."
            )
        first = make(places[0])
        for other in (entries[place] for place in places[1:] if make(place) != first):
            raise SettingError(f"{table.path} names a device twice, as {entries[places[0]]!r} and {other!r}. Keep one.")
        return first

    return list(map(find, names))


def read_bandwidth(path: str | PathLike[str], names: Sequence[str], size: int, seed: int) -> list[dict[str, Any]]:
    """Return the link of each device of a fleet, as arguments of `Device`."""
    table = Table(path, (*_FEDSCALE, *_PLAIN, *_FLASH), FEDSCALE_NAMES)
    table.refuse_totals()
    link_of = links_in(table)
    if not link_of(0):
        choices = f"{' and '.join(_PLAIN)}, or {_FEDSCALE[0]}, or {' and '.join(_FLASH[:2])}"
        raise table.error(None, f"a table of links needs the columns {choices}. {table.hint()}")
    if (column := _shared_column(table, names)) is not None:
        return _matched(table, table.cells(column), names, link_of)
    named = next((column for column, is_usual in naming_columns(table).items() if is_usual), None)
    if named is not None and len(set(map(appearance, table.cells(named)))) < len(table):
        log.warning("%s names a device twice, under %s. Each row counts as a device.", path, table.names[named])
    return list(map(link_of, _unmatched(len(table), size, seed, "bandwidth")))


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
    _check_columns(table, known=(*others, *exact, *form), optional=(*others[1:], *form))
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


def read_trace(
    path: str | PathLike[str], names: Sequence[str], size: int, seed: int, start: float
) -> list[Availability]:
    """Return the availability of each device of a fleet, with `start` seconds of the trace already past."""
    table = Table(path, _START)
    start_column, end_column, period_column = table.require(*_START), table.require(*_END), table.find(*_PERIOD)
    period_name = _PERIOD[0] if period_column is None else table.names[period_column]
    known = [table.names[start_column], table.names[end_column], period_name]
    _check_columns(table, known, optional=_PERIOD[:2] if period_column is None else ())
    table.refuse_totals()
    shared = _shared_column(table, names)
    column = table.require(*_NAME_COLUMNS) if shared is None else shared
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
        return _matched(table, devices, names, availability)
    as_listed = np.argsort(first_rows).tolist()
    return [availability(as_listed[place]) for place in _unmatched(len(devices), size, seed, "availability")]
