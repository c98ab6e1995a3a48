"""What reaches the user's terminal: output that cannot fail, and errors as one line."""

import errno
import os
import re
import sysconfig
import traceback
from pathlib import Path
from typing import Any, TextIO

from fedext.core.errors import FedextError, cause_in

_FRAME = re.compile(r'^ +File "(.+\.py)", line (\d+)', re.MULTILINE)
_NOT_THE_USERS = (Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")))


class Unfailing:
    """Wraps a stream, so that neither a reader who has left nor a character that it lacks can end a run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError:  # what is still buffered, and all that follows, goes nowhere
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


def error_line(error: Exception) -> str | None:
    """Return None for an error that is neither expected nor in the user's own code: a bug needs its traceback."""
    where = users_line("".join(traceback.format_exception(error)))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"Cannot write {error.filename or 'a file'}: {error.strerror}. Make room, and go on with --resume."
    if isinstance(error, FedextError | OSError):
        return cause_in(error, longest=4000) + where
    advice = "For the whole traceback, set FEDEXT_TRACEBACK=1."
    return f"{type(error).__name__}: {cause_in(error)}{where}. {advice}" if where else None


def users_line(traceback: str) -> str:
    """Return the innermost such line of a traceback as " (file, line N)", or "" if it has none."""
    for file, line in reversed(_FRAME.findall(traceback)):
        if "site-packages" not in file and not any(map(Path(file).is_relative_to, _NOT_THE_USERS)):
            return f" ({file}, line {line})"
    return ""
