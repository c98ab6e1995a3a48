"""A level of a metric that a run aims for."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from fedext.core import checks
from fedext.core.errors import SettingError

PERSONAL = "personal-"  # before the name of a metric of the nodes' own models
WORST = "worst-tenth-"  # and before one for the mean of the tenth of the nodes that do worst
ON_CLIENTS = (PERSONAL, WORST)
ASK_DIRECTION = "The name {} does not tell which values are better. Add --better lower or --better higher."
# Whole words, in a name that has been cut into them.
_FAULT = r"(?!gloss|floss|terror)[a-z]*(loss(es)?|errors?)|err"
_LOWER = (
    rf"{_FAULT}|[a-z]*perplexity|ppl|nll|negative log likelihood|(cross ?|x)entropy|b?ce|xent|brier|ece|crps|kld?|fid"
    r"|r?msl?e|mae|s?mape|mase|wer|cer|eer|fpr|fnr|false (positive|negative)|divergence|hausdorff|regret|bpc"
)
_HIGHER = (
    r"[a-z]*accuracy|acc|f ?(1(?!\d)|beta|score|measure)|(roc|pr)?auc|auroc|auprc|m?ap|precision|recall|tpr"
    r"|specificity|r ?(2(?!\d)|squared)|dice|m?iou|jaccard|bleu|rouge|meteor|mcc|kappa|psnr|ssim|n?dcg|mrr|reward"
    r"|(?<!negative log )likelihood|exact match|sensitivity|pearson|spearman"
)
_TWISTS = r"neg|minus|inv(erse)?|free|drop|gap|reduction|improvement|change|delta|diff|std|sd|var(iance)?"


def is_accuracy(metric: str | None) -> bool:
    return bool(re.search(r"accuracy|(^|[\W_])acc($|[\W_])", metric or "", re.I))


def lower_is_better(metric: str, better: str | None = None) -> bool | None:
    """Go by `better`, which is "lower" or "higher", or else by the name. Return None if that does not tell."""
    if better not in (None, "lower", "higher"):
        raise SettingError(f"--better must be lower or higher, not {better!r}.")
    if better:
        return better == "lower"
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", metric.replace("IoU", "Iou")).lower()
    patterns = (_LOWER, _HIGHER, _TWISTS, rf"({_HIGHER}) ({_FAULT})")  # a "dice loss" is a loss
    lower, higher, twist, loss_of = (bool(re.search(rf"(?<![a-z])({one})(?![a-z])", words)) for one in patterns)
    return None if twist or (lower == higher and not loss_of) else lower


def main_metric(names: Collection[str]) -> str | None:
    """Pick the metric to show: an accuracy, or else a loss, or else the first."""
    return min(names, key=lambda name: (not is_accuracy(name), "loss" not in name), default=None)


@dataclass(frozen=True)
class Target:
    """A level of one of `evaluate_fn`'s metrics, at which a run stops.

    Parameters
    ----------
    metric
        The metric's name. The run ends with an error if `evaluate_fn` returns no such number.
    at_least
        The level for a metric that should rise.
    at_most
        The level for one that should fall. Give exactly one of the two.

    Examples
    --------
    >>> from fedext import Target
    >>> Target("accuracy", at_least=0.9).is_met(0.9), Target("loss", at_most=0.3).is_met(0.4)
    (True, False)
    """

    metric: str
    at_least: float | None = field(default=None, kw_only=True)
    at_most: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if (self.at_least is None) == (self.at_most is None):
            raise SettingError("Give a Target either at_least or at_most.")
        checks.number("A target", self.level)

    @classmethod
    def best_of(cls, metric: str, values: Iterable[float], better: str | None = None) -> "Target":
        """Aim for the best of these values. `better` is "lower" or "higher", and needed unless the name tells."""
        if (is_lower := lower_is_better(metric, better)) is None:
            raise SettingError(ASK_DIRECTION.format(metric))
        return cls(metric, at_most=min(values)) if is_lower else cls(metric, at_least=max(values))

    @property
    def level(self) -> float:
        level = self.at_most if self.at_least is None else self.at_least
        assert level is not None
        return level

    def is_met(self, value: float) -> bool:
        return value <= self.level if self.at_least is None else value >= self.level

    def __str__(self) -> str:
        return f"{self.metric} of {'at most' if self.at_least is None else 'at least'} {self.level:g}"
