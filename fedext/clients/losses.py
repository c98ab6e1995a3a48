"""A loss is a function of the model's outputs and the batch's targets.

For a Hugging Face model, the default loss and those of `torch.nn` are given its `logits`, while a function of your own
gets the output as it is. A causal language model's labels are shifted by one position if they repeat its `input_ids`,
as Hugging Face does.
"""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn

from fedext.clients.batches import PADDING, Batch
from fedext.clients.models import keeping_modes, without_cudnn
from fedext.core.errors import SettingError

Loss: TypeAlias = Callable[[Any, Any], torch.Tensor]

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
    return loss_of(model, forward(model, batch[0]), batch, loss)


def loss_of(model: nn.Module, outputs: Any, batch: Batch, loss: Loss) -> torch.Tensor:
    """A loss of the user's own gets the outputs as they are. PyTorch's would not know what to do with them."""
    if loss is classification_loss:
        own = getattr(outputs, "loss", None)  # a Hugging Face model that was given the labels
        return loss(*lined_up(model, outputs, batch, loss)) if own is None else own
    if hasattr(outputs, "logits") and is_torchs(loss):
        return loss(*lined_up(model, outputs, batch, loss))
    return loss(outputs, batch[1])


def is_torchs(loss: Loss) -> bool:
    return (getattr(getattr(loss, "func", loss), "__module__", None) or "").startswith("torch.nn")


def option_of(loss: Loss, name: str, default: Any = None) -> Any:
    """Read it from a module, or from a `partial` of a function."""
    return getattr(loss, "keywords", {}).get(name, getattr(loss, name, default))


def lined_up(model: nn.Module, outputs: Any, batch: Batch, loss: Loss) -> tuple[Any, Any]:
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


def perplexity_of(surprise: float) -> float:
    return math.exp(min(surprise, _LARGEST_EXPONENT))
