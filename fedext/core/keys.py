"""A strategy puts these instructions into a request's config. A client confirms each, unless the entry says not.

- **`local-steps`**: do exactly this many optimiser steps, cycling through the data. FedCompass, TimelyFL, AsyPFL,
  FedADM and DelayedNesterov set it, and so does AdaptiveFedProx with `round_seconds`.
- **`proximal-mu`** (AdaptiveFedProx, FedADM, FedAsync, FedNova): add `(mu / 2) * |x - w|^2` to the loss, where x is the
  model being trained and w a copy of the one received.
- **`measure-start`** (AdaptiveFedProx; optional, and not confirmed): report **`start-loss`**, the loss of the model
  received on all the node's data. Report that work too, as a number of examples trained on, in `extra-examples`.
- **`probe`** (TimelyFL): train, but upload no arrays. Report **`epoch-steps`**, the steps in one pass over the data.
- **`frozen-arrays`** (TimelyFL): neither change nor upload the arrays in this list.
- **`stop-seconds`** (TimelyFL, in real time; optional, and not confirmed): stop computing after this long, and report
  the `local-steps` that were done.
- **`measure-ends`** (FedADM): take the plain loss and its gradient on one batch before and after the task, with dropout
  off. Report `start-loss`, the absolute **`loss-change`**, and as **`gradient-change`** the norm of the gradients'
  difference.
- **`send-gradient`** (FedADM): also upload the first of those gradients, as the attachment `gradient`.
- **`add-correction`** (Scaffold): add the attachment `correction` to each gradient. Report `local-steps`, and the
  learning rate as **`step-rate`**.
- **`measure-reach`** (FedNova; not confirmed): report `local-steps`. Optionally report **`reach`**, which is how far
  those steps would move a weight whose gradient is 1, divided by the learning rate.
- **`measure-utility`** (Oort; optional, and not confirmed): report **`utility`**, the number of examples trained on
  times the root of their mean squared loss.
- **`lr-scale`** (AsyPFL): multiply the learning rate by this.
- **`personal-lambda`**, **`personal-lr-scale`**, **`fisher-examples`** (AsyPFL): train a
  [personal model](docs/algorithms/asypfl.md) with these settings.
- **`evaluate-personal`** (AsyPFL, in an evaluation request; not confirmed): also report `personal-accuracy` and
  `personal-loss`.
- **`train-alone`** (the reference run `alone`): train a model of the node's own in the place of the one that is sent,
  and keep it as the personal model.
"""

# Most keys concern only a strategy and a client. One that also concerns those who carry the message is declared in
# `DECLARED`, and the loop, the clocks and the translation for NumPyClients know it from there alone.

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

SERVER_ROUND = "server-round"
NUM_EXAMPLES = "num-examples"
LOCAL_STEPS = "local-steps"
LOCAL_EPOCHS = "local-epochs"
BATCH_SIZE = "batch-size"
LEARNING_RATE = "lr"
PROXIMAL_MU = "proximal-mu"
COMPUTE_SECONDS = "compute-seconds"
TRAIN_LOSS = "train-loss"
LR_SCALE = "lr-scale"
STOP_SECONDS = "stop-seconds"
DRAW_TIES = "draw-ties"

# Arrays beside the model: the request's record of those that go down, and the key that lists those to come up.
ATTACHMENTS = "attachments"
COLLECTS = "collects"

# Timing probes and partial training.
PROBE = "probe"
EPOCH_STEPS = "epoch-steps"
FROZEN_ARRAYS = "frozen-arrays"

# The loss before a task, and the loss and its gradient at both ends of one.
MEASURE_START = "measure-start"
MEASURE_ENDS = "measure-ends"
START_LOSS = "start-loss"
LOSS_CHANGE = "loss-change"
GRADIENT_CHANGE = "gradient-change"
SEND_GRADIENT = "send-gradient"
GRADIENT = "gradient"

# SCAFFOLD's correction, FedNova's measure of a task's length, and Oort's of its losses.
ADD_CORRECTION = "add-correction"
CORRECTION = "correction"
STEP_RATE = "step-rate"
MEASURE_REACH = "measure-reach"
REACH = "reach"
MEASURE_UTILITY = "measure-utility"
UTILITY = "utility"

