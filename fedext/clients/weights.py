"""Between a PyTorch model and Flower's arrays."""

from collections.abc import Mapping

import torch
from flwr.app import ArrayRecord
from torch import nn

from fedext.wire import records


def to_record(tensors: Mapping[str, torch.Tensor]) -> ArrayRecord:
    """NumPy has no bfloat16, so it travels as float32, which holds it exactly."""
    widened = {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in tensors.items()}
    return records.encode({name: tensor.numpy(force=True) for name, tensor in widened.items()})


def to_tensors(record: ArrayRecord) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array.copy()) for name, array in records.decode(record).items()}


def load(model: nn.Module, record: ArrayRecord) -> None:
    model.load_state_dict(to_tensors(record))
