"""On the server, `evaluate_fn` scores the versions that `evaluate_every`, `evaluate_gap` and `evaluate_last` pick.

In real time it runs in a thread of its own, so that a slow evaluation delays no node. If it falls 1 GiB of models
behind (and at least two), versions are skipped with a warning.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from flwr.app import ArrayRecord, MetricRecord

from fedext.core.errors import RunError
from fedext.core.stored import Resumable
from fedext.runtime.settings import RunSettings
from fedext.wire import records
from fedext.wire.flower import log

_MAX_BACKLOG_BYTES = 2**30


class Evaluator(Resumable):
    """Holds the versions whose evaluations have yet to be collected."""

    _saved = ("_last_version", "_last_time")

    def __init__(self, settings: RunSettings, in_background: bool) -> None:
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "fedext-evaluate") if in_background else None
        self._backlog: deque[tuple[int, ArrayRecord, Future[MetricRecord | None]]] = deque()
        self._max_backlog = max(2, _MAX_BACKLOG_BYTES // settings.initial_arrays.count_bytes())
        self._last_version, self._last_time = -1, -math.inf
        self._warned = False

    def offer(self, version: int, time: float, arrays: ArrayRecord) -> None:
        every = self._settings.evaluate_every
        if not every or version % every or time - self._last_time < self._settings.evaluate_gap:
            return
        if len(self._backlog) < self._max_backlog:
            self._last_time = time
            self._submit(version, arrays)
        elif not self._warned:
            self._warned = True
            log.warning("evaluate_fn cannot keep up, so some versions are skipped. Raise evaluate_every.")

    def offer_last(self, version: int, arrays: ArrayRecord) -> None:
        if (self._settings.evaluate_last or not self._settings.evaluate_every) and version > self._last_version:
            self._submit(version, arrays)

    def collect(self, block: bool = False) -> Iterator[tuple[int, ArrayRecord, MetricRecord]]:
        """Yield finished evaluations in order, raising what `evaluate_fn` raised."""
        while self._backlog and (block or self._backlog[0][-1].done()):
            version, arrays, future = self._backlog.popleft()
            if not isinstance(metrics := future.result(), Mapping | None):
                raise RunError(f"evaluate_fn must return a MetricRecord or None, not {type(metrics).__name__}.")
            if metrics is not None:
                yield version, arrays, records.as_metrics(metrics)

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"backlog": [(version, arrays) for version, arrays, _ in self._backlog]}

    def restore(self, saved: Mapping[str, Any]) -> None:
        for version, arrays in saved["backlog"]:
            self._submit(version, arrays)
        super().restore(saved)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _submit(self, version: int, arrays: ArrayRecord) -> None:
        if (evaluate_fn := self._settings.evaluate_fn) is None:
            return
        self._last_version = version
        own = records.detach_record(arrays)
        if self._thread:
            future = self._thread.submit(evaluate_fn, version, own)
        else:
            future = Future()
            future.set_result(evaluate_fn(version, own))
        self._backlog.append((version, arrays, future))
