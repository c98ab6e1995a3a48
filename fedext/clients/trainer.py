"""`train`: one call in place of a client's epoch loop."""

import json
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from torch import nn
from torch.utils.data import DataLoader

from fedext.clients.batches import Batch, LoaderBatches
from fedext.clients.models import Loss, load_weights, to_record, to_tensors
from fedext.clients.parts import Frozen, MeasuredEnds, Personal, Probe, Proximal, ScaledRate, personal_arrays
from fedext.clients.training import Part, Training, take_steps
from fedext.core import checks, keys
from fedext.core.errors import SettingError
from fedext.wire import records

# In the order of their building: the later ones read the rate and what is frozen.
PARTS: Sequence[type[Part]] = (ScaledRate, Probe, Frozen, Proximal, MeasuredEnds, Personal)


@dataclass(frozen=True)
class Trained:
    """What a task produced. `metrics` confirms its instructions, and may be added to."""

    arrays: ArrayRecord
    metrics: dict[str, float]
    _model_names: list[str]

    def reply(self, request: Message) -> Message:
        """Return the reply of a Message API client. Arrays go back under the names that they came with."""
        name, sent = records.model_of(request)
        arrays = self.arrays
        if sent.keys() != set(self._model_names):
            names = dict(zip(self._model_names, sent, strict=True))
            arrays = ArrayRecord({_renamed(own, names): array for own, array in arrays.items()})
        return Message(
            RecordDict({name: arrays, "metrics": MetricRecord(checks.python_numbers(self.metrics))}), reply_to=request
        )

    def fit_result(self) -> tuple[list[Any], int, dict[str, Any]]:
        """Return what a `NumPyClient`'s `fit` must."""
        metrics = checks.python_numbers(self.metrics)
        return self.arrays.to_numpy_ndarrays(), int(metrics[keys.NUM_EXAMPLES]), metrics


def _renamed(own: str, names: Mapping[str, str]) -> str:
    attachment, _, name = own.partition("/")
    return names[own] if own in names else f"{attachment}/{names[name]}"


def train(
    model: nn.Module,
    loader: DataLoader[Any],
    loss: Loss,
    optimizer: torch.optim.Optimizer,
    config: Mapping[str, Any],
    context: Context,
    *,
    unpack: Callable[[Any], Batch] | None = None,
    parts: Sequence[type[Part]] = (),
    attachments: ArrayRecord | None = None,
) -> Trained:
    """Train `model`, which holds the weights received, as the server's `config` says.

    It does the config's `local-steps`, or else `local-epochs` (from the config or the run config, 1 if absent), and
    follows every instruction of fedext's strategies. Batches are moved to the model's device.

    Parameters
    ----------
    loss
        A function of (outputs, targets) that returns the batch's mean loss.
    config
        The request's ConfigRecord, or the `config` of a `NumPyClient`'s `fit`.
    context
        The node's Context, which keeps AsyPFL's personal model.
    unpack
        Turns a batch into (inputs, targets), if it is not such a pair.
    parts
        Those of a strategy that has instructions of its own: its `client_parts`.
    attachments
        The request's record of that name, for a strategy that sends arrays beside the model.
    """
    if not isinstance(loader.dataset, Sized):
        raise SettingError("The loader's data set must have a length, which is the client's num-examples.")
    settings, examples = merged_config(config, context), len(loader.dataset)
    if not examples:
        return idle_task(model, settings, with_own(parts))
    device = next(model.parameters()).device
    source = LoaderBatches(loader, unpack, device)
    training = Training(
        model=model,
        loss=loss,
        optimizer=optimizer,
        batches=source.repeated(),
        sample=source.sample,
        batch_size=loader.batch_size or math.ceil(examples / max(1, len(loader))),
        examples=examples,
        epoch_steps=len(loader),
        config=settings,
        state=context.state,
        received=unpacked(attachments, device),
    )
    with ExitStack() as restore:  # the model and the optimiser are the caller's, and may serve the next task
        for parameter in model.parameters():
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
        if keys.LR_SCALE in settings:
            for group in optimizer.param_groups:
                restore.callback(group.update, lr=group["lr"])
        return run_task(training, with_own(parts))


