"""Models by name. Each is built from the shape of one input and the number of classes."""

import inspect
import math
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from typing import TypeAlias

import torch
from torch import nn

from fedext.core.errors import SettingError
from fedext.tasks.data import REGRESSION
from fedext.tasks.models.convolutional import (
    cnn,
    fedavg_cnn,
    fedopt_cnn,
    from_torchvision,
    resnet18_gn,
    resnet20,
    vgg11,
)
from fedext.tasks.models.dense import SMALL_INPUT, linear, mlp, svm
from fedext.tasks.models.losses import loss_of
from fedext.tasks.models.recurrent import keyword, lstm
from fedext.tasks.references import resolve

__all__ = ["MODELS", "cnn", "linear", "loss_of", "mlp", "model_builder", "resnet20"]

Builder: TypeAlias = Callable[[], nn.Module]

MODELS: dict[str, Callable[[tuple[int, ...], int], nn.Module]] = {
    "linear": linear,
    "svm": svm,
    "mlp": mlp,
    "cnn": cnn,
    "fedavg-cnn": fedavg_cnn,
    "fedopt-cnn": fedopt_cnn,
    "resnet20": resnet20,
    "resnet18-gn": resnet18_gn,
    "vgg11": vgg11,
    "keyword": keyword,
    "lstm": lstm,
}


def model_builder(name: str, shape: tuple[int, ...], classes: int, dtype: torch.dtype | None = None) -> Builder:
    """Resolve a name, "torchvision:NAME" or "module:function", which takes no arguments or (input_shape, classes).

    `dtype` is that of the inputs. Without it, a row of tokens cannot be told from a row of features, and both pass.
    """
    dtypes = [dtype] if dtype else [torch.float32, torch.long][: 2 if len(shape) == 1 else 1]
    fitting = [model for model in MODELS if any(_fits(model, shape, classes, each) for each in dtypes)]
    if name in fitting:
        return partial(MODELS[name], shape, classes)
    module, _, attribute = name.partition(":")
    if name in MODELS or (module == "torchvision" and not _is_picture(shape)):
        inputs = "tokens" if dtype == torch.long else "inputs"
        task = "regression on " if classes == REGRESSION else ""
        others = ", ".join([*fitting, "module:function"])
        raise SettingError(f"--model {name} does not fit {task}{inputs} of shape {shape}. Choose from {others}.")
    if not (module and attribute):
        raise SettingError(f"--model must be {', '.join(MODELS)}, torchvision:NAME or module:function, not {name!r}.")
    if module == "torchvision":
        _refuse_unknown_to_torchvision(attribute)
    try:
        build = _outside_builder(name, shape, classes)
        if not isinstance(model := build(), nn.Module):
            raise TypeError(f"it returned {type(model).__name__}, not an nn.Module")
        scores = _shape_of_scores(model, shape, dtypes)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise SettingError(
            f"--model {name} gives no model for inputs of shape {shape}: {type(error).__name__}: {reason}"
        ) from error
    is_for_each_token = torch.long in dtypes and scores[2:] == shape
    if len(scores) < 2 or scores[1] < classes or (len(scores) > 2 and not is_for_each_token):
        raise SettingError(f"--model {name} must return {classes} scores for each input, not shape {scores[1:]}.")
    if classes == REGRESSION and scores[1:] != (1,):
        raise SettingError(f"--model {name} must return one number for each input, not shape {scores[1:]}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SettingError(f"--model {name} has no parameters to train.")
    return build


def _fits(name: str, shape: tuple[int, ...], classes: int, dtype: torch.dtype) -> bool:
    if not dtype.is_floating_point or name == "lstm":
        return name == "lstm" and dtype == torch.long and len(shape) == 1 and classes != REGRESSION
    if name in ("linear", "mlp", "svm"):
        return name != "svm" or classes != REGRESSION
    if name == "resnet18-gn":
        return _is_picture(shape)
    smallest_sides = {"cnn": 4 if math.prod(shape) <= SMALL_INPUT else 12, "fedavg-cnn": 4, "fedopt-cnn": 6}
    return len(shape) == 3 and min(shape[1:]) >= smallest_sides.get(name, 1)


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


def _refuse_unknown_to_torchvision(name: str) -> None:
    import torchvision

    if name not in (classifiers := torchvision.models.list_models(torchvision.models)):
        nearest = get_close_matches(name.lower(), classifiers, n=1, cutoff=0)[0]
        raise SettingError(f"torchvision has no classifier {name!r}. The nearest is torchvision:{nearest}.")


def _outside_builder(reference: str, shape: tuple[int, ...], classes: int) -> Builder:
    if reference.startswith("torchvision:"):
        return partial(from_torchvision, reference.partition(":")[2], shape, classes)
    function = resolve(reference)
    takes_arguments = any(
        p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        for p in inspect.signature(function).parameters.values()
    )
    build: Builder = partial(function, shape, classes) if takes_arguments else function
    return build


@torch.no_grad()
def _shape_of_scores(model: nn.Module, shape: tuple[int, ...], dtypes: list[torch.dtype]) -> tuple[int, ...]:
    """Run the model on the first kind of input that it takes."""
    errors = []
    for dtype in dtypes:
        try:
            return tuple(model.eval()(torch.zeros(2, *shape, dtype=dtype)).shape)
        except RuntimeError as error:
            errors.append(error)
    raise errors[0]
