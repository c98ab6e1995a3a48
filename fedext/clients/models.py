"""A PyTorch model's weights as Flower's arrays, its copies, and its mode."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import nn

from fedext.clients.names import Names
from fedext.core.errors import SettingError
from fedext.wire import records


def to_record(tensors: Mapping[str, torch.Tensor]) -> ArrayRecord:
    """NumPy has no bfloat16, so it becomes float32, which holds it exactly."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_sparse:
            raise SettingError(
                f"The model's {name!r} is no dense tensor, so it cannot travel. Leave it out of its state."
            )
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise SettingError(f"The model's {name!r} is lazy. Run the model on one batch where you build it.")
    widened = {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in tensors.items()}
    return records.encode({name: tensor.numpy(force=True) for name, tensor in widened.items()})


def to_tensors(record: ArrayRecord) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array.copy()) for name, array in records.decode(record).items()}


def load_weights(model: nn.Module, record: ArrayRecord, strict: bool = True) -> None:
    """Match by name, through wrappers. Unless `strict`, the model keeps the arrays that the record lacks."""
    own = Names(model, model.state_dict()).by_name(record) or {}
    tensors = {own.get(name, name): tensor for name, tensor in to_tensors(record).items()}
    model.load_state_dict(tensors, strict=strict or not own)


def frozen_in(model: nn.Module) -> set[str]:
    return {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}


def copy_of(model: nn.Module, shares_frozen: bool = False) -> nn.Module:
    same: dict[int, Any] = {id(p): p for p in model.parameters() if shares_frozen and not p.requires_grad}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # as weight_norm's, which deepcopy refuses
                same[id(value)] = value.detach().clone()
    return copy.deepcopy(model, same)


def held_in_eval(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the parts that were put into evaluation mode to stay there: frozen ones, and batch norms.

    A part that also has weights to train may be in that mode by chance, as any is that Hugging Face has loaded.
    """
    for child in model.children() if model.training else ():
        if child.training:
            yield from held_in_eval(child)
        elif hasattr(child, "running_mean") or _is_frozen(child):
            yield child
        else:
            yield from (norm for norm in child.modules() if hasattr(norm, "running_mean") and _is_frozen(norm))


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


@contextmanager
def without_cudnn() -> Iterator[None]:
    """PyTorch's own `cudnn.flags` would reset the user's other flags too."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        if was_enabled:  # or a thread that came second would leave it off for good
            torch.backends.cudnn.enabled = True


def set_training(model: nn.Module) -> None:
    held = list(held_in_eval(model))
    model.train()
    for module in held:
        module.eval()
