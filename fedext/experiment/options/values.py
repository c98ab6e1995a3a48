"""What each setting of an experiment may be, on the command line and in a file alike."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from fedext.experiment.options import spec
from fedext.experiment.options.schedules import schedule_of

_REFERENCE = re.compile(r"(?!\d)\w+(\.\w+)*:(?!\d)\w+")


def suggestion(text: str, choices: Iterable[str]) -> str:
    near = difflib.get_close_matches(text.lower(), list(choices), 1)
    return f" Did you mean {near[0]}?" if near else ""


def is_reference(text: object) -> bool:
    """Say whether this has the form module:name."""
    return isinstance(text, str) and bool(_REFERENCE.fullmatch(text))


def name_among(choices: Collection[str], or_else: str = "") -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}{or_else}.{suggestion(text, choices)}")
        return text.lower()

    return parse


def strategy_name(text: str, own_names: Collection[str] = ()) -> str:
    """`own_names` are those that an experiment file gives to strategies."""
    if text in own_names or is_reference(text):
        return text
    return name_among([*spec.STRATEGIES, *own_names], " or module:Class")(text)


def whole(at_least: int, at_most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and at_least <= int(text) <= at_most):
            limit = "" if math.isinf(at_most) else f" and at most {at_most}"
            raise ValueError(f"must be a whole number of at least {at_least}{limit}, not {text!r}.")
        return int(text)

    return parse


def _number(allowed: str, fits: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and fits(value)):
            raise ValueError(f"must be {allowed}, not {text!r}.")
        return value

    return parse


positive = _number("a number above 0", lambda value: value > 0)


def _switch(text: str) -> bool:
    return name_among(("true", "false"))(text) == "true"


def _target(text: str) -> float | str:
    return spec.NO_TARGET if text.lower() == spec.NO_TARGET else positive(text)


def _dataset(text: str) -> str:
    if ":" in text or spec.is_table(text):
        return text
    return name_among(spec.DEFAULTS, ", FILE.csv, hf:NAME or module:function")(text)


def _reference(text: str) -> str:
    if not is_reference(text):
        raise ValueError(f"must be module:name, such as mine:Thing for Thing in mine.py, not {text!r}.")
    return text


def _schedule(text: str) -> str:
    schedule_of(text)
    return text.lower()


# By option name. Each raises ValueError with what is allowed.
PARSERS: dict[str, Callable[[str], Any]] = {
    "strategy": strategy_name,
    "dataset": _dataset,
    "stack": name_among(spec.STACKING),
    "augment": name_among(spec.AUGMENTATIONS),
    "lr-schedule": _schedule,
    "momentum": _number("a number of at least 0 and below 1", lambda value: 0 <= value < 1),
    "weight-decay": _number("a number of at least 0", lambda value: value >= 0),
    "fraction-evaluate": _number("a share from 0 to 1", lambda value: 0 <= value <= 1),
    "target": _target,
    "stop-at-target": _switch,
    **dict.fromkeys(("seed", "tuning-seed"), whole(0, 2**63 - 1)),
    **dict.fromkeys(("client", "on-event"), _reference),
    **dict.fromkeys(("app", "data-dir", "code-dir", "availability", "bandwidth", "tensorboard"), Path),
    **dict.fromkeys(("label", "client-column", "ignore-column"), str),
    **dict.fromkeys(("partition", "model", "fleet", "metric", "device", "ray-address"), str),
    **dict.fromkeys(("clients", "concurrency", "local-steps", "batch-size", "rounds", "evaluations"), whole(1)),
    **dict.fromkeys(("evaluate-every", "workers"), whole(0)),
    **dict.fromkeys(("local-epochs", "lr", "max-seconds", "timeout"), positive),
}
REPEATABLE = {
    "strategy": "strategies",
    "seed": "seeds",
    "tuning-seed": "tuning_seeds",
    "ignore-column": "ignored_columns",
}


def field_of(option: str) -> str:
    return REPEATABLE.get(option, option.replace("-", "_"))


def option_of(field: str) -> str:
    return next((option for option in PARSERS if field_of(option) == field), field)
