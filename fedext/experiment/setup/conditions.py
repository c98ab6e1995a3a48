"""A condition is one setting of the task and the devices, under which all the strategies are compared.

A table `[conditions.NAME]` may set any option but `app` and `code-dir`, and may have `parameters` of its own. What it
leaves out comes from the top of the file, and options on the command line override both. A
[list](docs/reference/experiment-files.md#lists) such as `fleet = ["phones", "silos"]` makes conditions too, within each
named one. Every condition has its own tuning and its own subfolder.

All runs of a condition get the same simulated time. Without `max-seconds`, that is worked out from the devices of seed
0, whichever seeds you run. Only `rounds` makes it depend on the seed, since the other strategies then get the time that
the first one took.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from fedext.core.errors import SettingError
from fedext.experiment.options.file import KIND
from fedext.experiment.options.spec import CONDITIONS, TRAINING, Spec
from fedext.experiment.options.values import is_given, without_mark
from fedext.experiment.setup.candidates import (
    APP_CONFIG,
    LENGTHS,
    folder_names,
    refuse_too_many,
    shown,
    table_of,
    with_entry,
)
from fedext.runs.label import NAMED


def conditions(spec: Spec) -> dict[str, Spec]:
    """Return each comparison by the name of its folder. Without any conditions, there is one, named ""."""
    named = [_under(spec, name, fields) for name, fields in spec.conditions.items()]
    specs = [ablated(one) for own in named or [spec] for one in _combinations(own)]
    refuse_too_many([specs], "conditions")
    names = [
        ",".join(value if key == NAMED else f"{key}={Path(str(value)).name}" for key, value in one.condition.items())
        for one in specs
    ]
    placed = (dataclasses.replace(one, place=place) for place, one in enumerate(specs))
    return dict(zip(folder_names(names), placed, strict=True))


def _under(spec: Spec, name: str, fields: Mapping[str, Any]) -> Spec:
    """Put a named condition's own settings over the file's."""
    taken = {*fields, *fields.get("lists", ())}
    unset: dict[str, Any] = dict.fromkeys(LENGTHS if taken & {*LENGTHS} else ())
    lists = {key: values for key, values in spec.lists.items() if key not in {*taken, *unset}} | fields.get("lists", {})
    own = fields.get("parameters", {})
    parameters = {one: {**spec.parameters.get(one, {}), **own.get(one, {})} for one in {**spec.parameters, **own}}
    settled: dict[str, Any] = unset | dict(fields) | {"lists": lists, "parameters": parameters}
    return dataclasses.replace(spec, **settled, conditions={}, condition={NAMED: name})


def _combinations(spec: Spec) -> Iterator[Spec]:
    axes = {field: values for field, values in spec.lists.items() if field in CONDITIONS}
    rest = {field: values for field, values in spec.lists.items() if field not in CONDITIONS}
    refuse_too_many(axes.values(), "conditions")
    for values in product(*axes.values()):
        one = dict(zip(axes, values, strict=True))
        named = {field: without_mark(value) if is_given(value) else value for field, value in one.items()}
        yield dataclasses.replace(spec, lists=rest, condition={**spec.condition, **named}, **one)


def ablated(spec: Spec) -> Spec:
    """`ablate` names a setting whose list is reported value by value, and not only at its best.

    Each value becomes a strategy of its own, such as "FedBuff, buffer_size=2", and runs with every seed on the test
    data. Other lists and `--tune` still tune each of them. The setting may be a strategy's argument, a training option
    such as `lr`, or a path into a table, such as `server_optimizer.lr` or `app_config.learning-rate`.
    """
    for key in map(_path_of, spec.ablations):
        names, tables = [], dict(spec.parameters)
        for name in spec.strategies:
            kind, table = table_of(spec, name)
            if not isinstance(values := _entry(table, key, spec.lists.get(key)), list | tuple):
                names.append(name)
                continue
            for value in values:
                names.append(row := f"{name},{key}={shown(value)}")
                tables[row] = with_entry({KIND: kind, **table}, key, value)
        if names == list(spec.strategies):
            example = "[0.1, 0.01]" if key in TRAINING else "[2, 10] under [parameters.NAME]"
            raise SettingError(f"--ablate {key} needs a list of values, such as {key} = {example}.")
        lists = {field: values for field, values in spec.lists.items() if field != key}
        spec = dataclasses.replace(spec, strategies=tuple(dict.fromkeys(names)), parameters=tables, lists=lists)
    return dataclasses.replace(spec, ablations=())


def _path_of(setting: str) -> str:
    """An app's keys are spelt as the app spells them."""
    first, _, rest = setting.partition(".")
    return f"{APP_CONFIG}.{rest}" if rest and first.replace("-", "_") == APP_CONFIG else setting.replace("-", "_")


def _entry(table: Any, path: str, default: Any) -> Any:
    for key in path.split("."):
        if not isinstance(table, dict) or key not in table:
            return default
        table = table[key]
    return table
