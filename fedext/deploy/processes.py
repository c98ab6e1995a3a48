"""Runs Flower's programs so that they stay offline and never outlive us."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

_STOP_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1


class Child:
    """A program in a process group of its own. `on_line` gets its output, in a thread.

    It inherits the file descriptors in `shares`. When it is told to stop, it has `grace` seconds.
    """

    def __init__(
        self,
        command: Sequence[object],
        environment: Mapping[str, str],
        on_line: Callable[[str], object],
        folder: Path | None = None,
        shares: Sequence[int] = (),
        grace: float = _STOP_SECONDS,
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *map(str, command)],
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            pass_fds=shares,
        )
        self.pid, self._grace = self._process.pid, grace
        self.last_line = ""
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._process.terminate()
            self.wait(self._grace)
        finally:
            self.kill()
            self._process.wait()
            self._reader.join(1)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self, seconds: float | None) -> int | None:
        """Return the exit status, or None if the program is still running after `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
            self._reader.join(1)
        return self._process.returncode

    def _read(self, on_line: Callable[[str], object]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self.last_line = line.strip() or self.last_line
                with suppress(OSError):  # a full disk or a closed terminal must not block the program's writes
                    on_line(line.rstrip("\n"))


def flower_environment(home: Path) -> dict[str, str]:
    return os.environ | {
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PATH": search_path(),
        "PYTHONUNBUFFERED": "1",
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.getenv("no_proxy") or os.getenv("NO_PROXY")])),
    }


def search_path() -> str:
    """Return a PATH that has Flower's programs, also where their virtual environment is not activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


if __name__ == "__main__":
    # `Child` starts each program through here. On Linux it then ends with its parent, even one that is killed.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.execvp(sys.argv[1], sys.argv[1:])
