"""The devices of a simulation. docs/fleets.md gives the sources of the presets' figures."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from fedext.core import checks, draws
from fedext.core.checks import MAX_DEVICES
from fedext.core.errors import SettingError
from fedext.fleet.device import Device, Variation, churn
from fedext.fleet.fleet_file import TRAINING_OVER_INFERENCE, FleetFile
from fedext.fleet.links import read_bandwidth
from fedext.fleet.traces import read_trace
from fedext.tables.names import Names

# Phones: inference time per example from AI Benchmark and bandwidth from MobiPerf, as FedScale publishes them.
_FASTEST_MS, _SLOWEST_MS = 15.0, 199.0
_MEDIAN_KBPS, _LOWEST_KBPS, _HIGHEST_KBPS = math.exp(8.78), 1_000, 200_000
_PHONE_MBPS = _MEDIAN_KBPS * 1024 / 1e6  # another order rounds otherwise, and stored runs must still match
_PHONE_LINK = Variation(1.16, low=_LOWEST_KBPS / _MEDIAN_KBPS, high=_HIGHEST_KBPS / _MEDIAN_KBPS, log=True)
_PHONE_DISTURBANCE = Variation(0.3, low=1.0, high=1.3)
_PHONE = Device(1, _PHONE_MBPS, _PHONE_MBPS, batch_size=1, disturbance=_PHONE_DISTURBANCE, link_variation=_PHONE_LINK)

# Silos: the defaults of FedCompass's experiment scripts.
_SILO_SECONDS, _SILO_BATCH = 0.15, 64
_SILO = Device(1, batch_size=_SILO_BATCH, disturbance=Variation(0.05))

# Our choice: the times of a preset or a population are for a model with so many operations for each example.
_USUAL_GFLOP = 1.0

_FIELDS = [field.name for field in dataclasses.fields(Device)]
_SPREADS = ("exponential", "normal", "equal")


class Fleet:
    """An immutable list of devices. In `simulate`, device i is node i and holds partition i."""

    def __init__(self, devices: Iterable[Device], name: str = "custom") -> None:
        self.devices = tuple(devices)
        self.name = name
        self._device_names: Sequence[str] = ()  # from a file, to find the same devices in another
        self._outages: Mapping[Any, tuple[float, float, int, int]] = {}
        self._example_gflop: float | None = None  # no field of a device, as that would change the presets' digests
        if not self.devices:
            raise SettingError("A fleet needs at least one device.")
        if not all(isinstance(device, Device) for device in self.devices):
            raise SettingError("A Fleet is made of Device objects. For plain speeds, use Fleet.scripted([...]).")

    def __len__(self) -> int:
        return len(self.devices)

    def __getitem__(self, index: int) -> Device:
        return self.devices[index]

    def __iter__(self) -> Iterator[Device]:
        return iter(self.devices)

    def __repr__(self) -> str:
        return f"<Fleet {self.name!r} of {len(self)} devices>"

    @classmethod
    def scripted(cls, seconds_per_step: Iterable[float | Sequence[float]]) -> "Fleet":
        """Make a device of each entry: one number, or one for each task, the last repeating."""
        if not isinstance(seconds_per_step, Iterable):
            raise SettingError(
                f"Fleet.scripted takes a list with an entry for each device, such as [{seconds_per_step}]."
            )
        return cls(map(Device, seconds_per_step), "scripted")

    @classmethod
    def from_csv(cls, path: str | PathLike[str], size: int | None = None, seed: int = 0) -> "Fleet":
        """Make the devices of a file's rows, or `size` drawn ones. docs/fleets.md gives the columns.

        The seed draws the devices, and the spells of `online_seconds` and `offline_seconds`.
        """
        devices, names = (file := FleetFile(path)).read(None if size is None else _checked(size), seed, MAX_DEVICES)
        fleet = cls(devices, str(path))
        fleet._device_names, fleet._outages = names, file.outages
        return fleet._of_usual_model() if file.is_population else fleet

    @classmethod
    def equal(cls, size: int) -> "Fleet":
        """Identical devices: 0.1 s for a batch of 32, and no transfer time."""
        return cls([Device(0.1, batch_size=32)] * _checked(size), "equal")._of_usual_model()

    @classmethod
    def phones(cls, size: int, seed: int = 0) -> "Fleet":
        """TimelyFL's phones: speeds up to 13.3 times apart, and a bandwidth drawn anew for each task."""
        return cls((_phone(seed, index) for index in range(_checked(size))), "phones")._of_usual_model()

    @classmethod
    def silos(
        cls, size: int, seed: int = 0, spread: Literal["exponential", "normal", "equal"] = "exponential"
    ) -> "Fleet":
        """FedCompass's silos: steady speeds around 0.15 s for a batch of 64, and no transfer time."""
        checks.one_of("spread", spread, _SPREADS)
        return cls((_silo(seed, index, spread) for index in range(_checked(size))), "silos")._of_usual_model()

    def replace(self, only: int | Iterable[int] | None = None, **changes: Any) -> "Fleet":
        """Return a fleet in which all devices, or those in `only`, have these `Device` arguments changed."""
        devices = list(self.devices)
        for index in range(len(self)) if only is None else only if isinstance(only, Iterable) else [only]:
            if checks.whole("A device's index", index, at_least=0) >= len(self):
                raise SettingError(f"There is no device {index}: the fleet has {len(self)}, counted from 0.")
            devices[index] = dataclasses.replace(devices[index], **changes)
        return self._with(devices, f"changed {' and '.join(changes)}")

    def with_churn(self, online_seconds: float, offline_seconds: float, seed: int = 0) -> "Fleet":
        """Return a fleet whose devices come and go, in spells of exponential length with these means."""
        online = checks.number("online_seconds", online_seconds, above=0)
        offline = checks.number("offline_seconds", offline_seconds, above=0)
        return self._changed(({"availability": churn(online, offline, seed, i)} for i in range(len(self))), "churn")

    def with_availability(self, path: str | PathLike[str], seed: int = 0, start: float = 0.0) -> "Fleet":
        """Return a fleet whose devices are online as those of a trace are, from `start` seconds into it.

        Devices are matched by name if the fleet's file and the trace share any, in order if they are equally many,
        and otherwise drawn.
        """
        trace = read_trace(path, self._device_names, len(self), seed, checks.number("start", start, at_least=0))
        return self._changed(({"availability": own} for own in trace), f"the availability of {path}")

    def with_bandwidth(self, path: str | PathLike[str], seed: int = 0) -> "Fleet":
        """Return a fleet whose devices have the links of a table's rows, matched as in `with_availability`."""
        return self._changed(read_bandwidth(path, self._device_names, len(self), seed), f"the links of {path}")

    def with_step_cost(self, gflop: float, batch_size: int | None = None) -> "Fleet":
        """Return a fleet whose steps take as long as one of `gflop` would, which `fedext.clients.count_gflop` gives.

        `batch_size` is the size that was counted, from which others are scaled. With None, no size changes the time.
        """
        checks.number("gflop", gflop, above=0)

        def changes(device: Device) -> dict[str, Any]:
            if not (own := device.step_gflop or (self._example_gflop or 0) * (device.batch_size or 0)):
                raise SettingError(
                    f"The fleet {self.name!r} does not say which model its times are for. Give each device its "
                    "step_gflop, which 'fedext calibrate' writes for a run of the command line."
                )
            speeds, scale = device.seconds_per_step, gflop / own
            speeds = [one * scale for one in speeds] if isinstance(speeds, Sequence) else speeds * scale
            return {"seconds_per_step": speeds, "batch_size": batch_size, "step_gflop": gflop}

        return self._changed(map(changes, self), f"steps of {gflop:g} GFLOP")

    def in_order_of(self, names: Sequence[str]) -> "Fleet":
        """Return a fleet whose device i is the one called `names[i]` in its file. If none is so called, return this."""
        places = [own[0] if own else -1 for own in map(Names(self._device_names).closest, names)]
        if len(names) != len(self) or max(places) < 0:
            return self
        if len(set(places) - {-1}) < len(names):
            missing = names[places.index(-1)] if -1 in places else "each once"
            raise SettingError(f"{self.name} names some of the data's clients, but not {missing!r}. Correct its names.")
        fleet = self._with((self[place] for place in places), None)
        fleet._device_names = names
        return fleet

    def _changed(self, arguments: Iterable[Mapping[str, Any]], change: str) -> "Fleet":
        return self._with((dataclasses.replace(one, **own) for one, own in zip(self, arguments, strict=True)), change)

    def _with(self, devices: Iterable[Device], change: str | None) -> "Fleet":
        fleet = Fleet(devices, f"{self.name}, with {change}" if change else self.name)
        fleet._device_names, fleet._outages = self._device_names, self._outages
        fleet._example_gflop = self._example_gflop
        return fleet

    def _of_usual_model(self) -> "Fleet":
        self._example_gflop = _USUAL_GFLOP
        return self


