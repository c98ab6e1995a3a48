"""The strategy behind each name of the command line."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAvg, FedProx, Strategy

from fedext import strategies
from fedext.core import keys
from fedext.core.checks import suggestion
from fedext.core.errors import SettingError
from fedext.experiment.options.names import STRATEGIES
from fedext.experiment.options.spec import TRAINING
from fedext.experiment.options.values import Schedule, is_given, privacy_of, schedule_of
from fedext.strategies import AdaptiveFedProx, EventStrategy, FedADM, FedOpt
from fedext.tasks import references
from fedext.wire.flower import log

# What a table with a `type` can stand for.
_VALUES = {
    name.lower(): getattr(strategies, name)
    for name in (
        *("Momentum", "Adagrad", "Adam", "Yogi", "Constant", "Hinge", "Polynomial", "Resource"),
        *("Median", "TrimmedMean", "Oort", "Privacy"),
    )
}
_PROXIMAL_MUS = (0.001, 0.01, 0.1, 1.0)  # those of FedProx's paper. Flower's class declares none


@dataclass(frozen=True)
class Setting:
    """What a strategy's arguments may depend on. Without a concurrency, all nodes train."""

    clients: int
    concurrency: int | None
    fraction_evaluate: float | None
    max_seconds: float | None = None
    on_our_loop: bool = False
    lr_schedule: str | None = None
    has_absences: bool = False
    privacy: str | None = None


def make_strategy(name: str, setting: Setting, parameters: Mapping[str, Any]) -> Strategy:
    """Build what a name or "module:Class" stands for, with `parameters` over its defaults."""
    kind, arguments, given = _resolved(name, setting, parameters)
    sampling = _sampling(kind, setting)
    if setting.concurrency not in (None, setting.clients) and not sampling.keys() & {"concurrency", "fraction_train"}:
        log.warning("%s takes neither concurrency nor fraction_train, so --concurrency has no effect on it.", name)
    if setting.fraction_evaluate and "fraction_evaluate" not in sampling:
        log.warning("%s takes no fraction_evaluate, so --fraction-evaluate has no effect on it.", name)
    if "fraction_train" in given:  # it says how many nodes train, in place of the concurrency
        sampling = {key: value for key, value in sampling.items() if key not in ("concurrency", "min_train_nodes")}
    if schedule := schedule_of(setting.lr_schedule):
        kind = _scheduled(kind, schedule)
    try:
        strategy: Strategy = _call(kind, arguments | sampling, given)
    except ValueError as error:
        raise SettingError(f"The parameters of {name}: {error}") from None
    return strategy


