"""Flower's log gets a line for each version, with the mean of its training metrics, and one for each evaluation.

Versions may come by the thousand. So the lines of training and of evaluation on the nodes are thinned to one a second
(in a simulation, one in 10 s), and one for each tenth of the run.
"""

import math
import time
from collections.abc import Mapping
from typing import Any

from fedext.runtime.settings import RunSettings
from fedext.wire.flower import log

_LINES_PER_RUN = 10
_REAL_GAP_SECONDS, _SIMULATION_GAP_SECONDS = 1.0, 10.0


class Commentary:
    """Holds back the latest line of each kind until it is due."""

    def __init__(self, settings: RunSettings, is_real: bool) -> None:
        self._settings = settings
        self._gap = _REAL_GAP_SECONDS if is_real else _SIMULATION_GAP_SECONDS
        self._last: dict[str, tuple[int, float]] = {}  # by kind: the tenth of the run, and the host's time
        self._held: dict[str, tuple[Any, ...]] = {}

    def trained(self, version: int, seconds: float, updates: int, metrics: Mapping[str, Any] | None) -> None:
        self._offer("Version %d%s, at %.6g s, from %s%s", version, seconds, _count(updates, "update"), metrics)

    def evaluated(self, version: int, seconds: float, nodes: int, metrics: Mapping[str, Any] | None) -> None:
        self._offer("Version %d%s, at %.6g s, evaluated on %s%s", version, seconds, _count(nodes, "node"), metrics)

    def flush(self) -> None:
        """Say what was held back, so that the log ends with the latest of each kind."""
        for kind in list(self._held):
            self._say(kind)

    def ended(self, reason: str, version: int, seconds: float, updates: int) -> None:
        log.info(
            "Finished at version %d, after %.6g s and %s (%s).", version, seconds, _count(updates, "update"), reason
        )

    def _offer(self, kind: str, version: int, seconds: float, *rest: Any) -> None:
        self._held[kind] = (version, seconds, *rest)
        tenth, now = int(self._settings.share_done(version, seconds) * _LINES_PER_RUN), time.monotonic()
        last_tenth, last_time = self._last.get(kind, (-1, -math.inf))
        if tenth > last_tenth or now - last_time >= self._gap:
            self._last[kind] = (tenth, now)
            self._say(kind)

    def _say(self, kind: str) -> None:
        version, seconds, count, metrics = self._held.pop(kind)
        of = f" of {self._settings.num_rounds}" if self._settings.num_rounds else ""
        log.info(kind, version, of, seconds, count, f": {metrics}" if metrics else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
