"""A PyTorch model's loss on a batch, and its scores on a data set."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any, TypeAlias

import torch
from torch import nn

from fedext.clients.batches import PADDING, Batch, Batches
from fedext.clients.metrics import Metric
from fedext.clients.models import keeping_modes, without_cudnn
from fedext.core.errors import SettingError

Loss: TypeAlias = Callable[[Any, Any], torch.Tensor]

_EVALUATION_BATCH, _TRANSFORMER_BATCH = 256, 32
_IMAGE_BATCH = 64  # on a CPU, whose caches the activations of more would not fit
_MOST_OUTPUTS_AT_ONCE = 2**25  # a language model has one for each word of its vocabulary, at each position
_MOST_OUTPUTS_JOINED, _MOST_OUTPUTS_KEPT = 2**17, 2**28
_NO_METRICS: Mapping[str, Metric] = MappingProxyType({})
_LARGEST_EXPONENT = 700.0  # of a float64


def classification_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if not isinstance(outputs, torch.Tensor):
        raise SettingError(f"The default loss needs class scores, not a {type(outputs).__name__}. Pass a loss.")
    if outputs.ndim < 2 or outputs.shape[1] == 1:  # cross-entropy would be 0, and nothing would be learnt
        raise SettingError(
            "The default loss is cross-entropy, but the model has one output. Pass loss=nn.MSELoss() or another."
        )
    return nn.functional.cross_entropy(outputs, targets)


def placed(loss: Loss, device: torch.device) -> Loss:
    """Return the loss, or a copy if it holds tensors that are elsewhere, such as weights for the classes."""
    if isinstance(loss, nn.Module):
        attributes = (value for module in loss.modules() for value in vars(module).values())
        held: list[object] = [*loss.parameters(), *loss.buffers(), *attributes]
    else:
        held = [*loss.args, *loss.keywords.values()] if isinstance(loss, partial) else []
    there = {id(t): t.detach().to(device) for t in held if isinstance(t, torch.Tensor) and t.to(device) is not t}
    return copy.deepcopy(loss, there) if there else loss


def forward(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, list) else model(inputs)


def loss_on(model: nn.Module, batch: Batch, loss: Loss) -> torch.Tensor:
    return _loss_of(model, forward(model, batch[0]), batch, loss)


def _loss_of(model: nn.Module, outputs: Any, batch: Batch, loss: Loss) -> torch.Tensor:
    """A loss of the user's own gets the outputs as they are. PyTorch's would not know what to do with them."""
    if loss is classification_loss:
        own = getattr(outputs, "loss", None)  # a Hugging Face model that was given the labels
        return loss(*_lined_up(model, outputs, batch, loss)) if own is None else own
    if hasattr(outputs, "logits") and is_torchs(loss):
        return loss(*_lined_up(model, outputs, batch, loss))
    return loss(outputs, batch[1])


def is_torchs(loss: Loss) -> bool:
    return (getattr(getattr(loss, "func", loss), "__module__", None) or "").startswith("torch.nn")


def option_of(loss: Loss, name: str, default: Any = None) -> Any:
    """Read it from a module, or from a `partial` of a function."""
    return getattr(loss, "keywords", {}).get(name, getattr(loss, name, default))


def _lined_up(model: nn.Module, outputs: Any, batch: Batch, loss: Loss) -> tuple[Any, Any]:
    """Return scores with the classes along their second dimension, and labels as PyTorch's losses take them."""
    scores, (inputs, targets) = getattr(outputs, "logits", outputs), batch
    if not (isinstance(scores, torch.Tensor) and isinstance(targets, torch.Tensor) and scores.ndim == targets.ndim + 1):
        return scores, targets
    if scores.ndim > 1 and scores.shape[-1] == 1:  # a regression with one output
        return (scores, targets) if scores is outputs else (scores.squeeze(-1), targets)
    if targets.dtype != torch.long and torch.equal(targets, targets.long()):
        targets = targets.long()
    if scores.ndim != 3 or targets.shape != scores.shape[:2]:
        return scores, targets
    if scores is outputs and scores.shape[1] == scores.shape[2] and not _has_classes_last(model, scores):
        return scores, targets
    if "CausalLM" in type(outputs).__name__ and _repeats(inputs, targets):  # Hugging Face's models shift such labels
        targets = nn.functional.pad(targets[:, 1:], (0, 1), value=option_of(loss, "ignore_index", PADDING))
    return scores.flatten(0, 1), targets.flatten()


def _has_classes_last(model: nn.Module, scores: torch.Tensor) -> bool:
    """With as many classes as positions the shape cannot tell. A linear layer puts them last, unless transposed."""
    last = [module for module in model.modules() if next(module.parameters(recurse=False), None) is not None][-1:]
    widths = [getattr(module, "out_features", getattr(module, "embedding_dim", None)) for module in last]
    return widths == [scores.shape[2]] and scores.stride(2) == 1


def _repeats(inputs: Any, targets: torch.Tensor) -> bool:
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs[0] if type(inputs) is list else inputs
    return tokens is not None and tokens.shape == targets.shape and bool(((tokens == targets) | (targets < 0)).all())


def measure(
    model: nn.Module, batch: Batch, loss: Loss, batch_statistics: bool = False
) -> tuple[float, dict[str, torch.Tensor]]:
    """Return a batch's loss and gradient with dropout off, leaving the model as it was.

    With `batch_statistics`, batch norm works as in training, so that the result depends on the weights alone.
    """
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if batch_statistics else []
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    # cuDNN has no backward pass for a recurrent layer in evaluation mode.
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    with keeping_modes(model), without_cudnn() if is_recurrent else nullcontext():
        set_measuring(model, batch_statistics)
        value = loss_on(model, batch, loss)
        gradients = torch.autograd.grad(value, list(parameters.values()), materialize_grads=True)
    for buffer, before in buffers:
        buffer.copy_(before)
    return float(value.detach()), {name: g.to_dense() for name, g in zip(parameters, gradients, strict=True)}


def set_measuring(model: nn.Module, batch_statistics: bool) -> None:
    for module in [module for module in model.modules() if module.training]:
        module.training = batch_statistics and hasattr(module, "running_mean")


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
        (scores, targets), weight = _lined_up(model, outputs, batch, loss), float(size)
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
            total_loss += float(_loss_of(model, outputs, batch, loss).detach()) * (1 if is_sum else weight)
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


def perplexity_of(surprise: float) -> float:
    return math.exp(min(surprise, _LARGEST_EXPONENT))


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
