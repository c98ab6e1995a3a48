"""One simulated device: when it is online, and how long a task takes on it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain, count, repeat
from typing import Any

from fedext.core import checks, draws
from fedext.core.errors import SettingError
from fedext.core.stored import digestible_repr

_CHURN_WINDOWS = 16


@dataclass(frozen=True)
class Availability:
    """When a device is online.

    Parameters
    ----------
    windows
        Pairs (start, end) in seconds. The device is online from each start until just before its end, which may be
        `math.inf`. Windows that touch or overlap are one window, across the period's end too.
    period
        The seconds after which the windows repeat. With None, the device is gone after its last window.

    Examples
    --------
    This device is away for the last 20 s of every minute. `Availability([(50, math.inf)])` would join at 50 s.

    >>> from fedext.fleet import Availability
    >>> Availability([(0, 40)], period=60).next_absence(70)
    (100.0, 120.0)
    """

    windows: Sequence[tuple[float, float]]
    period: float | None = None

    __repr__ = digestible_repr("windows", "period")

    def __post_init__(self) -> None:
        checks.optional_positive("period", self.period)
        merged: list[tuple[float, float]] = []
        for start, end in sorted(map(self._checked, self.windows)):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(merged[-1][1], end))
            elif end > start:
                merged.append((start, end))
        object.__setattr__(self, "windows", tuple(merged))

    def _checked(self, window: tuple[float, float]) -> tuple[float, float]:
        try:
            start, end = window
        except (TypeError, ValueError):
            raise SettingError(f"Each window must be a pair (start, end), not {window!r}.") from None
        start = checks.number("A window's start", start, at_least=0)
        return start, checks.number("A window's end", end, at_least=start, at_most=self.period, finite=False)

    def changes(self) -> Iterator[float]:
        """Yield the times at which the device comes online and goes offline, in turn."""
        edges = [edge for window in self.windows for edge in window]
        if self.period is None or not edges:
            yield from filter(math.isfinite, edges)
            return
        if edges[0] == 0 and edges[-1] == self.period:
            yield 0.0
            edges = edges[1:-1]
        for cycle in count() if edges else ():
            yield from (cycle * self.period + edge for edge in edges)

    def next_absence(self, time: float) -> tuple[float, float]:
        """Return the start and the end of the first spell offline that is not over by `time`. Either may be inf."""
        past = time // self.period * self.period if self.period else 0.0
        edges = chain([0.0], self.changes(), repeat(math.inf))
        start, end = next(spell for spell in zip(edges, edges, strict=True) if spell[1] > time - past)
        return past + start, past + end


def churn(online_seconds: float, offline_seconds: float, seed: int, index: int) -> Availability:
    """Draw spells of exponential length with these means, for one device of a fleet."""
    starts_online = draws.uniform(seed, index, "churn") < online_seconds / (online_seconds + offline_seconds)
    time, windows = 0.0, []
    for spell in range(2 * _CHURN_WINDOWS):
        online = starts_online == (spell % 2 == 0)
        mean = online_seconds if online else offline_seconds
        start, time = time, time - mean * math.log(draws.uniform(seed, index, spell, "churn"))
        if online:
            windows.append((start, time))
    return Availability(windows, period=time)


@dataclass(frozen=True)
class Variation:
    """A random factor on a time or a speed, which is drawn for each task.

    Parameters
    ----------
    sd
        The standard deviation. The factor is N(1, sd).
    low
        The least factor. A smaller one is raised to this.
    high
        The greatest factor.
    log
        Make the factor exp(N(0, sd)) instead.

    Examples
    --------
    >>> from fedext.fleet import Device, Variation
    >>> device = Device(0.5, disturbance=Variation(sd=0.2, low=1.0, high=1.5))  # a step takes 0.5 to 0.75 s
    >>> 1.0 <= device.disturbance.draw(0) <= 1.5
    True
    """

    sd: float
    low: float = 0.1
    high: float = math.inf
    log: bool = False

    __repr__ = digestible_repr("sd", "low", "high", "log")

    def __post_init__(self) -> None:
        checks.number("sd", self.sd, at_least=0)
        checks.number("low", self.low, above=0)
        checks.number("high", self.high, at_least=self.low, finite=False)

    def draw(self, *key: int | str) -> float:
        deviation = self.sd * draws.normal(*key)
        return min(max(math.exp(deviation) if self.log else 1 + deviation, self.low), self.high)


@dataclass(frozen=True)
class Slowdown:
    """A span of time in which a device computes more slowly. Slow-downs that overlap multiply.

    Parameters
    ----------
    factor
        How many times as long the computing takes.
    start
        It applies to the whole of each task that starts at this second or later, and before `end`.

    Examples
    --------
    >>> from fedext.fleet import Device, Slowdown
    >>> device = Device(0.5, slowdowns=[Slowdown(4, start=100, end=500)])
    >>> [device.conditions(seed=0, index=0, task=0, start=time).seconds_per_step for time in (99, 100, 500)]
    [0.5, 2.0, 0.5]
    """

    factor: float
    start: float = 0.0
    end: float = math.inf

    __repr__ = digestible_repr("factor", "start", "end")

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, above=0)
        checks.number("start", self.start, at_least=0)
        checks.number("end", self.end, above=self.start, finite=False)


@dataclass(frozen=True, slots=True)
class Conditions:
    """A device as one task finds it. `drops_after` is the share of the task after which it is lost."""

    seconds_per_step: float
    batch_size: int | None
    down_mbps: float
    up_mbps: float
    latency: float
    drops_after: float | None
    seconds_per_task: float = 0.0
    startup_seconds: float = 0.0

    def download_seconds(self, size: int) -> float:
        return self.startup_seconds + self.latency + 8 * size / (self.down_mbps * 1e6)

    def upload_seconds(self, size: int) -> float:
        return self.latency + 8 * size / (self.up_mbps * 1e6)

    def compute_seconds(self, steps: float, batch_size: int) -> float:
        scale = batch_size / self.batch_size if self.batch_size else 1
        return self.seconds_per_task + steps * self.seconds_per_step * scale


@dataclass(frozen=True, slots=True)
class Device:
    """A simulated device: how fast it computes and transfers, and when it is online.

    A task is a download, some computing and an upload. Before any random factor or slow-down, these take

        transfer  = latency + 8 * bytes / (mbps * 10^6)
        computing = seconds_per_task + steps * seconds_per_step * the task's batch size / batch_size

    Parameters
    ----------
    seconds_per_step
        The time of one gradient pass over one batch: one number, or one for each task, the last repeating.
    down_mbps
        The speed of a download, in 10^6 bit/s. By default transfers take no time.
    up_mbps
        The speed of an upload.
    batch_size
        The batch size that `seconds_per_step` is for; other sizes scale it. With None, no size changes it.
    latency
        Seconds added to each transfer.
    disturbance
        A `Variation` of the compute time. A strategy's probe of the device and the task after it share their draws.
    link_variation
        The same for both link speeds.
    latency_variation
        The same for the latency.
    slowdowns
        Changes of speed at set times, each a `Slowdown`.
    availability
        When the device is online. The default is always. Going offline fails its task.
    dropout
        The chance that a task is lost, at a uniformly drawn moment of its download and computing. The device stays
        online.
    seconds_per_task
        Computing time that each task takes, however many steps it has. With it, `seconds_per_step` may be 0.
    startup_seconds
        Added to the first task, for which a real node loads the app.
    step_gflop
        What `fedext.clients.count_gflop` gives for the step that `seconds_per_step` is for. It changes no time by
        itself, and lets `Fleet.with_step_cost` work out that of another model.
    watts
        Its power during a task, which gives a run's [energy](docs/reference/metrics.md#energy). It changes no time.
    link_watts
        Its power while it transfers, if that differs.

    Examples
    --------
    A megabyte is 8 megabits, and a batch of 64 takes twice as long as one of 32.

    >>> from fedext.fleet import Device
    >>> usual = Device(0.5, down_mbps=8, up_mbps=2, batch_size=32).usual_conditions()
    >>> usual.download_seconds(10**6), usual.compute_seconds(steps=10, batch_size=64), usual.upload_seconds(10**6)
    (1.0, 10.0, 4.0)
    """

    seconds_per_step: float | Sequence[float]
    down_mbps: float = math.inf
    up_mbps: float = math.inf
    _: KW_ONLY
    batch_size: int | None = None
    latency: float = 0.0
    disturbance: Variation | None = None
    link_variation: Variation | None = None
    latency_variation: Variation | None = None
    slowdowns: Sequence[Slowdown] = ()
    availability: Availability | None = None
    dropout: float = 0.0
    seconds_per_task: float = 0.0
    startup_seconds: float = 0.0
    step_gflop: float | None = None
    watts: float | None = field(default=None, repr=False)
    link_watts: float | None = field(default=None, repr=False)

    __repr__ = digestible_repr(
        *("seconds_per_step", "down_mbps", "up_mbps", "batch_size", "latency", "disturbance", "link_variation"),
        *("latency_variation", "slowdowns", "availability", "dropout"),
    )

    def __post_init__(self) -> None:
        for name in ("seconds_per_task", "startup_seconds"):
            checks.number(name, getattr(self, name), at_least=0)
        checks.optional_positive("step_gflop", self.step_gflop)
        if self.link_watts is not None and self.watts is None:
            raise SettingError(
                "link_watts is the power while a device transfers. Give watts too, for while it computes."
            )
        for name in ("watts", "link_watts") if self.watts is not None else ():
            checks.number(name, getattr(self, name) or 0, at_least=0)
        speeds = self.seconds_per_step
        floor: dict[str, Any] = {"at_least" if self.seconds_per_task else "above": 0}
        if isinstance(speeds, Iterable) and not isinstance(speeds, str):
            if not (speeds := tuple(checks.number("seconds_per_step", s, **floor) for s in speeds)):
                raise SettingError("seconds_per_step needs at least one number.")
        else:
            speeds = checks.number("seconds_per_step", speeds, **floor)
        object.__setattr__(self, "seconds_per_step", speeds)
        object.__setattr__(self, "slowdowns", tuple(self.slowdowns))
        for name in ("down_mbps", "up_mbps"):
            object.__setattr__(self, name, checks.number(name, getattr(self, name), above=0, finite=False))
        checks.optional_whole("batch_size", self.batch_size)
        checks.number("latency", self.latency, at_least=0)
        checks.number("dropout", self.dropout, at_least=0, at_most=1)
        for name in ("disturbance", "link_variation", "latency_variation", "availability"):
            part, kind = getattr(self, name), Availability if name == "availability" else Variation
            if part is not None and not isinstance(part, kind):
                raise SettingError(f"{name} must be a fedext.fleet.{kind.__name__}, not {part!r}.")
        if not all(isinstance(slowdown, Slowdown) for slowdown in self.slowdowns):
            raise SettingError(f"slowdowns must be a list of fedext.fleet.Slowdown, not {self.slowdowns!r}.")

    def usual_conditions(self, task: int = 0) -> Conditions:
        """Return the conditions with nothing drawn, no slow-down and no start-up."""
        link = self.down_mbps, self.up_mbps, self.latency
        return Conditions(self._scripted_speed(task), self.batch_size, *link, None, self.seconds_per_task)

    def conditions(self, seed: int, index: int, task: int, start: float, message: int = 0) -> Conditions:
        """Draw the conditions of a device's n-th task, the same for every strategy. Each message can be lost."""
        key = (seed, index, task)
        slowdown = math.prod(s.factor for s in self.slowdowns if s.start <= start < s.end)
        disturbance = self.disturbance.draw(*key, "compute") if self.disturbance else 1.0
        link = self.link_variation.draw(*key, "link") if self.link_variation else 1.0
        latency = self.latency * (self.latency_variation.draw(*key, "latency") if self.latency_variation else 1.0)
        drops = self.dropout > 0 and draws.uniform(seed, index, message, "dropout") < self.dropout
        drops_after = draws.uniform(seed, index, message, "dropout time") if drops else None
        return Conditions(
            self._scripted_speed(task) * slowdown * disturbance,
            self.batch_size,
            self.down_mbps * link,
            self.up_mbps * link,
            latency,
            drops_after,
            self.seconds_per_task * slowdown * disturbance,
            0.0 if message else self.startup_seconds,
        )

    def _scripted_speed(self, task: int) -> float:
        speeds = self.seconds_per_step
        return speeds[min(task, len(speeds) - 1)] if isinstance(speeds, Sequence) else speeds
