"""A client can be stacked if all of these hold:

- **The model** is one that `torch.func.vmap` can run, in single or double precision. It may have batch norm, dropout
  and embeddings. It may not have recurrent layers, tied weights, an `EmbeddingBag`, sparse gradients, hooks, control
  flow that depends on the data, or random numbers from Python or NumPy.
- **The data** is a list of `TensorDataset`s of (inputs, targets), or of `Subset`s of those. `--augment` is fine, but a
  transform of your own, `collate` or a function for the data is not.
- **The optimiser** is SGD, Adam or AdamW, with all weights in one group at the config's `lr`. It may have any momentum
  and weight decay, and the client any `clip_norm`.
- **The client** is a `TorchClient`, or a subclass that leaves training as it is. It has no mods, `mixed_precision` or
  `exchange="trainable"`.

Before a run, two steps are tried both ways (on a GPU without TF32), and the client is not stacked if they differ.
Behaviour that sets in only later escapes this trial. Under PyTorch 2.4, only a plain row of convolutions and linear
layers passes it.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn
from torch.utils.data import Dataset

from fedext.clients.batches import PADDING, Batches
from fedext.clients.losses import Loss, loss_on
from fedext.clients.models import copy_of, frozen_in, load_weights, set_training, without_cudnn
from fedext.clients.parts import start_metrics
from fedext.clients.scoring import all_batches
from fedext.clients.stacked.chain import Chain
from fedext.clients.stacked.feed import Rows
from fedext.clients.stacked.mapped import Mapped
from fedext.clients.stacked.rules import SGD, Optimizer, Rates, Rule, Tensors, rule_of
from fedext.clients.stacked.stack import Stack
from fedext.clients.stacked.streams import Streams, draws_of
from fedext.clients.stepping import PlainSGD, StepOptions, Stepper
from fedext.clients.trainer import draw_seeds
from fedext.grids.seeding import seeded

_TRIAL_STEPS, _TRIAL_BATCH, _TRIAL_RATE, _TRIAL_SEED = 2, 8, 0.01, 2
_TRIAL_TOLERANCE = 0.01  # of the change that the trial makes
_MOST_DRAWS_PER_WEIGHT, _MOST_DRAWS_BESIDE = 8, 2**12
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class CannotStack(Exception):
    """The message says why."""


class StackableModel:
    """Raises `CannotStack` unless clients in a stack come out as they do one at a time.

    `way` makes its steps. `build_draws` is None if its tasks draw nothing beyond their seeds.
    """

    def __init__(
        self,
        build: Callable[[], nn.Module],
        data: Sequence[Dataset[Any]],
        loss: Loss,
        optimizer: Optimizer | None,
        clip_norm: float | None,
        device: torch.device,
        max_bytes: float,
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise CannotStack(f"it trains on {device.type}")
        if (sample := next((rows for rows in map(Rows.of, data) if rows is None or rows.size), None)) is None:
            raise CannotStack("its data is not a TensorDataset of inputs and targets, or a Subset of one")
        chosen = sample.indices[torch.arange(_TRIAL_BATCH) % sample.size]
        self._inputs, self._targets = (tensor[chosen].to(device) for tensor in (sample.inputs, sample.targets))
        with seeded(0), _full_precision() if device.type == "cuda" else nullcontext():
            self._model, self.loss, self.clip_norm = build().to(device), loss, clip_norm
            set_training(self._model)
            self.state, self.frozen = dict(self._model.state_dict()), frozen_in(self._model)
            self.trainable = [name for name, parameter in self._model.named_parameters() if parameter.requires_grad]
            self.parameters = {*self.frozen, *self.trainable}
            self.bytes = sum(array.nbytes for array in self.state.values())
            if self.bytes > max_bytes:
                raise CannotStack("its model is too large to gain from it")
            _refuse_by_kind(self._model)
            self.rule = _rule_of(optimizer, self._model)
            with _refusing_errors():
                self._alone, draws = self._try_alone(build, optimizer)
                self.build_draws = self._count_draws(build) if draws or sample.augmentation else None
                self.way = self._fastest_way(draws)

    def start_metrics(self, arrays: ArrayRecord, data: Batches) -> dict[str, float]:
        model = copy_of(self._model)
        load_weights(model, arrays)
        return start_metrics(model, all_batches(model, data), self.loss, data.size)

    def _count_draws(self, build: Callable[[], nn.Module]) -> int:
        """Needed even if only a GPU draws, since a build that calls `torch.manual_seed` reseeds the GPU too."""
        weights = sum(array.numel() for array in self.state.values())
        if (draws := draws_of(build, _MOST_DRAWS_PER_WEIGHT * weights + _MOST_DRAWS_BESIDE)) is None:
            raise CannotStack("it draws random numbers, and building its model reseeds the generator or draws too many")
        return draws

    def _fastest_way(self, draws: bool) -> Chain | Mapped:
        has_labels, modules = self._targets.dtype == torch.long and self._targets.ndim == 1, [*self._model.modules()]
        if has_labels and (chain := Chain.of(self._model, self.loss, self._inputs.ndim)):
            with suppress(CannotStack), _refusing_errors():
                self._try(chain, clients=2)
                return chain
        is_special = draws or any(isinstance(module, nn.Embedding) for module in modules)
        mapped = Mapped(self._model, self.loss, is_special)
        self._try(mapped, clients=2)
        if self._inputs.ndim == 4 and self._inputs.is_cpu and any(isinstance(one, nn.Conv2d) for one in modules):
            with suppress(CannotStack), _refusing_errors():  # as x.view does not take every layout
                self._try(turned := Mapped(self._model, self.loss, is_special, has_channels_last=True), clients=1)
                return turned
        return mapped

    def _try(self, way: Chain | Mapped, clients: int) -> None:
        """This also measures `bytes_per_example`: an input, and what the backward pass needs of it."""
        arrays = {name: torch.stack([array] * clients).contiguous() for name, array in self.state.items()}
        inputs, targets = torch.stack([self._inputs] * clients), torch.stack([self._targets] * clients)
        rates = Rates(torch.full((clients,), _TRIAL_RATE, device=inputs.device), _TRIAL_RATE)
        streams, has_padding = Streams([_TRIAL_SEED] * clients, self.build_draws or 0), bool((targets == PADDING).any())
        stack = Stack(arrays, self.trainable, rates, streams, has_padding, self.rule, self.clip_norm)
        step, saved = way.step(stack, frozenset()), dict[int, int]()

        def count(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.nbytes
            return tensor

        with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            for _ in range(_TRIAL_STEPS):
                saved.clear()
                step.take(inputs.clone(), targets)
        change = math.hypot(*(_distance(self._alone[name], self.state[name]) for name in self.trainable))
        for name, array in self._alone.items():
            allowed = _TRIAL_TOLERANCE * max(change, _distance(array, self.state[name]))
            if not _distance(arrays[name][-1], array) <= allowed:
                raise CannotStack(f"in a trial, {name} came out differently")
            saved.pop(arrays[name].untyped_storage().data_ptr(), None)
        self.bytes_per_example = inputs[0, 0].nbytes + sum(saved.values()) // (clients * _TRIAL_BATCH)

    def _try_alone(self, build: Callable[[], nn.Module], optimizer: Optimizer | None) -> tuple[Tensors, bool]:
        """Train as a task does, and say whether the steps drew from PyTorch's generators."""
        with seeded(_TRIAL_SEED):
            draw_seeds()
            (model := build().to(self._inputs.device)).load_state_dict(self.state)
            set_training(model)
            own = (optimizer or PlainSGD)([p for p in model.parameters() if p.requires_grad], lr=_TRIAL_RATE)
            stepper = Stepper(own, StepOptions(self.clip_norm), lambda: None, float)
            of_torch, of_others, numbers = _torchs_place(), _others_place(), _numbers_in(model)
            for _ in range(_TRIAL_STEPS):
                stepper.step(partial(loss_on, model, (self._inputs.clone(), self._targets), self.loss))
            if of_others != _others_place():
                raise CannotStack("its model draws random numbers from Python or NumPy")
            if numbers != _numbers_in(model):
                raise CannotStack("its model changes a number of its own as it trains")
            return dict(model.state_dict()), of_torch != _torchs_place()


