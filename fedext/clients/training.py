"""`train` and `TorchClient` share one training loop. On a GPU, three things differ:

- The first step also loads kernels, which says nothing of the GPU's speed. In `compute-seconds` it counts as no longer
  than the mean of the task's other steps, and TimelyFL's probe takes one more step, which is not counted.
- Tensors that a loss holds, such as class weights, are copied to the GPU if the loss is a module or a `partial`. Those
  that a function of your own refers to must be there already.
- A label outside the model's classes trips an assertion in CUDA, after which the process cannot use the GPU. In a
  simulation every later task then fails too, so look for the bad label on the CPU.
"""

# What an algorithm adds to the loop is a `Part`.

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import torch
from flwr.app import RecordDict
from torch import nn

from fedext.clients.batches import Batch
from fedext.clients.losses import Loss, is_torchs, loss_on, option_of
from fedext.clients.models import set_training
from fedext.clients.stepping import PlainSGD, StepOptions, Stepper
from fedext.core import keys
from fedext.core.errors import SettingError


@dataclass
class Training:
    """One task on a client, as a `Part` sees it.

    Attributes
    ----------
    model, loss, optimizer
        What is being trained, and how.
    config
        The request's config, over the run config.
    state
        The node's `context.state`, which lasts from task to task.
    batch_size, examples, epoch_steps
        The examples in a batch, those that the node has, and the steps of one pass over them.
    batches
        The batches that the loop trains on. A part should take none of them.
    sample
        `sample(count, size)` gives batches for measurements, and leaves the training's batches as they were.
    everything
        `everything()` goes through the data once, giving each batch with its size.
    received
        What the server sent beside the model, as {attachment: {name: tensor}}.
    metrics
        The reply's metrics, which a part may add to.
    withheld
        The names of arrays that are not to be uploaded, which a part may add to.
    """

    model: nn.Module
    loss: Loss
    optimizer: torch.optim.Optimizer | PlainSGD
    batches: Iterator[Batch]
    sample: Callable[[int, int], Iterator[Batch]]
    batch_size: int
    examples: int
    epoch_steps: int
    config: Mapping[str, Any]
    state: RecordDict
    received: Mapping[str, Mapping[str, torch.Tensor]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    attachments: dict[str, Mapping[str, torch.Tensor]] = field(default_factory=dict)
    withheld: set[str] = field(default_factory=set)
    everything: Callable[[], Iterable[tuple[Batch, int]]] = tuple
    options: StepOptions = field(default_factory=StepOptions)

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the weights that need a gradient, but for any that the optimiser was not given."""
        moved = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        unfrozen = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        return {name: p for name, p in unfrozen.items() if id(p) in moved} or unfrozen

    def follow(self, key: str) -> Any:
        """Return an instruction's value, and confirm it to the server by repeating it in the reply's metrics."""
        value = self.config[key]
        self.metrics[key] = len(value) if isinstance(value, list) else value
        return value

    def attach(self, attachment: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Upload an attachment that the task `collects`, such as a gradient, under the names of the model's arrays.

        An array that is left out is sent as zeros.
        """
        self.attachments[attachment] = tensors


class Part:
    """An addition to the training loop, which follows one instruction of a strategy.

    An instruction is a key in the request's config. If that holds the part's `key`, the part is built before the first
    step. Its constructor should call `training.follow(self.key)`, and it overrides whichever of the methods below it
    needs. A task with a part of your own is never stacked.

    A strategy lists its parts in `client_parts`. They reach a client in one of these ways:

    - A `TorchClient` is given them by `simulate` and by the command line. A deployed device imports them, so their
      module must be installed there or lie in its bundle.
    - In an app of your own, pass them as `parts` to `TorchClient` or to `train`.
    - Any other client follows the [message keys](docs/reference/message-keys.md) by hand.

    Attributes
    ----------
    key
        The instruction. A part with the key of one of fedext's takes its place.
    training : Training
        The task.

    Examples
    --------
    This part adds the instruction's value to each gradient. The inputs are zero, so nothing else moves the weight, and
    two steps at a rate of 0.5 move it by -2 * 0.5 * 3.

    >>> import torch
    >>> from flwr.app import ArrayRecord, ConfigRecord
    >>> from torch.utils.data import TensorDataset
    >>> from fedext import Fleet, simulate
    >>> from fedext.clients import Part, TorchClient
    >>> from fedext.strategies import FedOpt
    >>> class Pushed(Part):
    ...     key = "push"
    ...
    ...     def __init__(self, training):
    ...         super().__init__(training)
    ...         self.strength = training.follow(self.key)
    ...
    ...     def after_backward(self):
    ...         for parameter in self.training.trainable().values():
    ...             parameter.grad += self.strength
    >>> model, zeros = torch.nn.Linear(1, 1, bias=False), torch.zeros(1, 1)
    >>> client = TorchClient(model, [TensorDataset(zeros, zeros)], loss=torch.nn.MSELoss(), parts=[Pushed])
    >>> config = ConfigRecord({"lr": 0.5, "local-steps": 2, "batch-size": 1, "push": 3.0})
    >>> first = ArrayRecord({"weight": zeros})
    >>> result = simulate(FedOpt(), client, first, Fleet.equal(1), num_rounds=1, train_config=config)
    >>> result.arrays["weight"].numpy().item()
    -3.0
    """

    key: ClassVar[str]

    def __init__(self, training: Training) -> None:
        self.training = training

    def after_backward(self) -> None:
        """Called when the batch's gradients are there, and the optimiser has yet to use them."""

    def penalty(self) -> torch.Tensor | float:
        """Return the term whose gradient `after_backward` adds. Only an optimiser that reads the loss asks for it."""
        return 0.0

    def after_step(self, batch: Batch) -> None:
        """Called with the batch, a pair (inputs, targets), once the optimiser has moved the model."""

    def finish(self) -> None:
        """Called after the last step."""


def take_steps(training: Training, steps: int, known_parts: Sequence[type[Part]]) -> None:
    """Take `steps` steps, or as many as fit the config's `stop-seconds`, and at least one."""
    started = time.perf_counter()
    stop_at = started + training.config.get(keys.STOP_SECONDS, math.inf)
    if is_torchs(training.loss) and option_of(training.loss, "reduction") == "none":
        raise SettingError('The loss must give one number for a batch: leave out reduction="none".')
    set_training(training.model)
    device = next(training.model.parameters()).device
    autocast, warms_up = partial(training.options.autocast, device), device.type != "cpu"
    spare_steps = int(warms_up and keys.is_probe(training.config))
    with autocast():  # parts run the model too
        parts = [part(training) for part in known_parts if part.key in training.config]

    def adjust() -> None:
        for part in parts:
            part.after_backward()

    stepper = Stepper(training.optimizer, training.options, adjust, lambda: sum(part.penalty() for part in parts))
    losses: list[torch.Tensor] = []
    began = first_ended = time.perf_counter()
    with stepper.attached():
        for batch in islice(training.batches, steps + spare_steps):
            losses.append(stepper.step(partial(loss_on, training.model, batch, training.loss)))
            for part in parts:
                with autocast():
                    part.after_step(batch)
            if warms_up and len(losses) == 1:
                first_ended = _time_after(losses[0])
            if time.perf_counter() >= stop_at and len(losses) > spare_steps:
                break
    if warms_up and len(losses) > 1:
        usual = 0 if spare_steps else (_time_after(losses[-1]) - first_ended) / (len(losses) - 1)
        started += max(0, first_ended - began - usual)
        del losses[:spare_steps]
    for part in parts:
        with autocast():
            part.finish()
    # A batch that is empty, or all padding, has no mean. Reading the losses also waits for a GPU.
    known = [loss for loss in _read(losses) if not math.isnan(loss)]
    training.metrics[keys.LOCAL_STEPS] = len(losses)
    training.metrics[keys.TRAIN_LOSS] = sum(known) / len(known) if known else math.nan
    training.metrics[keys.COMPUTE_SECONDS] = time.perf_counter() - started


def _read(losses: Sequence[torch.Tensor]) -> list[float]:
    """All at once, since each read is a round trip to a GPU."""
    return torch.stack([loss.reshape(()) for loss in losses]).tolist() if losses else []


def _time_after(loss: torch.Tensor) -> float:
    float(loss)  # waits for all that a GPU has been given
    return time.perf_counter()
