"""Tells the server what a device trains on, which fedext it has, and its partition-id."""

from importlib import metadata

import torch
from flwr.app import ConfigRecord, Context, Message, MessageType, MetricRecord

from fedext.clients.mods import CallNext
from fedext.clients.torch_client import pick_device
from fedext.core.errors import SettingError
from fedext.wire import about
from fedext.wire.flower import entries


def introduction_mod(message: Message, context: Context, call_next: CallNext) -> Message:
    """Each record of a reply costs the server requests, so only the 1st, 2nd, 4th, ... task of a session says it.

    A lost reply is thus made up for. The count is hidden from the mods after this one, which may store the state.
    """
    is_task = message.metadata.message_type == MessageType.TRAIN
    count = entries(context.state).pop(about.RECORD, {"tasks": 0})["tasks"] + is_task
    try:
        reply = call_next(message, context)
    except SettingError as error:  # a device that is set up wrongly would otherwise never be known
        raise SettingError(f"{error}{about.as_postscript(_facts(context))}") from error
    context.state[about.RECORD] = MetricRecord({"tasks": count})
    if is_task and count.bit_count() == 1 and reply.has_content():
        reply.content[about.RECORD] = ConfigRecord({**_facts(context), **about.partition_in(context.node_config)})
    return reply


def _facts(context: Context) -> dict[str, str]:
    device = pick_device(str(context.node_config.get("device", "auto")))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"device": name, "fedext": metadata.version("fedext")}
