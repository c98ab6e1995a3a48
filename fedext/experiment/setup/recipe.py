"""How an experiment's clients train, in a simulation and on a device alike."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from flwr.clientapp import ClientApp

from fedext.clients.augmentation import Augmentation, Augmented
from fedext.clients.factories import reusing
from fedext.clients.operations import count_gflop
from fedext.clients.torch_client import NodeData, TorchClient
from fedext.core.errors import FedextError, SettingError
from fedext.experiment.options.names import OPTIMIZERS, is_pretrained, metric_parts, optimizer_of
from fedext.experiment.options.spec import Spec
from fedext.tasks import references
from fedext.tasks.data import Data
from fedext.tasks.models import loss_of, model_builder
from fedext.tasks.pretrained import Pretrained
from fedext.tasks.tokens import collate

_NOT_OPTIONS = ("takes_tokens", "parts", "padding", "predicts_words")


@dataclass(frozen=True)
class Recipe:
    """`training` holds the options that the clients follow, where they depart from TorchClient with plain SGD.

    Beside those, `takes_tokens` says that inputs are integers, and `parts` names a strategy's own, as module:Class.
    Of a pretrained model, `padding` is the token that fills a batch, and `predicts_words` says that there is no label.
    """

    model: str
    input_shape: tuple[int, ...]
    classes: int
    training: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Spec, data: Data) -> Self:
        training = {one.name: value for one, value in spec.given().items() if one.on_client and value != one.neutral}
        training = {name: list(value) if isinstance(value, tuple) else value for name, value in training.items()}
        tokens: dict[str, Any] = {} if data.example.is_floating_point() else {"takes_tokens": True}
        if "text" in data.encoding:
            tokens |= {"padding": data.encoding["text"]["padding"], "predicts_words": "label" not in data.encoding}
        return cls(str(spec.model), data.input_shape, data.classes, training | tokens)

    @property
    def options(self) -> Spec:
        """Raise a TypeError if one is from a later release."""
        return Spec(**{name: value for name, value in self.training.items() if name not in _NOT_OPTIONS})

    @property
    def pretrained(self) -> Pretrained | None:
        if not is_pretrained(self.model):
            return None
        options, labels = self.options, None if self.training["predicts_words"] else self.classes
        lora = options.lora_rank, options.lora_alpha, tuple(options.lora_targets)
        return Pretrained(self.model, labels, self.training["padding"], *lora)

    def model_builder(self) -> Callable[[], torch.nn.Module]:
        if self.pretrained:
            return self.pretrained
        return model_builder(self.model, self.input_shape, self.classes, self._input_type)

    def step_gflop(self, batch_size: int) -> float:
        """Count a step on blank inputs, which a run's folder is enough to make. A text has its full length."""
        blank = torch.zeros(batch_size, *self.input_shape, dtype=self._input_type)
        with torch.random.fork_rng(devices=[]):
            return count_gflop(self.model_builder()(), blank)

    def client_app(
        self, train: NodeData, test: NodeData, device: str, stack: bool | None = None, reuses_model: bool = False
    ) -> ClientApp:
        options = self.options
        if options.augment:
            augmented = partial(Augmented, augmentation=self._augmentation(options.augment))
            train = (
                (lambda context, own=train: augmented(own(context))) if callable(train) else [*map(augmented, train)]
            )
        arguments: dict[str, Any] = {"test_data": test, "device": device} | ({} if stack is None else {"stack": stack})
        if loss := loss_of(self.model, self.classes):
            arguments["loss"] = loss
        if optimizer := self._optimizer():
            arguments["optimizer"] = optimizer
        if self.pretrained:
            arguments |= {"exchange": "trainable", "collate": partial(collate, padding=self.pretrained.padding)}
        arguments |= {name: self.training[name] for name in ("clip_norm", "mixed_precision") if name in self.training}
        if functions := {name: function for _, name, function in map(metric_parts, options.also_metrics) if function}:
            arguments["metrics"] = {name: references.load("--metric", one) for name, one in functions.items()}
        if parts := self.training.get("parts"):
            arguments["parts"] = [references.load("the client part", part) for part in parts]
        if options.client is None:
            build = self.model_builder()
            return TorchClient(reusing(build) if reuses_model and not self.pretrained else build, train, **arguments)
        return _own_client(options.client, self.model_builder(), train, **arguments)

    def judge(self, client: ClientApp, device: str) -> TorchClient:
        """Return the client whose first model and evaluation the server uses."""
        if isinstance(client, TorchClient):
            return client
        plain = replace(self, training=self.training | {"client": None}).client_app([], [], device)
        assert isinstance(plain, TorchClient)
        return plain

    @property
    def _input_type(self) -> torch.dtype:
        return torch.long if self.training.get("takes_tokens") else torch.float32

    def _optimizer(self) -> Callable[..., torch.optim.Optimizer] | None:
        given = {name: self.training[name] for name in ("momentum", "weight_decay") if name in self.training}
        if (name := optimizer_of(self.model, self.options.optimizer)) == "sgd":
            return partial(torch.optim.SGD, **given) if given else None
        if "momentum" in given:
            raise SettingError(f"--momentum is for SGD, and {name} has its own. Leave it out, or add --optimizer sgd.")
        return partial(getattr(torch.optim, OPTIMIZERS[name]), **{"weight_decay": 0.0} | given)

    def _augmentation(self, augment: str) -> Augmentation:
        if len(self.input_shape) != 3:
            raise SettingError(f"--augment is for images, and these inputs have the shape {list(self.input_shape)}.")
        return Augmentation(crops="crop" in augment, flips="flip" in augment)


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