def _resolved(name: str, setting: Setting, parameters: Mapping[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Return the class, its arguments under this name, and those that were given."""
    (kind, arguments), privacy = _entry(name), privacy_of(setting.privacy)
    given = ({"privacy": privacy} if privacy else {}) | dict(parameters)
    # The same arithmetic, where Flower's loop cannot serve, or would wait until a full round's nodes are online.
    if (setting.on_our_loop or setting.has_absences or "privacy" in given) and kind in (FedAvg, FedProx):
        mu = given.pop("proximal_mu", arguments.get("proximal_mu"))
        kind, arguments = (FedOpt, {}) if mu is None else (AdaptiveFedProx, {"mu": mu, "mu_step": 0})
    elif setting.on_our_loop and not issubclass(kind, EventStrategy):
        raise SettingError(f"{name} runs in Flower's own loop, which only a simulation or an --app of yours can use.")
    return kind, arguments, given


def name_of(kind: type) -> str | None:
    """Return the name that stands for this class with its own defaults, if there is one."""
    plain = (name for name, (_, arguments) in STRATEGIES.items() if not arguments)
    return next((name for name in plain if _entry(name)[0] is kind), None)


def parameters_of(name: str) -> Mapping[str, inspect.Parameter]:
    return signature_of(_entry(name)[0])


def declared_ranges(
    name: str, given: Mapping[str, Any], concurrency: int
) -> tuple[dict[str, Any], dict[str, tuple[Sequence[Any], Any]]]:
    """Return the default tables that a search fills in, and by its path each range with the setting's default."""
    kind, arguments = _entry(name)
    defaults = {key: one.default for key, one in signature_of(kind).items()} | arguments
    own = _ranges_of(kind, concurrency) | ({"proximal_mu": _PROXIMAL_MUS} if kind is FedProx else {})
    ranges = {key: (values, defaults.get(key)) for key, values in own.items()}
    if "server_optimizer" in given:  # it has a rate of its own
        ranges.pop("server_lr", None)
    tables = {key: table for key, value in defaults.items() if (table := as_table(value))}
    for key, table in {**tables, **given}.items():
        if part := isinstance(table, dict) and _VALUES.get(str(table.get("type")).lower()):
            usual = {inner: one.default for inner, one in signature_of(part).items()} | table
            ranges |= {f"{key}.{inner}": (one, usual[inner]) for inner, one in _ranges_of(part, concurrency).items()}
    return {key: table for key, table in tables.items() if any(path.startswith(f"{key}.") for path in ranges)}, ranges


def as_table(value: Any) -> dict[str, Any] | None:
    """Return what a file would say for one of our values, such as Adam(lr=0.01). None if it is something else."""
    if type(value) not in _VALUES.values():
        return None
    changed = {
        key: getattr(value, key) for key, one in signature_of(type(value)).items() if getattr(value, key) != one.default
    }
    return {"type": type(value).__name__, **changed}


def as_python(name: str, setting: Setting, parameters: Mapping[str, Any]) -> str:
    """Return the call that makes this strategy in a ServerApp."""

    def call(kind: str, arguments: Mapping[str, Any]) -> str:
        pairs = (f"{key.replace('-', '_')}={written(value)}" for key, value in arguments.items() if key != "type")
        return f"{kind}({', '.join(pairs)})"

    def written(value: Any) -> str:
        table = value if isinstance(value, dict) else as_table(value)
        return call(_VALUES[table["type"].lower()].__name__, table) if table else repr(value)

    kind, arguments, given = _resolved(name, setting, parameters)
    sampling = _sampling(kind, setting)
    shown = (key for key in ("budget", "concurrency", "fraction_train") if sampling.get(key) and key not in given)
    return call(kind.__name__, arguments | given | {key: sampling[key] for key in shown})


def _ranges_of(kind: type, concurrency: int) -> dict[str, Sequence[Any]]:
    declared = kind.tuning_ranges(concurrency) if hasattr(kind, "tuning_ranges") else {}
    if not isinstance(declared, Mapping) or not all(isinstance(one, list | tuple | range) for one in declared.values()):
        raise SettingError(f'{kind.__name__}.tuning_ranges must return lists by name, such as {{"alpha": [0.1, 0.3]}}.')
    for key in declared.keys() - {*signature_of(kind), *TRAINING}:
        raise SettingError(f"{kind.__name__}.tuning_ranges names {key}, which is none of its parameters.")
    return dict(declared)


def _entry(name: str) -> tuple[Any, dict[str, Any]]:
    reference, arguments = STRATEGIES.get(name, (name, {}))
    kind = references.load("--strategy", reference)
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise SettingError(f"{name} must be a class that derives from EventStrategy or from a strategy of Flower's.")
    return kind, {key: _value(value) for key, value in arguments.items()}


def _scheduled(kind: type[Any], schedule: Schedule) -> type[Any]:
    """Return a subclass under the same name, whose requests carry the scheduled rate. So any client follows it."""

    def configure_train(self: Any, server_round: int, arrays: Any, config: Any, grid: Any) -> Any:
        rate = config[keys.LEARNING_RATE] * schedule(server_round - 1)
        return kind.configure_train(
            self, server_round, arrays, ConfigRecord({**config, keys.LEARNING_RATE: rate}), grid
        )

    return type(kind.__name__, (kind,), {"configure_train": configure_train})


def signature_of(kind: type[Any]) -> dict[str, inspect.Parameter]:
    """A subclass that takes **kwargs also takes the parameters of its base."""
    own = dict(inspect.signature(kind).parameters)
    named = {key: one for key, one in own.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
    passes_on = any(one.kind is one.VAR_KEYWORD for one in own.values()) and kind.__base__ not in (None, object)
    return signature_of(kind.__mro__[1]) | named if passes_on else named


def _sampling(kind: type, setting: Setting) -> dict[str, Any]:
    """Return the arguments that follow from the setting, as far as the class takes them."""
    known, count = signature_of(kind), setting.concurrency or setting.clients
    arguments: dict[str, Any]
    if not issubclass(kind, EventStrategy):
        least = 1 if setting.has_absences else count
        arguments = {"fraction_train": count / setting.clients, "fraction_evaluate": 0.0}
        arguments |= {"min_train_nodes": least, "min_available_nodes": least, "min_evaluate_nodes": 1}
    elif "concurrency" in known:
        arguments = {"concurrency": setting.concurrency}
    else:
        arguments = {"fraction_train": min(1.0, count / setting.clients), "min_train_nodes": count}
    if issubclass(kind, FedADM):
        arguments["budget"] = setting.max_seconds
    if setting.fraction_evaluate is not None:
        arguments["fraction_evaluate"] = setting.fraction_evaluate
    return {key: value for key, value in arguments.items() if key in known}


def _call(kind: type[Any], defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    known = signature_of(kind)
    for key in given.keys() - known.keys():
        hint = suggestion(key, [*known, *(TRAINING if issubclass(kind, Strategy) else ())])
        hint = " To make it one, put @dataclass above the class." if key in inspect.get_annotations(kind) else hint
        raise SettingError(f"{kind.__name__} has no parameter {key}.{hint}")
    for key, value in given.items():
        if known[key].annotation in (bool, "bool") and not isinstance(value, bool):
            raise SettingError(f"{key} must be true or false, without quotes.")
        if known[key].annotation in (int, float, "int", "float") and type(value) not in (int, float):
            raise SettingError(f"{key} must be a number, without quotes.")
    try:
        return kind(**{**defaults, **{key: _value(value) for key, value in given.items()}})
    except TypeError as error:
        raise SettingError(f"{error}.") from None


def _value(value: Any) -> Any:
    """Turn a table such as {type = "Adam", lr = 0.01} into that value."""
    if isinstance(value, list):
        return [_value(item) for item in value]
    if not isinstance(value, dict):
        return copy.deepcopy(references.load("the parameter", value)) if is_given(value) else value
    if (kind := _VALUES.get(str(value.get("type")).lower())) is None:
        raise SettingError(f"a table needs a type, one of {', '.join(kind.__name__ for kind in _VALUES.values())}.")
    return _call(kind, {}, {key.replace("-", "_"): item for key, item in value.items() if key != "type"})
