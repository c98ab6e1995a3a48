"""A ClientApp for any PyTorch model, data set, loss and optimiser."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Literal, TypeAlias

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import Dataset

from fedext.clients.batches import Batches, Collate
from fedext.clients.factories import SharedBase, WholeModels
from fedext.clients.losses import Loss, classification_loss, placed
from fedext.clients.metrics import Metric
from fedext.clients.models import copy_of
from fedext.clients.mods import with_compression
from fedext.clients.products import quick_products
from fedext.clients.scoring import all_batches, score
from fedext.clients.stacked.examination import CannotStack, StackableModel
from fedext.clients.stacked.stacker import TorchStacker
from fedext.clients.stepping import OPTIMIZER_KEYS, StepOptions, make_optimizer
from fedext.clients.trainer import (
    batch_size_of,
    draw_seeds,
    idle_task,
    load_personal,
    merged_config,
    run_task,
    unpacked,
    with_own,
)
from fedext.clients.training import Part, Training
from fedext.core import checks, keys
from fedext.core.errors import SettingError
from fedext.runtime.settings import EvaluateFn
from fedext.wire import flower, records

NodeData: TypeAlias = Sequence[Dataset[Any]] | Callable[[Context], Dataset[Any]]

_LARGEST_WORTH_STACKING = 64 * 2**20  # bytes: only a few larger models fit into what is trained ahead
_SCHEDULES = ("lr-schedule", "lr_schedule")
_BESIDE_TASKS = {"initial_arrays", "model", "evaluate_fn", "_evaluate", "_score"}
_PRECISIONS = {None: None, "bfloat16": torch.bfloat16, "float16": torch.float16}


class TorchClient(ClientApp):
    """Trains as the request's config says, falling back on the run config.

    It reads `local-steps` (or else `local-epochs`, 1 if absent), `batch-size` (32 if absent) and `lr`, and follows
    every instruction of fedext's strategies. A request may also set `momentum` and `weight-decay`. Each task gets a
    fresh model and optimiser.

    Parameters
    ----------
    model
        A function that builds the model, or a model to copy.
    data, test_data
        One data set for each partition, or a function from a node's `Context` to its data set.
        `test_data` is needed only for federated evaluation.
    loss
        A function of (outputs, targets) that returns the batch's mean loss.
    optimizer
        Called with the parameters, and with `lr` if the config holds one. The default is plain SGD.
    collate
        Turns a list of examples into (inputs, targets). Inputs that are a list or a dict become several arguments.
    device
        "auto" takes CUDA where there is one.
    mods
        Flower mods.
    stack
        Whether `simulate` trains the tasks in flight as one batch. None does where that is possible and pays.
    parts
        Further `Part`s, for instructions that are not fedext's.
    exchange
        What travels: "all" of the state dict, or only what is "trainable". Frozen weights are then built once for
        each process, under a fixed seed, and checked against the server's by a digest.
    clip_norm
        Shorten each step's gradient to this L2 norm.
    mixed_precision
        Train under `torch.autocast` in "bfloat16" or "float16".
    metrics
        Further scores of an evaluation, by name. Each is a function of (outputs, targets) for a whole test set.
    """

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module],
        data: NodeData,
        *,
        test_data: NodeData | None = None,
        loss: Loss = classification_loss,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        collate: Collate | None = None,
        device: str | torch.device = "auto",
        mods: Sequence[Any] = (),
        stack: bool | None = None,
        parts: Sequence[type[Part]] = (),
        exchange: Literal["all", "trainable"] = "all",
        clip_norm: float | None = None,
        mixed_precision: Literal["bfloat16", "float16"] | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        super().__init__(mods=with_compression(mods))
        if not callable(model):
            raise SettingError(f"model must be an nn.Module or a function that builds one, not {type(model).__name__}.")
        if isinstance(loss, type) or not callable(loss):
            raise SettingError("loss must be a function or an instance, such as nn.CrossEntropyLoss().")
        if isinstance(data, Dataset) or isinstance(test_data, Dataset):
            raise SettingError("Give a list of data sets, one for each partition, or a function of the Context.")
        if not (optimizer is None or callable(optimizer)):
            raise SettingError("optimizer must build one, as partial(torch.optim.SGD, momentum=0.9) does.")
        is_whole = checks.one_of("exchange", exchange, ["all", "trainable"]) == "all"
        self._models = WholeModels(model) if is_whole else SharedBase(model)
        checks.optional_positive("clip_norm", clip_norm)
        checks.one_of("mixed_precision", mixed_precision, [*_PRECISIONS])
        self._options = StepOptions(clip_norm, _PRECISIONS[mixed_precision])
        self._data, self._test_data, self._collate = data, test_data, collate
        self._loss, self._optimizer, self._device = loss, optimizer, device
        self._stack, self._has_mods = checks.one_of("stack", stack, [None, True, False]), bool(mods)
        if not (isinstance(metrics or {}, Mapping) and all(map(callable, (metrics or {}).values()))):
            raise SettingError('metrics must hold functions of (outputs, targets) by name, such as {"kappa": kappa}.')
        self._parts, self._metrics = with_own(parts), dict(metrics or {})
        self.train()(self._train)
        self.evaluate()(self._evaluate)

    def initial_arrays(self, seed: int = 0) -> ArrayRecord:
        """Return the arrays that travel, of a model that is built under this seed."""
        return self._models.first_arrays(seed, partial(pick_device, self._device))

    def model(self, arrays: ArrayRecord) -> nn.Module:
        """Return a whole model of your own with these arrays, such as a run's `result.arrays`."""
        model = self._models.loaded(arrays, pick_device(self._device))
        return copy_of(model) if isinstance(self._models, SharedBase) else model

    def evaluate_fn(self, dataset: Dataset[Any]) -> EvaluateFn:
        """Return an `evaluate_fn` that gives the global model's loss and accuracy on `dataset`."""

        def evaluate(version: int, arrays: ArrayRecord) -> MetricRecord:
            data = Batches(dataset, pick_device(self._device), self._collate)
            return MetricRecord({**self._score(self._models.loaded(arrays, pick_device(self._device)), data)})

        return evaluate

    @contextmanager
    def following(self, parts: Sequence[type[Part]]) -> Iterator[None]:
        """For `simulate`, which hands on a strategy's `client_parts`."""
        before, self._parts = self._parts, with_own([*self._parts, *parts])
        try:
            yield
        finally:
            self._parts = before

    def device_name(self) -> str:
        """For `simulate`, whose workers ask for GPUs only if they may use them."""
        return str(self._device)

    def stacker(self) -> TorchStacker | None:
        """For `simulate`. The answer follows from the model and the settings, never from a timing."""
        if self._stack is False:
            return None
        try:
            if self._has_mods or self._collate or callable(self._data) or self._is_altered():
                raise CannotStack("it has mods, a collate function, a function for its data, or methods of its own")
            if not isinstance(self._models, WholeModels) or self._options.precision:
                raise CannotStack("it keeps frozen weights at home, or mixes precisions")
            device, largest = pick_device(self._device), math.inf if self._stack else _LARGEST_WORTH_STACKING
            training = placed(self._loss, device), self._optimizer, self._options.clip_norm
            model = StackableModel(self._models.build, self._data, *training, device, largest)
        except CannotStack as reason:
            if self._stack:
                raise SettingError(f"This client cannot be stacked: {reason}.") from None
            flower.log.info("This client cannot be stacked: %s.", reason)
            return None
        return TorchStacker(model, self._data, device, self._parts, [*OPTIMIZER_KEYS, *_SCHEDULES, keys.FROZEN_DIGEST])

    def _is_altered(self) -> bool:
        """A subclass may set itself up, add methods, and change what only the server calls."""
        methods = {name for name in dir(TorchClient) if callable(getattr(TorchClient, name))} - _BESIDE_TASKS
        methods = {name for name in methods if name == "__call__" or not name.startswith("__")}
        return any(name in vars(self) or getattr(type(self), name) != getattr(TorchClient, name) for name in methods)

    def _train(self, message: Message, context: Context) -> Message:
        request = records.config_of(message.content)
        for key in filter(request.__contains__, _SCHEDULES):
            raise SettingError(f"A client follows no {key}. Leave it out, and have configure_train set each lr.")
        config, device = merged_config(request, context), pick_device(self._device)
        data = self._batches(self._data, context)
        order_seed, sample_seed = draw_seeds()
        model = self._model_of(message)
        if not data.size:
            return idle_task(model, config, self._parts).reply(message)
        batch_size = batch_size_of(config)
        training = Training(
            model=model,
            loss=placed(self._loss, device),
            optimizer=make_optimizer(self._optimizer, model, config, request),
            batches=data.shuffled(batch_size, order_seed),
            sample=lambda count, size: islice(data.shuffled(size, sample_seed), count),
            everything=partial(all_batches, model, data),
            options=self._options,
            withheld=set(self._models.kept_home(device)),
            batch_size=batch_size,
            examples=data.size,
            epoch_steps=math.ceil(data.size / batch_size),
            config=config,
            state=context.state,
            received=unpacked(records.array_records(message.content).get(keys.ATTACHMENTS), model, device),
        )
        with self._models.guarding(device), quick_products(model):
            return run_task(training, self._parts).reply(message)

    def _evaluate(self, message: Message, context: Context) -> Message:
        if self._test_data is None:
            raise SettingError("Federated evaluation needs test_data: give it, or set fraction_evaluate=0.")
        data = self._batches(self._test_data, context)
        if not data.size:  # as an error, since Flower's strategies refuse a reply with fewer metrics than the others
            return flower.error_reply(message, flower.CLIENT_RAISED, "the node has no test data")
        scores = self._score(model := self._model_of(message), data)
        if records.config_of(message.content).get(keys.EVALUATE_PERSONAL):
            # Until its first task, a node has only the shared model.
            personal = self._score(model, data) if load_personal(model, context) else scores
            scores = scores | {f"personal-{name}": value for name, value in personal.items()}
        return Message(
            RecordDict({"metrics": MetricRecord({keys.NUM_EXAMPLES: data.size, **scores})}), reply_to=message
        )

    def _score(self, model: nn.Module, data: Batches) -> dict[str, float]:
        with self._options.autocast(device := pick_device(self._device)):
            return score(model, data, placed(self._loss, device), self._metrics)

    def _model_of(self, request: Message) -> nn.Module:
        device = pick_device(self._device)
        self._models.check_request(records.config_of(request.content), device)
        return self._models.loaded(records.model_of(request)[1], device)

    def _batches(self, source: NodeData, context: Context) -> Batches:
        if callable(source):
            dataset = source(context)
        elif (nodes := context.node_config.get("num-partitions", len(source))) != len(source):
            raise SettingError(f"There are {len(source)} data sets for {nodes} nodes. Give one for each.")
        elif isinstance(partition := context.node_config.get("partition-id"), int) and 0 <= partition < len(source):
            dataset = source[partition]
        else:
            raise SettingError(f"There are {len(source)} data sets, but this node's partition-id is {partition}.")
        return Batches(dataset, pick_device(self._device), self._collate)


def pick_device(device: str | torch.device) -> torch.device:
    """Decide on the machine that trains, which need not be the one that built the client."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise SettingError(f"The device must be auto, cpu, cuda or cuda:N, not {device!r}.") from None
    # The driver's tools may count a GPU that this build of PyTorch cannot use.
    if chosen.type == "cuda" and not (torch.cuda.is_available() and (chosen.index or 0) < torch.cuda.device_count()):
        raise SettingError(f"This machine has no CUDA device {str(device)!r}. Choose cpu or auto.")
    if chosen.type not in ("cpu", "cuda"):
        try:
            torch.zeros((), device=chosen).item()
        except Exception:  # each kind of device has its own error
            raise SettingError(f"This machine has no device {str(device)!r}. Choose cpu or auto.") from None
    return chosen
