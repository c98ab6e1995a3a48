"""Files that are replaced whole, carry a format version, or have one writer at a time."""

import json
import os
import sys
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedext.core.errors import SettingError
from fedext.core.text import decode

_MAX_TOML_BYTES = 2**20
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 10, 0.02  # `is_locked` holds the lock for an instant


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path that then takes the place of `path`, so that a reader never sees half a file.

    With `durable`, nor does one who comes after a power cut.
    """
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        if durable:
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write names no file
        raise
    finally:
        scratch.unlink(missing_ok=True)


def refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise SettingError(f"{out} exists already. Remove it, or choose another --out.")


def remove_scratch(path: Path) -> None:
    """Remove what a killed writer of `path` has left."""
    for scratch in path.parent.glob(f".{path.name}.*.tmp"):
        scratch.unlink()


def write_json(path: Path, value: Any) -> None:
    with replacing(path, durable=True) as scratch:
        scratch.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path, format_version: int) -> dict[str, Any]:
    """Read a file that `write_json` wrote, in a format up to `format_version`."""
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        found = document["format"]
    except (ValueError, KeyError, TypeError):
        raise SettingError(f"{path} is damaged, or is not a file that fedext wrote.") from None
    refuse_newer(path, found, format_version)
    return document


def read_toml(path: Path, format_version: int) -> dict[str, Any]:
    """Read a file that people edit, and return all but its `format`. Without one, it is in the first."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TOML_BYTES + 1)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _MAX_TOML_BYTES:
        raise SettingError(f"{path} is larger than {_MAX_TOML_BYTES // 2**20} MiB, the limit for a TOML file.")
    text = decode(data, path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        is_escape = "hex value" in str(error) or "Unescaped" in str(error)
        hint = " Put a path with backslashes in 'single quotes'." if is_escape else ""
        raise SettingError(f"{path} is not valid TOML: {error}.{hint}") from None
    refuse_newer(path, document.pop("format", 1), format_version)
    return document


def refuse_newer(path: Path, found: object, known: int) -> None:
    if type(found) is not int or found < 1:
        raise SettingError(f"{path} is damaged: its format must be a number such as {known}, not {found!r}.")
    if found > known:
        raise SettingError(f"{path} has format {found}, from a newer fedext: upgrade to read it.")


def lock(file: IO[Any]) -> bool:
    """Hold a file until it is closed or the process ends, and say whether it was free."""
    for _ in range(_LOCK_TRIES):
        if _try_lock(file):
            return True
        time.sleep(_LOCK_PAUSE_SECONDS)
    return False


def is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        return not _try_lock(file)


def _try_lock(file: IO[Any]) -> bool:
    """Where there are no locks, as on Windows and some network drives, every file is free."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
