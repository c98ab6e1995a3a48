"""What happened in a run."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from fedext.core import keys
from fedext.core.target import PERSONAL, Target, lower_is_better, main_metric
from fedext.runs.formats import in_natural_order
from fedext.runs.label import Label

SUPERSEDED = "superseded"  # where a study keeps the runs that it no longer counts


class Activity(Enum):
    WORKING = "working"
    WASTED = "work lost"
    OFFLINE = "offline"


class Span(NamedTuple):
    start: float
    end: float
    activity: Activity


class Evaluation(NamedTuple):
    """A metric's value, with the time, updates and bytes that it took to make that version."""

    seconds: float
    updates: int
    bytes: int
    version: int
    value: float


class Noted(NamedTuple):
    """A number from an algorithm's note. One about a whole version has no node."""

    time: float
    version: int
    node: int | None
    value: float


class Finished(NamedTuple):
    """A task that its node answered, in time or not.

    `sizes` has the bytes of its request and its reply, and `timed` the bytes and seconds of a download and an upload,
    as far as a warm node gave them. `is_cold` marks the first since the node joined, or the run began or resumed.
    """

    seconds: float
    compute_seconds: float | None
    steps: float | None
    examples: float | None
    costs: Mapping[str, float]
    sizes: Mapping[str, int]
    timed: Mapping[str, tuple[float, float]]
    is_cold: bool

    @property
    def computing(self) -> float:
        """Return the seconds of it that went into computing: all of them, if the node did not say."""
        return min(self.compute_seconds or self.seconds, self.seconds)


