"""Finds the line of the user's own code in which an error arose."""

import re
import sysconfig
from pathlib import Path

_FRAME = re.compile(r'^ +File "(.+\.py)", line (\d+)', re.MULTILINE)
_NOT_THE_USERS = (Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")))


def users_line(traceback: str) -> str:
    """Return the innermost such line of a traceback as " (file, line N)", or "" if it has none."""
    for file, line in reversed(_FRAME.findall(traceback)):
        if "site-packages" not in file and not any(map(Path(file).is_relative_to, _NOT_THE_USERS)):
            return f" ({file}, line {line})"
    return ""
