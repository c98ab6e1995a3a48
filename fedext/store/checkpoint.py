"""A checkpoint is written as the first tasks go out, at the end, when a deployment is stopped, and between events.

Between events they come as often as takes about 3% of the time, but in a simulation at most every 10 s of the host's
time. `checkpoint_seconds` sets the gap instead. Each is synced to the disk before it replaces the last, so neither a
kill nor a full disk can spoil that one.
"""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, get_args

from flwr.app import ArrayRecord

from fedext.core.buffer import Buffer
from fedext.core.errors import SettingError
from fedext.core.events import Update
from fedext.core.machine import Machine
from fedext.core.optimizers import Moments
from fedext.core.stored import EDITION_KEY, Resumable, differences
from fedext.store.codec import Encoder, NotPlain, classes_within, reading_archive, write_archive
from fedext.store.folder import CHECKPOINT_FILE, RunFolder, writing_to
from fedext.wire.flower import log

FORMAT_VERSION = 1

_RUNNING_PER_SAVING = 30  # so that checkpoints take about 3% of the time
_SIMULATION_GAP_SECONDS = 10.0
_START_AFRESH = "Put back a copy of it, or start a new run in another folder."
_RATE = re.compile(
    r"train_config\.(lr|learning[-_]rate|lr-schedule)"
    r"|strategy_arguments\.(server_lr|server_optimizer\.lr|client_lr|personal_lr_scale)"
)
_ON_PURPOSE = (
    "If you mean that, give 'fedext deploy' --change-rates, or set FEDEXT_CHANGE_RATES=1 for a ServerApp. If not, set"
)


