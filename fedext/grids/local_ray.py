"""With `workers=n`, fedext starts a Ray on this machine and stops it afterwards, unless one is running already.

That Ray listens on the loopback address, sends no usage statistics, asks no cloud metadata address and writes nothing
into your home folder. To use a cluster, call `ray.init` first, or pass `--ray-address` on the command line.
"""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from fedext.core.errors import SettingError
from fedext.grids.threads import environment

_CONNECT_SECONDS = 10
_OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes Ray use the loopback address
    "FLWR_TELEMETRY_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the next default; without it Ray prints a notice
}
_ON_ANY_CLUSTER = ("RAY_USAGE_STATS_ENABLED", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO")


@contextmanager
def local_ray(cpus: int, address: str | None = None) -> Iterator[None]:
    """Start a Ray, or join the cluster at `address`. One that the caller has started is used, and left running."""
    with environment(_OFFLINE if address is None else {}):
        import ray
    if ray.is_initialized():
        yield
        return
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():  # Ray installs a handler of its own
            cleanup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        cleanup.callback(ray.shutdown)
        if address is None:
            with environment(_OFFLINE), _offline_internals(), _uninterrupted():
                ray.init(address="local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)
        else:
            _refuse_unreachable(address)
            with environment({name: _OFFLINE[name] for name in _ON_ANY_CLUSTER}):
                ray.init(address=address, logging_level=logging.ERROR)
        yield


def cluster_cpus() -> int:
    import ray

    return max(1, int(ray.cluster_resources().get("CPU", 1)))


def _refuse_unreachable(address: str) -> None:
    """Ray itself would try for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError):
        raise SettingError(
            f"No Ray answers at {address}. Give HOST:PORT as 'ray start --head' prints it, on a machine of the cluster."
        ) from None


@contextmanager
def _offline_internals() -> Iterator[None]:
    """Leave out Ray's API server, which asks cloud metadata addresses where it is even with usage statistics off.

    Ray's own switch for that is a file in the user's home. Actors have no need of the server.
    """

    def skip(node: Any, **_: Any) -> None:
        node._webui_url = ""

    with (
        patch("ray._private.node.Node.start_api_server", skip),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # in case Ray was imported earlier
    ):
        yield


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C: `ray.shutdown` does not know the processes of a Ray that has only half started."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed:
        signal.raise_signal(signal.SIGINT)
