"""What a ServerApp tells its supervisor: its log, and how it ended."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fedext.core.errors import RunError, SettingError, cause_in
from fedext.deploy.control import Control
from fedext.runs.formats import printable

SETTING_ERROR = "Change a setting: "  # how a ServerApp's error says that trying again is no use
DECORATION = re.compile(r"\x1b\[[\d;]*m")
_APP_RAISED = "ServerApp failed with exception: "


class Crash(Exception):
    """The SuperLink or the ServerApp has died, through no fault of the run."""


class LogStream:
    """Reads a run's log in a thread. The stream ends with the run, which spares asking for that again and again."""

    def __init__(self, control: Control, run_id: int, on_line: Callable[[str], object]) -> None:
        self._control, self._run_id, self.on_line = control, run_id, on_line
        self._read_until, self._rest = 0.0, ""
        self._thread: threading.Thread | None = None

    def has_ended(self, wait_seconds: float) -> bool:
        """A stream that has ended or broken off is taken up again by the next call."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._read, name="fedext-log", daemon=True)
            self._thread.start()
        self._thread.join(wait_seconds)
        if not self._thread.is_alive():
            self._thread = None
        return self._thread is None

    def _read(self) -> None:
        with suppress(Exception):  # the supervisor finds out why, by asking how the run stands
            for text, written_at in self._control.log(self._run_id, self._read_until):
                self._read_until = written_at
                *lines, self._rest = re.split(r"\r\n?|\n", self._rest + text)
                for line in lines:
                    self.on_line(line)


@contextmanager
def relaying(say: Callable[[str], object]) -> Iterator[Callable[[str], None]]:
    """Pass on a ServerApp's log, but for the traceback of a refusal of ours, whose one line the command ends with."""
    failure: list[str] = []

    def relay(line: str) -> None:
        line = printable(re.sub(r"^INFO *: +", "", DECORATION.sub("", line)).expandtabs())
        (failure.append if failure or line.endswith("ServerApp raised an exception") else say)(line)

    try:
        yield relay
    finally:
        if os.getenv("FEDEXT_TRACEBACK") or not any(line.startswith(RunError.__module__) for line in failure):
            for line in failure:
                say(line)


def judge(outcome: str, details: str) -> None:
    details = printable(cause_in(details, longest=4000))  # it may quote a node
    if details.startswith(_APP_RAISED + SETTING_ERROR):
        raise SettingError(details.removeprefix(_APP_RAISED + SETTING_ERROR))
    if details.startswith(_APP_RAISED):
        raise RunError(details.removeprefix(_APP_RAISED))
    if outcome == "stopped":
        raise RunError("The run was stopped from outside. The same command resumes it.")
    if outcome != "completed":
        raise Crash(f"the ServerApp has ended ({details}).")
