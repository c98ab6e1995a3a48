"""Models by name. Each is built from the shape of one input and the number of classes."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import nn

from fedext.core.errors import SettingError, cause_in
from fedext.tasks.data import REGRESSION
from fedext.tasks.references import import_torchvision, resolve

Builder: TypeAlias = Callable[[], nn.Module]

_SMALL_INPUT = 256
_VGG11_STAGES = ((64,), (128,), (256, 256), (512, 512), (512, 512))


def linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def svm(shape: tuple[int, ...], classes: int) -> nn.Module:
    """One linear machine for each class, which starts at zero as in Wang et al. (arXiv 1804.05271)."""
    model = linear(shape, classes)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """784-200-200-10 for Fashion-MNIST, and 64-64-10 for digits."""
    widths = [math.prod(shape), *([64] if math.prod(shape) <= _SMALL_INPUT else [200, 200])]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """LeNet-5 with ReLU and max pooling. Small images get 3 by 3 kernels."""
    channels, height, width = shape
    kernel, shrink = (3, 0) if math.prod(shape) <= _SMALL_INPUT else (5, 4)
    features = 16 * ((height // 2 - shrink) // 2) * ((width // 2 - shrink) // 2)
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, kernel, padding=kernel // 2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, kernel, padding=0 if shrink else 1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(features, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def fedavg_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The MNIST network of McMahan et al. (arXiv 1602.05629)."""
    channels, height, width = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * (height // 4) * (width // 4), 512), nn.ReLU(), nn.Linear(512, classes)),
    )


def fedopt_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The EMNIST network of Reddi et al., "Adaptive Federated Optimization" (arXiv 2003.00295)."""
    channels, height, width = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(nn.Flatten(), nn.Linear(64 * (height // 2 - 2) * (width // 2 - 2), 128), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(128, classes),
    )


def vgg11(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Simonyan and Zisserman's network A (arXiv 1409.1556) as used on CIFAR: batch norm, and one linear layer."""
    channels = shape[0]
    layers: list[nn.Module] = []
    for stage in _VGG11_STAGES:
        for outputs in stage:
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
            channels = outputs
        layers.append(nn.MaxPool2d(2, ceil_mode=True))  # so that images below 32 pixels survive five halvings
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


class _Residual(nn.Module):
    """Where it halves the image, its shortcut skips pixels and pads the channels with zeros."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self._stride, self._padding = outputs // inputs, outputs - inputs
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, self._stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self._padding)) if self._padding else x
        return torch.relu(self.body(x) + shortcut)


def resnet20(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The CIFAR network of He et al., "Deep Residual Learning for Image Recognition" (arXiv 1512.03385)."""
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(_Residual(*widths) for widths in pairwise([16] * 4 + [32] * 3 + [64] * 3)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)),
    )


class _GroupNormedBlock(nn.Module):
    """Where it halves the image, its shortcut is a convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride, shortcut = outputs // inputs, nn.Sequential()
        if stride > 1:
            shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.GroupNorm(2, outputs))
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(2, outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.GroupNorm(2, outputs)
        self.downsample = shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x))


def resnet18_gn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """ResNet-18 with group norm, two groups to a layer, in place of batch norm: Reddi et al.'s for CIFAR-100.

    Its arrays have the names of torchvision's, and under a seed the same values.
    """
    layers = OrderedDict[str, nn.Module](conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.GroupNorm(2, 64))
    layers.update(relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for stage, (inputs, outputs) in enumerate(pairwise([64, 64, 128, 256, 512]), start=1):
        layers[f"layer{stage}"] = nn.Sequential(_GroupNormedBlock(inputs, outputs), _GroupNormedBlock(outputs, outputs))
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, classes))
    model = nn.Sequential(layers)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return nn.Sequential(_GreyAsColour(), model) if shape[0] == 1 else model


class _GreyAsColour(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.expand(-1, 3, -1, -1)


def from_torchvision(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """Build it with random weights."""
    get_model, options = import_torchvision(f"--model torchvision:{name}").models.get_model, dict[str, object]()
    if name in ("googlenet", "inception_v3"):  # their auxiliary heads would make training return a tuple
        options |= {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        options |= {"image_size": shape[1]}
    model: nn.Module = get_model(name, weights=None, num_classes=classes, **options)
    return nn.Sequential(_GreyAsColour(), model) if shape[0] == 1 else model


class _Recurrent(nn.Module):
    """One layer to a module, so that TimelyFL can freeze each by itself."""

    def __init__(self, cells: nn.RNNBase) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        states: torch.Tensor = self.cells(x)[0]
        return states


class _SwapTimeAndChannels(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2)


def lstm(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The Shakespeare network of McMahan et al. (arXiv 1602.05629). It maps (N, T) to (N, classes, T)."""
    return nn.Sequential(
        nn.Embedding(classes, 8),
        _Recurrent(nn.LSTM(8, 256, batch_first=True)),
        _Recurrent(nn.LSTM(256, 256, batch_first=True)),
        *(nn.Linear(256, classes), _SwapTimeAndChannels()),
    )


def keyword(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Two convolutions over time, a GRU whose states are averaged, and two linear layers."""
    channels, coefficients, _ = shape
    return nn.Sequential(
        nn.Flatten(1, 2),
        *(nn.Conv1d(channels * coefficients, 64, 5, stride=2, padding=2), nn.GroupNorm(4, 64), nn.ReLU()),
        *(nn.Conv1d(64, 96, 5, stride=2, padding=2), nn.GroupNorm(4, 96), nn.ReLU()),
        *(_SwapTimeAndChannels(), _Recurrent(nn.GRU(96, 64, batch_first=True)), _SwapTimeAndChannels()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, classes)),
    )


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
    smallest_sides = {"cnn": 4 if math.prod(shape) <= _SMALL_INPUT else 12, "fedavg-cnn": 4, "fedopt-cnn": 6}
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
