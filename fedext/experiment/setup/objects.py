"""Turns the keywords of `fedext.compare` into what a file would say. An object gets a reference that stands for it."""

import copy
import os
import re
import sys
from collections.abc import Mapping
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from flwr.serverapp.strategy import Strategy

from fedext.core.errors import SettingError
from fedext.core.privacy import Privacy
from fedext.experiment.options.file import KIND, flag_of
from fedext.experiment.options.names import STRATEGIES
from fedext.experiment.options.values import GIVEN, is_given, without_mark
from fedext.experiment.setup import catalog
from fedext.fleet import Fleet
from fedext.runs.formats import format_setting
from fedext.runtime.settings import Unsaid
from fedext.tasks.fingerprint import fingerprint


class Objects:
    """`provided` gathers each object with its fingerprint, by its reference."""

    def __init__(self) -> None:
        self.provided: dict[str, tuple[Any, int]] = {}

    def document(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        document: dict[str, Any] = {}
        tables: dict[str, dict[str, Any]] = {}
        for key, value in ((key, value) for key, value in keywords.items() if value is not None):
            match flag := flag_of(key):
                case "strategy":
                    document[key] = self._strategies(value, tables)
                case "parameters" | "conditions" if not _holds_tables(value):
                    raise SettingError(f"{key} must be a dict that holds a dict for each name.")
                case "parameters":
                    for name, table in value.items():
                        tables.setdefault(name, {}).update({k: self._setting(item) for k, item in table.items()})
                case "conditions":
                    document[key] = {name: self.document(own) for name, own in value.items()}
                case _:
                    values = [self._value(flag, name, one) for name, one in _named(flag, value)]
                    given = [without_mark(one) for one in values if is_given(one) and "metric" not in flag]
                    if len(set(given)) < len(given):
                        raise SettingError(
                            f'Two values of {key} would have one name. Give a dict: {{"name": ..., ...}}.'
                        )
                    document[key] = values[0] if len(values) == 1 else values
        return document | ({"parameters": tables} if tables else {})

    def _value(self, flag: str, name: str | None, value: Any) -> Any:
        if isinstance(value, os.PathLike | str | Number | np.generic):
            return os.fspath(value) if isinstance(value, os.PathLike) else _python(value)
        if flag in ("privacy", "compression") and (value is None or isinstance(value, Privacy)):
            return ",".join(f"{key}={one}" for key, one in vars(value).items()) if value else "none"
        if flag == "dataset" and not callable(value):
            return self._provide(name or "data", partial(_itself, _as_data_sets(value)))
        if flag == "model" and hasattr(value, "state_dict") and not isinstance(value, type):
            return self._provide(name or type(value).__name__, partial(copy.deepcopy, copy.deepcopy(value)))
        if flag == "fleet" and isinstance(value, Fleet):
            return self._provide(name or value.name, value)
        if flag in ("metric", "also-metric") and callable(value):
            return self._provide(name or getattr(value, "__name__", "metric"), value, is_its_name=True)
        if flag in ("dataset", "model", "client", "on-event") and callable(value):
            return self._provide(name, value) if name else self._reference(value)
        raise SettingError(f"{flag.replace('-', '_')} cannot be a {type(value).__name__}. See help(fedext.compare).")

    def _strategies(self, given: Any, tables: dict[str, dict[str, Any]]) -> list[str]:
        names: list[str] = []
        for name, one in _named("strategy", given):
            if isinstance(one, str) and name in (None, one):
                names.append(one)
                continue
            kind, arguments = (one, {}) if isinstance(one, str) else self._kind_and_arguments(one)
            own = kind.partition(":")[2] if isinstance(one, str) else _class_of(one).__name__
            usual = kind if kind in STRATEGIES else own
            if name is None:  # a second of one kind is told apart by its arguments
                is_taken = usual in names or (isinstance(given, list | tuple) and usual in given)
                name = f"{usual} ({format_setting(arguments)})" if is_taken else usual
            name = kind if name.lower() == kind else name
            tables[name] = ({} if name == kind else {KIND: kind}) | arguments | tables.get(name, {})
            names.append(name)
        return names

    def _kind_and_arguments(self, strategy: Any) -> tuple[str, dict[str, Any]]:
        """Every run needs an object of its own, so it is made anew from the attributes that its arguments set."""
        if not issubclass(kind := _class_of(strategy), Strategy):
            raise SettingError(f"A strategy must be a name, or an EventStrategy or one of Flower's, not {strategy!r}.")
        arguments = {}
        for key, parameter in {} if strategy is kind else catalog.signature_of(kind).items():
            if not hasattr(strategy, key):
                raise SettingError(
                    f"This {kind.__name__} does not keep its argument {key} under that name, so it cannot be made "
                    f'again for each run. Give the class, and parameters={{"{kind.__name__}": {{"{key}": ...}}}}.'
                )
            if not _is_default(value := getattr(strategy, key), parameter.default):
                arguments[key] = self._argument(value)
        return catalog.name_of(kind) or self._reference(kind), arguments

    def _argument(self, value: Any) -> Any:
        if isinstance(value, str | Number | np.generic):
            return _python(value)
        if (table := catalog.as_table(value)) and None not in table.values():
            return table
        return self._provide(getattr(value, "__name__", type(value).__name__), value)

    def _setting(self, value: Any) -> Any:
        """In `parameters`, as in a file, a list is to be tuned and a dict is a table."""
        if isinstance(value, list | tuple | range | np.ndarray):
            return [self._setting(item) for item in value]
        if isinstance(value, dict):
            return {key: self._setting(one) for key, one in value.items()}
        return self._argument(value)

    def _reference(self, value: Any) -> str:
        """What a module holds is named by that, so that a file or a later program can use it too."""
        module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")
        if getattr(sys.modules.get(module), name, None) is not value:
            return self._provide(getattr(value, "__name__", type(value).__name__), value)
        if module == "__main__":  # a worker has another
            self.provided[f"{module}:{name}"] = value, fingerprint(value)
        return f"{module}:{name}"

    def _provide(self, name: str, value: Any, is_its_name: bool = False) -> str:
        mark, word = fingerprint(value), re.sub(r"\W+", "_", name).strip("_")
        reference = f"{GIVEN}{'_' * (not word[:1].isalpha())}{word}{'' if is_its_name else f'__{mark:08x}'}"
        if self.provided.setdefault(reference, (value, mark))[1] != mark:
            raise SettingError(f'Two metrics are named {word}. Give them as a dict: {{"name": function, ...}}.')
        return reference


def _named(flag: str, value: Any) -> list[tuple[str | None, Any]]:
    """Return each of several values, with its name if it has one. A pair of data sets is one value."""
    if isinstance(value, Mapping):
        return [(str(name), one) for name, one in value.items()]
    is_pair = flag == "dataset" and isinstance(value, tuple) and not any(isinstance(one, str) for one in value)
    is_several = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and flag != "dataset")
    return [(None, one) for one in (value if is_several and not is_pair else [value])]


def _as_data_sets(value: Any) -> Any:
    """Take a pair (inputs, targets) of arrays for a data set."""
    if isinstance(value, tuple) and len(value) == 2 and all(hasattr(one, "shape") for one in value):
        import torch

        if len(value[0]) != len(value[1]):
            raise SettingError(f"dataset has {len(value[0])} inputs, but {len(value[1])} targets.")
        try:
            return torch.utils.data.TensorDataset(*(torch.tensor(np.asarray(one)) for one in value))
        except TypeError:
            raise SettingError("The arrays of dataset must hold numbers. Encode texts, or give a CSV file.") from None
    return tuple(map(_as_data_sets, value)) if isinstance(value, tuple) else value


def _holds_tables(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(table, Mapping) for table in value.values())


def _is_default(value: Any, default: Any) -> bool:
    return isinstance(value, Unsaid) or (not hasattr(value, "shape") and value == default)


def _class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


def _python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _itself(value: Any, *_: object) -> Any:
    return value
