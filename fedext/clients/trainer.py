"""`train` and `TorchClient` check a task in the same way. They refuse these, with an error that names the cause:

- A data set without a length, since that length is the client's `num-examples`.
- A loss of PyTorch's with `reduction="none"`.
- Lazy layers that have not been run yet, and a state dict with anything but dense tensors.
- Arrays from the server that the model does not hold, such as those of PEFT's prompt tuning.
- A lambda or a hook that holds on to weights, where a `TorchClient` must copy the model.
- Under SCAFFOLD and FedNova, an optimiser other than SGD, or groups with different rates. SCAFFOLD also refuses
  momentum.
- Opacus under FedADM or AsyPFL, whose own gradients it would not protect, and its ghost clipping under TimelyFL, which
  freezes layers. Its `BatchMemoryManager` is refused too, since a batch is then no step.
"""

# Beside `train`, this holds what a `TorchClient` shares with it: the way from a config to a finished task.

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from flwr.app import ArrayRecord, Context
from torch import nn
from torch.utils.data import DataLoader

from fedext.clients.baselines import Alone, Corrected, MeasuredReach, MeasuredUtility
from fedext.clients.batches import Batch
from fedext.clients.loaders import LoaderBatches
from fedext.clients.losses import Loss, placed
from fedext.clients.models import keeping_modes, set_training, to_tensors
from fedext.clients.names import Names
from fedext.clients.parts import (
    Frozen,
    MeasuredEnds,
    MeasuredStart,
    Personal,
    Probe,
    Proximal,
    ScaledRate,
    restore_personal,
)
from fedext.clients.training import Part, Training, take_steps
from fedext.clients.upload import Trained
from fedext.core import checks, keys
from fedext.core.errors import SettingError

# In the order of their building: the later ones read the rate and what is frozen.
PARTS: Sequence[type[Part]] = (
    *(Alone, ScaledRate, Frozen, Probe, Proximal, MeasuredStart, MeasuredEnds, Personal),
    *(Corrected, MeasuredReach, MeasuredUtility),
)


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
    """Train a model as the server's config says, in the place of your own epoch loop.

    You keep your model, loader, loss and optimiser, and load the weights received as before. It does the config's
    `local-steps`, or else its `local-epochs` (1 if absent), falling back on the run config. It also follows every
    [instruction](docs/reference/message-keys.md) of fedext's strategies, such as FedProx's `proximal-mu`. The rate and
    the batch size are those of your optimiser and loader.

    Parameters
    ----------
    model
        It holds the weights received, and is trained in place. Batches are moved to its device.
    loader
        Each batch is a pair (inputs, targets), or Hugging Face's dict with `labels`.
    loss
        A function of (outputs, targets) that returns the batch's mean loss.
    optimizer
        Any optimiser of the model's weights, including one that takes a closure.
    config
        The request's ConfigRecord, or the `config` of a `NumPyClient`'s `fit`.
    context
        The node's Context. Its `state` keeps a personal model, and the place in the loader.
    unpack
        Turns any other batch into (inputs, targets), as `lambda batch: (batch["img"], batch["label"])` does.
    parts
        The `client_parts` of a strategy that has instructions of its own.
    attachments
        `message.content["attachments"]`, for a strategy that sends arrays beside the model, such as SCAFFOLD.

    Returns
    -------
    Trained
        [The result](docs/reference/clients.md#the-result-of-train). Return its `reply(message)` from a train handler,
        or its `fit_result()` from a `NumPyClient`.

    Examples
    --------
    The loss is (w - 1)^2, so each step at a rate of 0.25 halves the distance from w to 1:

    >>> import torch
    >>> from flwr.app import Context, RecordDict
    >>> from torch.utils.data import DataLoader, TensorDataset
    >>> from fedext.clients import train
    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> _ = model.load_state_dict({"weight": torch.zeros(1, 1)})
    >>> loader = DataLoader(TensorDataset(torch.ones(4, 1), torch.ones(4, 1)), batch_size=2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    >>> context = Context(run_id=1, node_id=0, node_config={}, state=RecordDict(), run_config={})
    >>> trained = train(model, loader, torch.nn.MSELoss(), optimizer, {"local-steps": 3}, context)
    >>> (weight,), examples, metrics = trained.fit_result()
    >>> weight.item(), examples, metrics["local-steps"]
    (0.875, 4, 3)

    Notes
    -----
    - `num-examples` is the number of examples that the loader's sampler draws from.
    - A loader that may have the same order in every task goes on where the node's last task stopped, so that short
      tasks do not all see the same batches.
    - The model trains in training mode. Within it, a frozen part or a batch norm that you have put into `eval()` stays
      so. If you have put a part into `eval()` that also has weights to train, only its frozen batch norms stay so.
    - A scheduler that sets the rate from within the optimiser's `step` overrides AsyPFL's `lr-scale`.
    - Opacus protects the weights alone. `train-loss` and `start-loss` are computed without noise.
    """
    device, settings = next(model.parameters()).device, merged_config(config, context)
    source = LoaderBatches(loader, unpack, device, context.state)
    if not source.examples:
        return idle_task(model, settings, with_own(parts))
    training = Training(
        model=model,
        loss=loss if _is_trained(loss, optimizer) else placed(loss, device),
        optimizer=optimizer,
        batches=source.repeated(),
        sample=source.sample,
        everything=source.everything,
        batch_size=source.batch_size,
        examples=source.examples,
        epoch_steps=len(loader),
        config=settings,
        state=context.state,
        received=unpacked(attachments, model, device),
    )
    set_training(model)
    with ExitStack() as restore:  # the model and the optimiser are the caller's, and may serve the next task
        for parameter in model.parameters():
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
        restore.enter_context(keeping_modes(model))
        if keys.LR_SCALE in settings:
            for group in optimizer.param_groups:
                restore.callback(group.update, lr=group.get("lr"))
        trained = run_task(training, with_own(parts))
    if not keys.is_probe(settings):
        source.advance(int(trained.metrics[keys.LOCAL_STEPS]))
    return trained


