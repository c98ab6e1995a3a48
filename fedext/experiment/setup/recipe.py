"""How an experiment's clients train, in a simulation and on a device alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from flwr.clientapp import ClientApp
from torch.utils.data import Dataset

from fedext.clients.torch_client import NodeData, TorchClient
from fedext.core.errors import FedextError, SettingError
from fedext.tasks import references
from fedext.tasks.models import loss_of, model_builder

_CROP_MARGIN = 8  # an eighth of the side: the 4 pixels that are usual for CIFAR


@dataclass(frozen=True)
class Recipe:
    """`client` names a class or function that takes TorchClient's arguments and gives a ClientApp."""

    model: str
    input_shape: tuple[int, ...]
    classes: int
    client: str | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    augment: str | None = None
    takes_tokens: bool = False

    @property
    def extras(self) -> dict[str, Any]:
        """Return what departs from TorchClient with plain SGD."""
        names = ("client", "momentum", "weight_decay", "augment", "takes_tokens")
        return {name: value for name in names if (value := getattr(self, name)) and value != "none"}

    def model_builder(self) -> Callable[[], torch.nn.Module]:
        return model_builder(
            self.model, self.input_shape, self.classes, torch.long if self.takes_tokens else torch.float32
        )

    def client_app(self, train: NodeData, test: NodeData, device: str, stack: bool | None = None) -> ClientApp:
        if "augment" in self.extras:
            augmented = partial(Augmented, transform=self._transform())
            train = (
                (lambda context, own=train: augmented(own(context))) if callable(train) else [*map(augmented, train)]
            )
        arguments: dict[str, Any] = {"test_data": test, "device": device} | ({} if stack is None else {"stack": stack})
        if loss := loss_of(self.model, self.classes):
            arguments["loss"] = loss
        if options := {name: value for name, value in self.extras.items() if name in ("momentum", "weight_decay")}:
            arguments["optimizer"] = partial(torch.optim.SGD, **options)
        if self.client is None:
            return TorchClient(self.model_builder(), train, **arguments)
        return _own_client(self.client, self.model_builder(), train, **arguments)

    def judge(self, client: ClientApp, device: str) -> TorchClient:
        """Return the client whose first model and evaluation the server uses."""
        if isinstance(client, TorchClient):
            return client
        plain = replace(self, client=None).client_app([], [], device)
        assert isinstance(plain, TorchClient)
        return plain

    def _transform(self) -> Any:
        from torchvision.transforms import v2

        if len(self.input_shape) != 3:
            raise SettingError(f"--augment is for images, and these inputs have the shape {list(self.input_shape)}.")
        size = self.input_shape[1:]
        steps = {"crop": v2.RandomCrop(size, max(1, min(size) // _CROP_MARGIN)), "flip": v2.RandomHorizontalFlip()}
        return v2.Compose([steps[name] for name in str(self.augment).split("-")])


class Augmented(Dataset[Any]):
    """Its draws come from PyTorch's global generator, which a simulation seeds for each task."""

    def __init__(self, examples: Any, transform: Any) -> None:
        self._examples, self._transform = examples, transform

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        inputs, target = self._examples[index]
        return self._transform(inputs), target


def _own_client(reference: str, *arguments: Any, **keywords: Any) -> ClientApp:
    kind = references.load("--client", reference)
    takes = "It must take TorchClient's arguments, (model, data, **options), and give a ClientApp."
    try:
        client = kind(*arguments, **keywords)
    except FedextError:
        raise
    except Exception as error:
        raise SettingError(f"--client {reference} failed with {type(error).__name__}: {error}. {takes}") from error
    if not isinstance(client, ClientApp):
        raise SettingError(f"--client {reference} gave {type(client).__name__}. {takes}")
    return client