def _torchs_place() -> list[list[int]]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [generator.get_state().tolist() for generator in (torch.default_generator, *on_gpus)]


def _others_place() -> object:
    return random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]


def _numbers_in(model: nn.Module) -> list[str]:
    return [repr(value) for module in model.modules() for value in vars(module).values() if type(value) in (int, float)]


@contextmanager
def _refusing_errors() -> Iterator[None]:
    try:
        yield
    except CannotStack:
        raise
    except Exception as error:  # vmap refuses random numbers, and control flow that depends on the data
        raise CannotStack(f"its model cannot be vectorised ({str(error).partition('.')[0]})") from error


@contextmanager
def _full_precision() -> Iterator[None]:
    """cuDNN convolves in TF32 by default, with 10 bits. A deep model magnifies that rounding beyond the tolerance."""
    with without_cudnn(), ExitStack() as restore:
        with suppress(RuntimeError):  # PyTorch does not tell once its newer, finer switches have been used
            if (before := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        yield


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """Equal infinities, as in a mask, are no distance apart."""
    return float(torch.where(one == other, 0, one.double() - other.double()).norm())


def _refuse_by_kind(model: nn.Module) -> None:
    """These may not show in a trial."""
    state, modules = model.state_dict(), list(model.modules())
    if not state.keys() <= {name for name, _ in (*model.named_parameters(), *model.named_buffers())}:
        raise CannotStack("its model has tied weights, or a state of its own making")
    if any(array.dtype in (torch.float16, torch.bfloat16) for array in state.values()):
        raise CannotStack("its model is in half precision, where the order of sums changes too much")
    if any(isinstance(module, nn.RNNBase) for module in modules):
        raise CannotStack("its model has a recurrent layer")
    if any(isinstance(module, nn.EmbeddingBag) or getattr(module, "sparse", False) is True for module in modules):
        raise CannotStack("its model has a bag of embeddings, or sparse gradients")
    hooks = [getattr(module, name) for module in modules for name in _MODULE_HOOKS]
    hooks += [p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters()]
    if any(hooks):
        raise CannotStack("its model has hooks")


def _rule_of(optimizer: Optimizer | None, model: nn.Module) -> Rule:
    if optimizer is None:
        return SGD()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        built = optimizer(trainable, lr=_TRIAL_RATE)
    except Exception as error:
        raise CannotStack("its optimiser takes no lr") from error
    if (rule := rule_of(built)) is None:
        raise CannotStack("its optimiser is not SGD, Adam or AdamW")
    group = built.param_groups[0]
    if len(group["params"]) != len(trainable) or group["maximize"] or group["lr"] != _TRIAL_RATE:
        raise CannotStack("its optimiser does not descend with all weights at the config's lr")
    if "step" in vars(built) or built._optimizer_step_pre_hooks or built._optimizer_step_post_hooks:
        raise CannotStack("its optimiser has hooks")
    return rule
