"""The work that every contender does. Each is run as: python -m MODULE WORK [VARIANT]"""

import csv
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedext.clients.augmentation import Augmentation
from fedext.tasks.datasets import Data, fashion_mnist, share_out
from fedext.tasks.loaders.text import LENGTH, from_windows
from fedext.tasks.models import MODELS

BATCH = 10
DEVICE = os.getenv("SPEED_DEVICE", "cpu")
_MORE_ROUNDS = 1 if DEVICE == "cpu" else 3
DATA_DIR = Path(os.getenv("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
TICKETS, PRETRAINED = Path(__file__).parents[2] / "examples/tickets.csv", "sentence-transformers/all-MiniLM-L6-v2"
_FASHION: dict[str, object] = {"dataset": "fashion-mnist", "data-dir": DATA_DIR}


@cache
def fashion() -> Data:
    return fashion_mnist(DATA_DIR)


@cache
def fashion_with_few_tests() -> Data:
    return replace(fashion(), test=TensorDataset(*fashion().test[:1000]))


@cache
def characters() -> Data:
    """The help texts that come with Python."""
    points = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8).astype(np.uint32)
    windows = points[: len(points) - len(points) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    parts = [windows[200:], windows[:200]]
    data = from_windows(parts, [np.zeros(len(part), int) for part in parts], "topics")
    return Data(data.train, data.test, data.classes)


@cache
def tickets() -> Data:
    from transformers import AutoTokenizer

    with TICKETS.open(newline="") as file:
        texts, teams = zip(*list(csv.reader(file))[1:], strict=True)
    tokenizer: Any = AutoTokenizer
    tokens = tokenizer.from_pretrained(PRETRAINED)(list(texts), padding=True, return_tensors="pt")["input_ids"]
    names, labels = np.unique(teams, return_inverse=True)
    return Data.holding_out(TensorDataset(tokens, torch.tensor(labels)), len(names))


def with_dropout(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, classes))


class Adapted(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        import peft
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        base = AutoModelForSequenceClassification.from_pretrained(PRETRAINED, num_labels=classes)
        self.inner = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))

    def forward(self, tokens: torch.Tensor) -> Any:
        tokens = tokens[:, : int(tokens.count_nonzero(1).max())]
        return self.inner(input_ids=tokens, attention_mask=tokens != 0).logits


@dataclass(frozen=True)
class Work:
    """`options` tell `fedext run` of the data and the model."""

    build: Callable[[tuple[int, ...], int], nn.Module]
    rounds: int
    options: Mapping[str, object] = field(default_factory=dict)
    data: Callable[[], Data] = fashion
    clients: int = 100
    cohort: int = 50
    steps: int = 20
    rate: float = 0.05
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD
    augmentation: Augmentation | None = None

    def model(self) -> nn.Module:
        return self.build(self.data().input_shape, self.data().classes).to(DEVICE).train()

    def first_model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.model()

    def examples(self, client: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a client's inputs, its targets, and the order of those that one update goes through."""
        x, y = _partitions(self.data, self.clients)[client]
        epochs = -(-self.steps * BATCH // len(y))
        return x, y, torch.cat([torch.randperm(len(y), device=DEVICE) for _ in range(epochs)])[: self.steps * BATCH]

    def varied(self, images: torch.Tensor) -> torch.Tensor:
        """One image at a time, as a data set with torchvision's transforms does it."""
        return torch.stack([self.augmentation(image) for image in images]) if self.augmentation else images

    def train(self, model: nn.Module, client: int) -> None:
        """A client's update, as anyone would write it."""
        x, y, order = self.examples(client)
        optimizer = self.optimizer([p for p in model.parameters() if p.requires_grad], lr=self.rate)
        for batch in order.split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(self.varied(x[batch])), y[batch]).backward()
            optimizer.step()

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        x, y = (tensor.to(DEVICE) for tensor in self.data().test.tensors)
        return float((model.eval()(x).argmax(1) == y).float().mean())


@cache
def _partitions(data: Callable[[], Data], clients: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    parts = (data().train[list(part.indices)] for part in share_out(data(), "iid", clients, seed=0)[0])
    return [(x.to(DEVICE), y.to(DEVICE)) for x, y in parts]


def travelling(model: nn.Module) -> dict[str, torch.Tensor]:
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {name: array for name, array in model.state_dict().items() if name not in frozen}


def _built_in(name: str, rounds: int, options: Mapping[str, object] = _FASHION, **more: Any) -> Work:
    return Work(MODELS[name], rounds, {"model": name, **options}, **more)


_DROPOUT = _FASHION | {"model": f"{__name__}:with_dropout"}
_LORA = {"dataset": TICKETS, "text-column": "message", "label": "team", "model": f"hf:{PRETRAINED}", "lora-rank": 8}
_WORKS = {
    "linear": _built_in("linear", 30),
    "mlp": _built_in("mlp", 16),
    "cnn": _built_in("cnn", 12),
    "dropout": Work(with_dropout, 16, _DROPOUT),
    "adam": Work(with_dropout, 12, _DROPOUT | {"optimizer": "adam"}, rate=0.001, optimizer=torch.optim.Adam),
    "resnet20": _built_in(
        "resnet20", 3, {"dataset": f"{__name__}:fashion_with_few_tests"}, data=fashion_with_few_tests, steps=4
    ),
    "crop-flip": _built_in("cnn", 6, _FASHION | {"augment": "crop-flip"}, augmentation=Augmentation(True, True)),
    "lstm": _built_in("lstm", 3, {"dataset": f"{__name__}:characters"}, data=characters, cohort=6, rate=1.0),
    "lora": Work(Adapted, 3, _LORA, tickets, clients=10, cohort=6, rate=0.001, optimizer=torch.optim.Adam),
}
WORKS = {name: replace(work, rounds=work.rounds * _MORE_ROUNDS) for name, work in _WORKS.items()}
