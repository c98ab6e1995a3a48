"""A fleet as a CSV file: one's own devices, or the speeds of a population. docs/fleets.md gives the columns."""

import csv
from collections.abc import Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from fedext.core import checks
from fedext.core.errors import SettingError
from fedext.fleet import traces
from fedext.fleet.device import Availability, Device, Variation, churn
from fedext.tables import Table
from fedext.tables.names import lookalikes

TRAINING_OVER_INFERENCE = 3
_PER_STEP, _PER_SAMPLE = "seconds_per_step", "compute_ms_per_sample"
_AMOUNTS = ("compute_sd", "overhead_seconds", "overhead_sd", "offline_seconds")
_OPTIONAL = ("batch_size", "dropout", "online_seconds", *_AMOUNTS)


class FleetFile:
    """Either form of the table. A population's rows are anonymous, and become devices only when they are drawn."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._table = table = Table(path, [_PER_STEP, _PER_SAMPLE])
        self.outages: dict[Availability, tuple[float, float, int, int]] = {}  # each with its arguments under seed 0
        self.is_population = not table.matches(_PER_STEP) and bool(table.matches(_PER_SAMPLE))

    def read(self, size: int | None, seed: int, limit: int) -> tuple[list[Device], list[str]]:
        """Return every row's device, or `size` drawn ones, and their names if they have any."""
        table = self._table
        if not table.matches(_PER_STEP) and not self.is_population:
            hint = table.hint(_PER_SAMPLE if table.nearest(_PER_SAMPLE) else _PER_STEP)
            raise SettingError(f"{table.path} has no column named {_PER_STEP} or {_PER_SAMPLE}. {hint}")
        if size is None and len(table) > limit:
            raise SettingError(f"{table.path} has over {limit:,} devices, the limit for a fleet. Remove some.")
        table.refuse_totals()
        chosen = range(len(table)) if size is None else traces.draw(len(table), size, seed, "fleet")
        if self.is_population:
            seconds = TRAINING_OVER_INFERENCE * traces.amounts(table, table.require(_PER_SAMPLE)) / 1000
            link_of = traces.links_in(table, [_PER_SAMPLE])
            device = cache(lambda row: Device(float(seconds[row]), batch_size=1, **link_of(row)))
            return list(map(device, chosen)), []
        devices, names = self._devices(seed), self._names()
        return [devices[row] for row in chosen], names and [names[row] for row in chosen]

    def _names(self) -> list[str]:
        """Under a header that is not a usual one, texts are names if they all differ."""
        for column, is_usual in traces.naming_columns(self._table).items():
            names = self._table.cells(column)
            if (is_usual and any(names)) or len(set(names) - {""}) == len(names):
                if pair := lookalikes(names):
                    traces.log.warning("%s has both %r and %r, which count as different.", self._table.path, *pair)
                return names
        return []

    def _devices(self, seed: int) -> list[Device]:
        table = self._table
        link_of = traces.links_in(table, [_PER_STEP, *_OPTIONAL], needs_both=False)
        found = {name: column for name in (_PER_STEP, *_OPTIONAL) if (column := table.find(name)) is not None}
        devices = []
        for row, values in enumerate(zip(*(table.numbers(column).tolist() for column in found.values()), strict=True)):
            try:
                devices.append(_device(given := dict(zip(found, values, strict=True)), link_of(row), seed, row))
            except SettingError as error:
                raise table.error(row, str(error)) from None
            if outages := devices[-1].availability:
                self.outages[outages] = (given["online_seconds"], given["offline_seconds"], 0, row)
        return devices


def write_fleet(path: Path, lines: Sequence[Mapping[str, float | str]]) -> None:
    with path.open("x", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows({key: f"{v:.5g}" if isinstance(v, float) else v for key, v in row.items()} for row in lines)


def _device(row: Mapping[str, float], link: Mapping[str, Any], seed: int, index: int) -> Device:
    for name in _AMOUNTS:
        checks.number(name, row.get(name, 0), at_least=0)
    if ("online_seconds" in row) != ("offline_seconds" in row):
        raise SettingError("online_seconds and offline_seconds go together: give both columns, or neither.")
    availability = None
    if offline := row.get("offline_seconds"):
        availability = churn(checks.number("online_seconds", row["online_seconds"], above=0), offline, seed, index)
    batch_size: object = row.get("batch_size")
    if isinstance(batch_size, float) and batch_size.is_integer():
        batch_size = int(batch_size)
    return Device(
        row["seconds_per_step"],
        **link,
        batch_size=checks.optional_whole("batch_size", batch_size),
        latency=row.get("overhead_seconds", 0.0) / 2,
        disturbance=_variation(row.get("compute_sd")),
        latency_variation=_variation(row.get("overhead_sd")),
        dropout=row.get("dropout", 0.0),
        availability=availability,
    )


def _variation(sd: float | None) -> Variation | None:
    """Clipped alike on both sides, so that the mean stays as the file gives it."""
    return Variation(sd, low=0.05, high=1.95) if sd else None