def digest_of(fleet: Fleet) -> int:
    return draws.derive_seed(*map(repr, fleet)) >> 16


def with_former_outages(fleet: Fleet) -> Fleet:
    """Release 0.1.0 drew a file's outages from seed 0, whatever the seed, and its runs go on with those."""
    drawn = {outages: churn(*arguments) for outages, arguments in fleet._outages.items()}
    devices = (dataclasses.replace(one, availability=drawn.get(one.availability, one.availability)) for one in fleet)
    return fleet._with(devices, None) if drawn else fleet


def had_former_outages(fleet: Fleet, digests: Collection[object]) -> bool:
    return bool(fleet._outages) and digest_of(fleet) not in digests and digest_of(with_former_outages(fleet)) in digests


def _checked(size: int) -> int:
    if checks.whole("size", size) > MAX_DEVICES:
        raise SettingError(f"A fleet can have {MAX_DEVICES:,} devices at most, not {size:,}. Use fewer clients.")
    return int(size)


def _phone(seed: int, index: int) -> Device:
    ms = _FASTEST_MS * (_SLOWEST_MS / _FASTEST_MS) ** draws.uniform(seed, index, "phone")
    return _at_speed(_PHONE, TRAINING_OVER_INFERENCE * ms / 1000)


def _silo(seed: int, index: int, spread: str) -> Device:
    factor = 1.0
    if spread == "exponential":
        factor = -math.log(draws.uniform(seed, index, "silo"))
    elif spread == "normal":
        factor = 1 + 0.3 * draws.normal(seed, index, "silo")
    return _at_speed(_SILO, _SILO_SECONDS * max(factor, 0.1))


def _at_speed(model: Device, seconds_per_step: float) -> Device:
    """Copy a device without checking its arguments again, which a million devices would notice."""
    device = object.__new__(Device)
    for name in _FIELDS:
        object.__setattr__(device, name, getattr(model, name))
    object.__setattr__(device, "seconds_per_step", seconds_per_step)
    return device
