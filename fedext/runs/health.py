"""Which nodes are slow or gone."""

import statistics
from collections import Counter
from dataclasses import dataclass

from fedext.runs.formats import format_seconds
from fedext.runs.history import History

MAX_ROWS = 30
_SLOW, _OVERDUE = 2.0, 3.0  # times the fleet's median, and times the node's own
_WORST_FIRST = ("gone", "failing", "overdue", "slow", "ok")


@dataclass(frozen=True)
class Health:
    """`lines` is a table, worst node first."""

    heading: str
    lines: list[dict[str, str]]


def health(run: History) -> Health | None:
    """A simulation that has ended has no nodes to worry about."""
    if (run.is_simulated and run.has_ended) or not run.spans:
        return None
    usual = {node: statistics.median(task.seconds for task in tasks) for node, tasks in run.finished.items()}
    typical = statistics.median_low(usual.values()) if usual else None
    # FedCompass and TimelyFL make tasks last alike, so a slow node shows only in its steps.
    paces = {
        node: [t.compute_seconds / t.steps for t in ts if t.compute_seconds and t.steps]
        for node, ts in run.finished.items()
    }
    step = {node: statistics.median(own) for node, own in paces.items() if own}
    slow = _outliers(usual) | _outliers(step)
    states = {
        node: _trouble(run, node, usual.get(node) or typical) or ("slow" if node in slow else "ok")
        for node in run.nodes_in_order()
    }
    lines = [
        {
            "Node": run.name_of(node),
            "State": states[node],
            "Now": _doing(run, node),
            "Usual task": format_seconds(usual[node]) if node in usual else "-",
            "Step": format_seconds(step[node]) if node in step else "-",
            "Replies": f"{len(run.finished.get(node, ())):,}",
            "Errors": f"{run.lost[node]:,}",
        }
        for node in sorted(states, key=lambda node: _WORST_FIRST.index(states[node]))[:MAX_ROWS]
    ]
    counts = Counter(states.values())
    when = f"running for {format_seconds(run.seconds)}" if run.is_running else "at the end of its log"
    heading = f"Nodes of {run.label.strategy}, {when}, version {run.versions}: "
    return Health(heading + ", ".join(f"{counts[state]} {state}" for state in _WORST_FIRST if counts[state]), lines)


def _outliers(seconds: dict[int, float]) -> set[int]:
    limit = _SLOW * statistics.median_low(seconds.values()) if seconds else 0.0
    return {node for node, own in seconds.items() if own >= limit}


def _trouble(run: History, node: int, expected: float | None) -> str | None:
    if node in run.gone_since:
        return "gone"
    if node in run.failing:
        return "failing"
    is_overdue = expected and run.seconds - run.working_since.get(node, run.seconds) > _OVERDUE * expected
    return "overdue" if is_overdue else None


def _doing(run: History, node: int) -> str:
    for what, since in (("offline", run.gone_since), ("working", run.working_since)):
        if node in since and not (what == "working" and node in run.failing):
            return f"{what} for {format_seconds(run.seconds - since[node])}"
    return run.failing.get(node, "idle")
