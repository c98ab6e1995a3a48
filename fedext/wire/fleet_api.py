"""Every private part of Flower that the warm node and the direct Grid rest on.

Import it only where `flower.knows_fleet_api()`. `make test-flowers` tries it on each of those releases.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import Any
from unittest.mock import patch

from flwr.app import Context, Message
from flwr.app.message import array as _array_module
from flwr.app.message import remove_content_from_message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import (
    context_from_proto,
    context_to_proto,
    message_from_proto,
    message_to_proto,
    recorddict_from_proto,
    recorddict_to_proto,
)
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, run_pb2, runtime_pb2
from flwr.proto.message_pb2 import Context as ProtoContext
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_body,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

__all__ = [
    "SUPERLINK_NODE_ID",
    "Node",
    "ObjectTree",
    "ProtoContext",
    "ProtoMessage",
    "ProtoRecordDict",
    "context_from_proto",
    "context_to_proto",
    "fab_pb2",
    "fleet_pb2",
    "heartbeat_pb2",
    "inflate_object_from_contents",
    "iterate_object_tree",
    "message_from_proto",
    "message_pb2",
    "message_to_proto",
    "recorddict_from_proto",
    "recorddict_to_proto",
    "run_pb2",
    "runtime_pb2",
]

INVALID_FAB, CRASHED = ErrorCode.INVALID_FAB, ErrorCode.CLIENT_APP_CRASHED
# Of a SuperLink's database.
NODES_WITH_MAIL = "SELECT DISTINCT dst_node_id FROM message_ins WHERE delivered_at = '' AND created_at + ttl > ?"
ANSWERED_MESSAGES = "SELECT reply_to_message_id FROM message_res WHERE delivered_at = '' AND created_at + ttl > ?"


def as_object(data: bytes) -> bytes:
    """Make any bytes something that a SuperLink stores."""
    return ArrayChunk(memoryview(data)).deflate()


def from_object(content: bytes) -> bytes:
    return get_object_body(content, ArrayChunk)


def object_id(content: bytes) -> str:
    return sha256(content).hexdigest()


def objects_of(message: Message, chunk_bytes: int) -> tuple[Message, ObjectTree, dict[str, Callable[[], bytes]]]:
    """Take a message apart as Flower does: into a shell, a tree of ids, and what makes the object of each."""
    with patch.object(_array_module, "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", chunk_bytes), no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id
        objects = {name: one.deflate for name, one in get_all_nested_objects(message).items()}
        return remove_content_from_message(message), get_object_tree(message), objects


def runtime_client(grid: Any) -> Any:
    return grid._runtime_client


def node_flags(arguments: Sequence[str]) -> Any:
    """Read them with flower-supernode's own parser, which exits on a mistake."""
    from flwr.supernode.cli.flower_supernode import _parse_supernode_lifespan_config

    with patch.object(sys, "argv", ["fedext supernode", *arguments]):
        return _parse_supernode_lifespan_config()


def node_help() -> str:
    from flwr.supernode.cli.flower_supernode import _parse_args_run_supernode

    return _parse_args_run_supernode().format_help().partition("options:\n")[2]


@contextmanager
def health_server(address: str) -> Iterator[None]:
    from flwr.supercore.grpc_health import run_health_server_grpc_no_tls

    server = run_health_server_grpc_no_tls(address)
    try:
        yield
    finally:
        server.stop(grace=1)


def fleet_client(address: str, client: Any, keys: Any, *interceptors: Any) -> tuple[Any, bytes]:
    """Return the Fleet API on an httpx client, and the public key that signs. Without `keys`, new ones are made."""
    from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
    from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
    from flwr.supernode.fleet_http_client import FleetHttpClient
    from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

    private, public = keys or generate_key_pairs()
    own: list[Any] = [
        RuntimeVersionHttpInterceptor(component_name="SuperNode"),
        NodeAuthHttpInterceptor(private, public),
    ]
    api = FleetHttpClient(address, interceptors=[*own, *interceptors], verify=False)
    api.close()  # its own client, which takes no settings, is never used
    api._client = client
    return api, public_key_to_bytes(public)


def is_trusted(fab: Any, signers: dict[str, str]) -> bool:
    from flwr.common.serde import fab_from_proto
    from flwr.supernode.start_client_internal import _verify_fab

    return bool(fab.verifications.get("valid_license")) and _verify_fab(fab_from_proto(fab), signers)


def fused_run_config(fab: bytes, run: Any) -> dict[str, Any]:
    from flwr.common.config import get_fused_config_from_fab
    from flwr.common.serde import run_from_proto

    return get_fused_config_from_fab(fab, run_from_proto(run))


def is_agent_run(run: Any) -> bool:
    from flwr.supercore.constant import TaskType

    return bool(run.primary_task_type == TaskType.AGENT_APP)


@contextmanager
def client_app_of(fab: bytes, run: Any, installs_dependencies: bool) -> Iterator[ClientApp]:
    from flwr.cli.install import install_from_fab
    from flwr.clientapp.utils import get_load_client_app_fn
    from flwr.supercore.superexec.dependency_installer import cleanup_app_runtime_environment, install_app_dependencies

    folder = install_from_fab(fab, skip_prompt=True)
    environment = install_app_dependencies(folder, run_id=run.run_id) if installs_dependencies else None
    try:
        yield get_load_client_app_fn("", None, multi_app=True)(run.fab_id, run.fab_version, run.fab_hash)
    finally:
        cleanup_app_runtime_environment(environment)


def act_as(context: Context) -> None:
    """Let the app make messages, as it can under Flower's own node."""
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = context.run_id, context.node_id, 1
