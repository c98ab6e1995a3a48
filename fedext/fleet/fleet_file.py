"""`--fleet devices.csv` and `Fleet.from_csv` make a device of each row. `fedext calibrate` writes such a file.

    name,seconds_per_step,down_mbps,up_mbps,count
    jetson,0.05,100,20,2
    pi,0.6,40,8,10

Only `seconds_per_step` is needed. With `seconds_per_task` in its place, a task takes that long whatever its steps. If
both are there, `seconds_per_task` is ignored with a warning: give the fixed part of a task as `overhead_seconds`.

| Optional column | Meaning |
|---|---|
| `count` | So many such devices. They share the row's name, and each draws its own variations and spells |
| `down_mbps`, `up_mbps` | The link, which may also have [another form](docs/reference/fleets.md#links) |
| `batch_size`, `dropout`, `startup_seconds`, `step_gflop`, `watts`, `link_watts` | As for a `Device` |
| `overhead_seconds` | Added to each task, half as latency in each direction |
| `compute_sd`, `overhead_sd` | The deviation of a factor that is drawn for each task, clipped to [0.05, 1.95] |
| `online_seconds`, `offline_seconds` | Mean spells, as in `with_churn`. With 0 offline, the device is always online |
"""

import csv
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedext.core import checks
from fedext.core.errors import SettingError
from fedext.fleet.columns import amounts, log
from fedext.fleet.device import Availability, Device, Variation, churn
from fedext.fleet.links import FEDSCALE_NAMES, links_in
from fedext.fleet.matching import draw, naming_columns
from fedext.tables import Table
from fedext.tables.names import lookalikes

TRAINING_OVER_INFERENCE = 3
_PER_STEP, _PER_SAMPLE, _PER_TASK = _FORMS = "seconds_per_step", "compute_ms_per_sample", "seconds_per_task"
_AMOUNTS = ("compute_sd", "overhead_seconds", "overhead_sd", "offline_seconds")
_OPTIONAL = ("batch_size", "dropout", "online_seconds", *_AMOUNTS)
_COUNT, _LATER = "count", ("startup_seconds", "step_gflop", "watts", "link_watts")


