"""Calls a real Grid without being held up by it.

A call can block for minutes: a pull while a node's upload stalls, and every call while the SuperLink is away. So
each runs in a thread, and one that is slow is left to finish by itself.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from fedext.wire import flower

T = TypeVar("T")

_PROMPT_SECONDS = 0.25
_RETRY_SECONDS = 1.0


class Courier(Generic[T]):
    """Makes one call again and again, never twice at once."""

    def __init__(self, call: Callable[[], T | None]) -> None:
        self.outage: BaseException | None = None
        self._call = call
        self._pending: Future[T | None] | None = None
        self._asked_at = self._not_before = 0.0

    @property
    def is_away(self) -> bool:
        return self._pending is not None

    @property
    def seconds_away(self) -> float:
        return time.monotonic() - self._asked_at if self.is_away else 0.0

    def ask(self) -> T | None:
        """Return the call's answer, or None if it has none yet or the connection failed. Raise its other errors."""
        if self._pending is None:
            if time.monotonic() < self._not_before:
                return None
            self._pending, self._asked_at = Future(), time.monotonic()
            # A daemon, unlike an executor's threads: a call that never ends must not keep the process alive.
            threading.Thread(target=self._work, args=(self._pending,), name="fedext-grid", daemon=True).start()
            wait([self._pending], _PROMPT_SECONDS)
        if not self._pending.done():
            return None
        answered, self._pending = self._pending, None
        error = answered.exception()
        self.outage = error if error is not None and flower.is_outage(error) else None
        if self.outage is None:
            return answered.result()
        self._not_before = time.monotonic() + _RETRY_SECONDS
        return None

    def _work(self, answer: Future[T | None]) -> None:
        try:
            answer.set_result(self._call())
        except BaseException as error:
            answer.set_exception(error)
