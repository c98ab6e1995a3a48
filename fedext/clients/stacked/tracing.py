"""Reads a model as a plain row of layers, whether it is an `nn.Sequential` or has a `forward` of its own."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional


def _dropout(kind: Callable[[float], nn.Module]) -> Callable[..., nn.Module]:
    return lambda p, training, inplace: kind(p).train(training)


# By function or method, what makes the module that does the same from the call's further arguments.
_MODULES: dict[Any, Callable[..., nn.Module]] = {
    **dict.fromkeys([functional.relu, torch.relu, "relu"], nn.ReLU),
    **dict.fromkeys([torch.tanh, "tanh"], nn.Tanh),
    **dict.fromkeys([torch.flatten, "flatten"], lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim)),
    **dict.fromkeys([functional.log_softmax, "log_softmax"], lambda dim, **_: nn.LogSoftmax(dim)),
    functional.max_pool2d: nn.MaxPool2d,
    functional.avg_pool2d: nn.AvgPool2d,
    functional.dropout: _dropout(nn.Dropout),
    functional.dropout2d: _dropout(nn.Dropout2d),
}


def layers_of(model: nn.Module) -> list[tuple[str, nn.Module]] | None:
    """Return each with the prefix of its arrays. It is a guess, which a trial must confirm."""
    root, layers = nn.Sequential(copy.deepcopy(model)), list[tuple[str, nn.Module]]()
    try:
        node = [*fx.Tracer().trace(root).nodes][-1].args[0]
        while node.op != "placeholder":
            layers.insert(0, _layer_of(node, root))
            node = node.args[0]
    except Exception:  # whatever a forward does with a symbol in the place of a tensor
        return None
    return layers


def _layer_of(node: Any, root: nn.Module) -> tuple[str, nn.Module]:
    if node.target in ("view", "reshape") and len(node.args) == 3:  # as in x.view(-1, 400) or x.view(x.size(0), -1)
        return "", nn.Flatten()
    if len(node.all_input_nodes) != 1:
        raise ValueError("the model branches")
    if node.op == "call_module":
        return f"{node.target}.".removeprefix("0."), root.get_submodule(node.target)
    return "", _MODULES[node.target](*node.args[1:], **node.kwargs)
