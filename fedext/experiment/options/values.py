"""Parsers of an option's text, on the command line and in a file alike. Each raises ValueError with what is allowed."""

import math
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeAlias

from fedext.core.checks import suggestion
from fedext.core.errors import SettingError

Schedule: TypeAlias = Callable[[int], float]  # from the version that is sent to a factor on the clients' rate

SCHEDULES = "`constant`, `exponential:FACTOR`, `step:VERSIONS,FACTOR`, `cosine:VERSIONS` or `inverse:DECAY`"
GIVEN = "python:"
PRIVACY = "epsilon=4,clip-norm=1,participations=4"
_REFERENCE = re.compile(r"(?!\d)\w+(\.\w+)*:(?!\d)\w+")


def is_reference(text: object) -> bool:
    """Say whether this has the form module:name."""
    return isinstance(text, str) and bool(_REFERENCE.fullmatch(text))


def is_given(text: object) -> bool:
    """Say whether this stands for an object that was given from Python, and that no module holds."""
    return is_reference(text) and str(text).startswith(GIVEN)


def without_mark(given: str) -> str:
    """Return the name in such a reference, which ends in the object's fingerprint."""
    return given.removeprefix(GIVEN).rpartition("__")[0].lstrip("_")


def reference(text: str) -> str:
    """Some options can name code of your own as `module:name`, such as `mine:Thing` for `Thing` in mine.py.

    The module is looked for among those installed, then beside the experiment file (or in `code-dir`), and then in the
    working folder. An experiment file can therefore run code, so use only one that you would run as a program.

    - `strategy` names a class: [one of your own](docs/how-to/write-a-strategy.md), or any of Flower's, such as
      `flwr.serverapp.strategy:FedMedian`. One that runs in Flower's own loop cannot be deployed this way.
    - `client` names a subclass of [`TorchClient`](docs/reference/clients.md), or a function with the same arguments
      that returns a ClientApp. It is called with `(model, data, **options)`. The server evaluates with a
      `TorchClient`'s loss too.
    - `model` and `dataset` name a function that [builds the model or loads the data](docs/reference/data.md).
    - `metric` and `also-metric` name [a function that scores](docs/reference/metrics.md#a-function-of-your-own).
    - `on-event` names a function that [follows each run](docs/reference/report.md#other-services).
    """
    if not is_reference(text):
        raise ValueError(f"must be module:name, such as mine:Thing for Thing in mine.py, not {text!r}.")
    return text


def name_among(choices: Collection[str], or_else: str = "") -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}{or_else}.{suggestion(text, choices)}")
        return text.lower()

    return parse


def switch(text: str) -> bool:
    return name_among(("true", "false"))(text) == "true"


def whole(at_least: int, at_most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and at_least <= int(text) <= at_most):
            limit = "" if math.isinf(at_most) else f" and at most {at_most}"
            raise ValueError(f"must be a whole number of at least {at_least}{limit}, not {text!r}.")
        return int(text)

    return parse


def number(allowed: str, fits: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and fits(value)):
            raise ValueError(f"must be {allowed}, not {text!r}.")
        return value

    return parse


positive = number("a number above 0", lambda value: value > 0)


def compression_method(text: str) -> str:
    from fedext.wire.compression import parse  # it loads NumPy, which --help can do without

    if text.lower() != "none":
        parse(text.lower())
    return text.lower()


def privacy(text: str) -> str:
    privacy_of(text)
    return text.lower().replace(" ", "")


def privacy_of(text: str | None) -> dict[str, Any] | None:
    """Return it as a file's table would give it."""
    from fedext.core.privacy import Privacy  # it loads NumPy

    if text is None or text.lower() == "none":
        return None
    pairs = (entry.partition("=")[::2] for entry in text.lower().replace(" ", "").replace("-n", "_n").split(","))
    try:
        table: dict[str, Any] = {key: int(value) if key == "participations" else float(value) for key, value in pairs}
        Privacy(**table)
    except SettingError:
        raise
    except (TypeError, ValueError):
        raise ValueError(f"must be like {PRIVACY}, perhaps with ,delta=1e-6, or none, not {text!r}.") from None
    return {"type": "Privacy", **table}


def schedule(text: str) -> str:
    schedule_of(text)
    return text.lower()


def schedule_of(text: str | None) -> Schedule | None:
    """With a schedule, the server multiplies `--lr` by a factor that depends on the version v that it sends.

    | `--lr-schedule` | Factor |
    |---|---|
    | `exponential:F` | F^v |
    | `step:N,F` | F^floor(v / N) |
    | `cosine:N` | (1 + cos(pi * v / N)) / 2, which stays at its value for v = N - 1 from there on |
    | `inverse:D` | 1 / (1 + D * v) |

    Strategies differ in how many versions they make, so give each its own schedule, or a list to tune.
    """
    name, _, rest = (text or "constant").lower().partition(":")
    try:
        numbers = [float(one) for one in rest.split(",")] if rest else []
    except ValueError:
        numbers = [math.nan]
    match name, numbers:
        case "constant", []:
            return None
        case "exponential", [factor] if 0 < factor <= 1:
            return partial(math.pow, factor)
        case "step", [every, factor] if 1 <= every < math.inf and 0 < factor <= 1:
            return lambda version: math.pow(factor, version // every)
        case "cosine", [length] if 1 <= length < math.inf:  # it then stays at its last value above 0
            return lambda version: (1 + math.cos(math.pi * min(version, length - 1) / length)) / 2
        case "inverse", [decay] if 0 <= decay < math.inf:
            return lambda version: 1 / (1 + decay * version)
    raise ValueError(f"must be {SCHEDULES.replace('`', '')}, with a FACTOR above 0 and at most 1, not {text!r}.")
