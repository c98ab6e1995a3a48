"""A search covers the clients' rate, the length of a task, and the settings that each strategy declares.

| For | It searches |
|---|---|
| All strategies | `lr`, from a tenth of its default to twenty times that |
| All but FedADM, which chooses its own | `local-steps`, from 1 to five times its default |
| FedBuff, CA2FL, FADAS | `buffer_size`, from 1 to the concurrency, and `server_lr` |
| FedAsync | `alpha` |
| Delayed Nesterov | `server_lr` and `beta` |
| SCAFFOLD | `server_lr` |
| FedCompass | `server_lr` and `step_ratio` |
| TimelyFL | `participation` and `estimate` |
| AsyPFL | `personal_lambda` |
| FedProx | `proximal_mu` |
| AdaptiveFedProx | `mu` and `mu_step` |
| FedADM | `phi` and `tolerated_drift` |
| Any strategy with `Momentum` | `beta` |
| Any with `Adagrad`, `Adam` or `Yogi` | Its `lr` and `tau` |
| Any with `Oort` | `percentile` |

A setting that you give is not searched, so `--local-epochs 1` fixes the length of a task. If you give a
`server_optimizer`, `server_lr` is left alone. A [list in a file](docs/reference/experiment-files.md#lists) takes the
place of that setting's range.

A strategy of your own declares its ranges in a class method, with each one's values in order. An empty range keeps `lr`
or `local_steps` out of the search.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

from fedext.core import ranges
from fedext.core.checks import suggestion
from fedext.core.errors import SettingError
from fedext.experiment.options.file import KIND
from fedext.experiment.options.spec import OPTIONS, TRAINING, Spec
from fedext.experiment.setup import catalog
from fedext.experiment.setup.candidates import (
    APP_CONFIG,
    LENGTHS,
    Candidate,
    alternatives,
    candidates,
    is_swept,
    shown,
    table_of,
    with_entry,
)

Point: TypeAlias = tuple[int, ...]  # a position on each axis
_SPAN = 10  # an app's setting is tried from a tenth of its value to ten times it


class Axis(NamedTuple):
    """`path` leads into a strategy's table, as "server_optimizer.lr" does. The search begins at the place `start`."""

    path: str
    values: Sequence[Any]
    start: int

    @classmethod
    def near(cls, path: str, values: Sequence[Any], usual: object = None) -> Self:
        if not all(type(value) in (int, float) for value in values):
            return cls(path, values, values.index(usual) if usual in values else 0)
        values = sorted(values)
        if not isinstance(usual, int | float):
            return cls(path, values, (len(values) - 1) // 2)
        return cls(path, values, values.index(min(values, key=lambda value: abs(value - usual))))

    @property
    def name(self) -> str:
        return OPTIONS[self.path].flag if self.path in TRAINING else self.path.removeprefix(f"{APP_CONFIG}.")


@dataclass(frozen=True)
class Space:
    spec: Spec
    name: str
    table: Mapping[str, Any]
    axes: Sequence[Axis]

    @classmethod
    def of(cls, spec: Spec, name: str, concurrency: int, of_clients: Sequence[Axis]) -> Self:
        """What the user has set is not searched, and a list of theirs takes the place of a range."""
        kind, given = table_of(spec, name)
        known, shared = catalog.parameters_of(kind), {key: list(one) for key, one in spec.lists.items()}
        own = {key: getattr(spec, key) for key in TRAINING if getattr(spec, key) is not None} | shared
        own = {key: value for key, value in own.items() if not (key in LENGTHS and given.keys() & LENGTHS)} | given
        listed = [axis for key, value in own.items() if is_swept(key, value, known) for axis in _lists_in(key, value)]
        tables, declared = catalog.declared_ranges(kind, given, concurrency)
        usual = {axis.path: axis for axis in of_clients}
        usual |= {path: Axis.near(path, values, default) for path, (values, default) in declared.items() if values}
        fixed = {*_paths_in(own), *(path for path, (values, _) in declared.items() if not values)}
        fixed |= {*LENGTHS} if own.keys() & LENGTHS else set()
        axes = [axis for path, axis in usual.items() if path not in fixed] + listed
        return cls(spec, name, {KIND: kind, **tables, **given}, [axis for axis in axes if axis.values])

    @property
    def start(self) -> Point:
        return tuple(axis.start for axis in self.axes)

    def candidate(self, point: Point) -> Candidate:
        table, chosen = dict(self.table), {}
        for axis, place in zip(self.axes, point, strict=True):
            table = with_entry(table, axis.path, value := axis.values[place])
            chosen[axis.name] = shown(value)
        (candidate,) = candidates(dataclasses.replace(self.spec, lists={}, parameters={self.name: table}), self.name)
        return dataclasses.replace(candidate, chosen=chosen)


def final_round(runs: int) -> tuple[int, int]:
    """Return how many of a search's leaders run again, and on how many seeds."""
    reruns = runs // 4
    leaders = math.ceil(math.sqrt(reruns))
    return (leaders, reruns // leaders) if leaders > 1 else (0, 0)


def client_axes(rate: float, steps: int) -> list[Axis]:
    """Defaults are cautious, so the search begins with a higher rate and shorter tasks."""
    return [
        Axis.near("lr", ranges.rates(rate / 10, rate * 20), 2 * rate),
        Axis.near("local_steps", ranges.counts(1, 5 * steps), steps / 4),
    ]


def app_axes(keys: Sequence[str], config: Mapping[str, Any]) -> Iterator[Axis]:
    """Each of `keys` is KEY or KEY=LOW:HIGH."""
    for key, _, limits in (entry.partition("=") for entry in keys):
        if type(value := config.get(key)) not in (int, float):
            numbers = [name for name, value in config.items() if type(value) in (int, float)]
            hint = suggestion(key, numbers) or f" It has {', '.join(numbers) or 'none'}."
            raise SettingError(f"--tune-key {key} is no number of [tool.flwr.app.config].{hint}")
        try:
            low, high = map(float, limits.split(":")) if limits else (config[key] / _SPAN, config[key] * _SPAN)
        except ValueError:
            low = high = 0
        if not 0 < low < high < 1e15:
            raise SettingError(f"Give the range to try, above 0, such as --tune-key {key}=0.001:0.1.")
        is_whole = type(value) is int and (not limits or (low.is_integer() and high.is_integer()))
        values = ranges.counts(max(1, int(low)), int(high)) if is_whole else ranges.rates(low, high)
        yield Axis.near(f"{APP_CONFIG}.{key}", values, value)


def _lists_in(path: str, value: Any) -> Iterator[Axis]:
    if isinstance(value, dict):
        yield from (axis for key, item in value.items() for axis in _lists_in(f"{path}.{key}", item))
    elif isinstance(value, list):
        yield Axis.near(path, [settled for _, settled in alternatives(path, value)])


def _paths_in(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        yield key
        yield from (f"{key}.{inner}" for inner in (_paths_in(value) if isinstance(value, dict) else ()))
