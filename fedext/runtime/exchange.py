"""Turns a strategy's decisions into Flower messages, and replies into its events once they have passed every check.

A reply that is broken raises `BadReply`, which costs one task. A client that does not speak the strategy's
protocol raises `RunError`, since every later reply would be as useless.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict

from fedext.core import checks, keys
from fedext.core.arrays import BLOCK_SIZE, Arrays, Tensor, blocks, is_finite
from fedext.core.errors import Diverged, RunError, SettingError
from fedext.core.events import Receipt, Send, Task, Update, Version
from fedext.core.machine import Run
from fedext.runtime.settings import SharedSettings
from fedext.wire import records


@dataclass(frozen=True, slots=True)
class Flight:
    """A task that is awaited, with what was really sent: a subclass may have changed the request."""

    task: Task
    send: Send
    request: Message
    config: Mapping[str, Any]
    base: Arrays

    @classmethod
    def of(cls, task: Task, send: Send, request: Message, shared: SharedSettings) -> "Flight":
        arrays = records.array_records(request.content).get(shared.arrayrecord_key)
        if arrays is None:
            raise RunError(f"configure_train must keep the model in each message, as {shared.arrayrecord_key!r}.")
        send = replace(send, attachments={}) if send.attachments else send  # the request holds them
        return cls(task, send, request, records.config_of(request.content), records.decode(arrays))


def refuse_saved_file(model: Arrays, has_grown: bool = False) -> None:
    """Apps for boosted trees send a saved file as an array of bytes, which begins empty and grows with each round."""
    if all(array.dtype == np.uint8 and array.ndim == 1 and (has_grown or not array.size) for array in model.values()):
        raise SettingError(
            "The model is a growing string of bytes, as boosted trees are, so it has no weights to average. Keep the "
            "app's own strategy, such as Flower's FedXgbBagging, which fedext.simulate can time on a fleet."
        )


def make_request(
    send: Send, server_round: int, arrays: ArrayRecord, config: ConfigRecord, shared: SharedSettings
) -> Message:
    """A request's config also holds your `train_config`, and what the run adds. None of these needs confirming.

    - **`lr`**, **`batch-size`**, **`local-epochs`**: the usual settings of training. You may set `local-steps` too,
      which then counts instead of the epochs. It, `local-epochs` and `batch-size` may also be spelled with underscores.
    - **`server-round`**: the version of the model sent, plus 1. In an evaluation request it is the version itself.
    - **`upload-compression`**, **`exact-arrays`**, **`bfloat16-arrays`**: how arrays are packed.
      [`compression_mod`](docs/reference/compression.md) follows them, and keeps them from the app.
    - **`frozen-digest`**: the digest of the weights that do not travel, by which a node checks that it has the same.
    - **`task`**: a deployed experiment's data set and model.
    - **`run-key`**, **`message-number`**: in real time, the run however often it is resumed, and the message however
      often it is sent. `DurableState` goes by them.
    - **`run-seconds`**: in real time, the run's time as the message was sent, for latency injection.
    - **`virtual-device`**, **`virtual-seed`**: from a `VirtualGrid` around another Grid, the device that the node plays
      and the task's seed, for [fedext's mods](docs/reference/flower-apps.md).
    - **`draw-ties`**: on a virtual clock, replies at one instant come in an order drawn from the seed. Clients ignore
      it.
    """
    own = records.detach_record(config)
    own.update({keys.SERVER_ROUND: server_round, **send.config, **send.instructions})
    if send.steps is not None:
        own[keys.LOCAL_STEPS] = checks.whole("A task's steps", send.steps)
    content = {shared.arrayrecord_key: arrays, shared.configrecord_key: own}
    if send.attachments:  # apart from the model, which a client then loads as it always has
        parts = send.attachments.items()
        content[keys.ATTACHMENTS] = records.encode(
            {f"{kind}/{name}": a for kind, part in parts for name, a in part.items()}
        )
    return Message(records.content_of(content), send.node, MessageType.TRAIN, group_id=str(server_round))


def read_update(flight: Flight, content: RecordDict, arrived: float, run: Run, shared: SharedSettings) -> Update | None:
    """A reply holds the trained model in one ArrayRecord, and these metrics besides those that an instruction asks for.

    - **`num-examples`**: the node's number of examples, which every strategy needs. A reply with 0 is no update.
    - **`compute-seconds`**: the time spent training. TimelyFL, AsyPFL and FedADM need it, and FedCompass uses it.
    - **`train-loss`**: the mean loss of the task's steps. AdaptiveFedProx needs it, and steers by it where there is no
      `start-loss`.
    - **`download-seconds`**, **`download-bytes`**, **`upload-seconds`**, **`upload-bytes`**: a
      [warm node](docs/reference/warm-node.md) adds these, for the download of this request and for its latest upload
      that was large enough to time. Each time is less one round trip, and a message of up to 64 kB is not timed. They
      go into the event log, and no strategy sees them.
    """
    task, send = flight.task, flight.send
    metrics = records.metrics_of(content)
    base = flight.base if send.returns is None else {name: flight.base[name] for name in send.returns}
    examples = read_examples(metrics, shared.weighted_by_key, task.node)
    if not examples:  # no update, but no fault either
        return None
    check_instructions(metrics, send, flight.config)
    collected = keys.collected(flight.config, base)
    expected = {**base, **{key: base[name] for key, (_, name) in collected.items()}}
    try:
        arrays = read_arrays(content, shared.arrayrecord_key, expected)
    except NotFinite:
        if not shared.promised_privacy:
            raise
        arrays = dict(expected)  # an update of zeros, or who takes part would tell whose training diverged
    attachments: dict[str, dict[str, Tensor]] = {}
    for key, (attachment, name) in collected.items():
        attachments.setdefault(attachment, {})[name] = arrays.pop(key)
    for name in run.layout.variances & arrays.keys():
        if (negative := arrays[name] < 0).any():  # not rejected, as the noise of a privacy mod makes them too
            arrays[name] = np.where(negative, base[name], arrays[name])
    return Update(
        receipt=Receipt(task, metrics, next(iter(records.metric_records(content)))),
        arrays=arrays,
        base=base,
        layout=run.layout,
        examples=examples,
        staleness=run.version - task.version,
        seconds=arrived - task.sent_at,
        gradient=attachments.get(keys.GRADIENT, {}),
        attachments=attachments,
    )


def make_model(version: Version, run: Run, record: ArrayRecord) -> ArrayRecord:
    """Put a version's arrays over the current ones, which `record` holds already encoded."""
    arrays = {name: np.asarray(array) for name, array in version.arrays.items()}
    for name, array in arrays.items():
        if name not in run.model or array.shape != run.model[name].shape:
            raise RunError(f"The strategy's new version has {name!r} of shape {array.shape}, unlike the model.")
        if name not in run.layout.carried and not is_finite(array):
            raise Diverged(f"The strategy's new version has NaN or infinity in {name!r}. Lower the server's rate.")
    merged = record.copy()
    merged.update(records.encode_like(arrays, run.model))
    return merged


