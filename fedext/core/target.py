"""A level of a metric that a run aims for."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from fedext.core import checks
from fedext.core.errors import SettingError

PERSONAL = "personal-"  # before the name of a metric of the nodes' own models
_LOWER_IS_BETTER = re.compile(r"loss|error|perplexity|(^|[\W_])(err|ppl|nll|r?mse|mae|mape|wer|cer)($|[\W_])", re.I)


def is_accuracy(metric: str | None) -> bool:
    return bool(re.search(r"accuracy|(^|[\W_])acc($|[\W_])", metric or "", re.I))


def is_lower_better(metric: str) -> bool:
    return bool(_LOWER_IS_BETTER.search(metric))


def main_metric(names: Collection[str]) -> str | None:
    """Pick the metric to show: an accuracy, or else a loss, or else the first."""
    return min(names, key=lambda name: (not is_accuracy(name), "loss" not in name), default=None)


@dataclass(frozen=True)
class Target:
    """`Target("accuracy", at_least=0.9)` or `Target("loss", at_most=0.3)`."""

    metric: str
    at_least: float | None = field(default=None, kw_only=True)
    at_most: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if (self.at_least is None) == (self.at_most is None):
            raise SettingError("Give a Target either at_least or at_most.")
        checks.number("A target", self.level)

    @classmethod
    def best_of(cls, metric: str, values: Iterable[float]) -> "Target":
        """Aim for the best of these values, judging by the metric's name whether lower is better."""
        return cls(metric, at_most=min(values)) if is_lower_better(metric) else cls(metric, at_least=max(values))

    @property
    def level(self) -> float:
        level = self.at_most if self.at_least is None else self.at_least
        assert level is not None
        return level

    def is_met(self, value: float) -> bool:
        return value <= self.level if self.at_least is None else value >= self.level

    def __str__(self) -> str:
        return f"{self.metric} of {'at most' if self.at_least is None else 'at least'} {self.level:g}"
