"""Networks and data that two cores can train some thousand times."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn
from torch.utils.data import TensorDataset

from fedext.tasks.datasets import fashion_mnist

Pair = tuple[TensorDataset, TensorDataset]


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """784-64-64-10 on Fashion-MNIST, with 55,050 weights. At half the resolution it has 17,418."""
    return _layers(math.prod(shape), 64, 64, classes)


def deep(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Five layers, of which none has half of the weights."""
    return _layers(math.prod(shape), 48, 64, 64, 64, classes)


def _layers(*widths: int) -> nn.Module:
    *hidden, last = (nn.Linear(*sizes) for sizes in pairwise(widths))
    return nn.Sequential(nn.Flatten(), *(part for layer in hidden for part in (layer, nn.ReLU())), last)


def fashion(folder: Path | None = None, examples: int = 20_000) -> Pair:
    """The first training images of Fashion-MNIST, and 5,000 test images, all at 14 by 14 pixels."""
    data = fashion_mnist(folder)
    train, test = (
        TensorDataset(nn.functional.avg_pool2d(part.tensors[0][:count], 2), part.tensors[1][:count])
        for part, count in ((data.train, examples), (data.test, 5000))
    )
    return train, test


def fashion_8000(folder: Path | None = None) -> Pair:
    return fashion(folder, 8000)


def fashion_2000(folder: Path | None = None) -> Pair:
    return fashion(folder, 2000)


def fashion_600(folder: Path | None = None) -> Pair:
    return fashion(folder, 600)


def even_or_odd(folder: Path | None = None) -> Pair:
    """1,000 images, labelled by whether their class is odd. As the test set too, they give the training loss.

    Each is there five times for training, so that the fifth which tuning holds out measures that same loss.
    """
    images, classes = (tensor[:1000] for tensor in fashion_mnist(folder).train.tensors)
    examples = (images - images.min()) / (images.max() - images.min()), classes % 2
    return TensorDataset(*(torch.cat([tensor] * 5) for tensor in examples)), TensorDataset(*examples)


def fortunes() -> TensorDataset:
    """Which of the 20 largest files of Debian's `fortunes` is a saying from? It has about 14 of the 2,000 words."""
    files = (path for path in Path("/usr/share/games/fortunes").iterdir() if not path.suffix and path.is_file())
    sayings = sorted((path.read_text(errors="replace").split("\n%\n") for path in sorted(files)), key=len)[-20:]
    words = CountVectorizer(max_features=2000, binary=True).fit_transform(one for file in sayings for one in file)
    labels = np.repeat(range(len(sayings)), list(map(len, sayings)))
    return TensorDataset(torch.tensor(words.toarray(), dtype=torch.float32), torch.tensor(labels))
