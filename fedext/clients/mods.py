"""A mod that makes a run on Flower's simulation runtime repeatable."""

from collections.abc import Callable
from typing import TypeAlias

from flwr.app import Context, Message

from fedext.core import keys
from fedext.grids.seeding import seeded
from fedext.wire import flower, records

CallNext: TypeAlias = Callable[[Message, Context], Message]


def repeatable_mod(message: Message, context: Context, call_next: CallNext) -> Message:
    """Under a `VirtualGrid` in Flower's simulation runtime, give device i partition i, and seed each task.

    That runtime numbers its nodes at random, and they differ in nothing but their `partition-id`. So the mod has
    each node take the partition of the device that it plays. Put it first among the mods.

    Anywhere else it does nothing, whatever the server sends: on a real node, a seed that the server knows would
    tell it the node's privacy noise.
    """
    config = records.config_of(message.content)
    if keys.VIRTUAL_SEED not in config or not flower.is_simulation_actor():
        return call_next(message, context)
    context.node_config["partition-id"] = config[keys.VIRTUAL_DEVICE]
    with seeded(config[keys.VIRTUAL_SEED]):
        return call_next(message, context)
