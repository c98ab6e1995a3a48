"""`label.json` tells a report what a run was for. The commands and `fedext.compare` write it, but `simulate` does not.

| Key | Holds |
|---|---|
| `format` | The version of this file's format, which is 1 |
| `strategy` | The strategy's name in the experiment |
| `metric`, `better` | The metric that ranks, and "lower" or "higher" if `--better` was given |
| `target` | Null, or the `metric` with the level that it must reach, as `at_least` or `at_most` |
| `also`, `other_levels` | The further metrics and the further targets to report |
| `task` | What runs must share to be compared: the data, split, model, fleet and number of clients |
| `chosen`, `tried` | The values that won the tuning, and how many settings it tried |
| `condition`, `place` | The options that tell its condition from a study's others, and its position among them |
| `is_reference` | Whether it is a reference row, which is shown but not ranked |
| `digest`, `code` | A digest of its settings, and checksums of your modules, by which `--resume` knows a run |
| `sites` | The names of the clients, where a table gave them |
| `recipe` | All that it takes to use the weights without the data |

`better`, `also`, `other_levels`, `condition`, `place`, `is_reference` and `recipe` are left out where they are empty.
"""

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
    """The fields are the keys of label.json. `code` is the part of `digest` that stands for the user's own modules."""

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
