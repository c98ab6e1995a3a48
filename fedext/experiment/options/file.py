"""Experiment files: the command line's options as TOML, lists of values to try, and each strategy's parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from fedext.core.errors import SettingError
from fedext.experiment.options.spec import CONDITIONS, FLEETS, STRATEGIES, TRAINING, Spec, is_table
from fedext.experiment.options.values import PARSERS, REPEATABLE, field_of, is_reference, strategy_name, suggestion
from fedext.store.files import read_toml, replacing

FORMAT_VERSION = 1
KIND = "strategy"  # in a table with a name of the user's own, this key says what it runs
_PLURALS = {"strategies": "strategy", **{f"{option}s": option for option in REPEATABLE}}


def read_experiment(path: Path) -> dict[str, Any]:
    """Return the fields of `Spec` that the file sets. Its paths are taken from its own folder."""
    written: dict[str, tuple[str, Any]] = {}
    for key, value in read_toml(path, FORMAT_VERSION).items():
        option = key.lower().replace("_", "-")
        option = _PLURALS.get(option, option)
        if option not in PARSERS and option != "parameters":
            hint = suggestion(option, [*PARSERS, "parameters"]) or " The keys are the options of 'fedext run'."
            raise SettingError(f"{path}: {key} is no setting.{hint}")
        if option in written:
            raise SettingError(f"{path}: {option} is set twice.")
        written[option] = key, value

    fields: dict[str, Any] = {}
    if "parameters" in written:
        with _blaming(path, "parameters"):
            fields["parameters"] = _parameters(written.pop("parameters")[1])
    for option, (key, value) in written.items():
        with _blaming(path, key):
            values = _parsed(option, value, path.parent, fields.get("parameters", {}))
        if option in REPEATABLE:
            fields[field_of(option)] = values
        elif len(values) == 1:
            fields[field_of(option)] = values[0]
        else:
            fields.setdefault("lists", {})[field_of(option)] = values
    return fields


def write_experiment(spec: Spec, path: Path) -> None:
    document: dict[str, Any] = {"format": FORMAT_VERSION}
    for option in PARSERS:
        value = spec.lists.get(field_of(option), getattr(spec, field_of(option)))
        if isinstance(value, tuple) and value:
            document[option] = [_located(option, one) for one in value]
        elif value not in (None, ()):
            document[option] = _located(option, value)
    with replacing(path) as scratch:
        scratch.write_text(tomli_w.dumps(document | {"parameters": spec.parameters}), encoding="utf-8")


@contextmanager
def _blaming(path: Path, key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SettingError(f"{path}: {key}: {error}") from None


def _parsed(option: str, value: Any, folder: Path, own_names: Mapping[str, Any]) -> tuple[Any, ...]:
    may_be_list = option in REPEATABLE or field_of(option) in (*TRAINING, *CONDITIONS)
    values = value if may_be_list and isinstance(value, list) else [value]
    if not values or not all(isinstance(one, str | int | float) for one in values):
        raise ValueError(f"must be one value{', or a list of them' * may_be_list}, not {value!r}.")
    parsed = [
        strategy_name(one, own_names) if option == "strategy" else PARSERS[option](one) for one in map(str, values)
    ]
    located = (type(one)(folder / Path(one).expanduser()) if _is_path(option, one) else one for one in parsed)
    return tuple(dict.fromkeys(located))


def _located(option: str, value: Any) -> Any:
    return str(Path(value).resolve()) if _is_path(option, value) else value


def _is_path(option: str, value: Any) -> bool:
    return (
        isinstance(value, Path)
        or (option == "fleet" and value not in FLEETS)
        or (option == "dataset" and is_table(value))
    )


def _parameters(tables: object) -> dict[str, Mapping[str, Any]]:
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise ValueError("must hold a table for each strategy, such as [parameters.fedbuff].")
    parsed: dict[str, Mapping[str, Any]] = {}
    for name, written in tables.items():
        table = {key.replace("-", "_"): value for key, value in written.items()}
        if KIND not in table:
            name = _known(name)
        elif name.lower() in STRATEGIES or is_reference(name) or not (name.strip() and name.isprintable()):
            raise ValueError(f"[parameters.{name}] sets a strategy, so it needs a name of your own.")
        else:
            table[KIND] = strategy_name(str(table[KIND]))
        if name in parsed or len(table) < len(written):
            raise ValueError(f"{name} has two tables, or a parameter in two spellings. Keep one.")
        parsed[name] = table
    return parsed


def _known(name: str) -> str:
    try:
        return strategy_name(name)
    except ValueError as error:
        raise ValueError(f'{error} Under a name of your own, add a line such as {KIND} = "fedbuff".') from None