def make_metrics(version: Version, shared: SharedSettings) -> MetricRecord | None:
    if not version.receipts or shared.promised_privacy:
        return None
    contents = [records.content_of({r.metrics_name: records.metric_record(r.metrics)}) for r in version.receipts]
    return records.as_metrics((shared.train_metrics_aggr_fn or records.mean_metrics)(contents, shared.weighted_by_key))


class BadReply(Exception):
    """The message says what is wrong with the reply. `ends_in` is the error of a run that gets only such replies."""

    ends_in = RunError


class NotFinite(BadReply):
    ends_in = Diverged


def read_examples(metrics: Mapping[str, Any], key: str, node: int) -> float:
    examples = _number(metrics, key, node, "len(dataset)")
    if examples < 0:
        raise BadReply(f"{key!r} is {examples}")
    return examples


def check_instructions(metrics: Mapping[str, Any], send: Send, sent: Mapping[str, Any]) -> None:
    """To **confirm** an instruction, a client repeats its key and value in the reply's metrics, or a list's length.

    That is how the server knows that it was followed. If a reply does not confirm one, or lacks a metric that the
    strategy needs, the run ends with an error that names the key, since every later reply would be as useless.

    A `NumPyClient` finds the keys in its `config`, with lists as JSON text and `frozen-arrays` by position. It returns
    the arrays that it uploads in order, with attachments last.
    """
    # `sent` is the request's config.
    for key in [*([keys.LOCAL_STEPS] if send.steps is not None else []), *send.instructions]:
        if key not in sent:
            continue
        is_list = isinstance(sent[key], list)
        asked = len(sent[key]) if is_list else sent[key]
        done = _number(metrics, key, send.node, f"len(config[{key!r}])" if is_list else f"config[{key!r}]")
        stopped_early = key == keys.LOCAL_STEPS and send.allow_fewer_steps and 1 <= done < asked
        if not stopped_early and not math.isclose(done, asked, rel_tol=1e-6):
            raise RunError(
                f"Node {send.node} was told {key!r} = {asked:g}, but its reply says {done:g}. The client must "
                f"follow config[{key!r}] and repeat it in its metrics, as fedext.clients.train does."
            )
    for key in send.reports:
        _number(metrics, key, send.node, "...")