@dataclass
class History:
    """`scores` and `client_scores` hold the server's and the nodes' evaluations, and `spans` what each node did.

    `train_scores` come from the training replies, where those are logged. `worst_scores` are the means of the worst
    tenth of the nodes. `watts` has a node's power while it computes and while it transfers, if the fleet gave any.
    `lost` counts a node's tasks that failed while it was online, and `failing` holds the error of a node whose
    latest did. With `gone_since` and `working_since`, that is as of the end of the log. `updates_of` counts a node's
    updates in the model, and `versions_with` the versions that hold any of them. `devices` holds what a real node
    trains on and its fedext version, and `last_errors` the time and the text of its last fault, however long ago.
    `failures_of` counts all of a node's failed tasks. `cold` holds the nodes that have finished none since they joined,
    or the run began or resumed, and `partitions` the partition-ids that real nodes have named.
    """

    folder: Path
    label: Label
    settings: Mapping[str, Any]
    libraries: Mapping[str, str]
    unsaid: Collection[str] = ()
    title: str = ""  # of its strategy, among the runs that it is compared with
    scores: dict[str, list[Evaluation]] = field(default_factory=dict)
    client_scores: dict[str, list[Evaluation]] = field(default_factory=dict)
    train_scores: dict[str, list[Evaluation]] = field(default_factory=dict)
    updates_of: Counter[int] = field(default_factory=Counter)
    versions_with: Counter[int] = field(default_factory=Counter)
    task_notes: dict[str, list[Noted]] = field(default_factory=dict)
    version_notes: dict[str, list[Noted]] = field(default_factory=dict)
    spans: dict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))
    staleness: list[int] = field(default_factory=list)
    spent_by_version: dict[int, tuple[float, int, int]] = field(default_factory=lambda: {0: (0.0, 0, 0)})
    worst_scores: dict[str, list[Evaluation]] = field(default_factory=dict)
    watts: Mapping[str, Sequence[float]] = field(default_factory=dict)
    joules_by_version: dict[int, float] = field(default_factory=lambda: {0: 0.0})
    joules: float = 0.0
    epsilon: float | None = None
    federated: Mapping[str, Any] = field(default_factory=dict)
    by_node: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    finished: dict[int, list[Finished]] = field(default_factory=dict)
    lost: Counter[int] = field(default_factory=Counter)
    failing: dict[int, str] = field(default_factory=dict)
    last_errors: dict[int, tuple[float, str]] = field(default_factory=dict)
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)
    gone_since: dict[int, float] = field(default_factory=dict)
    working_since: dict[int, float] = field(default_factory=dict)
    paused_until: dict[int, float] = field(default_factory=dict)
    failures_of: Counter[int] = field(default_factory=Counter)
    cold: set[int] = field(default_factory=set)
    partitions: dict[int, int] = field(default_factory=dict)
    versions: int = 0
    failures: int = 0
    dropped: int = 0
    bytes_down: int = 0
    bytes_up: int = 0
    seconds: float = 0.0
    stop_reason: str = "unfinished"
    stop_detail: str | None = None
    has_diverged: bool = False

    @property
    def seed(self) -> int | None:
        return self.settings.get("seed")

    @property
    def config(self) -> Mapping[str, Any]:
        return keys.with_hyphens((self.settings.get("run_config") or {}) | (self.settings["train_config"] or {}))

    @property
    def is_simulated(self) -> bool:
        return bool(self.settings["clock"] == "virtual")

    @property
    def is_running(self) -> bool:
        return self.stop_reason == "running"

    @property
    def has_ended(self) -> bool:
        return self.stop_reason not in ("running", "unfinished")

    @property
    def is_complete(self) -> bool:
        """Say whether it came to an end of its own: a limit, the target, or any reason of its strategy's."""
        return self.has_ended and self.stop_reason not in ("interrupted", "error")

    def name_of(self, node: int) -> str:
        return self.names.get(node, str(node))

    def is_warm(self, node: int) -> bool:
        return any(task.timed for task in self.finished[node])

    def usual_tasks(self, node: int) -> list[Finished]:
        """Leave out those for which a warm node may have loaded the app, unless it has done no others."""
        tasks, is_warm = self.finished[node], self.is_warm(node)
        return [task for task in tasks if not (is_warm and task.is_cold)] or tasks

    def nodes_in_order(self) -> list[int]:
        return sorted(self.spans, key=lambda node: in_natural_order(self.name_of(node)))

    @property
    def metric(self) -> str | None:
        return self.label.target.metric if self.label.target else self.label.metric or main_metric(self._metrics())

    @property
    def lower_is_better(self) -> bool | None:
        """Of its metric, by the target, the label or the name. None if none of them tells."""
        target = self.label.target
        return target.at_least is None if target else lower_is_better(self.metric or "", self.label.better)

    def _metrics(self) -> list[str]:
        on_nodes = (name for name in self.client_scores if name.startswith(PERSONAL) or not self.scores)
        return [*self.scores, *on_nodes] or list(self.train_scores)

    def scores_of(self, metric: str | None) -> list[Evaluation]:
        """A node without a model of its own uses the shared one, so that one's score is its personal score."""
        name = metric or ""
        if name in self.worst_scores:
            return self.worst_scores[name]
        own = self.scores.get(name) or self.client_scores.get(name)
        return own or self.client_scores.get(name.removeprefix(PERSONAL)) or self.train_scores.get(name, [])

    @property
    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Return (time of the version, value) for each metric."""
        found = {name: self.scores_of(name) for name in (*self._metrics(), self.metric) if name}
        return {name: [(score.seconds, score.value) for score in scores] for name, scores in found.items() if scores}

    @property
    def at_target(self) -> Evaluation | None:
        target = self.label.target
        return next((one for one in self.scores_of(self.metric) if target.is_met(one.value)), None) if target else None

    @property
    def time_to_target(self) -> float | None:
        return reached.seconds if (reached := self.at_target) else None

    def time_to(self, level: float) -> float | None:
        """Return when the metric first met another level than the target's."""
        target = Target.best_of(str(self.metric), [level], "lower" if self.lower_is_better else "higher")
        return next((one.seconds for one in self.scores_of(self.metric) if target.is_met(one.value)), None)

    @property
    def soonest_time_to_target(self) -> float | None:
        """Return the time of the version after the last one seen to miss: it may have met the target unseen."""
        if (reached := self.at_target) is None:
            return None
        missed = (score.version for score in self.scores_of(self.metric) if score.version < reached.version)
        return self.spent_by_version.get(max(missed, default=-1) + 1, reached)[0]

    @property
    def joules_to_target(self) -> float | None:
        """Return what the tasks that had ended by then took: infinity for a miss, and None if that is not known."""
        if not (self.watts and self.label.target):
            return None
        return self.joules_by_version.get(reached.version, self.joules) if (reached := self.at_target) else math.inf

    def final(self, metric: str | None) -> float | None:
        scores = self.scores_of(metric)
        return scores[-1].value if scores and not (math.isnan(scores[-1].value) or self.has_diverged) else None

    @property
    def spent(self) -> tuple[float, int, int]:
        """Return the seconds, updates and bytes so far."""
        return self.seconds, len(self.staleness), self.bytes_down + self.bytes_up

    @property
    def participation(self) -> float | None:
        """Return the share of the versions that hold a node's update, as a mean over the nodes."""
        chances = (len(self.spent_by_version) - 1) * len(self.spans)
        return self.versions_with.total() / chances if chances else None
