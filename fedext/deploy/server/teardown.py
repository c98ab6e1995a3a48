"""Ends a SuperLink quickly, with all that it has started.

Asked to stop, it would wait for the gateway's idle connections. It need not be asked: its database survives a kill.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from fedext.deploy.processes import Child

_APP_SECONDS, _GLANCE_SECONDS = 5.0, 0.05


@contextmanager
def tearing_down(superlink: Child) -> Iterator[None]:
    """The ServerApp first gets time for its exit handlers. It is in a session of its own, under Flower's SuperExec."""
    is_finished = False
    try:
        yield
        is_finished = True
    finally:
        runners = _children(superlink.pid)
        apps = [app for runner in runners for app in _children(runner.pid)]
        try:
            for app in () if is_finished else apps:
                with suppress(psutil.Error):
                    app.terminate()
            give_up = time.monotonic() + _APP_SECONDS
            while any(map(_is_alive, apps)) and time.monotonic() < give_up:
                time.sleep(_GLANCE_SECONDS)
        finally:
            superlink.kill()
            for process in (*runners, *apps):
                with suppress(psutil.Error):
                    process.kill()


def _children(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return list(psutil.Process(pid).children())
    return []


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
