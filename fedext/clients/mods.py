"""Flower has mods and wrappers of its own, for privacy. Under fedext's strategies they behave as follows:

- `fixedclipping_mod` works. Put `clipping_norm` into `train_config`. A stale update is clipped around the model that
  its node was sent.
- `LocalDpMod` works. Its guarantee is for one update, and a fast node sends many more than under FedAvg. It protects
  the arrays, and not the metrics.
- The central `DifferentialPrivacy...` wrappers are refused, because their noise assumes synchronous rounds of a fixed
  size. Use a strategy's [`privacy`](docs/how-to/protect.md) instead. Around Flower's own FedAvg they run under
  `simulate`.
- Secure aggregation is refused at the first reply, since it needs Flower's own synchronous workflow.

`simulate` and `repeatable_mod` seed the generators that privacy noise comes from. On a real node, nothing that the
server sends decides their seed.
"""

# Here are mods for what Flower's runtimes lack: small uploads, repeatable tasks, and a state that outlasts a reboot.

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
    """Compress a real node's uploads as the server's `compression` says. Without that setting it does nothing.

    `simulate`, a `TorchClient` and fedext's own deployed models need no mod. Any other app on real nodes does, a
    `NumPyClient` too. A node without it still trains and sends plain arrays, and the server warns once.

    Put it after `DurableState` and `LatencyMod`, which must see the state and the upload as it leaves them. Put it
    before mods that read or change the reply's arrays, such as Flower's `LocalDpMod`.

    Examples
    --------
    >>> from flwr.clientapp import ClientApp
    >>> from fedext.clients import DurableState, compression_mod
    >>> app = ClientApp(mods=[DurableState(), compression_mod])
    """
    if (unpacked := Unpacked.of(message)) is None:
        return call_next(message, context)
    config = records.config_of(message.content)
    seed = config.get(keys.VIRTUAL_SEED) or derive_seed(context.node_id, message.metadata.message_id)
    reply = call_next(unpacked.request, context)
    unpacked.pack(reply, context.state, seed)
    return reply


def repeatable_mod(message: Message, context: Context, call_next: CallNext) -> Message:
    """Make a run repeatable under a `VirtualGrid` in Flower's simulation runtime. Put it first among the mods.

    That runtime numbers its nodes at random, and they differ in nothing but their `partition-id`. With this mod, the
    node that plays device i takes partition i, and each task is seeded. Two runs then give the same model, and the same
    log but for the node ids. Seed the first model yourself.

    Anywhere else the mod does nothing, whatever the server sends. On a real node, a seed that the server knows would
    tell it the node's privacy noise.

    Examples
    --------
    >>> from flwr.clientapp import ClientApp
    >>> from fedext.clients import repeatable_mod
    >>> app = ClientApp(mods=[repeatable_mod])

    Notes
    -----
    Flower does not replace an actor that dies. Its tasks fail until the [limit on
    failures](docs/reference/strategies.md) ends the run.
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
    """A mod that keeps a node's `context.state` on its disk, so that it outlasts a reboot and a resumed run.

    A SuperNode keeps that state in memory, and only for one Flower run, so a personal model would be lost. The devices
    of a deployed experiment have this mod already. Under a virtual clock it does nothing.

    Parameters
    ----------
    folder
        Where the files are kept. The default is the node config's `state-dir`, which `fedext deploy node` sets.

    Examples
    --------
    >>> from flwr.clientapp import ClientApp
    >>> from fedext.clients import DurableState
    >>> app = ClientApp(mods=[DurableState("node-state")])

    Notes
    -----
    A server that resumes from a [checkpoint](docs/reference/checkpoints.md) sends some tasks again. Each starts from
    the state that it had the first time. For that the node keeps its last 64 states, or as many as fit into 256 MiB. If
    a server goes back further, that one task fails, and the next starts from the oldest state that is kept.

    Each run has a file and a folder of its own, named `state-*`. Nothing removes them, so delete them once their run is
    over.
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
