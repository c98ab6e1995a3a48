"""What a run's versions cost, who is in them, and what its algorithm noted."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Spent(NamedTuple):
    seconds: float
    updates: int
    bytes: int


class Score(NamedTuple):
    """A metric's value, with the time, updates and bytes that it took to make that version."""

    seconds: float
    updates: int
    bytes: int
    version: int
    value: float


class Noted(NamedTuple):
    """A number from a note. One about a whole version has no node."""

    time: float
    version: int
    node: int | None
    value: float


@dataclass
class Tally:
    """`updates_of` counts each node's updates in the model, and `versions_with` the versions that hold any of them."""

    updates_of: Counter[int] = field(default_factory=Counter)
    versions_with: Counter[int] = field(default_factory=Counter)
    aggregations: int = 0
    task_notes: dict[str, list[Noted]] = field(default_factory=lambda: defaultdict(list))
    version_notes: dict[str, list[Noted]] = field(default_factory=lambda: defaultdict(list))

    def add_task(self, event: Mapping[str, Any]) -> None:
        if not (note := event.get("note", {})).get("probe"):
            _keep_numbers(self.task_notes, {"steps": event["steps"]} | note, event)

    def add_version(self, event: Mapping[str, Any]) -> None:
        self.aggregations += 1
        self.updates_of.update(event["nodes"])
        self.versions_with.update(set(event["nodes"]))
        note = event.get("note", {})
        size = {} if note.get("group") is None else {"group_size": len(event["nodes"])}
        _keep_numbers(self.version_notes, note | size, event)


def _keep_numbers(notes: dict[str, list[Noted]], note: Mapping[str, Any], event: Mapping[str, Any]) -> None:
    for name, value in note.items():
        number = len(value) if isinstance(value, list) else value
        if type(number) in (int, float):
            notes[name].append(Noted(event["time"], event["version"], event.get("node"), number))
