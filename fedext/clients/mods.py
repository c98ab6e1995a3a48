"""Mods for what Flower's runtimes lack: small uploads, repeatable tasks, and a state that outlasts a reboot."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from flwr.app import Context, Message

from fedext.core import keys
from fedext.core.draws import derive_seed
from fedext.core.errors import SettingError
from fedext.grids.jobs import is_virtual
from fedext.grids.seeding import seeded
from fedext.store.node_state import NodeState
from fedext.wire import flower, records
from fedext.wire.packing import Unpacked

CallNext: TypeAlias = Callable[[Message, Context], Message]


def compression_mod(message: Message, context: Context, call_next: CallNext) -> Message:
    """Compress the upload as the server's `compression` says. Without that setting it does nothing.

    Put it before mods that change the reply's arrays, as Flower's `LocalDpMod` does, and after those that keep the
    state or time the reply. `simulate` and a `TorchClient` do its work by themselves.
    """
    if (unpacked := Unpacked.of(message)) is None:
        return call_next(message, context)
    config = records.config_of(message.content)
    seed = config.get(keys.VIRTUAL_SEED) or derive_seed(context.node_id, message.metadata.message_id)
    reply = call_next(unpacked.request, context)
    unpacked.pack(reply, context.state, seed)
    return reply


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


class OuterMod:
    """A mod that keeps the state or times the reply, and so must see both as `compression_mod` leaves them."""


def with_compression(mods: Sequence[Any]) -> list[Any]:
    """Put `compression_mod` in its place among these, unless the user has."""
    if compression_mod in mods:
        return list(mods)
    outer = list(takewhile(lambda mod: mod is repeatable_mod or isinstance(mod, OuterMod), mods))
    return [*outer, compression_mod, *mods[len(outer) :]]


class DurableState(OuterMod):
    """A mod by which a node's state, such as its personal model, outlasts a reboot and a resumed run.

    Each run has a file of its own. A task that a resumed server sends again starts from the state that it had the
    first time, or fails if that is no longer kept. Under a virtual clock the mod does nothing.

    Parameters
    ----------
    folder
        Where the files are kept. The default is the node config's `state-dir`, which `fedext deploy node` sets.
    """

    def __init__(self, folder: str | PathLike[str] | None = None) -> None:
        self._folder = folder

    def __call__(self, message: Message, context: Context, call_next: CallNext) -> Message:
        config = records.config_of(message.content)
        if is_virtual(config):
            return call_next(message, context)
        if (folder := self._folder or context.node_config.get("state-dir")) is None:
            raise SettingError("DurableState needs a folder: give one, or set state-dir in the node config.")
        # Hashed, so that nothing that the server sends becomes part of a path.
        key = derive_seed(config.get(keys.RUN_KEY, context.run_id), str(context.node_config.get("partition-id")))
        kept = NodeState(Path(str(folder)) / f"state-{key:016x}.zip")
        if (state := kept.before(number := config.get(keys.MESSAGE_NUMBER))) is not None:
            context.state = state
        before = records.detach(context.state)
        reply = call_next(message, context)
        if context.state != before and not reply.has_error():
            kept.write(number, before, context.state)
        return reply
