"""Unfolds the lists of an experiment: its conditions, and each strategy's candidate settings."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

from fedext.core.errors import SettingError
from fedext.experiment.options.file import KIND
from fedext.experiment.options.names import is_same
from fedext.experiment.options.spec import CONDITIONS, OPTIONS, TRAINING, Spec
from fedext.experiment.setup import catalog

MAX_COMBINATIONS = 10_000
_LENGTHS = ("local_steps", "local_epochs")  # two ways to say one thing
_COLLECTION = re.compile(r"\b(?:Sequence|Collection|Iterable|list|tuple)\b")

# A value with its lists settled, after the choices that settled them.
_Alternative: TypeAlias = tuple[dict[str, Any], Any]


@dataclass(frozen=True)
class Candidate:
    """A strategy at one of its `tried` settings. `chosen` names the value that it has from each list."""

    name: str
    kind: str
    parameters: Mapping[str, Any]
    training: Mapping[str, Any]  # fields of Spec
    chosen: Mapping[str, Any]
    tried: int

    def applied_to(self, spec: Spec) -> Spec:
        return dataclasses.replace(spec, lists={}, **self.training)

    def as_table(self) -> dict[str, Any]:
        """Return its table for an experiment file."""
        training = {field: value for field, value in self.training.items() if value is not None}
        return ({} if self.kind == self.name else {KIND: self.kind}) | training | dict(self.parameters)


def conditions(spec: Spec) -> dict[str, Spec]:
    """Return each comparison by the name of its folder. Without a list of conditions, there is one, named ""."""
    axes = {field: values for field, values in spec.lists.items() if field in CONDITIONS}
    rest = {field: values for field, values in spec.lists.items() if field not in CONDITIONS}
    _refuse_too_many(axes.values(), "conditions")
    settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    names = [",".join(f"{field}={Path(str(value)).name}" for field, value in one.items()) for one in settings]
    specs = (dataclasses.replace(spec, lists=rest, **one) for one in settings)
    return dict(zip(folder_names(names), specs, strict=True))


def candidates(spec: Spec, name: str) -> list[Candidate]:
    """Return every combination of the lists that bear on a strategy, in the order in which they are written."""
    kind, table = _table_of(spec, name)
    known = catalog.parameters_of(kind)
    own = {key: _training_values(name, key, table.pop(key)) for key in list(table) if _is_training(key, known)}
    shared = {field: spec.lists.get(field, (getattr(spec, field),)) for field in TRAINING}
    if own.keys() & _LENGTHS:
        shared |= dict.fromkeys(_LENGTHS, (None,))
    training = {
        field: values for field, values in (shared | own).items() if values != (OPTIONS[field].default,) or field in own
    }
    if all(field in training for field in _LENGTHS):
        raise SettingError("local-steps and local-epochs both say how long a task is: give one.")

    axes = [_alternatives(OPTIONS[field].flag, values) for field, values in training.items()]
    for key, value in table.items():
        # Where a parameter takes a list, it takes a list of those to sweep it.
        depth_taken = len(_COLLECTION.findall(str(known[key].annotation))) if key in known else 0
        is_value = 0 < _depth(value) <= depth_taken
        axes.append([({}, value)] if is_value else _alternatives(f"{name}.{key}" if key in TRAINING else key, value))
    tried = _refuse_too_many(axes, f"settings of {name}")

    def candidate(combination: Sequence[_Alternative]) -> Candidate:
        values = [value for _, value in combination]
        parameters = dict(zip(table, values[len(training) :], strict=True))
        settled = dict.fromkeys(_LENGTHS if own.keys() & _LENGTHS else ()) | dict(zip(training, values, strict=False))
        return Candidate(name, kind, parameters, settled, _merged(combination), tried)

    return [candidate(combination) for combination in product(*axes)]


def overridden(fields: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Put the command line's options over a file's fields, and over its lists and each strategy's own training."""
    taken = {*given, *(_LENGTHS if given.keys() & _LENGTHS else ())}
    kept = {field: value for field, value in fields.items() if field not in taken}
    kept["lists"] = {field: values for field, values in fields.get("lists", {}).items() if field not in taken}
    kept["parameters"] = {
        name: {
            key: value
            for key, value in table.items()
            if not (
                key in taken and key in TRAINING and _is_training(key, catalog.parameters_of(table.get(KIND, name)))
            )
        }
        for name, table in fields.get("parameters", {}).items()
    }
    return kept | dict(given)


def folder_names(names: Sequence[str]) -> list[str]:
    """Make names that any file system takes, and that differ even where it ignores case."""
    safe = [re.sub(r"[^\w=,.+-]|^\.", "_", name.replace(":", "."))[:120] for name in names]
    first: dict[str, str] = {}
    for name, folder in zip(names, safe, strict=True):
        if folder.lower() in first:
            raise SettingError(f"{first[folder.lower()]!r} and {name!r} would share the folder {folder}. Rename one.")
        first[folder.lower()] = name
    return safe


def _table_of(spec: Spec, name: str) -> tuple[str, dict[str, Any]]:
    tables = [table for other, table in spec.parameters.items() if is_same(other, name)]
    table = {key: value for one in tables for key, value in one.items()}
    return table.pop(KIND, name), table


def _is_training(key: str, known: Collection[str]) -> bool:
    return key in TRAINING and key not in known


def _training_values(name: str, field: str, value: Any) -> tuple[Any, ...]:
    try:
        return tuple(OPTIONS[field].parse(str(one)) for one in (value if isinstance(value, list) else [value]))
    except ValueError as error:
        raise SettingError(f"The parameters of {name}: {OPTIONS[field].flag} {error}") from None


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _alternatives(name: str, value: Any) -> list[_Alternative]:
    if isinstance(value, dict):
        axes = [_alternatives(f"{name}.{key}", item) for key, item in value.items()]
        _refuse_too_many(axes, f"values of {name}")
        return [(_merged(one), dict(zip(value, (item for _, item in one), strict=True))) for one in product(*axes)]
    if not isinstance(value, list | tuple):
        return [({}, value)]
    if not value:
        raise SettingError(f"{name} is an empty list. Give it values to try, or leave it out.")
    return [
        (({name: _shown(item)} if len(value) > 1 else {}) | chosen, settled)
        for item in value
        for chosen, settled in (_alternatives(name, item) if isinstance(item, dict) else [({}, item)])
    ]


def _shown(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fixed = ", ".join(f"{key}={item}" for key, item in value.items() if key != "type" and not isinstance(item, list))
    return f"{value.get('type')}({fixed})"


def _merged(combination: Iterable[_Alternative]) -> dict[str, Any]:
    return {name: value for chosen, _ in combination for name, value in chosen.items()}


def _refuse_too_many(axes: Iterable[Sequence[Any]], what: str) -> int:
    if (count := math.prod(map(len, axes))) > MAX_COMBINATIONS:
        raise SettingError(f"The lists make {count:,} {what}, and the limit is {MAX_COMBINATIONS:,}. Shorten them.")
    return count
