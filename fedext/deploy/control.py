"""All that deployment needs of Flower's private parts: the Control API, the table of nodes, and the transport."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from hashlib import sha256
from importlib import import_module, metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx

from fedext.core.errors import RunError, SettingError, cause_in

OLDEST_FLOWER = (1, 39)
_FIRST_HTTP_FLOWER = (1, 40)
_LOCK_SECONDS = 30.0


def flower_version() -> str:
    version = metadata.version("flwr")
    if _release(version) < OLDEST_FLOWER:
        raise SettingError(f"Deployment needs Flower 1.39 or later, and this is {version}: pip install -U flwr")
    return version


def uses_grpc(version: str) -> bool:
    """Say whether SuperNodes talk gRPC, on a port of its own, and not HTTP."""
    return _release(version) < _FIRST_HTTP_FLOWER


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


class Control:
    """A call raises `httpx.HTTPError` if the SuperLink does not answer."""

    def __init__(self, address: str, authority: Path, database: Path) -> None:
        from flwr.proto import control_pb2
        from flwr.supercore.control.control_http_client import ControlHttpClient

        import_module("flwr.cli.build")  # for `submit`, but now, while the SuperLink is still starting
        self._requests: Any = control_pb2
        self._database = database
        with patch.dict(os.environ, no_proxy="*"):  # the client would take a proxy even to loopback
            self._client = ControlHttpClient.from_server_address(address, False, authority.read_bytes(), [])

    def close(self) -> None:
        self._client.close()

    def admit_only(self, keys: Mapping[str, bytes]) -> None:
        """Register these public keys under their names, and unregister all others."""
        names = {key: name for name, key in keys.items()}
        known = {node.public_key: node for node in self._nodes()}
        for key, node in known.items():
            if key not in names and node.status != "unregistered":
                self._client.UnregisterNode(self._requests.UnregisterNodeRequest(node_id=node.node_id))
        for key, name in names.items():
            if key not in known:
                self._client.RegisterNode(self._requests.RegisterNodeRequest(public_key=key, name=name))
                continue
            # Flower takes no key twice, even an unregistered one, and has no call to undo that or to rename a node.
            if known[key].status == "unregistered":
                self._edit(key, "status = ?, unregistered_at = NULL, online_until = NULL", "registered")
            if known[key].name != name:
                self._edit(key, "name = ?", name)

    def renumber(self, key: bytes, node_id: int) -> None:
        """Choose the id of a node that has yet to connect."""
        self._edit(key, "node_id = ?", node_id)

    def online(self) -> set[bytes]:
        return {node.public_key for node in self._nodes() if node.status == "online"}

    def submit(self, app: Path, run_config: Mapping[str, Any]) -> int:
        """Do as `flwr run` does, without the seconds that it takes to start."""
        from flwr.cli.build import build_fab_from_disk
        from flwr.cli.config_utils import load_and_validate
        from flwr.common.serde import user_config_to_proto
        from flwr.proto.fab_pb2 import Fab

        try:
            load_and_validate(app / "pyproject.toml", check_module=False)
            content = build_fab_from_disk(app)
        except ValueError as error:
            raise SettingError(f"Flower refused the app: {cause_in(error)}") from None
        fab = Fab(hash_str=sha256(content).hexdigest(), content=content)
        request = self._requests.StartRunRequest(fab=fab, override_config=user_config_to_proto(dict(run_config)))
        try:
            run_id = self._client.StartRun(request).run_id
        except httpx.HTTPStatusError as error:
            if error.response.is_server_error:
                raise
            raise SettingError(f"Flower refused the app: {cause_in(error.response.text)}") from None
        if not run_id:
            raise SettingError(f"Flower refused the app. Take large files out of {app}.")
        return int(run_id)

    def log(self, run_id: int, after: float) -> Iterator[tuple[str, float]]:
        """Yield pieces of the ServerApp's output, each with its time, until the run has finished."""
        for piece in self._client.StreamLogs(self._requests.StreamLogsRequest(run_id=run_id, after_timestamp=after)):
            yield piece.log_output, piece.latest_timestamp

    def stop_runs(self) -> None:
        """Stop what an earlier SuperLink left unfinished in the database."""
        for run_id, run in self._client.ListRuns(self._requests.ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                self._client.StopRun(self._requests.StopRunRequest(run_id=run_id))

    def outcome(self, run_id: int) -> tuple[str, str] | None:
        """Return "completed", "failed" or "stopped" with Flower's details, or None while the run goes on."""
        status = self._client.ListRuns(self._requests.ListRunsRequest(run_id=run_id)).run_dict[run_id].status
        return (status.sub_status, status.details) if status.status == "finished" else None

    def _nodes(self) -> list[Any]:
        return list(self._client.ListNodes(self._requests.ListNodesRequest()).nodes_info)

    def _edit(self, key: bytes, assignments: str, value: object) -> None:
        try:
            with closing(sqlite3.connect(self._database, _LOCK_SECONDS)) as database, database:
                database.execute(f"UPDATE node SET {assignments} WHERE public_key = ?", (value, key))
        except sqlite3.Error as error:
            raise RunError(f"Cannot change a device in {self._database}: {error}.") from None
