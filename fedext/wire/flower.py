"""What is private to Flower, or differs between its versions. fleet_api.py has the part that talks to a SuperLink."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from unittest.mock import patch

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.app.message.message import make_message
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import strategy_utils

if TYPE_CHECKING or find_spec("flwr.supercore.run"):
    from flwr.supercore.run import Run as FlowerRun
else:
    from flwr.common.typing import Run as FlowerRun

# From Flower 1.38 on, Message(...) reads its sender from this.
_IDENTITY = "flwr.supercore.task_identity"
_identity: Any = import_module(_IDENTITY).TaskIdentity if find_spec(_IDENTITY) else None

Record = TypeVar("Record")
_RECORD_CHECKS = ("_check_key_fn", "_check_value_fn")

__all__ = ["FlowerRun"]

# Those against which wire/fleet_api.py is tested. On any other, it is not imported.
FLEET_API_RELEASES = ("1.40", "1.41", "1.42")

NOT_LOADED = ErrorCode.LOAD_CLIENT_APP_EXCEPTION
CLIENT_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
REPLY_UNAVAILABLE = ErrorCode.REPLY_MESSAGE_UNAVAILABLE
NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE

# A child of Flower's logger, so that `flwr run --stream` shows our lines among its own.
log = logging.getLogger("flwr.fedext")


def knows_fleet_api() -> bool:
    return ".".join(metadata.version("flwr").split(".")[:2]) in FLEET_API_RELEASES


def is_superlinks(grid: Grid) -> bool:
    """Say whether this is the Grid that a SuperLink gives its ServerApp, and not one made from it."""
    return type(grid).__module__ == "flwr.superlink.grid.http_grid"


@contextmanager
def silenced() -> Iterator[None]:
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def reason_of(reply: Message) -> str:
    """A SuperNode sends an exception as <class 'module.Name'>:<'text'>. Make that Name: text."""
    reason = reply.error.reason or f"error {reply.error.code}"
    reason = re.sub(r"(?s)^<class '(?:[\w.]*\.)?(\w+)'>:<'(.*)'>$", r"\1: \2", reason)
    is_numpy_number = re.search(r"Not all values are of valid type.*numpy\.", reason)
    return f"Flower's records take no NumPy numbers, so write float(value). {reason}" if is_numpy_number else reason


def lacks_evaluation(reply: Message) -> bool:
    """Say whether a ClientApp, or a NumPyClient, has answered that it has no such function."""
    return reply.has_error() and bool(re.search(r"No evaluate function|not implement `evaluate`", reason_of(reply)))


def entries(record: Any) -> dict[str, Any]:
    """Return the dict inside a record. Its own methods spend microseconds on typing, which small tasks notice."""
    inner: dict[str, Any] = record.__dict__["_data"]
    return inner


def record_like(record: Record, valid_entries: dict[str, Any]) -> Record:
    """Make a record of the same kind from entries that need no check."""
    made = object.__new__(type(record))
    made.__dict__.update({name: record.__dict__[name] for name in _RECORD_CHECKS}, _data=valid_entries)
    return made


def set_message_id(message: Message, message_id: str) -> None:
    """Do as Flower's Grids do: the id has no setter."""
    message.metadata.__dict__["_message_id"] = message_id


def copy_message(message: Message, content: RecordDict) -> Message:
    return shallow_copy(message, _metadata=shallow_copy(message.metadata), _content=content, _error=None)


def shallow_copy(value: Record, **changes: Any) -> Record:
    """Do as `copy.copy` does to a message or an Array, several times as fast."""
    made = object.__new__(type(value))
    made.__dict__.update(value.__dict__, **changes)
    return made


def address_of(message: Message) -> dict[str, Any]:
    names = ("run_id", "message_id", "src_node_id", "dst_node_id", "reply_to_message_id", "group_id", "message_type")
    return {name: getattr(message.metadata, name) for name in (*names, "ttl")}


def message_at(address: Mapping[str, Any], body: RecordDict | Error) -> Message:
    metadata = Metadata(**address, created_at=time.time())
    return make_message(metadata, body) if isinstance(body, RecordDict) else make_message(metadata, error=body)


def set_reply_to(reply: Message, message_id: str) -> None:
    reply.metadata.__dict__["_reply_to_message_id"] = message_id


def error_reply(request: Message, code: int, reason: str) -> Message:
    return Message(Error(code, reason), reply_to=request)


def has_client_fn(app: ClientApp) -> bool:
    return app._call is not None


def server_fn_of(app: ServerApp) -> Any:
    return app._server_fn


def is_simulation_actor() -> bool:
    """Say whether this process is an actor of Flower's simulation runtime. Nothing that a server sends changes that."""
    if "flwr.simulation.ray_transport.ray_actor" not in sys.modules:
        return False
    ray = sys.modules["ray"]
    return bool(ray.is_initialized() and ray.get_runtime_context().get_actor_id())


def nodes_of(grid: Grid) -> dict[int, tuple[str, str]]:
    """Return when each node last connected, and its name. Both are empty before Flower 1.38 and on other Grids."""
    if not hasattr(grid, "get_nodes"):
        return dict.fromkeys(grid.get_node_ids(), ("", ""))
    return {node.node_id: (node.last_activated_at, getattr(node, "name", "")) for node in grid.get_nodes()}


def is_outage(error: BaseException) -> bool:
    """Say whether a Grid's error is the connection's. Flower retries most of these itself, but not all."""
    if (httpx := sys.modules.get("httpx")) and isinstance(error, httpx.HTTPError):
        return not isinstance(error, httpx.HTTPStatusError) or bool(error.response.is_server_error)
    if (grpc := sys.modules.get("grpc")) and isinstance(error, grpc.RpcError):
        return hasattr(error, "code") and error.code() == grpc.StatusCode.UNAVAILABLE
    return isinstance(error, ConnectionError | TimeoutError)


def local_run(run_config: dict[str, Any]) -> FlowerRun:
    run = FlowerRun.create_empty(run_id=1)
    run.override_config = run_config
    return run


def run_config_of(grid: Grid) -> dict[str, Any]:
    """Return what a Grid knows of the run config: the overrides, but not the app's defaults."""
    try:
        return dict(grid.run.override_config)
    except (AttributeError, NotImplementedError):
        return {}


def app_run_name(grid: Grid) -> str | None:
    """Name the run by its app and its id, if `flwr run` has started it."""
    try:
        return f"{grid.run.fab_id.rpartition('/')[2]}-{grid.run.run_id}" if grid.run.fab_id else None
    except (AttributeError, NotImplementedError, TypeError):
        return None


def home() -> Path:
    return Path(os.getenv("FLWR_HOME") or Path.home() / ".flwr")


@contextmanager
def server_identity() -> Iterator[None]:
    """Let `Message(...)` work outside Flower's runtime. Inside it, change nothing."""
    if _identity is None or _identity._run_id is not None:
        yield
        return
    with patch.multiple(_identity, _run_id=1, _task_id=1, _node_id=SUPERLINK_NODE_ID):
        yield


@contextmanager
def waiting_for_nodes(wait: Callable[[], None]) -> Iterator[None]:
    """Have Flower's own strategies call `wait` where they would sleep until more nodes connect."""
    with patch.object(strategy_utils, "sleep", lambda _seconds: wait()):
        yield
