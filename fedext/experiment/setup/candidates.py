"""A list in the place of a value means "try each of these".

What happens then depends on the setting, and the table of [options](docs/reference/options.md) says which kind each is.

- A list for a training option such as `lr`, or for a strategy's argument, is **tuned**. Each strategy tries every
  combination of its lists, and is reported at its best. This is called a sweep.
- A list for an option such as `fleet` or `partition` **makes conditions**. Each combination is a comparison of its own,
  with its own tuning, in a subfolder such as `fleet=silos`.

An argument that takes a list anyway, such as TimelyFL's `layer_costs`, is swept by a list of lists. The lists may make
up to 10,000 combinations. With [`--tune`](docs/reference/tuning.md), a list is searched and not tried whole. To see
the result of each value, make it an [ablation](docs/reference/studies.md#ablations).
"""

# This module unfolds the tuned lists into each strategy's candidates, and conditions.py unfolds the others.

import dataclasses
import inspect
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

from fedext.core.errors import SettingError
from fedext.experiment.options.file import KIND
from fedext.experiment.options.names import is_same
from fedext.experiment.options.spec import OPTIONS, TRAINING, Spec
from fedext.experiment.setup import catalog

MAX_COMBINATIONS = 10_000
LENGTHS = ("local_steps", "local_epochs")  # two ways to say one thing
APP_CONFIG = "app_config"  # in a strategy's table, its own values for an app's run config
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
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # over an app's

    def applied_to(self, spec: Spec) -> Spec:
        return dataclasses.replace(spec, lists={}, **self.training)

    def as_table(self) -> dict[str, Any]:
        """Return its table for an experiment file."""
        training = {field: value for field, value in self.training.items() if value is not None}
        config = {APP_CONFIG: dict(self.config)} if self.config else {}
        return ({} if self.kind == self.name else {KIND: self.kind}) | training | dict(self.parameters) | config


def candidates(spec: Spec, name: str) -> list[Candidate]:
    """Return every combination of the lists that bear on a strategy, in the order in which they are written."""
    kind, table = table_of(spec, name)
    known = catalog.parameters_of(kind)
    own = {key: _training_values(name, key, table.pop(key)) for key in list(table) if _is_training(key, known)}
    shared = {field: spec.lists.get(field, (getattr(spec, field),)) for field in TRAINING}
    if own.keys() & LENGTHS:
        shared |= dict.fromkeys(LENGTHS, (None,))
    training = {
        field: values for field, values in (shared | own).items() if values != (OPTIONS[field].default,) or field in own
    }
    if all(field in training for field in LENGTHS):
        raise SettingError("local-steps and local-epochs both say how long a task is: give one.")

    axes = [alternatives(OPTIONS[field].flag, values) for field, values in training.items()]
    for key, value in table.items():
        path = f"{name}.{key}" if key in TRAINING else key
        axes.append(alternatives(path, value) if is_swept(key, value, known) else [({}, value)])
    tried = refuse_too_many(axes, f"settings of {name}")

    def candidate(combination: Sequence[_Alternative]) -> Candidate:
        values = [value for _, value in combination]
        parameters = dict(zip(table, values[len(training) :], strict=True))
        settled = dict.fromkeys(LENGTHS if own.keys() & LENGTHS else ()) | dict(zip(training, values, strict=False))
        config = {} if APP_CONFIG in known else parameters.pop(APP_CONFIG, {})
        if not isinstance(config, dict) or (config and not spec.app):
            raise SettingError(f"{APP_CONFIG} is a table for an --app, such as {{ learning-rate = 0.1 }}.")
        return Candidate(name, kind, parameters, settled, _merged(combination), tried, config)

    return [candidate(combination) for combination in product(*axes)]


def is_swept(key: str, value: Any, known: Mapping[str, inspect.Parameter]) -> bool:
    """Where a parameter takes a list, it takes a list of those to sweep it."""
    depth_taken = len(_COLLECTION.findall(str(known[key].annotation))) if key in known else 0
    return not 0 < _depth(value) <= depth_taken


def with_entry(table: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    """Return a copy with a value at a path such as "server_optimizer.lr". An app's keys may hold dots themselves."""
    key, _, rest = path.partition(".")
    if not rest:
        return {**table, key: value}
    inner = table.get(key, {})
    return {**table, key: {**inner, rest: value} if key == APP_CONFIG else with_entry(inner, rest, value)}


def overridden(fields: Mapping[str, Any], given: Mapping[str, Any], taken: Collection[str] = ()) -> dict[str, Any]:
    """Put the command line's options over a file's fields, its lists and conditions, and each strategy's training."""
    taken = {*taken, *given, *given.get("lists", ())}
    taken |= {*LENGTHS} if taken & {*LENGTHS} else set()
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
    for name, table in given.get("parameters", {}).items():
        kept["parameters"][name] = kept["parameters"].get(name, {}) | table
    if "conditions" in kept:
        kept["conditions"] = {name: overridden(own, {}, taken - {"lists"}) for name, own in kept["conditions"].items()}
    return kept | dict(given) | {"parameters": kept["parameters"], "lists": kept["lists"] | given.get("lists", {})}


def folder_names(names: Sequence[str]) -> list[str]:
    """Make names that any file system takes, and that differ even where it ignores case."""
    safe = [re.sub(r"[^\w=,.+-]|^\.", "_", name.replace(":", "."))[:120] for name in names]
    first: dict[str, str] = {}
    for name, folder in zip(names, safe, strict=True):
        if folder.lower() in first:
            raise SettingError(f"{first[folder.lower()]!r} and {name!r} would share the folder {folder}. Rename one.")
        first[folder.lower()] = name
    return safe


def table_of(spec: Spec, name: str) -> tuple[str, dict[str, Any]]:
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


def alternatives(name: str, value: Any) -> list[_Alternative]:
    if isinstance(value, dict):
        axes = [alternatives(f"{name}.{key}", item) for key, item in value.items()]
        refuse_too_many(axes, f"values of {name}")
        return [(_merged(one), dict(zip(value, (item for _, item in one), strict=True))) for one in product(*axes)]
    if not isinstance(value, list | tuple):
        return [({}, value)]
    if not value:
        raise SettingError(f"{name} is an empty list. Give it values to try, or leave it out.")
    return [
        (({name: shown(item)} if len(value) > 1 else {}) | chosen, settled)
        for item in value
        for chosen, settled in (alternatives(name, item) if isinstance(item, dict) else [({}, item)])
    ]


def shown(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fixed = ", ".join(f"{key}={item}" for key, item in value.items() if key != "type" and not isinstance(item, list))
    return f"{value.get('type')}({fixed})"


def _merged(combination: Iterable[_Alternative]) -> dict[str, Any]:
    return {name: value for chosen, _ in combination for name, value in chosen.items()}


def refuse_too_many(axes: Iterable[Sequence[Any]], what: str) -> int:
    if (count := math.prod(map(len, axes))) > MAX_COMBINATIONS:
        raise SettingError(f"The lists make {count:,} {what}, and the limit is {MAX_COMBINATIONS:,}. Shorten them.")
    return count