def load_personal(model: nn.Module, context: Context) -> bool:
    """Load the node's personal model into `model`, and say whether it has one yet."""
    if stored := personal_arrays(context.state):
        load_weights(model, stored)
    return bool(stored)


def merged_config(config: Mapping[str, Any], context: Context) -> dict[str, Any]:
    """Put the request over the run config. Either may spell the three common keys with underscores."""
    request, run = (keys.with_hyphens(source) for source in (config, context.run_config))
    if keys.LOCAL_EPOCHS in request:
        run.pop(keys.LOCAL_STEPS, None)
    return run | request


def steps_of(config: Mapping[str, Any], epoch_steps: int) -> int:
    epochs = checks.number(keys.LOCAL_EPOCHS, config.get(keys.LOCAL_EPOCHS, keys.DEFAULT_EPOCHS), above=0)
    return checks.whole(keys.LOCAL_STEPS, config.get(keys.LOCAL_STEPS, math.ceil(epochs * epoch_steps)))


def draw_seeds(generator: torch.Generator | None = None) -> list[int]:
    """Return a seed for the order of a task's batches, and one for its measurements."""
    return torch.randint(2**62, (2,), generator=generator).tolist()


def with_own(parts: Sequence[type[Part]]) -> list[type[Part]]:
    """Return fedext's parts and these. One with the key of another takes its place."""
    for part in parts:
        if not (isinstance(part, type) and issubclass(part, Part) and isinstance(getattr(part, "key", None), str)):
            raise SettingError(f"A part must be a class that derives from fedext.clients.Part and has a key: {part!r}.")
    return list({part.key: part for part in (*PARTS, *parts)}.values())


def unpacked(attachments: ArrayRecord | None, device: torch.device) -> dict[str, dict[str, torch.Tensor]]:
    received: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in to_tensors(attachments).items() if attachments else ():
        attachment, _, name = key.partition("/")
        received.setdefault(attachment, {})[name] = tensor.to(device)
    return received


def run_task(training: Training, parts: Sequence[type[Part]]) -> Trained:
    config = training.config = _with_frozen_names(training.config, training.model)
    take_steps(training, steps_of(config, training.epoch_steps), parts)
    state = training.model.state_dict()
    upload = {name: array for name, array in state.items() if name not in training.withheld}
    upload |= {
        f"{attachment}/{name}": tensors[name] if name in tensors else torch.zeros_like(array)
        for attachment, tensors in training.attachments.items()
        for name, array in upload.items()
        if array.is_floating_point()
    }
    return Trained(to_record(upload), {keys.NUM_EXAMPLES: training.examples} | training.metrics, list(state))


def idle_task(model: nn.Module, config: Mapping[str, Any], parts: Sequence[type[Part]]) -> Trained:
    """Answer for a node without data, under the usual keys: Flower's strategies refuse replies whose keys differ."""
    usual, state = [keys.NUM_EXAMPLES, keys.COMPUTE_SECONDS, keys.LOCAL_STEPS, keys.TRAIN_LOSS], model.state_dict()
    arrays = to_record({name: state[name] for name in keys.uploaded(_with_frozen_names(config, model), state)})
    return Trained(arrays, dict.fromkeys(usual + [part.key for part in parts if part.key in config], 0), list(state))


def _with_frozen_names(config: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """A server that knows the arrays only by position freezes them by position, for a NumPyClient in JSON."""
    if not (frozen := config.get(keys.FROZEN_ARRAYS)):
        return config
    names = list(model.state_dict())
    by_position = {str(position): name for position, name in enumerate(names)}
    entries = json.loads(frozen) if isinstance(frozen, str) else frozen
    return {**config, keys.FROZEN_ARRAYS: [e if e in names else by_position.get(str(e), str(e)) for e in entries]}
