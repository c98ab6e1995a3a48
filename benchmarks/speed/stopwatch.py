"""How a contender reports."""

import json
import sys
import time


class Stopwatch:
    """It counts updates, or gradient passes. The first `unmeasured` are start-up."""

    def __init__(self, unmeasured: float) -> None:
        self._unmeasured, self.count = unmeasured, 0.0
        self._first: tuple[float, float] | None = None
        self._last = 0.0

    @property
    def seconds(self) -> float:
        return self._last - self._first[0] if self._first else 0.0

    def applied(self, count: float) -> None:
        self.count, self._last = self.count + count, time.time()
        if self._first is None and self.count >= self._unmeasured:
            self._first = (self._last, self.count)

    def report(self, **more: float) -> None:
        assert self._first is not None
        speed = (self.count - self._first[1]) / self.seconds
        line = json.dumps({"speed": speed, "first_round_at": self._first[0], **more})
        print(f"\nRESULT {line}", file=sys.__stdout__, flush=True)
