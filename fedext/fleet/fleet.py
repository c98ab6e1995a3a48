"""The devices of a simulation, and the presets."""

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
    """An immutable list of simulated devices. In `simulate`, device i is node i and holds partition i.

    Make one from a list of `Device`s, from a preset such as `Fleet.phones`, or from a file. Its methods each return a
    new fleet. A preset or a file makes at most 10 million devices.

    Parameters
    ----------
    devices
        At least one `Device`.
    name
        What messages and a run's folder call the fleet.

    Examples
    --------
    >>> from fedext.fleet import Device, Fleet
    >>> fleet = Fleet([Device(0.1), Device(0.5, down_mbps=8, up_mbps=2)])
    >>> len(fleet), fleet[1].up_mbps
    (2, 2.0)
    """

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
        """Make devices that have only a speed, in seconds for each step, and whose transfers take no time.

        An entry is one number, or a list with a number for each task, of which the last repeats.

        Examples
        --------
        >>> from fedext import Fleet
        >>> [device.seconds_per_step for device in Fleet.scripted([0.1, [0.2, 0.05]])]
        [0.1, (0.2, 0.05)]
        """
        if not isinstance(seconds_per_step, Iterable):
            raise SettingError(
                f"Fleet.scripted takes a list with an entry for each device, such as [{seconds_per_step}]."
            )
        return cls(map(Device, seconds_per_step), "scripted")

    @classmethod
    def from_csv(cls, path: str | PathLike[str], size: int | None = None, seed: int = 0) -> "Fleet":
        """Read a [file of devices](docs/reference/fleets.md#a-file-of-devices), or the speeds of a population.

        Parameters
        ----------
        path
            The CSV file.
        size
            The number of devices to draw from the file. With None, all are taken, in its order.
        seed
            Draws the devices, and the spells of the columns `online_seconds` and `offline_seconds`.

        Examples
        --------
        >>> from pathlib import Path
        >>> from fedext import Fleet
        >>> _ = Path("devices.csv").write_text("name,seconds_per_step,count\\njetson,0.05,1\\npi,0.6,2")
        >>> [device.seconds_per_step for device in Fleet.from_csv("devices.csv")]
        [0.05, 0.6, 0.6]
        """
        devices, names = (file := FleetFile(path)).read(None if size is None else _checked(size), seed, MAX_DEVICES)
        fleet = cls(devices, str(path))
        fleet._device_names, fleet._outages = names, file.outages
        return fleet._of_usual_model() if file.is_population else fleet

    @classmethod
    def equal(cls, size: int) -> "Fleet":
        """Make identical devices, which take 0.1 s for a batch of 32 and no time for transfers.

        Examples
        --------
        >>> from fedext import Fleet
        >>> [device.seconds_per_step for device in Fleet.equal(2)]
        [0.1, 0.1]
        """
        return cls([Device(0.1, batch_size=32)] * _checked(size), "equal")._of_usual_model()

    @classmethod
    def phones(cls, size: int, seed: int = 0) -> "Fleet":
        """Make phones whose speeds lie up to 13.3 times apart, and whose bandwidth is drawn anew for each task.

            seconds for a step = 3 * batch size * m / 1000 * d

            m           log-uniform from 15 to 199, drawn for each device by the seed
            d           N(1, 0.3) clipped to [1, 1.3], drawn for each task
            ln(kbit/s)  N(8.78, 1.16), clipped to 1,000 to 200,000 kbit/s of 1,024 bits

        Examples
        --------
        Their `seconds_per_step` is for a batch of one.

        >>> from fedext import Fleet
        >>> all(0.045 <= phone.seconds_per_step <= 0.597 for phone in Fleet.phones(100))
        True

        Notes
        -----
        This follows the appendix of TimelyFL (Zhang et al., arXiv 2304.06947), which gives the range of speeds,
        bandwidths 200 times apart, and the disturbance d, whose 0.3 we read as a standard deviation. The distributions
        of m and of the bandwidth are our fit to a 100-device extract of FedScale's trace, which draws on AI Benchmark
        and MobiPerf. There m is milliseconds of inference for each example, and is tripled for training.
        """
        return cls((_phone(seed, index) for index in range(_checked(size))), "phones")._of_usual_model()

    @classmethod
    def silos(
        cls, size: int, seed: int = 0, spread: Literal["exponential", "normal", "equal"] = "exponential"
    ) -> "Fleet":
        """Make the steady machines of a few institutions, whose transfers take no time.

            seconds for a step = 0.15 * batch size / 64 * max(f, 0.1) * d

        f is drawn for each device by `seed`. It is Exp(1) by default, N(1, 0.3) with `spread="normal"`, and 1 with
        `spread="equal"`. d is N(1, 0.05), drawn for each task.

        Examples
        --------
        >>> from fedext import Fleet
        >>> [silo.seconds_per_step for silo in Fleet.silos(2, spread="equal")]
        [0.15, 0.15]

        Notes
        -----
        This follows the experiment scripts of FedCompass (Li et al., arXiv 2309.14675). The floor of 0.1, and tying
        0.15 s to a batch of 64, are our choices.
        """
        checks.one_of("spread", spread, _SPREADS)
        return cls((_silo(seed, index, spread) for index in range(_checked(size))), "silos")._of_usual_model()

    def replace(self, only: int | Iterable[int] | None = None, **changes: Any) -> "Fleet":
        """Return a fleet in which all devices, or those whose index is in `only`, have these `Device` arguments.

        Examples
        --------
        >>> from fedext import Fleet
        >>> [device.dropout for device in Fleet.equal(3).replace([1], dropout=0.05)]
        [0.0, 0.05, 0.0]
        """
        devices = list(self.devices)
        for index in range(len(self)) if only is None else only if isinstance(only, Iterable) else [only]:
            if checks.whole("A device's index", index, at_least=0) >= len(self):
                raise SettingError(f"There is no device {index}: the fleet has {len(self)}, counted from 0.")
            devices[index] = dataclasses.replace(devices[index], **changes)
        return self._with(devices, f"changed {' and '.join(changes)}")

    def with_churn(self, online_seconds: float, offline_seconds: float, seed: int = 0) -> "Fleet":
        """Return a fleet whose devices come and go, in spells of exponential length with these means.

        The seed draws 16 spells online and 16 offline for each device, which then repeat.

        Examples
        --------
        >>> from fedext import Fleet
        >>> fleet = Fleet.phones(10).with_churn(online_seconds=600, offline_seconds=200)
        >>> len(fleet[0].availability.windows)
        16
        """
        online = checks.number("online_seconds", online_seconds, above=0)
        offline = checks.number("offline_seconds", offline_seconds, above=0)
        return self._changed(({"availability": churn(online, offline, seed, i)} for i in range(len(self))), "churn")

    def with_availability(self, path: str | PathLike[str], seed: int = 0, start: float = 0.0) -> "Fleet":
        """Return a fleet whose devices are online as [a trace](docs/reference/fleets.md#availability-traces) says.

        Parameters
        ----------
        path
            The trace's CSV file.
        seed
            Draws [which device gets which rows](docs/reference/fleets.md#which-device-gets-which-row), if need be.
        start
            The second of the trace at which a run begins.

        Examples
        --------
        >>> from pathlib import Path
        >>> from fedext import Fleet
        >>> _ = Path("trace.csv").write_text("device,start_s,end_s\\na,100,400")
        >>> Fleet.equal(1).with_availability("trace.csv", start=60)[0].availability.windows
        ((40.0, 340.0),)
        """
        trace = read_trace(path, self._device_names, len(self), seed, checks.number("start", start, at_least=0))
        return self._changed(({"availability": own} for own in trace), f"the availability of {path}")

    def with_bandwidth(self, path: str | PathLike[str], seed: int = 0) -> "Fleet":
        """Return a fleet whose devices have the [links of a CSV file](docs/reference/fleets.md#links).

        The seed draws [which device gets which row](docs/reference/fleets.md#which-device-gets-which-row), if need be.

        Examples
        --------
        >>> from pathlib import Path
        >>> from fedext import Fleet
        >>> _ = Path("links.csv").write_text("down_mbps,up_mbps\\n100,20\\n40,8")
        >>> [device.up_mbps for device in Fleet.equal(2).with_bandwidth("links.csv")]
        [20.0, 8.0]
        """
        return self._changed(read_bandwidth(path, self._device_names, len(self), seed), f"the links of {path}")

    def with_step_cost(self, gflop: float, batch_size: int | None = None) -> "Fleet":
        """Return a fleet whose steps take as long as those of your model would.

        Without this, a step takes the fleet's time whatever the model. With it, each device's time becomes

            seconds_per_step * gflop / step_gflop

        where `step_gflop` is the cost of the step that the device's own time is for.

        Parameters
        ----------
        gflop
            The cost of one step of your model, as [`count_gflop`](docs/reference/clients.md) gives it.
        batch_size
            The size that was counted, from which others are scaled. With None, no size changes the time.

        Examples
        --------
        >>> from fedext.fleet import Device, Fleet
        >>> Fleet([Device(0.5, step_gflop=2)]).with_step_cost(6)[0].seconds_per_step
        1.5

        Notes
        -----
        `fedext calibrate` writes `step_gflop` into its file for a run of the command line. For an app of your own,
        count its model and add that column, or call `fleet.replace(step_gflop=...)`. A preset or a population is taken
        to be for 1 GFLOP an example, which is our choice: `phones` then do 1.7 to 22 GFLOP a second, `equal` 320 and
        `silos` about 430.

        On the command line this is `--step-time counted`. It counts a batch of `--batch-size`, with texts at their full
        length. A count gives only a [rough time](docs/performance.md). For a better one, run the model on your devices
        for a few tasks, and calibrate a fleet from that run.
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
        """Return a fleet whose device i is the one called `names[i]` in its file.

        The order stays as it is if no device has one of these names, or if there are not as many names as devices.
        Otherwise each name must be a device's.

        Examples
        --------
        >>> from pathlib import Path
        >>> from fedext import Fleet
        >>> _ = Path("sites.csv").write_text("name,seconds_per_step\\nOslo,1\\nBern,2")
        >>> [site.seconds_per_step for site in Fleet.from_csv("sites.csv").in_order_of(["Bern", "Oslo"])]
        [2.0, 1.0]
        """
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
