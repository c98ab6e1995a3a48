"""`fedext deploy status`, as text and as JSON."""

import json
from collections import Counter
from dataclasses import asdict

from fedext.deploy.server.status import FORMAT_VERSION, NodeStatus, Status
from fedext.runs.formats import format_metric, format_seconds, printable

_HEADINGS = ("Node", "State", "Device", "fedext", "Updates", "Last error")


def as_json(status: Status) -> str:
    """With `--json`, the answer is one object. A null stands for what is unknown, or has not happened.

    | Key | Holds |
    |---|---|
    | `format` | The version of this format, which is 1 |
    | `run`, `state` | The run's folder, and its state |
    | `detail` | The limit that was reached, or the error |
    | `strategy`, `version`, `updates`, `seconds` | The strategy's name, and how far the run has come |
    | `metric`, `value`, `scored_version` | The run's metric, its latest value, and the version that has that value |
    | `prometheus` | The URL of the metrics, while the server is up |
    | `nodes` | For each: `name`, `state`, `device`, `fedext`, `updates`, `last_error` and `last_error_at` |

    `seconds` and `last_error_at` count the run's own seconds, which stand still while it is stopped.
    A node that is paused also has `paused_seconds`, which is what is left of its pause.
    """
    fields = asdict(status)
    for node in fields["nodes"]:
        if node["paused_seconds"] is None:
            del node["paused_seconds"]
    return json.dumps({"format": FORMAT_VERSION} | fields, indent=2)


def as_text(status: Status) -> str:
    """Each node has one line, however long its error, so that grep finds it whole."""
    lines = [f"Run:     {status.run}", f"State:   {status.state}{f' ({status.detail})' if status.detail else ''}"]
    if status.strategy:
        spent = f"{status.updates:,} updates in {format_seconds(status.seconds)}"
        lines.append(f"Version: {status.version} of {status.strategy}, from {spent}")
    if status.metric:
        scored = "" if status.scored_version is None else f", at version {status.scored_version}"
        lines.append(f"Metric:  {status.metric} {format_metric(status.metric, status.value)}{scored}")
    if status.prometheus:
        lines.append(f"Scrape:  {status.prometheus}")
    counts = Counter(node.state for node in status.nodes)
    lines += [f"Nodes:   {', '.join(f'{count} {state}' for state, count in counts.most_common()) or 'none'}", ""]
    rows = [_HEADINGS, *map(_cells, status.nodes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(map(printable, lines))


def _cells(node: NodeStatus) -> tuple[str, ...]:
    error = f"at {format_seconds(node.last_error_at or 0)}: {node.last_error}" if node.last_error else "-"
    state = f"{node.state}, paused for {format_seconds(node.paused_seconds)}" if node.paused_seconds else node.state
    return node.name, state, node.device or "unknown", node.fedext or "unknown", f"{node.updates:,}", error
