"""Forks start in milliseconds, share the process's data, and change no bit of a result.

If one dies, fails, or stalls for 20 seconds, its work is done again in the main process. What it prints, or logs to
Flower, appears when its work is over. None is started under a debugger, once TensorFlow or JAX is imported or CUDA is
in use, or without free memory for two copies of the process.

A tuned study gives whole runs to forks, once its tuning has taken five seconds. Such a run appears when it has
finished, so one that is interrupted begins again on `--resume`. With `--app`, `--tensorboard`, `--on-event` or another
`--device` than `cpu`, runs are made in turn.
"""

import ctypes
import gc
import io
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from fedext.grids.threads import CORES_VARIABLE, free_cores, limited_threads

_STALLED_SECONDS = 20.0  # without any time on a core, as when it waits for a thread that was not copied
_NOT_FORKABLE = ("tensorflow", "jax")
_PR_SET_PDEATHSIG, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3


class ForkFailed(Exception):
    """The message says how."""


def forks_that_fit() -> int:
    """Return 0 unless at least two are safe, each with a core and as much memory as this process has of its own."""
    torch = sys.modules.get("torch")
    has_threads = any(map(sys.modules.__contains__, _NOT_FORKABLE)) or (torch and torch.cuda.is_initialized())
    if sys.platform != "linux" or sys.gettrace() or has_threads:  # a debugger would not follow
        return 0
    free = _kilobytes("/proc/meminfo", "MemAvailable")
    with suppress(OSError, ValueError):  # outside a container, or in one without a limit
        limit, used = (int(Path(f"/sys/fs/cgroup/memory.{name}").read_text()) for name in ("max", "current"))
        free = min(free, (limit - used) // 1024)
    count = min(free_cores(), free // _kilobytes("/proc/self/status", "VmHWM", "VmRSS"))
    return count if count > 1 else 0


def _kilobytes(path: str, *names: str) -> int:
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return max(int(fields[name].split()[0]) for name in names if name in fields)


@dataclass
class _Call:
    ticket: Any
    ticks: int = -1


class Forks:
    """Each serves one call at a time. What it prints or logs to Flower appears here, once the call is over."""

    def __init__(self, serve: Callable[..., Any], count: int) -> None:
        self._pids: dict[Connection, int] = {}
        self._calls: dict[Connection, _Call] = {}
        self._looked_at = time.monotonic()
        try:
            for _ in range(count):
                self._fork(serve)
        except OSError as error:
            self.close()
            raise ForkFailed(f"it could not start ({error})") from None

    @property
    def idle(self) -> int:
        return len(self._pids) - len(self._calls)

    @property
    def size(self) -> int:
        return len(self._pids)

    def call(self, ticket: Any, *arguments: Any) -> None:
        pipe = next(pipe for pipe in self._pids if pipe not in self._calls)
        try:
            pipe.send(arguments)
        except Exception as error:
            raise ForkFailed(f"it could not be sent its work ({error})") from None
        self._calls[pipe] = _Call(ticket)

    def finished(self, block: bool) -> list[tuple[Any, Any]]:
        """Return the ticket and the result of each call that is over."""
        while not (ready := wait(list(self._calls), _STALLED_SECONDS if block else 0)) and block:
            self._refuse_stalled()
        self._refuse_stalled()
        return [self._receive(pipe) for pipe in list(self._calls) if pipe in ready]

    def close(self) -> None:
        while self._pids:
            pipe, pid = self._pids.popitem()
            with suppress(ProcessLookupError, ChildProcessError):  # a program may have its children reaped for it
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            pipe.close()

    def _fork(self, serve: Callable[..., Any]) -> None:
        (near, far), parent = Pipe(), os.getpid()
        with far, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # a deadlock counts as a stall
            if not (pid := os.fork()):
                _live(serve, far, parent)
        self._pids[near] = pid

    def _receive(self, pipe: Connection) -> tuple[Any, Any]:
        try:
            result, printed, complained, records = pipe.recv()
        except Exception:
            raise ForkFailed("it died") from None
        if isinstance(result, ForkFailed):
            raise result
        print(printed, end="")
        print(complained, end="", file=sys.stderr)
        for record in records:
            logging.getLogger(record.name).handle(record)
        return self._calls.pop(pipe).ticket, result

    def _refuse_stalled(self) -> None:
        if time.monotonic() - self._looked_at < _STALLED_SECONDS:
            return
        self._looked_at = time.monotonic()
        for pipe, call in self._calls.items():
            with suppress(OSError):  # its death is noticed at its pipe
                fields = Path(f"/proc/{self._pids[pipe]}/stat").read_text().rpartition(")")[2].split()
                before, call.ticks = call.ticks, sum(map(int, fields[11:15]))
                if call.ticks == before and not pipe.poll():
                    raise ForkFailed("it stalled")


def _live(serve: Callable[..., Any], pipe: Connection, parent: int) -> NoReturn:
    try:
        _settle_in()
        logged: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logger = logging.getLogger("flwr")
        logger.handlers, logger.propagate = [QueueHandler(logged)], False
        with limited_threads(1):
            while os.getppid() == parent:
                arguments = pipe.recv()
                with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as complained:
                    try:
                        result = serve(*arguments)
                    except Exception as error:
                        result = error if isinstance(error, ForkFailed) else ForkFailed(f"it raised {error!r}")
                records = [logged.get() for _ in range(logged.qsize())]
                pipe.send((result, printed.getvalue(), complained.getvalue(), records))
    finally:
        os._exit(0)  # the buffers, temporary files and exit handlers are the parent's


def _settle_in() -> None:
    import fcntl  # Windows has none

    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends this one
    os.environ[CORES_VARIABLE] = "1"
    gc.freeze()  # or a collection would write to every object, and so copy it
    if hasattr(libc, "mallopt"):  # or each step would give its activations back to the system, and fault them in again
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    for path in list(Path("/proc/self/fd").iterdir()):  # a file that is being read needs a position of its own
        with suppress(OSError):
            if path.is_file() and fcntl.fcntl(number := int(path.name), fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                with path.open("rb") as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number)
    if torch := sys.modules.get("torch"):  # beside a GPU, autograd refuses a copy of a process that has used it
        with torch.enable_grad():
            torch.ones((), requires_grad=True).backward()
