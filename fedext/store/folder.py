"""A run writes these files into its folder. None is a pickle.

- `run.json` says how the run was set up. It has the `format`, which is 1, the `settings` (in a simulation with a
  `digest` of the fleet), the library `versions`, and the devices' `watts` if they have any. Under `unsaid` it lists the
  settings that are at their defaults, which an older run need not mention to be resumed.
- `events.jsonl` is the [event log](docs/reference/run-folder.md#events), written as things happen.
- `model.npz` is the latest model, for `numpy.load`. It is written with each checkpoint and when the run ends, by an
  error or Ctrl-C too.
- `checkpoint.zip` is the [checkpoint](docs/reference/checkpoints.md). Flower's own strategies write none.
- `undone.jsonl` holds the events that a resume on real nodes took back.

A folder that has any of the first four is refused, unless the run is to resume. The commands add more:

- `label.json`, from the command line and `compare`,
  [tells reports what the run is](docs/reference/run-folder.md#the-label).
- `adapter/` or `model/` holds a pretrained model once its run has ended, as PEFT saves it or, without LoRA, as
  transformers does.
- `node-state/`, from `fedext deploy local`, holds the nodes' `context.state`, if they have any.
- `completed`, from `fedext deploy`, is a digest of the experiment, or of the app's config and code, that has run to its
  end.
"""

import json
import os
import platform
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord

from fedext.core.errors import RunError, SettingError
from fedext.core.stored import EDITION_KEY, plain
from fedext.store.files import lock, read_json, remove_scratch, replacing, write_json

FORMAT_VERSION = 1
RUN_FILE, EVENTS_FILE, MODEL_FILE, CHECKPOINT_FILE = "run.json", "events.jsonl", "model.npz", "checkpoint.zip"
UNDONE_FILE = "undone.jsonl"
OWN_FILES = (RUN_FILE, EVENTS_FILE, MODEL_FILE, CHECKPOINT_FILE)
_BLOCK_BYTES = 2**20


class RunFolder:
    """Writes one run, as its only writer. `mark` is the log's length and CRC-32, by which a checkpoint knows it.

    `unsaid` holds the paths of the settings that an older run need not mention to be of the same kind.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], unsaid: Collection[str] = ()) -> None:
        self.path, self.settings, self.unsaid, self.mark = path, plain(settings), unsaid, (0, 0)
        # They change no result, so they are no setting that a resume must keep.
        self._watts = {"watts": self.settings.pop("watts")} if "watts" in self.settings else {}

    def open(self, resume: bool) -> None:
        """A new run overwrites nothing. One that is resumed takes the log back to its checkpoint's `mark`."""
        path = self.path
        if not resume:
            refuse_taken(path)
        elif not self.mark[0]:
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
                    self._rewind(keep_undone=self.settings["clock"] == "real")
                header = {"format": FORMAT_VERSION, "settings": self.settings, "versions": _library_versions()}
                write_json(path / RUN_FILE, header | {"unsaid": sorted(self.unsaid)} | self._watts)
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
            raise _write_error(self.path, error) from error
        self.mark = (self.mark[0] + len(line), zlib.crc32(line, self.mark[1]))

    def sync(self) -> None:
        os.fsync(self._events.fileno())

    def write_model(self, model: ArrayRecord) -> None:
        with (
            writing_to(self.path),
            replacing(self.path / MODEL_FILE, durable=True) as scratch,
            zipfile.ZipFile(scratch, "w") as archive,
        ):
            # An Array's bytes are a .npy file already. ZipInfo's fixed date keeps equal models equal.
            for name, array in model.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), array.data)

    def close(self) -> None:
        self._events.close()

    def _refuse_without_checkpoint(self) -> None:
        """A run that ended before its first version, as for want of nodes, has nothing to lose."""
        log = self.path / EVENTS_FILE
        if (self.path / RUN_FILE).exists():
            read_json(self.path / RUN_FILE, FORMAT_VERSION)
            has_trained = not log.exists() or any(event["kind"] == "aggregate" for event in read_events(self.path))
        else:  # run.json is written before any of these
            has_trained = (self.path / MODEL_FILE).exists() or (log.exists() and log.stat().st_size > 0)
        if has_trained:
            raise SettingError(f"{self.path} holds a run, but no {CHECKPOINT_FILE} to resume. Choose another folder.")

    def _rewind(self, keep_undone: bool) -> None:
        length, crc = self._events.seek(0), 0
        while block := self._events.read(min(_BLOCK_BYTES, self.mark[0] - length)):
            length, crc = length + len(block), zlib.crc32(block, crc)
        if (length, crc) != self.mark:
            raise SettingError(
                f"{self.path / EVENTS_FILE} is not the log that the checkpoint was made with: it was cut short or "
                "changed. Put back a copy of both, or start a new run in another folder."
            )
        if keep_undone and (undone := self._events.read().rstrip()):  # a simulation does the same again
            with (self.path / UNDONE_FILE).open("ab") as file:
                file.write(undone + b"\n")
        self._events.truncate(length)
        for name in OWN_FILES:
            remove_scratch(self.path / name)


def fleet_digests(runs: Iterable[Path], seed: int) -> set[object]:
    """Return those of the simulations with this seed in these folders."""
    found = (read_json(run / RUN_FILE, FORMAT_VERSION).get("settings", {}) for run in runs if (run / RUN_FILE).exists())
    return {settings["fleet"].get("digest") for settings in found if settings.get("seed") == seed}


def has_former_defaults(run: Path) -> bool:
    """Say whether a folder holds a run that used none of the defaults which have changed since release 0.1.0."""
    if not (run / RUN_FILE).exists():
        return False
    settings = read_json(run / RUN_FILE, FORMAT_VERSION).get("settings", {})
    return EDITION_KEY not in settings.get("strategy_arguments", {})


def refuse_taken(path: Path) -> None:
    if any(os.path.lexists(path / name) for name in OWN_FILES):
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


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("fedext", "flwr", "numpy", "torch", "ray"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
