"""Models for images, and for anything else of shape (channels, height, width)."""

import math
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from fedext.tasks.models.dense import SMALL_INPUT

_VGG11_STAGES = ((64,), (128,), (256, 256), (512, 512), (512, 512))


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


def resnet18_gn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """ResNet-18 with group norm, two groups to a layer, in place of batch norm: Reddi et al.'s for CIFAR-100."""
    return from_torchvision("resnet18", shape, classes, norm_layer=partial(nn.GroupNorm, 2))


class _GreyAsColour(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.expand(-1, 3, -1, -1)


def from_torchvision(name: str, shape: tuple[int, ...], classes: int, **options: object) -> nn.Module:
    """Build it with random weights."""
    from torchvision.models import get_model

    if name in ("googlenet", "inception_v3"):  # their auxiliary heads would make training return a tuple
        options |= {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        options |= {"image_size": shape[1]}
    model: nn.Module = get_model(name, weights=None, num_classes=classes, **options)
    return nn.Sequential(_GreyAsColour(), model) if shape[0] == 1 else model
