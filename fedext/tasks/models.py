"""`--model` names one of these. It is built to fit the data's input and its number of classes.

| `--model` | What it is | Parameters |
|---|---|---|
| `linear` | One linear layer | 7,850 on MNIST |
| `svm` | The same, from zero, with the squared hinge loss of each class against the rest | 7,850 on MNIST |
| `mlp` | Two hidden layers of 200, or one of 64 for up to 256 inputs | 199,210 on MNIST |
| `cnn` | LeNet-5 | 61,706 on MNIST |
| `fedavg-cnn` | The CNN of McMahan et al. (arXiv 1602.05629) | 1,663,370 on MNIST |
| `fedopt-cnn` | The EMNIST CNN of Reddi et al. (arXiv 2003.00295), with dropout | 1,206,590 for 62 classes |
| `resnet20` | ResNet-20 | 269,722 on CIFAR-10 |
| `resnet18-gn` | ResNet-18 with group norm, as in Reddi et al. | 11,227,812 on CIFAR-100 |
| `vgg11` | VGG-11 with batch norm and one linear layer | 9,231,114 on CIFAR-10 |
| `lstm` | An embedding of 8 and two LSTM layers of 256, for `text` | 822,570 for 90 characters |
| `keyword` | Two convolutions over time, a GRU and two linear layers, for speech | 81,539 for 35 words |
| `torchvision:NAME` | Any of torchvision's classifiers, with random weights | |
| `hf:NAME` | A [pretrained transformer](docs/reference/pretrained.md), for text | |
| `module:function` | What your function returns. It takes no arguments, or `(input_shape, classes)` | |

The first three take inputs of any shape. The convolutional models take channels x height x width, which includes
speech. `resnet18-gn` and torchvision's models repeat a grey image in three channels, and the latter need
[torchvision](docs/how-to/install.md). A model that does not fit the data is refused, with the names of those that do.

A model trains on the cross-entropy, or in a regression on the mean squared error. The exception is `svm`, whose
regulariser is `--weight-decay`. A model of your own returns a score for each class, or one number in a regression. For
`text`, it maps tokens of shape (N, 80) to scores of shape (N, classes, 80).
"""

import inspect
import math
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from typing import TypeAlias

import torch
from torch import nn

from fedext.core.errors import SettingError, cause_in
from fedext.tasks.data import REGRESSION
from fedext.tasks.networks import (
    SMALL_INPUT,
    cnn,
    fedavg_cnn,
    fedopt_cnn,
    from_torchvision,
    keyword,
    linear,
    lstm,
    mlp,
    resnet18_gn,
    resnet20,
    svm,
    vgg11,
)
from fedext.tasks.references import import_torchvision, resolve

Builder: TypeAlias = Callable[[], nn.Module]


def loss_of(name: str, classes: int) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """Return the loss that a model trains with, or None for cross-entropy."""
    if classes == REGRESSION:
        return squared_error
    return squared_hinge if name == "svm" else None


def squared_error(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    outputs = getattr(outputs, "logits", outputs)
    return (outputs - targets.view_as(outputs)).square().mean()


def squared_hinge(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Sum max(0, 1 - y * score)^2 / 2 over the classes, where y is 1 for the true class and -1 for the rest."""
    is_true = targets.unsqueeze(1) == torch.arange(outputs.shape[1], device=outputs.device)
    return torch.relu(1 - torch.where(is_true, outputs, -outputs)).square().sum(1).mean() / 2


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
        raise SettingError(
            f"--model must be {', '.join(MODELS)}, torchvision:NAME, hf:NAME or module:function, not {name!r}."
        )
    if module == "torchvision":
        torchvision = import_torchvision(f"--model {name}")
        if attribute not in (classifiers := torchvision.models.list_models(torchvision.models)):
            nearest = get_close_matches(attribute.lower(), classifiers, n=1, cutoff=0)[0]
            raise SettingError(f"torchvision has no classifier {attribute!r}. The nearest is torchvision:{nearest}.")
    try:
        build = _outside_builder(name, shape, classes)
        if not isinstance(model := build(), nn.Module):
            raise TypeError(f"it returned {type(model).__name__}, not an nn.Module")
        scores = _shape_of_scores(model, shape, dtypes)
    except Exception as error:
        raise SettingError(
            f"--model {name} gives no model for inputs of shape {shape}: {type(error).__name__}: {cause_in(error)}"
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
