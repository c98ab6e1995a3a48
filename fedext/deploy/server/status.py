"""`fedext deploy status` reads files alone, so it works before, during and after a run.

Give it the server's bundle, which remembers where its latest run went, or a run's folder, such as the `--out` of
`fedext deploy local`. It exits with status 0 whatever the state is. On a device, use `fedext deploy check`. `fedext
report` also works while a run goes on, and shows each node's times.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedext.core.errors import SettingError
from fedext.deploy.bundles import ServerBundle
from fedext.runs import nodes
from fedext.runs.finding import latest_run
from fedext.runs.formats import in_natural_order
from fedext.runs.history import History
from fedext.runs.reading import read_history
from fedext.store.files import is_locked, read_json, write_json
from fedext.store.folder import RUN_FILE

FORMAT_VERSION = 1  # of the note, and of the status as JSON
_NOTE_FILE = "serving.json"


@dataclass
class NodeStatus:
    """Each node is in the first of these states that applies. After a run, that is as of its last moment.

    | State | Meaning |
    |---|---|
    | `removed` | Its key is no longer in the server's bundle |
    | `connected` | It has joined a server that is still `waiting` |
    | `absent` | It has not joined this run, or the server that is `waiting` |
    | `gone` | It is offline. Flower notices a power cut after up to a minute |
    | `failing` | Its latest task failed. If it is paused for that, the time left is shown. Restart it to end that |
    | `overdue` | Its task has taken over three times its usual time, in a run that is not complete |
    | `slow` | Its usual task, or its step, takes at least twice the median of all nodes |
    | `ok` | All is well |

    A node's first task after it joins, or after a resume, also loads the app. So that task is overdue only once it has
    taken three times as long as the longest first task of any node, too.

    A node's last error stays after it has recovered. Its device and its version of fedext are unknown until its first
    reply to a task, and stay so if that fedext has no `deploy status`. Under an `--app` of your own, only a warm node
    names them, and it knows the device only if the app uses PyTorch.
    """

    name: str
    state: str
    device: str | None = None
    fedext: str | None = None
    updates: int = 0
    last_error: str | None = None
    last_error_at: float | None = None
    paused_seconds: float | None = None


@dataclass
class Status:
    """The run is in one of these states.

    | State | Meaning |
    |---|---|
    | `not started` | There is no run yet, and the server is not up |
    | `waiting` | The server is up, and is waiting for devices or loading the run |
    | `running` | It is training, or finishing the evaluations that are left after its last version |
    | `complete` | It has reached a limit or its target |
    | `stopped` | It was [stopped](docs/reference/deployment.md#stopping) |
    | `failed` | It ended with the error that is shown |
    | `killed` | It ended without a word, as in a power cut |

    The command that started a run resumes it from any of the last three.
    """

    run: str
    state: str = "not started"
    detail: str | None = None
    strategy: str | None = None
    version: int = 0
    seconds: float = 0.0
    updates: int = 0
    metric: str | None = None
    value: float | None = None
    scored_version: int | None = None
    prometheus: str | None = None
    nodes: list[NodeStatus] = field(default_factory=list)


def write_note(bundle: ServerBundle, out: Path, prometheus: str | None, connected: Collection[str]) -> None:
    """Say what no log does: where the run is, and who has connected before it begins."""
    note = {"out": str(out.resolve()), "prometheus": prometheus, "connected": sorted(connected)}
    write_json(bundle.state / _NOTE_FILE, {"format": FORMAT_VERSION} | note)


def read_status(folder: Path) -> Status:
    """`folder` is a server's bundle, or a run's folder."""
    if (folder / "node.toml").exists():
        raise SettingError(
            f"{folder} is a device's bundle, and only the server knows how the run stands. Give the server's bundle, "
            f"on the server. For this device, run: fedext deploy check {folder}"
        )
    is_bundle = any((place / "server.toml").exists() for place in (folder, folder / "server"))
    if not is_bundle and (run := latest_run(folder)):
        return _of_run(read_history(run))
    return _of_server(ServerBundle.read(folder))


def _of_server(bundle: ServerBundle) -> Status:
    path, lock = bundle.state / _NOTE_FILE, bundle.state / "lock"
    usual: dict[str, Any] = {"out": str(bundle.folder / "run"), "connected": []}
    note = read_json(path, FORMAT_VERSION) if path.exists() else usual
    if not (isinstance(note.get("out"), str) and isinstance(note.get("connected"), list)):
        raise SettingError(f"{path} is damaged. Remove it.")
    out, is_serving = Path(note["out"]), lock.exists() and is_locked(lock)
    if not out.exists() and (bundle.folder / out.name).exists():  # the bundle has moved, or was a container's
        out = bundle.folder / out.name
    status = _of_run(read_history(run)) if (run := latest_run(out)) else Status(str(out))
    devices = bundle.key_files().keys()
    status.nodes += [NodeStatus(name, "absent") for name in devices - {node.name for node in status.nodes}]
    if is_serving:
        status.prometheus = note.get("prometheus")
    # A run that ended after the note was written is this server's own, and is being wound up.
    has_begun = run is not None and path.exists() and _written_at(run / RUN_FILE) > _written_at(path)
    if is_serving and status.state != "running" and not has_begun:
        status.state, status.detail = "waiting", None
        for node in status.nodes:
            node.state = "connected" if node.name in note["connected"] else "absent"
    for node in status.nodes:
        node.state = node.state if node.name in devices else "removed"
    status.nodes.sort(key=lambda node: in_natural_order(node.name))
    return status


def _written_at(path: Path) -> int:
    return path.stat().st_mtime_ns


def _of_run(run: History) -> Status:
    states, found = nodes.states(run), {}
    # A device with a new key is a new node of the same name, and the one that is still there counts.
    for node in sorted(states, key=lambda node: run.gone_since.get(node, float("inf"))):
        device, version = run.devices.get(node, (None, None))
        at, error = run.last_errors.get(node, (None, None))
        name = run.name_of(node)
        found[name] = NodeStatus(name, states[node], device or None, version, run.updates_of[node], error, at)
        if run.is_running and states[node] == "failing" and (left := run.paused_until.get(node, 0) - run.seconds) > 0:
            found[name].paused_seconds = left
    other_ends = {"running": "running", "interrupted": "stopped", "error": "failed", "unfinished": "killed"}
    return Status(
        run=str(run.folder),
        state=other_ends.get(run.stop_reason, "complete"),
        detail=run.stop_reason if run.is_complete else run.stop_detail,
        strategy=run.label.strategy,
        version=run.versions,
        seconds=run.seconds,
        updates=len(run.staleness),
        metric=run.metric,
        value=run.final(run.metric),
        scored_version=scores[-1].version if (scores := run.scores_of(run.metric)) else None,
        nodes=[found[name] for name in sorted(found, key=in_natural_order)],
    )
