"""Tells the server what a device trains on, and which fedext it has."""

from importlib import metadata

import torch
from flwr.app import ConfigRecord, Context, Message, MessageType, MetricRecord

from fedext.clients.mods import CallNext
from fedext.clients.torch_client import pick_device
from fedext.core import keys
from fedext.wire.flower import entries


def introduction_mod(message: Message, context: Context, call_next: CallNext) -> Message:
    """Each record of a reply costs the server requests, so only the 1st, 2nd, 4th, ... task of a session says it.

    A lost reply is thus made up for. The count is hidden from the mods after this one, which may store the state.
    """
    is_task = message.metadata.message_type == MessageType.TRAIN
    count = entries(context.state).pop(keys.ABOUT_NODE, {"tasks": 0})["tasks"] + is_task
    reply = call_next(message, context)
    context.state[keys.ABOUT_NODE] = MetricRecord({"tasks": count})
    if is_task and count.bit_count() == 1 and reply.has_content():
        device = pick_device(str(context.node_config.get("device", "auto")))
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        reply.content[keys.ABOUT_NODE] = ConfigRecord({"device": name, "fedext": metadata.version("fedext")})
    return reply
