"""A fleet as a CSV file: one's own devices, or the speeds of a population. docs/fleets.md gives the columns."""

import csv
import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from fedext.core import checks
from fedext.core.errors import SettingError
from fedext.fleet import rows
from fedext.fleet.availability import churn
from fedext.fleet.device import Device, Variation
from fedext.fleet.link_file import links_in, log
from fedext.fleet.presets import TRAINING_OVER_INFERENCE
from fedext.tables import Table

_PER_STEP, _PER_SAMPLE = "seconds_per_step", "compute_ms_per_sample"
_OPTIONAL = (
    *("down_mbps", "up_mbps", "batch_size", "compute_sd", "overhead_seconds", "overhead_sd"),
    *("dropout", "online_seconds", "offline_seconds"),
)


class FleetFile:
    """Either form of the table. A population's rows are anonymous, and become devices only when they are drawn."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._table = table = Table(path, [_PER_STEP, _PER_SAMPLE])
        self.is_population = not table.matches(_PER_STEP) and bool(table.matches(_PER_SAMPLE))

    def read(self, size: int | None, seed: int) -> tuple[list[Device], list[str] | None]:
        """Return every row's device, or `size` drawn ones, and their names if they have any."""
        table = self._table
        if not table.matches(_PER_STEP) and not self.is_population:
            hint = table.hint(_PER_SAMPLE if table.nearest(_PER_SAMPLE) else _PER_STEP)
            raise SettingError(f"{table.path} has no column named {_PER_STEP} or {_PER_SAMPLE}. {hint}")
        table.refuse_totals()
        chosen = range(len(table)) if size is None else rows.draw(len(table), size, seed, "fleet")
        if self.is_population:
            return self._population(chosen), None
        devices, column = self._devices(), rows.name_column(table)
        names = None if column is None else table.cells(column)
        return [devices[row] for row in chosen], names and [names[row] for row in chosen]

    def _population(self, chosen: Sequence[int]) -> list[Device]:
        table = self._table
        seconds = TRAINING_OVER_INFERENCE * rows.amounts(table, table.require(_PER_SAMPLE)) / 1000
        links = links_in(table)
        made = {
            row: Device(float(seconds[row]), batch_size=1, **(links.arguments(row) if links else {}))
            for row in set(chosen)
        }
        return [made[row] for row in chosen]

    def _devices(self) -> list[Device]:
        table = self._table
        rows.refuse_slips(table, _OPTIONAL, others=[_PER_STEP])
        if table.matches("latency"):  # a Device has one, so it looks as if it would count
            log.warning(
                "%s: latency is ignored. Give the seconds that each task loses as overhead_seconds.", table.path
            )
        found = {name: column for name in (_PER_STEP, *_OPTIONAL) if (column := table.find(name)) is not None}
        numbers = [table.numbers(column, name).tolist() for name, column in found.items()]
        devices = []
        for row, values in enumerate(zip(*numbers, strict=True)):
            try:
                devices.append(_device(dict(zip(found, values, strict=True)), row))
            except SettingError as error:
                raise table.error(row, str(error)) from None
        return devices


def write_fleet(path: Path, lines: Sequence[Mapping[str, float | str]]) -> None:
    with path.open("x", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows({key: f"{v:.5g}" if isinstance(v, float) else v for key, v in row.items()} for row in lines)


def _device(row: Mapping[str, float], index: int) -> Device:
    for name in ("compute_sd", "overhead_seconds", "overhead_sd", "offline_seconds"):
        checks.number(name, row.get(name, 0), at_least=0)
    if ("online_seconds" in row) != ("offline_seconds" in row):
        raise SettingError("online_seconds and offline_seconds go together: give both columns, or neither.")
    availability = None
    if offline := row.get("offline_seconds"):
        availability = churn(checks.number("online_seconds", row["online_seconds"], above=0), offline, 0, index)
    batch_size: object = row.get("batch_size")
    if isinstance(batch_size, float) and batch_size.is_integer():
        batch_size = int(batch_size)
    return Device(
        row["seconds_per_step"],
        row.get("down_mbps", math.inf),
        row.get("up_mbps", math.inf),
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
