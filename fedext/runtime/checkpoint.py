"""checkpoint.zip: when it is written, and whether a run may go on from it."""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from fedext.core.buffer import Buffer
from fedext.core.errors import SettingError
from fedext.core.events import Update
from fedext.core.machine import Machine
from fedext.core.optimizers import Moments
from fedext.runtime.recorder import Recorder
from fedext.runtime.settings import RunSettings
from fedext.store.archive import reading_archive, write_archive
from fedext.store.codec import Encoder, NotPlain, classes_within
from fedext.store.folder import CHECKPOINT_FILE, plain, writing_to
from fedext.store.resumable import Resumable
from fedext.wire.flower import log

FORMAT_VERSION = 1
_FREE_TO_CHANGE = ("num_rounds", "max_seconds", "target", "evaluate_every", "evaluate_gap", "evaluate_last")
_RUNNING_PER_SAVING = 30  # so that checkpoints take about 3% of the time
_SIMULATION_GAP_SECONDS = 10.0
_START_AFRESH = "Put back a copy of it, or start a new run in another folder."


class Checkpoints:
    """Saves and restores a run's `parts`, which hold instances of `classes`, and its strategy's state."""

    def __init__(
        self,
        parts: Resumable,
        classes: Iterable[type],
        machine: Machine[Any],
        recorder: Recorder,
        settings: RunSettings,
    ) -> None:
        self._parts, self._machine, self._recorder, self._settings = parts, machine, recorder, settings
        self._path = None if settings.out is None else Path(settings.out) / CHECKPOINT_FILE
        if self._path:
            self._classes, self._state_classes = classes_within(classes), classes_within(_types_used_by(machine))
            model = {name: [str(array.dtype), *array.shape] for name, array in settings.initial_arrays.items()}
            self._described = plain({**recorder.description, "model": model})
        self._due = 0.0
        self._saved_at: tuple[int, int] | None = None

    def load(self) -> bool:
        """Restore the run if it is to be resumed and has a checkpoint, and say so. No file is changed."""
        if not (self._settings.resume and self._path and self._path.exists()):
            return False
        with reading_archive(self._path, FORMAT_VERSION, _START_AFRESH) as archive:
            self._refuse_other_settings(archive.document["settings"])
            self._refuse_earlier_end(archive.document)
            self._machine.state = archive.decode("strategy", self._state_classes)
            parts = archive.decode("run", self._classes)
        self._parts.restore(parts)  # this calls the Grid, whose errors are not the file's
        return True

    def save_if_due(self) -> None:
        if self._path and time.monotonic() >= self._due and self._recorder.log_mark != self._saved_at:
            self.save()

    def save(self) -> None:
        if self._path is None:
            return
        started, encoder = time.monotonic(), Encoder()
        try:
            state = encoder.encode(self._machine.state, self._state_classes)
        except NotPlain as error:
            self._give_up(error)
            return
        document = {"format": FORMAT_VERSION, "settings": self._described}
        document |= {"version": self._recorder.version, "time": self._recorder.now}
        document |= {"strategy": state, "run": encoder.encode(self._parts.snapshot(), self._classes)}
        with writing_to(self._path.parent):
            self._recorder.sync()
            write_archive(self._path, document, encoder)
        ended, gap = time.monotonic(), self._settings.checkpoint_seconds
        if gap is None:
            least = 0.0 if self._described["clock"] == "real" else _SIMULATION_GAP_SECONDS
            gap = max(least, _RUNNING_PER_SAVING * (ended - started))
        self._due, self._saved_at = ended + gap, self._recorder.log_mark

    def _give_up(self, error: NotPlain) -> None:
        problem = (
            f"The strategy's state holds a {error}, which a checkpoint cannot. Keep to numbers, text, NumPy arrays, "
            "built-in collections, and dataclasses that the state's annotations name."
        )
        if self._settings.resume:
            raise SettingError(problem)
        log.warning("%s No more checkpoints are written.", problem)
        self._path = None

    def _refuse_other_settings(self, saved: Mapping[str, Any]) -> None:
        # On real nodes no result hangs on the timeout, and it may prove too short.
        free = (*_FREE_TO_CHANGE, *(["timeout"] if saved["clock"] == "real" else []))
        fixed = ({key: value for key, value in side.items() if key not in free} for side in (saved, self._described))
        for name, before, now in _differences("", *fixed):
            raise SettingError(
                f"{self._path} is from a run with other settings: {name} was {before!r}, and is now {now!r}. Set it "
                "back, or start a new run in another folder."
            )

    def _refuse_earlier_end(self, document: Mapping[str, Any]) -> None:
        for name, reached in (("num_rounds", document["version"]), ("max_seconds", document["time"])):
            limit = getattr(self._settings, name)
            if limit is not None and limit < reached and limit != document["settings"][name]:
                raise SettingError(f"{name} is {limit:g}, but {self._path} is at {reached:g} already. Raise it.")


def _differences(name: str, before: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for key in {**before, **now}:
            yield from _differences(f"{name}.{key}".lstrip("."), before.get(key), now.get(key))
    elif before != now:
        yield name, before, now


def _types_used_by(machine: Machine[Any]) -> Iterator[Any]:
    """Yield a strategy's declared state, then the classes that its `initial_state` can see, then our own parts."""
    for kind in type(machine).__mro__:
        for base in vars(kind).get("__orig_bases__", ()):
            yield from get_args(base)
    visible = getattr(machine.initial_state, "__globals__", {})
    yield from (value for value in visible.values() if isinstance(value, type))
    yield from (Buffer, Moments, Update)