def _is_trained(loss: Loss, optimizer: torch.optim.Optimizer) -> bool:
    own = set(map(id, loss.parameters())) if isinstance(loss, nn.Module) else ()
    return any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"])


def load_personal(model: nn.Module, context: Context) -> bool:
    """Load the node's personal model into `model`, and say whether the node has one yet.

    Under AsyPFL, each node trains a model of its own beside the shared one, and keeps it in `context.state`. It holds
    no frozen weights. So in an evaluate handler, load the weights received first, and then call this.

    Examples
    --------
    A node that has not trained yet has none, and the model stays as it is:

    >>> import torch
    >>> from flwr.app import Context, RecordDict
    >>> from fedext.clients import load_personal
    >>> context = Context(run_id=1, node_id=0, node_config={}, state=RecordDict(), run_config={})
    >>> load_personal(torch.nn.Linear(1, 1), context)
    False
    """
    return restore_personal(model, context.state)


def merged_config(config: Mapping[str, Any], context: Context) -> dict[str, Any]:
    """Put the request over the run config. Either may spell the three common keys with underscores."""
    request, run = (keys.with_hyphens(source) for source in (config, context.run_config))
    if keys.LOCAL_EPOCHS in request:
        run.pop(keys.LOCAL_STEPS, None)
    return run | request


def batch_size_of(config: Mapping[str, Any]) -> int:
    return checks.whole(keys.BATCH_SIZE, config.get(keys.BATCH_SIZE, keys.DEFAULT_BATCH_SIZE))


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


def unpacked(
    attachments: ArrayRecord | None, model: nn.Module, device: torch.device
) -> dict[str, dict[str, torch.Tensor]]:
    received: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in to_tensors(attachments).items() if attachments else ():
        attachment, _, name = key.partition("/")
        received.setdefault(attachment, {})[name] = tensor.to(device)
    for attachment, tensors in received.items():
        if own := Names(model, model.state_dict()).by_name(tensors):
            received[attachment] = {own[name]: tensor for name, tensor in tensors.items()}
    return received


def run_task(training: Training, parts: Sequence[type[Part]]) -> Trained:
    config = training.config = _with_frozen_names(training.config, training.model)
    take_steps(training, steps_of(config, training.epoch_steps), parts)
    metrics: dict[str, float] = {keys.NUM_EXAMPLES: training.examples} | training.metrics
    return Trained(training.model, metrics, training.withheld, training.attachments)


def idle_task(model: nn.Module, config: Mapping[str, Any], parts: Sequence[type[Part]]) -> Trained:
    """Answer for a node without data, under the usual keys: Flower's strategies refuse replies whose keys differ."""
    usual = [keys.NUM_EXAMPLES, keys.COMPUTE_SECONDS, keys.LOCAL_STEPS, keys.TRAIN_LOSS]
    names = model.state_dict().keys()
    withheld = names - keys.uploaded(_with_frozen_names(config, model), names)
    return Trained(model, dict.fromkeys(usual + [part.key for part in parts if part.key in config], 0), withheld, {})


def _with_frozen_names(config: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """A server that knows the arrays only by position freezes them by position, for a NumPyClient in JSON."""
    if not (frozen := config.get(keys.FROZEN_ARRAYS)):
        return config
    entries = [str(entry) for entry in (json.loads(frozen) if isinstance(frozen, str) else frozen)]
    names = Names(model, model.state_dict())
    own = names.by_name(entries) or {str(position): name for position, name in enumerate(names.own)}
    return {**config, keys.FROZEN_ARRAYS: [own.get(entry, entry) for entry in entries]}
