"""The server publishes these metrics.

| Metric | Labels | Meaning |
|---|---|---|
| `fedext_version` | | The newest version of the model |
| `fedext_score` | `metric`, `on` | The latest evaluation, on the `server` or on the `nodes` |
| `fedext_devices` | | The number of devices that may join |
| `fedext_node_online` | `node` | 1 or 0, from when the node first joins the run |
| `fedext_node_info` | `node`, `device`, `fedext` | Always 1. The labels say what the node trains with |
| `fedext_node_updates_total` | `node` | The node's updates that went into the model |
| `fedext_node_failures_total` | `node`, `reason` | Its failed tasks, by [reason](docs/reference/run-folder.md) |
| `fedext_dropped_total` | | Valid updates that were not applied |
| `fedext_bytes_total` | `direction` | Bytes sent `down` to the nodes, and `up` from them |
| `fedext_task_seconds` | | A histogram of the time from a task's dispatch to its reply, less any wait in a queue |
| `fedext_staleness` | | A histogram of the [staleness](docs/concepts.md#staleness) of applied updates |

Counters cover the whole run, across restarts. A resume after a crash lowers them by the work that it undoes, which
Prometheus takes for a reset. The server reads only the new lines of the run's log, so the time and memory of a scrape
follow the number of nodes, and not the length of the run.
"""

import errno
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, start_http_server
from prometheus_client.core import GaugeMetricFamily

from fedext.core.errors import SettingError
from fedext.deploy.bundles import address, prometheus_address
from fedext.runs.finding import latest_run
from fedext.store.folder import EVENTS_FILE, RUN_FILE

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)
_VERSIONS = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500)


class _Tally:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "fedext", "registry": self.registry}
        self._version = Gauge("version", "The newest version of the model.", **own)
        self._score = Gauge("score", "The latest evaluation.", ["metric", "on"], **own)
        self._bytes = Counter("bytes", "Bytes of models and updates.", ["direction"], **own)
        self._dropped = Counter("dropped", "Valid updates that were not applied.", **own)
        self._staleness = Histogram("staleness", "Of the updates in the model.", buckets=_VERSIONS, **own)
        self._seconds = Histogram("task_seconds", "From a task's dispatch to its reply.", buckets=_SECONDS, **own)
        self._online = Gauge("node_online", "1 while a node is connected.", ["node"], **own)
        self._updates = Counter("node_updates", "A node's updates in the model.", ["node"], **own)
        self._failures = Counter("node_failures", "A node's failed tasks.", ["node", "reason"], **own)
        self._info = Gauge("node_info", "What a node trains with.", ["node", "device", "fedext"], **own)
        self._names: dict[int, str] = {}
        self._sent_at: dict[int, float] = {}  # by node
        self._described: dict[str, tuple[str, str]] = {}

    def read(self, event: Mapping[str, Any]) -> None:
        node = event.get("node", 0)
        if "name" in event:
            self._names[node] = event["name"]
        match event["kind"]:
            case "start":
                self._names |= {int(one): name for one, name in event.get("names", {}).items()}
                for one in event["nodes"]:
                    self._online.labels(self._name(one)).set(1)
            case "join" | "leave" as kind:
                self._online.labels(self._name(node)).set(kind == "join")
            case "device":
                if (name := self._name(node)) in self._described:
                    self._info.remove(name, *self._described[name])
                self._described[name] = (event["device"], event["fedext"])
                self._info.labels(name, *self._described[name]).set(1)
            case "dispatch":
                self._sent_at[node] = event["time"]
                self._bytes.labels("down").inc(event["bytes"])
            case "arrival" | "late" | "failure" | "reject" as kind:
                self._bytes.labels("up").inc(event["bytes"])
                if kind == "arrival":
                    self._seconds.observe(event["time"] - self._sent_at[node] - event.get("queued", 0))
                elif kind != "late":
                    self._failures.labels(self._name(node), event["reason"]).inc()
            case "drop":
                self._dropped.inc()
            case "aggregate":
                self._version.set(event["version"])
                for one, staleness in zip(event["nodes"], event["staleness"], strict=True):
                    self._updates.labels(self._name(one)).inc()
                    self._staleness.observe(staleness)
            case "evaluate" | "federated_evaluate" as kind:
                for metric, value in (event["metrics"] or {}).items():
                    if not isinstance(value, list):
                        score = self._score.labels(metric, "server" if kind == "evaluate" else "nodes")
                        score.set(math.nan if value is None else value)

    def _name(self, node: int) -> str:
        return self._names.get(node, str(node))


class Metrics:
    """A Prometheus collector for the latest run in `out`."""

    def __init__(self, out: Path, count_devices: Callable[[], int]) -> None:
        self._out, self._count_devices, self._lock = out, count_devices, threading.Lock()
        self._tally, self._position = _Tally(), 0
        self._opening: tuple[Path, int] | None = None

    def catch_up(self) -> None:
        with self._lock, suppress(OSError):  # watching a run must never end it
            if (run := latest_run(self._out)) is None:
                return
            # A resume takes the log back to its checkpoint, and then writes run.json.
            if (opening := (run, (run / RUN_FILE).stat().st_mtime_ns)) != self._opening:
                self._tally, self._position, self._opening = _Tally(), 0, opening
            with (run / EVENTS_FILE).open("rb") as lines:
                lines.seek(self._position)
                for line in lines:
                    if not line.endswith(b"\n"):  # it is being written
                        break
                    self._position += len(line)
                    with suppress(ValueError, KeyError, TypeError, AttributeError):  # the run refuses a damaged log
                        self._tally.read(json.loads(line))

    def collect(self) -> list[Metric]:
        self.catch_up()
        devices = GaugeMetricFamily("fedext_devices", "The devices that may join.", self._count_devices())
        with self._lock:
            return [devices, *self._tally.registry.collect()]


@contextmanager
def exporting(metrics: Metrics, setting: str, say: Callable[[str], object]) -> Iterator[str | None]:
    """`--prometheus`, or `prometheus` in `server.toml`, takes another port, `HOST:PORT` or `off`.

    The metrics have neither TLS nor a password, and hold the devices' names. They stay on loopback unless you name a
    host, so give `0.0.0.0:9464` only on a network that you trust. In a container, give that and publish the port. If
    the port is taken, as by a second server, the metrics get a free one. The server prints it, and so does `fedext
    deploy status`.
    """
    # They are served in a thread, and their URL is yielded.
    if (wanted := prometheus_address(setting)) is None:
        yield None
        return
    (host, port), registry = wanted, CollectorRegistry()
    registry.register(metrics)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            problem = f"Cannot serve metrics on {address(host, port)}: {error.strerror}."
            raise SettingError(f"{problem} Change --prometheus, or prometheus in server.toml.") from None
        say(f"Port {port} is taken, so the metrics get another. Choose one with --prometheus.")
        server, _ = start_http_server(0, host, registry)
    url = f"http://{address(host, server.server_port)}/metrics"
    say(f"Prometheus metrics are at {url}")
    with server:
        try:
            yield url
        finally:
            server.shutdown()
