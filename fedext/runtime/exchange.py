"""Turns a strategy's decisions into Flower messages, and replies into its events."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict

from fedext.core import checks, keys
from fedext.core.arrays import Arrays, narrow
from fedext.core.decisions import Send, Version
from fedext.core.errors import RunError
from fedext.core.events import Receipt, Task, Update
from fedext.core.machine import Run
from fedext.runtime import replies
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
        return cls(task, send, request, records.config_of(request.content), records.decode(arrays))


def make_request(
    send: Send, server_round: int, arrays: ArrayRecord, config: ConfigRecord, shared: SharedSettings
) -> Message:
    own = records.detach_record(config)
    own.update({keys.SERVER_ROUND: server_round, **send.config, **send.instructions})
    if send.steps is not None:
        own[keys.LOCAL_STEPS] = checks.whole("A task's steps", send.steps)
    content = records.content_of({shared.arrayrecord_key: arrays, shared.configrecord_key: own})
    return Message(content, send.node, MessageType.TRAIN, group_id=str(server_round))


def read_update(flight: Flight, content: RecordDict, arrived: float, run: Run, shared: SharedSettings) -> Update | None:
    """Check a reply, raising `BadReply` or `RunError`. One from no examples is no update."""
    task, send = flight.task, flight.send
    metrics = records.metrics_of(content)
    base = flight.base if send.returns is None else {name: flight.base[name] for name in send.returns}
    examples = replies.read_examples(metrics, shared.weighted_by_key, task.node)
    if not examples:
        return None
    replies.check_instructions(metrics, send, flight.config)
    slopes = {}  # the gradient's name in the reply -> the array's
    if send.instructions.get(keys.SEND_GRADIENT):
        slopes = {keys.GRADIENT_PREFIX + name: name for name, array in base.items() if array.dtype.kind == "f"}
    expected = {**base, **{key: base[name] for key, name in slopes.items()}}
    arrays = replies.read_arrays(content, shared.arrayrecord_key, expected)
    gradient = {name: arrays.pop(key) for key, name in slopes.items()}
    return Update(
        receipt=Receipt(task, metrics, next(iter(records.metric_records(content)))),
        arrays=arrays,
        base=base,
        layout=run.layout,
        examples=examples,
        staleness=run.version - task.version,
        seconds=arrived - task.sent_at,
        gradient=gradient,
    )


def make_model(version: Version, run: Run, record: ArrayRecord) -> ArrayRecord:
    """Put a version's arrays over the current ones, which `record` holds already encoded."""
    for name, array in version.arrays.items():
        if name not in run.model or np.shape(array) != run.model[name].shape:
            raise RunError(f"The strategy's new version has {name!r} of shape {np.shape(array)}, unlike the model.")
        if name not in run.layout.carried and not np.isfinite(array).all():
            raise RunError(f"The strategy's new version has NaN or infinity in {name!r}. Lower the server's rate.")
    changed = records.encode({name: narrow(array, run.model[name].dtype) for name, array in version.arrays.items()})
    merged = record.copy()
    merged.update(changed)
    return merged


def make_metrics(version: Version, shared: SharedSettings) -> MetricRecord | None:
    if not version.receipts:
        return None
    contents = [records.content_of({r.metrics_name: records.metric_record(r.metrics)}) for r in version.receipts]
    return (shared.train_metrics_aggr_fn or records.mean_metrics)(contents, shared.weighted_by_key)
