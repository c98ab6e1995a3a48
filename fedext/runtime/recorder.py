"""Each event is one line of JSON in `events.jsonl`, and the same dictionary goes to `on_event`.

It has a `kind`, a `time` in seconds since the start, and the fields listed below. A number that is not finite is
written as null. In `simulate`, a `node` is the partition id and the log holds nothing of the host's clock, so equal
runs have equal logs.

A `note` is an algorithm's own state. A `detail` is an error's whole text as one line, cut to about 600 characters.
`bytes` is what travelled, [as the virtual clock counts it](docs/reference/simulation.md).
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedext.core.machine import Machine
from fedext.core.stored import at_former_values, former_values, plain
from fedext.runtime.clock import ClockedGrid
from fedext.runtime.settings import RunSettings
from fedext.store.folder import CHECKPOINT_FILE, RunFolder, has_former_defaults
from fedext.wire.flower import log


class Recorder:
    def __init__(self, strategy: object, grid: ClockedGrid, settings: RunSettings) -> None:
        self._on_event = settings.on_event
        self.folder: RunFolder | None = None
        if settings.out is not None:
            if settings.resume and isinstance(strategy, Machine):
                _keep_defaults(strategy, Path(settings.out))
            # By Flower's habit, a strategy's public attributes are its arguments.
            arguments = {name: value for name, value in vars(strategy).items() if name[0] != "_" and name != "state"}
            recorded, former = settings.marked("recorded"), dict.fromkeys(arguments) | former_values(type(strategy))
            unsaid = {
                *at_former_values(arguments, former, "strategy_arguments."),
                *at_former_values(recorded, former_values(RunSettings)),
            }
            described = {"strategy": type(strategy).__name__, "strategy_arguments": arguments} | grid.describe()
            self.folder = RunFolder(Path(settings.out), described | recorded, unsaid)

    def record(self, kind: str, time: float, fields: Mapping[str, Any]) -> None:
        self._tell(self._write(kind, time, fields))

    @contextmanager
    def recording(self, kind: str, time: float, fields: Mapping[str, Any]) -> Iterator[None]:
        """The log gets the event before the block, and `on_event` after it."""
        event = self._write(kind, time, fields)
        yield
        self._tell(event)

    def _write(self, kind: str, time: float, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        event = {"kind": kind, "time": time} | (plain(fields) if self.folder or self._on_event else {})
        if self.folder:
            self.folder.append(event)
        return event

    def _tell(self, event: Mapping[str, Any]) -> None:
        if self._on_event:
            self._on_event(event)


def _keep_defaults(strategy: Machine[Any], out: Path) -> None:
    if strategy.defaults_edition and (out / CHECKPOINT_FILE).exists() and has_former_defaults(out):
        log.warning("This run keeps the defaults with which it began. A new one would get safer ones.")
        strategy.keep_former_defaults()