# Personal models.
TRAIN_ALONE = "train-alone"
PERSONAL_LAMBDA = "personal-lambda"
PERSONAL_LR_SCALE = "personal-lr-scale"
FISHER_EXAMPLES = "fisher-examples"
EVALUATE_PERSONAL = "evaluate-personal"

# Work beyond plain steps, which the virtual clock charges for.
STEP_COST = "step-cost"
EXTRA_STEPS = "extra-steps"
EXTRA_EXAMPLES = "extra-examples"
COSTS = (STEP_COST, EXTRA_STEPS, EXTRA_EXAMPLES)

# How arrays travel, and the proof that both ends hold the same of those that do not.
COMPRESSION = "upload-compression"
EXACT_ARRAYS = "exact-arrays"
BFLOAT16_ARRAYS = "bfloat16-arrays"
FROZEN_DIGEST = "frozen-digest"

# What a VirtualGrid tells the clients of a runtime that is not its own.
VIRTUAL_DEVICE = "virtual-device"
VIRTUAL_SEED = "virtual-seed"
FAULT = "simulated-fault"  # in a node's config

# In real time: the run, however often it is resumed, and the message, however often it is sent.
RUN_KEY = "run-key"
MESSAGE_NUMBER = "message-number"
RUN_SECONDS = "run-seconds"  # when it was sent

# What a warm node measured: the download of this request, and the upload of its latest large reply.
DOWNLOAD_SECONDS = "download-seconds"
DOWNLOAD_BYTES = "download-bytes"
UPLOAD_SECONDS = "upload-seconds"
UPLOAD_BYTES = "upload-bytes"
TRANSFERS = (DOWNLOAD_SECONDS, DOWNLOAD_BYTES, UPLOAD_SECONDS, UPLOAD_BYTES)

DEFAULT_EPOCHS = 1
DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Declared:
    """What a key does to its task, if its value is neither 0 nor empty.

    Attributes
    ----------
    withholds
        The reply lacks all of the model's arrays, or those that the value lists.
    collects
        The reply also holds the attachment of this name.
    is_probe
        The task only times the next one, so both meet the same conditions.
    is_host_time
        The client reads its own clock for it, so a virtual clock keeps the key back.
    reports_work
        A client that follows it says in its reply's `extra-examples` what that took.
    """

    withholds: Literal["all", "listed"] | None = None
    collects: str | None = None
    is_probe: bool = False
    is_host_time: bool = False
    reports_work: bool = False


DECLARED = {
    PROBE: Declared(withholds="all", is_probe=True),
    FROZEN_ARRAYS: Declared(withholds="listed"),
    STOP_SECONDS: Declared(is_host_time=True),
    SEND_GRADIENT: Declared(collects=GRADIENT),
    MEASURE_START: Declared(reports_work=True),
}
_PROBES = [key for key, declared in DECLARED.items() if declared.is_probe]


def is_probe(config: Mapping[str, Any]) -> bool:
    return any(map(config.get, _PROBES))


def uploaded(config: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """Return those of a model's arrays that the reply holds."""
    for key, declared in DECLARED.items():
        if declared.withholds and config.get(key):
            names = [name for name in names if declared.withholds == "listed" and name not in config[key]]
    return list(names)


def collected(config: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """An attachment is a set of arrays that travels beside the model, each under the name `ATTACHMENT/NAME`.

    Those that a strategy sends come in a second ArrayRecord, called `attachments`. Those that it wants back are listed
    in the config under **`collects`**. The reply then holds, in its one ArrayRecord and after the model's arrays, an
    `ATTACHMENT/NAME` for each floating-point array that it uploads. A `NumPyClient` can upload attachments, but not
    receive any.
    """
    # Returns the further arrays of the reply, in order: for the name of each, its attachment and its model's array.
    declared = [one.collects for key, one in DECLARED.items() if one.collects and config.get(key)]
    return {
        f"{attachment}/{name}": (attachment, name)
        for attachment in (*declared, *config.get(COLLECTS, ()))
        for name, array in model.items()
        if array.dtype.kind == "f"
    }


def with_hyphens(config: Mapping[str, Any]) -> dict[str, Any]:
    """Read `batch_size` as `batch-size`, and likewise the two lengths of a task. Older Flower apps spell them so."""
    spelled = ((key, key.replace("-", "_")) for key in (LOCAL_STEPS, LOCAL_EPOCHS, BATCH_SIZE))
    return {key: config[other] for key, other in spelled if other in config} | dict(config)
