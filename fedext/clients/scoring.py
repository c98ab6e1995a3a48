"""An evaluation reports `loss` and, for class scores, `accuracy`, both as if all the data were one batch.

Where the targets are sequences, it also reports `perplexity`. Labels of -100 are padding, and do not count.
"""

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from fedext.clients.batches import PADDING, Batch, Batches
from fedext.clients.losses import (
    Loss,
    classification_loss,
    forward,
    is_torchs,
    lined_up,
    loss_of,
    option_of,
    perplexity_of,
)
from fedext.clients.metrics import Metric
from fedext.core.errors import SettingError

_EVALUATION_BATCH, _TRANSFORMER_BATCH = 256, 32
_IMAGE_BATCH = 64  # on a CPU, whose caches the activations of more would not fit
_MOST_OUTPUTS_AT_ONCE = 2**25  # a language model has one for each word of its vocabulary, at each position
_MOST_OUTPUTS_JOINED, _MOST_OUTPUTS_KEPT = 2**17, 2**28
_NO_METRICS: Mapping[str, Metric] = MappingProxyType({})


def score(model: nn.Module, data: Batches, loss: Loss, metrics: Mapping[str, Metric] = _NO_METRICS) -> dict[str, float]:
    """Return the mean loss and, for a classifier, the accuracy. One of sequences also has a perplexity."""
    return scores_on(model, all_batches(model, data), loss, metrics)


def all_batches(model: nn.Module, data: Batches) -> Iterator[tuple[Batch, int]]:
    """Go through the data once, in batches whose outputs fit the memory."""
    size = _EVALUATION_BATCH
    for (inputs, targets), _ in data.in_order(1) if data.size > 1 else ():
        size = _TRANSFORMER_BATCH if isinstance(inputs, Mapping) else size
        if isinstance(inputs, torch.Tensor) and inputs.is_cpu and any(type(m) is nn.Conv2d for m in model.modules()):
            size = _IMAGE_BATCH
        if isinstance(targets, torch.Tensor) and targets.ndim > 1 and not targets.is_floating_point():
            outputs = forward(model, inputs)
            if isinstance(scores := getattr(outputs, "logits", outputs), torch.Tensor):
                size = max(1, min(size, _MOST_OUTPUTS_AT_ONCE // scores.numel()))
        break
    yield from data.in_order(size)


@torch.no_grad()
def scores_on(
    model: nn.Module, batches: Iterable[tuple[Batch, int]], loss: Loss, metrics: Mapping[str, Metric] = _NO_METRICS
) -> dict[str, float]:
    """The results are those of one batch that holds everything. The model is left in evaluation mode."""
    model.eval()
    total_loss, total_weight, correct, labelled, surprise, tokens = 0.0, 0.0, 0, 0, 0.0, 0
    kept: list[tuple[torch.Tensor, torch.Tensor]] = []
    for outputs, batch, size in _outputs_on(model, batches, joins=loss is classification_loss):
        (scores, targets), weight = lined_up(model, outputs, batch, loss), float(size)
        if metrics:
            _keep(kept, scores, targets, option_of(loss, "ignore_index", PADDING))
        if _classifies(scores, targets) and (loss is classification_loss or not batch[1].is_floating_point()):
            known = (targets >= 0) & (targets < scores.shape[1]) & (targets != option_of(loss, "ignore_index", PADDING))
            correct += int(((scores.max(1).indices == targets) & known).sum())
            labelled += int(known.sum())
            by_class = option_of(loss, "weight") if is_torchs(loss) else None
            weight = float(known.sum() if by_class is None else by_class[targets[known]].sum())
            if batch[1].ndim == 2:
                each = nn.functional.cross_entropy(scores.float(), targets.where(known, PADDING), reduction="sum")
                surprise, tokens = surprise + float(each), labelled
        if weight:
            is_sum = option_of(loss, "reduction") == "sum"
            total_loss += float(loss_of(model, outputs, batch, loss).detach()) * (1 if is_sum else weight)
            total_weight += weight
    results = {"loss": total_loss / total_weight} if total_weight else {}
    results |= {"perplexity": perplexity_of(surprise / tokens)} if tokens else {}
    results |= {"accuracy": correct / labelled} if labelled else {}
    whole = [torch.cat(parts) for parts in zip(*kept, strict=True)]
    return results | {name: _value_of(name, metric(*whole)) for name, metric in metrics.items() if whole}


def _outputs_on(
    model: nn.Module, batches: Iterable[tuple[Batch, int]], joins: bool
) -> Iterator[tuple[Any, Batch, int]]:
    """Scoring a batch can cost a small classifier more than running it. So its batches are joined, without inputs."""
    held: list[tuple[torch.Tensor, torch.Tensor]] = []

    def joined() -> tuple[torch.Tensor, Batch, int]:
        scores, labels = map(torch.cat, zip(*held, strict=True))
        held.clear()
        return scores, (None, labels), len(labels)

    for batch, size in batches:
        outputs = forward(model, batch[0])
        if not (joins and _classifies(outputs, batch[1]) and outputs.ndim == 2):
            yield outputs, batch, size
            continue
        held.append((outputs, batch[1]))
        if len(held) * held[0][0].numel() >= _MOST_OUTPUTS_JOINED:
            yield joined()
    if held:
        yield joined()


def _keep(kept: list[tuple[torch.Tensor, torch.Tensor]], scores: Any, targets: Any, padding: int) -> None:
    if not (isinstance(scores, torch.Tensor) and isinstance(targets, torch.Tensor)):
        raise SettingError("A metric needs outputs and targets that are tensors. Measure it in an evaluate_fn instead.")
    if scores.ndim == 2 and _classifies(scores, targets):
        scores, targets = scores[targets != padding], targets[targets != padding]
    kept.append((scores.float().cpu(), targets.cpu()))
    if len(kept) * kept[0][0].numel() > _MOST_OUTPUTS_KEPT:
        raise SettingError(f"A metric needs all outputs at once, and at most {_MOST_OUTPUTS_KEPT:,}. Test on less.")


def _value_of(name: str, returned: Any) -> float:
    try:
        return float(returned)
    except (TypeError, ValueError, RuntimeError):
        raise SettingError(f"The metric {name} must return one number, not {returned!r:.60}.") from None


def _classifies(scores: Any, targets: Any) -> bool:
    """Say whether the shapes are those that cross_entropy takes with class labels."""
    return (
        isinstance(scores, torch.Tensor)
        and isinstance(targets, torch.Tensor)
        and targets.dtype == torch.long
        and scores.ndim > 1
        and scores.shape[1] > 1
        and (scores.shape[0], *scores.shape[2:]) == tuple(targets.shape)
    )
