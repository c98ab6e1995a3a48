"""The rule by which stored formats grow: what a file does not mention has the value that gives the old behaviour.

That value is a field's default. Where a new field's default behaves otherwise, say what the old behaviour was:

    clip: float | None = field(default=1.0, metadata={FORMERLY: None})

Where an argument that was left out comes to mean something else, the strategy records an edition of the defaults.
"""

import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

FORMERLY = "formerly"
EDITION, EDITION_KEY = 2, "defaults_edition"


class Resumable:
    """`_saved` names the attributes that change during a run. Each holds plain data, or another `Resumable`.

    Those names and the data's field names are the checkpoint's format, so a rename needs a migration. An attribute
    that an older checkpoint lacks keeps the value that it was built with.
    """

    _saved: ClassVar[tuple[str, ...]] = ()

    def snapshot(self) -> dict[str, Any]:
        """Return the state itself, not a copy."""
        values = {name.lstrip("_"): getattr(self, name) for name in self._saved}
        return {name: value.snapshot() if isinstance(value, Resumable) else value for name, value in values.items()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        for name in (name for name in self._saved if name.lstrip("_") in saved):
            if isinstance(part := getattr(self, name), Resumable):
                part.restore(saved[name.lstrip("_")])
            else:
                setattr(self, name, saved[name.lstrip("_")])


def former_values(kind: type) -> dict[str, Any]:
    """Return the value that each field or argument of a class has where a file does not mention it."""
    values = dict(_signature_defaults(kind))
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if FORMERLY in field.metadata or field.default is not dataclasses.MISSING:
            values[field.name] = field.metadata.get(FORMERLY, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            values[field.name] = field.default_factory()
    return values


@lru_cache
def _signature_defaults(kind: type) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(kind).parameters.items() if p.default is not p.empty}


def digestible_repr(*first_released: str) -> Callable[[Any], str]:
    """Make the `__repr__` of a dataclass that digests are taken of. A later field shows only where it matters."""
    values_of, template = attrgetter(*first_released), ", ".join(f"{name}={{!r}}" for name in first_released)

    @lru_cache
    def later_fields(kind: Any) -> list[tuple[str, Any]]:
        former = former_values(kind)
        shown = (field.name for field in dataclasses.fields(kind) if field.repr)
        return [(name, former[name]) for name in shown if name not in first_released]

    def represent(value: Any) -> str:
        text = template.format(*values_of(value))
        for name, former in later_fields(value.__class__):
            if (item := getattr(value, name)) != former:
                text += f", {name}={item!r}"
        return f"{type(value).__qualname__}({text})"

    return represent


def plain(value: Any) -> Any:
    """Reduce a value to strict JSON. Functions and other objects are recorded by name."""
    if type(value) is int or type(value) is str:  # most are
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(type(value)):
        return {"type": type(value).__name__} | plain(_fields_of(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def at_former_values(value: Any, former: Mapping[Any, Any], path: str = "") -> Iterator[str]:
    """Yield the dotted path of each setting within `value` that an older file need not mention."""
    if dataclasses.is_dataclass(type(value)):
        value, former = _fields_of(value), former_values(type(value))
    parts = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    for name, part in parts:
        if name in former and plain(part) == plain(former[name]):
            yield f"{path}{name}"
        yield from at_former_values(part, {}, f"{path}{name}.")


def differences(before: Any, now: Any, unsaid: Collection[str], path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Compare plain settings, and yield each path that differs with both values. A side may lack those in `unsaid`."""
    is_table = isinstance(before, list) and any(isinstance(item, Mapping) for item in before)
    if is_table and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for name in {**before, **now}:
            if name in before and name in now:
                yield from differences(before[name], now[name], unsaid, f"{path}{name}.")
            elif f"{path}{name}" not in unsaid and (name in now or before[name] is not None):
                yield f"{path}{name}", before.get(name), now.get(name)
    elif before != now:
        yield path.removesuffix("."), before, now


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
