"""The client's side: following the strategies' instructions, and playing a slow device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedext.clients.latency import LatencyClient, LatencyMod
    from fedext.clients.mods import DurableState, compression_mod, repeatable_mod
    from fedext.clients.operations import count_gflop
    from fedext.clients.torch_client import TorchClient
    from fedext.clients.trainer import load_personal, train
    from fedext.clients.training import Part, Training

__all__ = [
    "DurableState",
    "LatencyClient",
    "LatencyMod",
    "Part",
    "TorchClient",
    "Training",
    "compression_mod",
    "count_gflop",
    "load_personal",
    "repeatable_mod",
    "train",
]

# Loaded on first use, so that only those who use PyTorch need it.
_MODULES = {
    "DurableState": "mods",
    "Part": "training",
    "Training": "training",
    "LatencyClient": "latency",
    "LatencyMod": "latency",
    "TorchClient": "torch_client",
    "compression_mod": "mods",
    "count_gflop": "operations",
    "load_personal": "trainer",
    "repeatable_mod": "mods",
    "train": "trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedext.clients' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
