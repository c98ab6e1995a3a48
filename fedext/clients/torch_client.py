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
    """A whole ClientApp, made from a PyTorch model and each node's data.

    Each task gets a fresh model and optimiser, and follows every instruction of fedext's strategies. The client reads
    `lr`, `batch-size` (32 if absent) and `local-steps`, or else `local-epochs` (1 if absent), from the request and then
    from the run config.

    Parameters
    ----------
    model
        A function that builds the model, or a model to copy.
    data
        One data set for each `partition-id`, or a function from a node's `Context` to its data set. A data set needs a
        length. An iterable one is read from a random place.
    test_data
        The same, for evaluation on the nodes.
    loss
        A function of (outputs, targets) that returns the batch's mean loss. The default is cross-entropy.
    optimizer
        Called with the parameters, and with `lr` if the config holds one, as `partial(torch.optim.SGD, momentum=0.9)`
        can be. The default is plain SGD.
    collate
        Turns a list of examples into (inputs, targets), where examples are not such pairs. Inputs that are a list or a
        dict become several arguments of the model.
    device
        Where it trains. "auto" takes CUDA where there is one.
    mods
        Flower mods. `compression_mod` is added, after any `repeatable_mod`, `DurableState` and `LatencyMod` at the
        start of the list.
    stack
        Whether `simulate` [trains many tasks as one batch](docs/reference/simulation.md#stacked-training). By default
        it does where that is possible and pays.
    parts
        Further `Part`s, for instructions that are not fedext's.
    exchange
        What travels: "all" of the state dict, or only what is ["trainable"](docs/reference/clients.md#frozen-weights).
    clip_norm
        Shortens each step's gradient, with any proximal term, to this L2 norm.
    mixed_precision
        Trains and evaluates under `torch.autocast`. A float16 step that overflows is done again at a lower scale, and
        not skipped.
    metrics
        Further [scores](docs/reference/metrics.md) of an evaluation, by name. Each is a function of (outputs, targets)
        for a whole test set.

    Examples
    --------
    Two nodes learn to tell two points apart:

    >>> import torch
    >>> from flwr.app import ConfigRecord
    >>> from torch.utils.data import TensorDataset
    >>> from fedext import Fleet, simulate
    >>> from fedext.clients import TorchClient
    >>> from fedext.strategies import FedBuff
    >>> points = TensorDataset(torch.eye(2), torch.tensor([0, 1]))
    >>> client = TorchClient(lambda: torch.nn.Linear(2, 2), [points, points], device="cpu")
    >>> config = ConfigRecord({"lr": 0.5, "local-steps": 20, "batch-size": 2})
    >>> result = simulate(
    ...     FedBuff(), client, client.initial_arrays(), Fleet.equal(2),
    ...     num_rounds=2, train_config=config, evaluate_fn=client.evaluate_fn(points),
    ... )
    >>> result.evaluate_metrics_serverapp[2]["accuracy"]
    1.0
    >>> client.model(result.arrays)(torch.eye(2)).argmax(1).tolist()
    [0, 1]

    Notes
    -----
    - A request may also set `momentum` and `weight-decay`, if the optimiser has them. It may not set `lr-schedule`: to
      change `lr` during a run, override the strategy's `configure_train`.
    - Batches are always full, because an epoch's last one is topped up from the next shuffle.
    - A model that has arrays outside its state dict, such as fixed random features, is always built under one seed, so
      that all nodes have the same.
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
        """Return a run's first arrays: those that travel, of a model that is built under this seed."""
        return self._models.first_arrays(seed, partial(pick_device, self._device))

    def model(self, arrays: ArrayRecord) -> nn.Module:
        """Return a whole model of your own with these arrays, such as a run's `result.arrays`."""
        model = self._models.loaded(arrays, pick_device(self._device))
        return copy_of(model) if isinstance(self._models, SharedBase) else model

    def evaluate_fn(self, dataset: Dataset[Any]) -> EvaluateFn:
        """Return an `evaluate_fn` for the server, which scores the global model on `dataset`."""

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
