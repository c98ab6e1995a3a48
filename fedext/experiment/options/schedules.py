"""The clients' learning rate as a function of the model's version. The server applies it, so any client follows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from fedext.core import keys

Schedule: TypeAlias = Callable[[int], float]  # from the version that is sent to a factor on the rate

FORMS = "constant, exponential:FACTOR, step:VERSIONS,FACTOR, cosine:VERSIONS or inverse:DECAY"


def _exponential(factor: float, version: int) -> float:
    return factor**version


def _step(every: float, factor: float, version: int) -> float:
    return math.pow(factor, version // every)


def _cosine(length: float, version: int) -> float:
    """It then stays at its last value above 0."""
    return (1 + math.cos(math.pi * min(version, length - 1) / length)) / 2


def _inverse(decay: float, version: int) -> float:
    return 1 / (1 + decay * version)


def schedule_of(text: str | None) -> Schedule | None:
    name, _, rest = (text or "constant").lower().partition(":")
    try:
        numbers = [float(number) for number in rest.split(",")] if rest else []
    except ValueError:
        numbers = [math.nan]
    match name, numbers:
        case "constant", []:
            return None
        case "exponential", [factor] if 0 < factor <= 1:
            return partial(_exponential, factor)
        case "step", [every, factor] if 1 <= every < math.inf and 0 < factor <= 1:
            return partial(_step, every, factor)
        case "cosine", [length] if 1 <= length < math.inf:
            return partial(_cosine, length)
        case "inverse", [decay] if 0 <= decay < math.inf:
            return partial(_inverse, decay)
    raise ValueError(f"must be {FORMS}, with a FACTOR above 0 and at most 1, not {text!r}.")


def scheduled(kind: type[Any], schedule: Schedule) -> type[Any]:
    """Return a subclass of a strategy, under the same name, whose requests carry the scheduled rate."""

    def configure_train(self: Any, server_round: int, arrays: Any, config: Any, grid: Any) -> Any:
        rate = config[keys.LEARNING_RATE] * schedule(server_round - 1)
        return kind.configure_train(
            self, server_round, arrays, type(config)({**config, keys.LEARNING_RATE: rate}), grid
        )

    return type(kind.__name__, (kind,), {"configure_train": configure_train})
