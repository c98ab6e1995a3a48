"""The run folder, and its event log. docs/run-folder.md describes the format."""

import dataclasses
import json
import math
import os
import platform
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fedext.core.errors import RunError, SettingError
from fedext.store.files import lock, remove_scratch, replacing, write_json

FORMAT_VERSION = 1
RUN_FILE, EVENTS_FILE, MODEL_FILE, CHECKPOINT_FILE = "run.json", "events.jsonl", "model.npz", "checkpoint.zip"
UNDONE_FILE = "undone.jsonl"
_OWN_FILES = (RUN_FILE, EVENTS_FILE, MODEL_FILE, CHECKPOINT_FILE)
_BLOCK_BYTES = 2**20


class RunFolder:
    """Writes one run, as its only writer. `mark` is the log's length and CRC-32, by which a checkpoint knows it.

    A new run overwrites nothing. One that is resumed takes the log back to its checkpoint's mark.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], resume: bool, mark: tuple[int, int]) -> None:
        self._path, self.mark = path, mark
        if not resume:
            refuse_taken(path)
        elif not mark[0]:
            self._refuse_without_checkpoint()
        elif not (path / EVENTS_FILE).exists():
            raise SettingError(f"{path} has a checkpoint, but lacks {EVENTS_FILE}. Put that back.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._events = (path / EVENTS_FILE).open("a+b" if resume else "xb", buffering=0)
        except OSError as error:
            raise SettingError(f"Cannot write a run to {path}: {error.strerror}. Choose another folder.") from None
        try:
            if not lock(self._events):
                raise RunError(f"The run in {path} is still going. Stop it before you resume it.")
            with writing_to(path):
                if resume:
                    self._rewind(keep_undone=settings["clock"] == "real")
                header = {"format": FORMAT_VERSION, "settings": plain(settings), "versions": _library_versions()}
                write_json(path / RUN_FILE, header)
        except BaseException:
            self.close()
            raise

    def append(self, event: Mapping[str, Any]) -> None:
        line = rest = json.dumps(event, allow_nan=False).encode() + b"\n"
        try:
            while rest:
                rest = rest[self._events.write(rest) :]
        except OSError as error:
            with suppress(OSError):  # half a line would spoil the next one
                self._events.truncate(self._events.seek(self.mark[0]))
            raise _write_error(self._path, error) from error
        self.mark = (self.mark[0] + len(line), zlib.crc32(line, self.mark[1]))

    def sync(self) -> None:
        os.fsync(self._events.fileno())

    def write_model(self, model: ArrayRecord) -> None:
        with (
            writing_to(self._path),
            replacing(self._path / MODEL_FILE, durable=True) as scratch,
            zipfile.ZipFile(scratch, "w") as archive,
        ):
            # An Array's bytes are a .npy file already. ZipInfo's fixed date keeps equal models equal.
            for name, array in model.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), array.data)

    def close(self) -> None:
        self._events.close()

    def _refuse_without_checkpoint(self) -> None:
        """A run that ended before its first version, as for want of nodes, has nothing to lose."""
        if (self._path / EVENTS_FILE).exists():
            has_trained = any(event["kind"] == "aggregate" for event in read_events(self._path))
        else:
            has_trained = (self._path / MODEL_FILE).exists()
        if has_trained:
            raise SettingError(f"{self._path} holds a run, but no {CHECKPOINT_FILE} to resume. Choose another folder.")

    def _rewind(self, keep_undone: bool) -> None:
        length, crc = self._events.seek(0), 0
        while block := self._events.read(min(_BLOCK_BYTES, self.mark[0] - length)):
            length, crc = length + len(block), zlib.crc32(block, crc)
        if (length, crc) != self.mark:
            raise SettingError(
                f"{self._path / EVENTS_FILE} is not the log that the checkpoint was made with: it was cut short or "
                "changed. Put back a copy of both, or start a new run in another folder."
            )
        if keep_undone and (undone := self._events.read().rstrip()):  # a simulation does the same again
            with (self._path / UNDONE_FILE).open("ab") as file:
                file.write(undone + b"\n")
        self._events.truncate(length)
        for name in _OWN_FILES:
            remove_scratch(self._path / name)


def refuse_taken(path: Path) -> None:
    if any(os.path.lexists(path / name) for name in _OWN_FILES):
        raise SettingError(f"{path} already holds a run. Resume it, choose another folder, or remove that one.")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _write_error(folder, error) from error


def _write_error(folder: Path, error: OSError) -> RunError:
    then = ", and resume the run: its last checkpoint is intact" if (folder / CHECKPOINT_FILE).exists() else ""
    return RunError(f"Cannot write to {folder}: {error.strerror}. Make room or mend the disk{then}.")


def read_events(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield a run's events. A last line that was cut short, as by a kill, is left out."""
    with (folder / EVENTS_FILE).open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                event = json.loads(line)
                event["kind"], event["time"]
            except (ValueError, KeyError, TypeError):
                if not line.endswith(b"\n"):
                    return
                raise SettingError(f"{folder / EVENTS_FILE}, line {number}, is damaged.") from None
            yield event


def plain(value: Any) -> Any:
    """Reduce a value to strict JSON. Functions and other objects are recorded by name."""
    if type(value) is int or type(value) is str:  # most are
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__} | plain(fields)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("fedext", "flwr", "numpy", "torch", "ray"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