class Checkpoints:
    """Saves and restores a run's `parts`, which hold instances of `classes`, and its strategy."""

    def __init__(
        self,
        folder: RunFolder,
        parts: Resumable,
        classes: Iterable[type],
        machine: Machine[Any],
        first_model: ArrayRecord,
        gap: float | None,
    ) -> None:
        self._folder, self._path, self._parts, self._machine = folder, folder.path / CHECKPOINT_FILE, parts, machine
        self._classes = classes_within(classes)
        self._state_classes = self._classes | classes_within(_types_used_by(machine))
        model = {name: [str(array.dtype), *array.shape] for name, array in first_model.items()}
        self._settings = folder.settings | {"model": model}
        self._first_attributes = self._attributes()
        self._lost: set[str] = set()
        self._gap, self._due = gap, 0.0
        self._saved_at: tuple[int, int] | None = None
        self._is_needed = self._has_given_up = False
        self.changed_rates: dict[str, tuple[Any, Any]] = {}

    def load(self, free_to_change: Iterable[str], may_change_rates: bool = False) -> bool:
        """A resume is refused in these cases, and nothing in the folder changes:

        - The strategy, its arguments, the configs, the compression, the model's names, shapes or dtypes, the seed or
          the fleet differ. The error names the first difference. An argument that is newer than the checkpoint must
          have its default.
        - `num_rounds` or `max_seconds` has been lowered to a point that the run has passed.
        - The checkpoint is damaged or from a newer fedext, or the log is not the one that it was made with.
        - Another process is running in the folder.
        - The strategy is one of Flower's own, whose loop holds its state. Use `FedOpt()` for FedAvg. The command line
          keeps such a run if it has finished, and otherwise moves it aside and starts it again.

        The limits, the target and the arguments of `start` that say when to evaluate may change. On real nodes
        `timeout` may too. Functions are compared by name only, and the client's code not at all. Only the command line
        compares data.
        """
        # Restores the run if it has a checkpoint, and says whether it had.
        self._is_needed = True
        if not self._path.exists():
            return False
        with reading_archive(self._path, FORMAT_VERSION, _START_AFRESH) as archive:
            self._refuse_other_settings(archive.document["settings"], set(free_to_change), may_change_rates)
            self._refuse_earlier_end(archive.document)
            self._machine.state = archive.decode("strategy", self._state_classes)
            if "attributes" in archive.document:
                vars(self._machine).update(archive.decode("attributes", self._state_classes))
            parts = archive.decode("run", self._classes)
        self._parts.restore(parts)  # this calls the Grid, whose errors are not the file's
        return True

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due and self._folder.mark != self._saved_at

    def save(self, version: int, seconds: float, model: ArrayRecord) -> None:
        """Of a strategy, `self.state` is saved, and so is each other attribute that has changed during the run.

        Both must be plain data: numbers, text, NumPy arrays, built-in collections, and the dataclasses and enums that
        the state's annotations name. An attribute that is not is left out, with a warning. A state that is not stops
        the checkpoints with a warning, or is an error under `resume=True`.

        Changes inside other objects are not saved, and nor are global random generators or the order of a set. Resume
        with a new strategy object. The result keeps the time and the metrics of each version, so a checkpoint grows by
        those.
        """
        if self._has_given_up:
            return
        started, encoder = time.monotonic(), Encoder()
        try:
            own = {"strategy": self._machine.state, "attributes": self._changed_attributes()}
            document = {key: encoder.encode(value, self._state_classes) for key, value in own.items()}
            document["run"] = encoder.encode(self._parts.snapshot(), self._classes)
        except NotPlain as error:
            self._give_up(error)
            return
        document |= {"format": FORMAT_VERSION, "settings": self._settings, "version": version, "time": seconds}
        with writing_to(self._folder.path):
            self._folder.sync()
            write_archive(self._path, document, encoder)
            self._folder.write_model(model)  # last, so that it never holds what a resume would not count
        ended, least = time.monotonic(), 0.0 if self._settings["clock"] == "real" else _SIMULATION_GAP_SECONDS
        gap = max(least, _RUNNING_PER_SAVING * (ended - started)) if self._gap is None else self._gap
        self._due, self._saved_at = ended + gap, self._folder.mark

    def _attributes(self) -> dict[str, Any]:
        """Return each of the strategy's attributes in a list as it would be stored, or None if it cannot be."""
        encoded: dict[str, Any] = dict.fromkeys(name for name in vars(self._machine) if name not in ("state", "_loop"))
        for name in encoded:
            with suppress(NotPlain, RecursionError):
                encoded[name] = Encoder().encode([getattr(self._machine, name)], self._state_classes)
        return encoded

    def _changed_attributes(self) -> dict[str, Any]:
        """Return what a subclass keeps beside `state`, such as a counter."""
        changed = {name: now for name, now in self._attributes().items() if now != self._first_attributes.get(name, 0)}
        for name in sorted({name for name, now in changed.items() if now is None} - self._lost):
            self._lost.add(name)
            log.warning("The strategy's attribute %s holds no plain data, so a resume will not restore it.", name)
        return {name: getattr(self._machine, name) for name, now in changed.items() if now is not None}

    def _give_up(self, error: NotPlain) -> None:
        problem = (
            f"The strategy's state holds a {error}, which a checkpoint cannot. Keep to numbers, text, NumPy arrays, "
            "built-in collections, and dataclasses that the state's annotations name."
        )
        if self._is_needed:
            raise SettingError(problem)
        log.warning("%s No more checkpoints are written.", problem)
        self._has_given_up = True

    def _refuse_other_settings(self, saved: Mapping[str, Any], free: set[str], may_change_rates: bool) -> None:
        stored, given = ({key: side[key] for key in side if key not in free} for side in (saved, self._settings))
        changes = {name: (before, now) for name, before, now in differences(stored, given, self._folder.unsaid)}
        rates = {name: both for name, both in changes.items() if given["clock"] == "real" and self._is_rate(name, both)}
        if "strategy_arguments.server_lr" in rates:  # to give one is to leave the default that the edition stands for
            changes.pop(f"strategy_arguments.{EDITION_KEY}", None)
        for name in [name for name in changes if name not in rates] or ([] if may_change_rates else rates):
            before, now = changes[name]
            raise SettingError(
                f"{self._path} is from a run with other settings: {name} was {before!r}, and is now {now!r}. "
                f"{_ON_PURPOSE if name in rates else 'Set'} it back, or start a new run in another folder."
            )
        self.changed_rates = rates

    def _is_rate(self, name: str, values: Iterable[Any]) -> bool:
        if name == "strategy_arguments.server_optimizer":  # none is a plain step at a rate of 1
            return all(one is None or (one["type"], one.get("beta")) == ("Momentum", 0) for one in values)
        is_mixing = (self._settings["strategy"], name) == ("FedAsync", "strategy_arguments.alpha")
        return is_mixing or bool(_RATE.fullmatch(name))

    def _refuse_earlier_end(self, document: Mapping[str, Any]) -> None:
        for name, reached in (("num_rounds", document["version"]), ("max_seconds", document["time"])):
            limit = self._settings[name]
            if limit is not None and limit < reached and limit != document["settings"][name]:
                raise SettingError(f"{name} is {limit:g}, but {self._path} is at {reached:g} already. Raise it.")


def _types_used_by(machine: Machine[Any]) -> Iterator[Any]:
    """Yield a strategy's declared state, then the classes that its `initial_state` can see, then our own parts."""
    for kind in type(machine).__mro__:
        for base in vars(kind).get("__orig_bases__", ()):
            yield from get_args(base)
    visible = getattr(machine.initial_state, "__globals__", {})
    yield from (value for value in visible.values() if isinstance(value, type))
    yield from (Buffer, Moments, Update)
