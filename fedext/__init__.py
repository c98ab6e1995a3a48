"""Flower strategies and a virtual clock for federated learning on slow, unequal and unreliable devices."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedext.comparison import compare
    from fedext.core.errors import FedextError
    from fedext.core.target import Target
    from fedext.fleet import Fleet
    from fedext.grids.virtual import VirtualGrid
    from fedext.migration import migrate
    from fedext.prediction.run import load_run
    from fedext.runtime.result import TimedResult
    from fedext.simulation import simulate
    from fedext.timing import simulate_timing

__all__ = [
    "FedextError",
    "Fleet",
    "Target",
    "TimedResult",
    "VirtualGrid",
    "compare",
    "load_run",
    "migrate",
    "simulate",
    "simulate_timing",
]

# Loaded on first use: a SuperNode pays for every import on every message, and so does `fedext --help`.
_MODULES = {
    "FedextError": "fedext.core.errors",
    "Fleet": "fedext.fleet",
    "Target": "fedext.core.target",
    "TimedResult": "fedext.runtime.result",
    "VirtualGrid": "fedext.grids.virtual",
    "compare": "fedext.comparison",
    "load_run": "fedext.prediction.run",
    "migrate": "fedext.migration",
    "simulate": "fedext.simulation",
    "simulate_timing": "fedext.timing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedext' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
