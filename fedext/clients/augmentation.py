"""Random crops and flips of images: one at a time, or a stack's batches at once with the same draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

_CROP_MARGIN = 8  # an eighth of the side: the 4 pixels that are usual for CIFAR


@dataclass(frozen=True)
class Augmentation:
    """It draws as torchvision's RandomCrop and RandomHorizontalFlip do."""

    crops: bool
    flips: bool

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        if self.crops:
            (height, width), margin = image.shape[1:], _margin(image)
            top, left = (int(torch.randint(2 * margin + 1, ())) for _ in range(2))
            image = torch.nn.functional.pad(image, [margin] * 4)[:, top : top + height, left : left + width]
        return image.flip(2) if self.flips and torch.rand(1) < 0.5 else image

    def stacked(self, images: torch.Tensor, generators: Sequence[torch.Generator]) -> torch.Tensor:
        """Vary a batch for each generator."""
        count, size, _, height, width = images.shape
        margin = _margin(images) * self.crops
        shifts, chances = _draws(generators, (size, 2 * self.crops + self.flips), 2 * margin + 1)
        draws = torch.cat([shifts[..., : 2 * self.crops], chances[..., -1:] < 0.5], 2).view(count * size, -1)
        draws = draws.to(images.device, non_blocking=True)
        rows, columns = (torch.arange(side, device=images.device).expand(len(draws), -1) for side in (height, width))
        if self.flips:
            columns = columns.where(draws[:, -1:] == 0, width - 1 - columns)
        if self.crops:
            rows, columns = rows + draws[:, :1], columns + draws[:, 1:2]
        places = (rows.unsqueeze(2) * (width + 2 * margin) + columns.unsqueeze(1)).view(len(draws), 1, -1)
        padded = torch.nn.functional.pad(images, [margin] * 4).flatten(0, 1).flatten(2)
        return padded.gather(2, places.expand(-1, padded.shape[1], -1)).view(images.shape)


def _margin(images: torch.Tensor) -> int:
    return max(1, min(images.shape[-2:]) // _CROP_MARGIN)


def _draws(generators: Sequence[torch.Generator], shape: tuple[int, int], below: int) -> Sequence[torch.Tensor]:
    """An image takes integers and a fraction in turn. Either uses one draw, so all of them are read both ways."""
    integers, fractions = [], []
    for generator in generators:
        state = generator.get_state()
        integers.append(torch.randint(below, shape, generator=generator))
        fractions.append(torch.rand(shape, generator=generator.set_state(state)))
    return torch.stack(integers), torch.stack(fractions)


class Augmented(Dataset[Any]):
    """Its draws come from PyTorch's global generator, which a simulation seeds for each task."""

    def __init__(self, examples: Any, augmentation: Augmentation) -> None:
        self.examples, self.augmentation = examples, augmentation

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        inputs, target = self.examples[index]
        return self.augmentation(inputs), target
