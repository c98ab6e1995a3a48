"""The networks that `--model` names. Each is built from the shape of one input and the number of classes."""

import math
from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn

from fedext.tasks.references import import_torchvision

SMALL_INPUT = 256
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
    widths = [math.prod(shape), *([64] if math.prod(shape) <= SMALL_INPUT else [200, 200])]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """LeNet-5 with ReLU and max pooling. Small images get 3 by 3 kernels."""
    channels, height, width = shape
    kernel, shrink = (3, 0) if math.prod(shape) <= SMALL_INPUT else (5, 4)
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
