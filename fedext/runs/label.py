"""label.json, which the command line adds to a run folder: the run's name, target, task and recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedext.core.stored import plain
from fedext.core.target import Target
from fedext.runtime.settings import EventCallback
from fedext.store.files import read_json, write_json
from fedext.store.folder import RUN_FILE

FORMAT_VERSION = 1
LABEL_FILE, ENCODING_FILE = "label.json", "encoding.json"
NAMED = "condition"  # the key of a condition that has a name of its own
_LATER = ("better", "recipe", "also", "other_levels", "condition", "place", "is_reference")  # left out where empty


@dataclass(frozen=True)
class Label:
    """Without a target, runs are ranked by their final `metric`, and `better` may say "lower" or "higher" of it.

    `chosen` holds the values that won a sweep of `tried` settings, and `digest` tells a study which runs it has done.
    `code` is the part of that which stands for the user's own modules. `sites` names the nodes of a simulation.
    `recipe` says how to build the model and its inputs again, without the data. `also` names further metrics to
    report, and `other_levels` are further targets. `condition` holds the options that tell its comparison from the
    others of a study, and `place` is its position among those. A run that `is_reference` is shown, but not ranked.
    """

    strategy: str
    target: Target | None
    task: Mapping[str, Any]
    metric: str | None = None
    chosen: Mapping[str, Any] = field(default_factory=dict)
    tried: int = 1
    digest: str | None = None
    code: Sequence[int] = ()
    sites: Sequence[str] = ()
    better: str | None = None
    recipe: Mapping[str, Any] = field(default_factory=dict)
    also: Sequence[str] = ()
    other_levels: Sequence[float] = ()
    condition: Mapping[str, Any] = field(default_factory=dict)
    place: int = 0
    is_reference: bool = False


def write(folder: Path, label: Label) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    fields = {name: plain(value) for name, value in vars(label).items() if value or name not in _LATER}
    write_json(folder / LABEL_FILE, {"format": FORMAT_VERSION} | fields)


def write_encoding(folder: Path, encoding: Mapping[str, Any]) -> None:
    """Keep how the user's data became inputs and classes, without which a model cannot be used on new data."""
    if encoding and not (folder / RUN_FILE).exists():  # a refused resume changes nothing
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / ENCODING_FILE, {"format": FORMAT_VERSION, **encoding})


def writing(folder: Path, label: Label, on_event: EventCallback | None = None) -> EventCallback:
    """Return a run's `on_event` that writes the label first. A run that is refused then leaves its folder alone."""
    is_written = False

    def write_once(event: Mapping[str, Any]) -> None:
        nonlocal is_written
        if not is_written:
            is_written = True
            write(folder, label)
        if on_event:
            on_event(event)

    return write_once


def read(folder: Path, settings: Mapping[str, Any]) -> Label:
    """A run that was started from Python has no label, so its settings stand in."""
    if (folder / LABEL_FILE).exists():
        return read_file(folder)
    fleet = settings.get("fleet")
    task = {"fleet": fleet["name"], "clients": fleet["devices"]} if fleet else {}
    return Label(settings["strategy"], _target(settings["target"]), task)


def read_file(folder: Path) -> Label:
    stored = read_json(folder / LABEL_FILE, FORMAT_VERSION)
    known = {name: value for name, value in stored.items() if name in Label.__dataclass_fields__}
    known["target"] = _target(stored["target"])
    return Label(**known)


def _target(stored: Mapping[str, Any] | None) -> Target | None:
    return Target(stored["metric"], at_least=stored["at_least"], at_most=stored["at_most"]) if stored else None
