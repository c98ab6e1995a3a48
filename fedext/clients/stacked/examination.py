"""Finds out whether a model, its loss and its optimiser can be stacked: by what they are, and then by a trial."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn
from torch.utils.data import Dataset

from fedext.clients.batches import PADDING, Batches, Rows
from fedext.clients.losses import Loss, all_batches, loss_on
from fedext.clients.models import copy_of, load_weights, set_training, without_cudnn
from fedext.clients.parts import start_metrics
from fedext.clients.stacked.chain import ChainStep, chain_of
from fedext.clients.stacked.stack import MappedStep, Rule, Stack
from fedext.clients.stepping import PlainSGD
from fedext.grids.seeding import seeded

Optimizer: TypeAlias = Callable[..., torch.optim.Optimizer]

_TRIAL_STEPS, _TRIAL_BATCH, _TRIAL_RATE = 2, 8, 0.01
_TRIAL_TOLERANCE = 0.01  # of the change that the trial makes
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class CannotStack(Exception):
    """The message says why."""


class StackableModel:
    """Raises `CannotStack` unless two clients in a stack come out as they do one at a time."""

    def __init__(
        self,
        build: Callable[[], nn.Module],
        data: Sequence[Dataset[Any]],
        loss: Loss,
        optimizer: Optimizer | None,
        device: torch.device,
        max_bytes: float,
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise CannotStack(f"it trains on {device.type}")
        if (sample := next((rows for rows in map(Rows.of, data) if rows is None or rows.size), None)) is None:
            raise CannotStack("its data is not a TensorDataset of inputs and targets, or a Subset of one")
        chosen = sample.indices[torch.arange(_TRIAL_BATCH) % sample.size]
        inputs, targets = (tensor[chosen].to(device) for tensor in (sample.inputs, sample.targets))
        with seeded(0), _full_precision() if device.type == "cuda" else nullcontext():
            self._model, self._loss = build().to(device), loss
            set_training(self._model)
            self.state = dict(self._model.state_dict())
            self.trainable = [name for name, parameter in self._model.named_parameters() if parameter.requires_grad]
            self.bytes = sum(array.nbytes for array in self.state.values())
            if self.bytes > max_bytes:
                raise CannotStack("its model is too large to gain from it")
            _refuse_by_kind(self._model)
            self.rule = _rule_of(optimizer, self._model)
            is_simple = self.rule == Rule() and targets.dtype == torch.long and targets.ndim == 1
            self._chain = chain_of(self._model, loss, inputs.ndim) if is_simple else None
            try:
                stacked = self._try_stacked(inputs, targets)
                alone = self._try_alone(build().to(device), optimizer, inputs, targets)
            except CannotStack:
                raise
            except Exception as error:  # vmap refuses dropout, and control flow that depends on the data
                raise CannotStack(f"its model cannot be vectorised ({str(error).partition('.')[0]})") from error
        change = math.hypot(*(_distance(alone[name], self.state[name]) for name in self.trainable))
        for name, array in alone.items():
            allowed = _TRIAL_TOLERANCE * max(change, _distance(array, self.state[name]))
            if not _distance(stacked[name][1], array) <= allowed:
                raise CannotStack(f"in a trial, {name} came out differently")

    def step(self, stack: Stack, frozen: frozenset[str]) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        return ChainStep(self._chain, stack) if self._chain else MappedStep(self._model, self._loss, stack, frozen)

    def start_metrics(self, arrays: ArrayRecord, data: Batches) -> dict[str, float]:
        model = copy_of(self._model)
        load_weights(model, arrays)
        return start_metrics(model, all_batches(model, data), self._loss, data.size)

    def _try_stacked(self, inputs: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
        """This also measures `bytes_per_example`: an input, and what the backward pass needs of it."""
        arrays = {name: torch.stack([array, array]).contiguous() for name, array in self.state.items()}
        rates = torch.full((2,), _TRIAL_RATE, device=inputs.device)
        stack = Stack(arrays, self.trainable, rates, None, self.rule, bool((targets == PADDING).any()))
        step = self.step(stack, frozenset())
        saved: dict[int, int] = {}

        def count(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.nbytes
            return tensor

        draws = random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]
        with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            for _ in range(_TRIAL_STEPS):
                saved.clear()
                step(torch.stack([inputs, inputs]), torch.stack([targets, targets]))
        if draws != (random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]):
            raise CannotStack("its model draws random numbers")
        for array in arrays.values():
            saved.pop(array.untyped_storage().data_ptr(), None)
        self.bytes_per_example = inputs[0].nbytes + sum(saved.values()) // (2 * _TRIAL_BATCH)
        return arrays

    def _try_alone(
        self, model: nn.Module, optimizer: Optimizer | None, inputs: torch.Tensor, targets: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        model.load_state_dict(self.state)
        set_training(model)
        own = (optimizer or PlainSGD)([p for p in model.parameters() if p.requires_grad], lr=_TRIAL_RATE)
        for _ in range(_TRIAL_STEPS):
            own.zero_grad()
            loss_on(model, (inputs, targets), self._loss).backward()
            own.step()
        return dict(model.state_dict())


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
    if any(getattr(module, "padding_idx", None) is not None for module in modules):
        raise CannotStack("its model has an embedding with a padding_idx, which vmap would train")
    hooks = [getattr(module, name) for module in modules for name in _MODULE_HOOKS]
    hooks += [p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters()]
    if any(hooks):
        raise CannotStack("its model has hooks")


def _rule_of(optimizer: Optimizer | None, model: nn.Module) -> Rule:
    if optimizer is None:
        return Rule()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        built = optimizer(trainable, lr=_TRIAL_RATE)
    except Exception as error:
        raise CannotStack("its optimiser takes no lr") from error
    group = built.param_groups[0] if type(built) is torch.optim.SGD else {}
    if not group or len(group["params"]) != len(trainable) or group["maximize"] or group["lr"] != _TRIAL_RATE:
        raise CannotStack("its optimiser is not SGD at the config's lr")
    if "step" in vars(built) or built._optimizer_step_pre_hooks or built._optimizer_step_post_hooks:
        raise CannotStack("its optimiser has hooks")
    return Rule(group["momentum"], group["dampening"], group["weight_decay"], group["nesterov"])
