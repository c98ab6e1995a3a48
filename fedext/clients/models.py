"""A PyTorch model's loss on a batch, its scores on a data set, and its weights as Flower's arrays."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from flwr.app import ArrayRecord
from torch import nn

from fedext.clients.batches import Batch, Batches
from fedext.core.errors import SettingError
from fedext.wire import records

Loss: TypeAlias = Callable[[Any, Any], torch.Tensor]

_EVALUATION_BATCH = 256
_LARGEST_EXPONENT = 700.0  # of a float64


def forward(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, list) else model(inputs)


def classification_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if outputs.ndim < 2 or outputs.shape[1] == 1:  # cross-entropy would be 0, and nothing would be learnt
        raise SettingError(
            "The default loss is cross-entropy, but the model has one output. Pass loss=nn.MSELoss() or another."
        )
    return nn.functional.cross_entropy(outputs, targets)


def loss_on(model: nn.Module, batch: Batch, loss: Loss) -> torch.Tensor:
    return loss(forward(model, batch[0]), batch[1])


def measure(
    model: nn.Module, batch: Batch, loss: Loss, batch_statistics: bool = False
) -> tuple[float, dict[str, torch.Tensor]]:
    """Return a batch's loss and gradient with dropout off, leaving the model as it was.

    With `batch_statistics`, batch norm works as in training, so that the result depends on the weights alone.
    """
    modes = {module: module.training for module in model.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if batch_statistics else []
    for module, was_training in modes.items():
        normalises = batch_statistics and hasattr(module, "running_mean")
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        module.training = was_training and (normalises or (isinstance(module, nn.RNNBase) and _is_on_cuda(module)))
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    value = loss_on(model, batch, loss)
    gradients = torch.autograd.grad(value, list(parameters.values()), materialize_grads=True)
    for module, was_training in modes.items():
        module.training = was_training
    for buffer, before in buffers:
        buffer.copy_(before)
    return float(value.detach()), {name: g.to_dense() for name, g in zip(parameters, gradients, strict=True)}


def _is_on_cuda(module: nn.Module) -> bool:
    return any(parameter.is_cuda for parameter in module.parameters())


@torch.no_grad()
def score(model: nn.Module, data: Batches, loss: Loss) -> dict[str, float]:
    """Return the mean loss and, for a classifier, the accuracy. One of sequences also has a perplexity."""
    model.eval()
    total_loss, correct, labelled, surprise, tokens = 0.0, 0, 0, 0.0, 0
    for (inputs, targets), size in data.in_order(_EVALUATION_BATCH):
        outputs = forward(model, inputs)
        total_loss += float(loss(outputs, targets)) * size
        if _classifies(outputs, targets):
            known = targets >= 0  # PyTorch marks padding with a negative label
            correct += int((outputs.argmax(1) == targets).sum())
            labelled += int(known.sum())
            if targets.ndim == 2:
                each = nn.functional.cross_entropy(outputs, targets.clamp(min=0).long(), reduction="none")
                surprise, tokens = surprise + float(each[known].sum()), labelled
    scores = {"loss": total_loss / data.size} if data.size else {}
    scores |= {"perplexity": math.exp(min(surprise / tokens, _LARGEST_EXPONENT))} if tokens else {}
    return scores | ({"accuracy": correct / labelled} if labelled else {})


def _classifies(outputs: Any, targets: Any) -> bool:
    """Say whether the shapes are those that cross_entropy takes with class labels."""
    return (
        isinstance(outputs, torch.Tensor)
        and isinstance(targets, torch.Tensor)
        and not targets.is_floating_point()
        and outputs.ndim > 1
        and outputs.shape[1] > 1
        and (outputs.shape[0], *outputs.shape[2:]) == tuple(targets.shape)
    )


def to_record(tensors: Mapping[str, torch.Tensor]) -> ArrayRecord:
    """NumPy has no bfloat16, so it travels as float32, which holds it exactly."""
    widened = {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in tensors.items()}
    return records.encode({name: tensor.numpy(force=True) for name, tensor in widened.items()})


def to_tensors(record: ArrayRecord) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array.copy()) for name, array in records.decode(record).items()}


def load_weights(model: nn.Module, record: ArrayRecord) -> None:
    model.load_state_dict(to_tensors(record))
