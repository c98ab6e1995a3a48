"""Gives each of a `TorchClient`'s tasks a model of its own, and decides which of its arrays travel."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn

from fedext.clients.models import copy_of, frozen_in, held_in_eval, load_weights, to_record
from fedext.clients.names import Names, unwrapped
from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.grids.seeding import seeded
from fedext.wire.flower import log
from fedext.wire.packing import FirstArrays

_FIXED_SEED = 0  # for what does not travel, so that every process draws the same
_SAMPLED = 16
_BUILDING = threading.Lock()  # in real time, the server evaluates in a thread of its own


class WholeModels:
    """Builds a model anew for each task. Its whole state dict travels."""

    def __init__(self, source: nn.Module | Callable[[], nn.Module]) -> None:
        self._source = source
        self._may_draw_constants = not isinstance(source, nn.Module)

    def build(self) -> nn.Module:
        if self._may_draw_constants:
            with seeded(_FIXED_SEED):
                model = _built(self._source)
            if _has_constants(model):
                return model
            self._may_draw_constants = False
        return _built(self._source)

    def first_arrays(self, seed: int, pick_device: Callable[[], torch.device]) -> ArrayRecord:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return to_record(_built(self._source).state_dict())

    def loaded(self, arrays: ArrayRecord, device: torch.device) -> nn.Module:
        model = self.build().to(device)
        load_weights(model, arrays)
        return model

    def check_request(self, config: Mapping[str, Any], device: torch.device) -> None:
        if keys.FROZEN_DIGEST in config:
            raise SettingError('The server sends only what trains. Give this TorchClient exchange="trainable" too.')

    def kept_home(self, device: torch.device) -> frozenset[str]:
        return frozenset()

    def guarding(self, device: torch.device) -> AbstractContextManager[None]:
        return _untouched(self._source)


def reusing(build: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    """For a process that does one task at a time: give each the same model, which stays on its device.

    A task loads all of its state dict. A model with arrays beside that might change them, so it is not reused.
    """
    modes: dict[nn.Module, bool] = {}
    trainable: list[nn.Parameter] = []

    def again() -> nn.Module:
        if not modes:
            if not _has_constants(model := _built(build)):
                modes.update({module: module.training for module in model.modules()})
                trainable.extend(p for p in model.parameters() if p.requires_grad)
            return model
        for parameter in trainable:  # the last task may have frozen some
            parameter.requires_grad_()
        for module, is_training in modes.items():
            module.training = is_training
        (model := next(iter(modes))).zero_grad()
        return model

    return again


@dataclass(frozen=True)
class _Base:
    model: nn.Module
    travelling: list[str]
    kept_home: frozenset[str]
    digest: str

    @classmethod
    def of(cls, source: nn.Module | Callable[[], nn.Module], device: torch.device) -> "_Base":
        with seeded(_FIXED_SEED):
            model = _built(source, shares_frozen_on=device)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise SettingError("Every weight of the model is frozen, so there is nothing to train.")
        digest, travelling = _digest(_at_home(model)), list(_travelling(model))
        return cls(model.to(device), travelling, frozenset(model.state_dict().keys() - travelling), digest)


_BASES: WeakValueDictionary[tuple[Any, torch.device], _Base] = WeakValueDictionary()


class SharedBase:
    """With `exchange="trainable"`, a message holds only the weights that train and the buffers that may change.

    - The model is built once in each process, under a fixed seed, and all of that process's nodes share its frozen
      weights. The seed of `initial_arrays` draws only what travels.
    - Each request carries a SHA-256 digest of the frozen weights, and a node that holds others refuses the task.
      `simulate` and the `start` of fedext's strategies take the digest from `client.initial_arrays()`. If you call the
      `start` of one of Flower's strategies yourself, put `client.initial_arrays().config` into its configs.
    - Arrays in bfloat16 travel in two bytes, and the server works on them in float32. Under `exchange="all"` they
      travel as float32.
    - A task that changes a frozen weight fails, since that change would not travel.
    """

    def __init__(self, source: nn.Module | Callable[[], nn.Module]) -> None:
        self._source, self._has_warned = source, False
        self._held: _Base | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}  # a worker builds its own

    def first_arrays(self, seed: int, pick_device: Callable[[], torch.device]) -> ArrayRecord:
        device = pick_device()
        if seed == _FIXED_SEED or isinstance(self._source, nn.Module):
            drawn = _travelling(self._base(device).model)
        else:
            with seeded(seed):
                drawn = _travelling(_built(self._source))
        config: dict[str, Any] = {keys.FROZEN_DIGEST: self._base(device).digest}
        if narrow := [name for name, tensor in drawn.items() if tensor.dtype == torch.bfloat16]:
            config[keys.BFLOAT16_ARRAYS] = narrow
        return FirstArrays(to_record(drawn), config)

    def loaded(self, arrays: ArrayRecord, device: torch.device) -> nn.Module:
        base = self._base(device)
        own = Names(base.model, base.travelling).by_name(arrays)
        if own is None or len(set(own.values())) != len(base.travelling):
            raise SettingError(
                f'With exchange="trainable" this client takes {len(base.travelling)} arrays, such as '
                f"{base.travelling[0]!r}, but it got {len(arrays)}, such as {next(iter(arrays), None)!r}. Start the "
                "run from client.initial_arrays(), and freeze the same weights at both ends."
            )
        model = copy_of(base.model, shares_frozen=True)
        load_weights(model, ArrayRecord({own[name]: array for name, array in arrays.items()}), strict=False)
        return model

    def check_request(self, config: Mapping[str, Any], device: torch.device) -> None:
        own, theirs = self._base(device).digest, config.get(keys.FROZEN_DIGEST)
        if theirs is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Nothing shows that the server's frozen weights are this node's. Start from client.initial_arrays(), "
                "and with one of Flower's strategies put their .config into train_config."
            )
        if theirs not in (None, own):
            raise SettingError(
                f"This node's frozen weights are not the server's: their digest is {own:.12}, not {theirs!s:.12}. "
                "Build the model from the same pretrained files, in the same precision, at both ends."
            )

    def kept_home(self, device: torch.device) -> frozenset[str]:
        return self._base(device).kept_home

    @contextmanager
    def guarding(self, device: torch.device) -> Iterator[None]:
        try:
            with _untouched(self._source), _untouched(self._base(device).model):
                yield
        except _Touched:
            self._held = None
            _BASES.clear()
            raise

    def _base(self, device: torch.device) -> _Base:
        with _BUILDING:
            self._held = self._held or _base_of(self._source, device)
            return self._held


def _base_of(source: nn.Module | Callable[[], nn.Module], device: torch.device) -> _Base:
    """Builders that are frozen dataclasses can be compared, so all the clients of a study share one base."""
    if not getattr(getattr(source, "__dataclass_params__", None), "frozen", False):
        return _Base.of(source, device)
    base = _BASES[source, device] = _BASES.get((source, device)) or _Base.of(source, device)
    return base


def _built(source: nn.Module | Callable[[], nn.Module], shares_frozen_on: torch.device | None = None) -> nn.Module:
    if isinstance(source, nn.Module):
        return copy_of(source, shares_frozen=all(p.device == shares_frozen_on for p in source.parameters()))
    if not isinstance(model := source(), nn.Module):
        raise SettingError(f"The function for the model must return an nn.Module, not {type(model).__name__}.")
    return model


class _Touched(SettingError):
    pass


@contextmanager
def _untouched(original: object) -> Iterator[None]:
    """Make sure that a task on a copy does not reach the model that it was copied from."""
    parameters = dict(original.named_parameters()) if isinstance(original, nn.Module) else {}
    before = {name: _stamp(parameter) for name, parameter in parameters.items()}
    yield
    for name, parameter in parameters.items():
        if _stamp(parameter) != before[name]:
            raise _Touched(
                f"A function within the model, such as a lambda or a hook, holds on to {name!r}, so no copy can train "
                'it. Make that a method, or give a function that builds the model, with exchange="all".'
                if parameter.requires_grad
                else f'Training changed {name!r}, which is frozen and would not travel. Use exchange="all".'
            )


def _stamp(parameter: nn.Parameter) -> object:
    """A change through `.data` leaves the version as it was, so some of the values are looked at too."""
    if parameter.requires_grad:
        return parameter.grad is not None and (id(parameter.grad), parameter.grad._version)
    values = parameter.detach().flatten()
    return parameter._version, repr(values[:: 1 + len(values) // _SAMPLED].tolist())


def _has_constants(model: nn.Module) -> bool:
    """Say whether it has arrays outside its state dict, such as fixed random features."""
    own = (value for module in model.modules() for name, value in vars(module).items() if name != "_buffers")
    return any(module._non_persistent_buffers_set for module in model.modules()) or any(map(_holds_array, own))


def _holds_array(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_array, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray | torch.Tensor) and not isinstance(value, nn.Parameter)


def _at_home(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the frozen weights, and the buffers of what stays in evaluation mode."""
    still = {id(buffer) for module in held_in_eval(model) for buffer in module.buffers()}
    frozen = frozen_in(model)
    return {name: t for name, t in model.state_dict(keep_vars=True).items() if name in frozen or id(t) in still}


def _travelling(model: nn.Module) -> dict[str, torch.Tensor]:
    """A tied weight travels once, under its first name."""
    at_home, first = _at_home(model), dict[int, tuple[str, torch.Tensor]]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in at_home:
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest, seen = hashlib.sha256(), set[int]()
    for name, tensor in sorted(tensors.items(), key=lambda item: unwrapped(item[0])):
        digest.update(f"{unwrapped(name)} {tensor.dtype} {list(tensor.shape)}".encode())
        if id(tensor) not in seen:
            seen.add(id(tensor))
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
