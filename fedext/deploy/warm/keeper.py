"""Whatever befalls the app's process costs one task at most, and a new process takes its place.

The node itself runs no code of the app, and never imports PyTorch.

- **The process crashes, exits, or is killed for its memory.** The task fails within a second, with the cause.
  `context.state` is as it was before the task.
- **It takes more than `--max-memory MIB`** (in `node.toml`, `max-memory`). The task fails likewise. The limit is on the
  process's own resident memory, and not on the GPU's.
- **It hangs.** The task fails after `--task-timeout SECONDS`, or just before its message expires. Under a fedext
  strategy, the process is also ended at the run's `timeout`, with five minutes more for its first task.
- **The app raises an exception.** The task fails with it, and changes to `context.state` are kept, as on Flower's node.
  The process is replaced, since an error of CUDA's would last.
- **It leaks.** No task fails. The process is replaced between tasks, once it is both twice as large as after its first
  three, and 256 MiB larger.
"""

import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any

import psutil
from flwr.app import Context, Message

from fedext.deploy.processes import Child
from fedext.deploy.warm import pipe
from fedext.wire import fleet_api, flower, legacy
from fedext.wire.flower import log

_WATCH_SECONDS = 0.25
_SETTLING_TASKS = 3  # by then a worker has loaded its data, trained and evaluated
_LEAK_FACTOR, _LEAK_BYTES = 2, 256 * 2**20
_MIB = 2**20


@dataclass(frozen=True)
class Limits:
    task_seconds: float = math.inf
    memory_mib: float = math.inf
    installs_dependencies: bool = False


class _Broken(Exception):
    pass


class Keeper:
    def __init__(self, run: Any, fab: bytes, limits: Limits) -> None:
        self._opening, self._limits = [run.SerializeToString(), fab], limits
        self._held = ExitStack()
        self._tasks = self._settled_size = 0
        self._start()

    @property
    def is_warm(self) -> bool:
        return self._tasks > 0

    def handle(
        self, request: Message, context: Context, until: float, check: Callable[[], None]
    ) -> tuple[Message, Context]:
        """Return the reply and the new context, by `until` at the latest. `check` may raise, to call the task off."""
        if self._process.wait(0) is not None:  # while it was idle, which costs no task
            self._replace("has ended")
        started, answer = time.monotonic(), Future[tuple[Message, Context]]()
        errand = (self._opener, self._pipe, pipe.frames_of(request, context), answer)
        threading.Thread(target=_exchange, args=errand, daemon=True).start()
        try:
            while not wait([answer], _WATCH_SECONDS).done:
                self._examine(started, min(until, started + self._limits.task_seconds))
                check()
            if answer.exception():
                raise _Broken(self._cause_of_death())
        except _Broken as fault:
            self._replace(str(fault))
            return flower.error_reply(request, fleet_api.CRASHED, f"the ClientApp's process {fault}"), context
        self._tasks += 1
        return answer.result()

    def tend(self, reply: Message) -> None:
        """Between tasks, where a new worker costs none."""
        if not self.is_warm:
            return
        has_raised = reply.has_error() and (reply.error.reason or "").startswith("<class ")
        if has_raised and not (flower.lacks_evaluation(reply) or legacy.is_from_numpy_client(reply)):
            self._replace("has raised an exception, after which CUDA or the app's globals may be unsound")
            return
        size = self._size()
        if self._tasks <= _SETTLING_TASKS:
            self._settled_size = max(self._settled_size, size)
        elif size > max(_LEAK_FACTOR * self._settled_size, self._settled_size + _LEAK_BYTES):
            self._replace(f"has grown from {self._settled_size // _MIB:,} to {size // _MIB:,} MiB")

    def close(self) -> None:
        """An idle worker ends by itself when its pipe does, and so runs the app's exit handlers."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.wait(2)
        self._kill()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._pipe = self._socket.makefile("rwb")
        self._held.callback(self._socket.close)
        with theirs:
            module = ("-P", "-m", "fedext.deploy.warm.worker", theirs.fileno(), int(self._limits.installs_dependencies))
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            process = Child([sys.executable, *module], environment, _relay, shares=[theirs.fileno()], grace=0)
        self._process = self._held.enter_context(process)
        # At once, so that a replacement loads the app while the node is idle.
        self._opener = threading.Thread(target=_open, args=(self._pipe, self._opening), daemon=True)
        self._opener.start()

    def _kill(self) -> None:
        with suppress(OSError):  # a process that the app has started may hold the other end
            self._socket.shutdown(socket.SHUT_RDWR)
        self._held.close()

    def _replace(self, reason: str) -> None:
        log.warning("The ClientApp's process %s. Starting another.", reason)
        self._kill()
        self._tasks = self._settled_size = 0
        self._start()

    def _examine(self, started: float, until: float) -> None:
        if self._process.wait(0) is not None:
            raise _Broken(self._cause_of_death())
        if (now := time.monotonic()) >= until:
            raise _Broken(f"was ended, as its task had not finished after {now - started:.0f} s")
        if self._limits.memory_mib < math.inf and (size := self._size() // _MIB) > self._limits.memory_mib:
            raise _Broken(f"was ended, as it took {size:,} MiB of the {self._limits.memory_mib:,g} that are allowed")

    def _cause_of_death(self) -> str:
        if (status := self._process.wait(1)) is None:
            return "has closed its pipe"
        if status == -signal.SIGKILL:
            return "was killed, most likely for lack of memory"
        return f"has ended with status {status}" if status >= 0 else f"has crashed ({signal.strsignal(-status)})"

    def _size(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss
        return 0


def _open(worker: BufferedIOBase, frames: list[bytes]) -> None:
    with suppress(OSError):
        pipe.send(worker, *frames)


def _exchange(opener: threading.Thread, worker: BufferedIOBase, frames: list[bytes], answer: Future[Any]) -> None:
    """In a thread, since a worker that is stuck can block a write as well as a read."""
    try:
        opener.join()
        pipe.send(worker, *frames)
        frames.clear()
        answer.set_result(pipe.receive_task(worker))
    except Exception as error:
        answer.set_exception(error)


def _relay(line: str) -> None:
    print(line, flush=True)