class FleetFile:
    """A file with `compute_ms_per_sample` in the place of `seconds_per_step` describes a population.

        device,compute_ms_per_sample,bandwidth_kbps
        1,120,2500
        2,35,18000

    `--fleet speeds.csv` draws `--clients` devices from it by the seed, as does `Fleet.from_csv(path, size, seed)`. No
    row is drawn again before all have been, and the devices have no names. `count` is optional, and so is the
    [link](docs/reference/fleets.md#links).

    The columns are those of FedScale's capacity trace (Lai et al., ICML 2022), and so is the arithmetic. The time is
    that of inference, and training takes three times as long:

        seconds for a step = 3 * batch size * compute_ms_per_sample / 1000

    FedScale publishes its traces as pickles, which fedext does not read, so convert them to CSV. Its own names for the
    two fields, `computation` and `communication`, are read too.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._table = table = Table(path, _FORMS, FEDSCALE_NAMES)
        self.outages: dict[Availability, tuple[float, float, int, int]] = {}  # each with its arguments under seed 0
        self._form = next(filter(table.matches, _FORMS), "")
        self.is_population = self._form == _PER_SAMPLE

    def read(self, size: int | None, seed: int, limit: int) -> tuple[list[Device], list[str]]:
        """Return every device, or `size` drawn ones, and their names if they have any."""
        table = self._table
        if not self._form:
            hint = table.hint(max(_FORMS, key=self._likeness))
            raise SettingError(f"{table.path} has no column named {_PER_STEP}, {_PER_TASK} or {_PER_SAMPLE}. {hint}")
        table.refuse_totals()
        rows = self._rows(limit, is_drawn=size is not None)
        chosen = range(len(rows)) if size is None else draw(len(rows), size, seed, "fleet")
        if self.is_population:
            seconds = TRAINING_OVER_INFERENCE * amounts(table, table.require(_PER_SAMPLE)) / 1000
            link_of = links_in(table, [_PER_SAMPLE], exact=[_COUNT])
            device = cache(lambda row: Device(float(seconds[row]), batch_size=1, **link_of(row)))
            return [device(rows[index]) for index in chosen], []
        device_of, names = self._devices(seed), self._names()
        return [device_of(rows[index], index) for index in chosen], names and [names[rows[index]] for index in chosen]

    def _likeness(self, form: str) -> float:
        return SequenceMatcher(None, form, (self._table.nearest(form) or "").lower()).ratio()

    def _rows(self, limit: int, is_drawn: bool) -> Sequence[int]:
        """Return the row of each device: one with a count stands for so many copies of itself."""
        table, column = self._table, self._table.find(_COUNT)
        counts = np.ones(len(table)) if column is None else amounts(table, column, allow_zero=True)
        if (broken := counts % 1 != 0).any():
            raise table.error(row := int(broken.argmax()), f"count must be a whole number, not {counts[row]:g}.")
        if counts.sum() > limit and not (is_drawn and column is None):
            raise SettingError(f"{table.path} has over {limit:,} devices, the limit for a fleet. Remove some.")
        if column is None:
            return range(len(table))
        if not counts.any():
            raise SettingError(f"Every count in {table.path} is 0, and a fleet needs at least one device.")
        rows: list[int] = np.repeat(range(len(table)), counts.astype(int)).tolist()
        return rows

    def _names(self) -> list[str]:
        """Under a header that is not a usual one, texts are names if they all differ."""
        for column, is_usual in naming_columns(self._table).items():
            names = self._table.cells(column)
            if (is_usual and any(names)) or len(set(names) - {""}) == len(names):
                if pair := lookalikes(names):
                    log.warning("%s has both %r and %r, which count as different.", self._table.path, *pair)
                return names
        return []

    def _devices(self, seed: int) -> Callable[[int, int], Device]:
        """Check every row, and return what makes a device of a row and an index. Each has outages of its own."""
        table = self._table
        link_of = links_in(table, [self._form, *_OPTIONAL], needs_both=False, exact=[_COUNT, *_LATER])
        found = {name: at for name in (self._form, *_OPTIONAL, *_LATER) if (at := table.find(name)) is not None}
        lines = zip(*(table.numbers(column).tolist() for column in found.values()), strict=True)
        given, devices = [dict(zip(found, values, strict=True)) for values in lines], []
        for row, values in enumerate(given):
            try:
                devices.append(_device(values, link_of(row)))
            except SettingError as error:
                raise table.error(row, str(error)) from None

        @cache
        def with_outages(row: int, index: int) -> Device:
            spells = given[row]["online_seconds"], given[row]["offline_seconds"]
            self.outages[outages := churn(*spells, seed, index)] = (*spells, 0, index)
            return dataclasses.replace(devices[row], availability=outages)

        return lambda row, index: with_outages(row, index) if given[row].get("offline_seconds") else devices[row]


def write_fleet(path: Path, lines: Sequence[Mapping[str, float | str]]) -> None:
    with path.open("x", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows({key: f"{v:.5g}" if isinstance(v, float) else v for key, v in row.items()} for row in lines)


def _device(row: Mapping[str, float], link: Mapping[str, Any]) -> Device:
    for name in _AMOUNTS:
        checks.number(name, row.get(name, 0), at_least=0)
    if ("online_seconds" in row) != ("offline_seconds" in row):
        raise SettingError("online_seconds and offline_seconds go together: give both columns, or neither.")
    if row.get("offline_seconds"):
        checks.number("online_seconds", row["online_seconds"], above=0)
    checks.optional_positive(_PER_TASK, row.get(_PER_TASK))
    batch_size: object = row.get("batch_size")
    if isinstance(batch_size, float) and batch_size.is_integer():
        batch_size = int(batch_size)
    return Device(
        row.get(_PER_STEP, 0.0),
        **link,
        batch_size=checks.optional_whole("batch_size", batch_size),
        latency=row.get("overhead_seconds", 0.0) / 2,
        disturbance=_variation(row.get("compute_sd")),
        latency_variation=_variation(row.get("overhead_sd")),
        dropout=row.get("dropout", 0.0),
        seconds_per_task=row.get(_PER_TASK, 0.0),
        startup_seconds=row.get("startup_seconds", 0.0),
        step_gflop=row.get("step_gflop"),
        watts=row.get("watts"),
        link_watts=row.get("link_watts"),
    )


def _variation(sd: float | None) -> Variation | None:
    """Clipped alike on both sides, so that the mean stays as the file gives it."""
    return Variation(sd, low=0.05, high=1.95) if sd else None