def read_arrays(content: RecordDict, preferred_name: str, expected: Arrays) -> dict[str, Tensor]:
    """Return the reply's arrays, which must have the names and shapes of `expected`."""
    found = records.array_records(content)
    if not expected:
        return {}
    if len(found) != 1 and preferred_name not in found:
        raise BadReply(f"it holds {len(found)} ArrayRecords, not one")
    record = found[preferred_name] if preferred_name in found else next(iter(found.values()))
    if missing := [name for name in expected if name not in record]:
        raise BadReply(f"it lacks the array {missing[0]!r}")
    if extra := [name for name in record if name not in expected]:
        raise BadReply(f"it holds the array {extra[0]!r}, which was not asked for")
    try:
        arrays = records.decode(record)
    except Exception as error:  # NumPy's parser raises many kinds on damaged bytes
        raise BadReply(f"its arrays cannot be read: {error}") from None
    for name, base in expected.items():
        if arrays[name].shape != base.shape:
            refuse_saved_file(expected, has_grown=True)
        _check_array(name, arrays[name], base)
    return {name: arrays[name] for name in expected}


def _check_array(name: str, array: Tensor, base: Tensor) -> None:
    if array.shape != base.shape:
        raise BadReply(f"{name!r} has shape {array.shape}, not {base.shape}")
    if array.size > BLOCK_SIZE:
        for block in blocks(array.shape):
            _check_array(name, array[block], base[block])
        return
    if array.dtype != base.dtype:
        if array.dtype.kind not in "biuf" or base.dtype.kind not in "biufc":
            raise BadReply(f"{name!r} has dtype {array.dtype}, not {base.dtype}")
        with np.errstate(over="ignore", invalid="ignore"):
            cast = array.astype(base.dtype)
        if base.dtype.kind in "biu" and not np.array_equal(cast, array):
            raise BadReply(f"{name!r} holds values that {base.dtype} cannot")
        array = cast
    if array.dtype.kind not in "fc" or (finite := np.isfinite(array)).all():
        return
    if not np.array_equal(array[~finite], base[~finite], equal_nan=True):  # a mask may keep its infinities
        raise NotFinite(f"{name!r} holds NaN or infinity; if training has diverged, lower the learning rate")


def _number(metrics: Mapping[str, Any], key: str, node: int, example: str) -> float:
    if key not in metrics:
        raise RunError(
            f"The reply of node {node} lacks the metric {key!r}, which the strategy needs. Have the client "
            f"honour it and return the metric {{{key!r}: {example}}}, as fedext.clients.train does."
        )
    value = metrics[key]
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise BadReply(f"{key!r} is {value}, not a finite number")
    return value
