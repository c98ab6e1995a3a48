"""When a device is online."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from fedext.core import checks, draws
from fedext.core.errors import SettingError
from fedext.core.stored import digestible_repr

_CHURN_WINDOWS = 16


@dataclass(frozen=True)
class Availability:
    """Windows [start, end) in seconds, which repeat if there is a `period`.

    `Availability([(50, math.inf)])` joins at 50 s. `Availability([(0, 40)], period=60)` is away for the last 20 s
    of every minute. Windows that touch or overlap are one window, across the period's end too.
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
        for repeat in count() if edges else ():
            yield from (repeat * self.period + edge for edge in edges)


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
