"""What happened in a run, read from its folder."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.core.target import PERSONAL, lower_is_better, main_metric
from fedext.runs import label
from fedext.runs.formats import in_natural_order
from fedext.runs.label import Label
from fedext.runs.training import TrainingScores
from fedext.runtime.clock import RESTARTED
from fedext.store.files import is_locked, read_json
from fedext.store.folder import EVENTS_FILE, FORMAT_VERSION, RUN_FILE, read_events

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

    `train_scores` come from the training replies, where those are logged.
    `lost` counts a node's tasks that failed while it was online, and `failing` holds the error of a node whose
    latest did. With `gone_since` and `working_since`, that is as of the end of the log. `updates_of` counts a node's
    updates in the model, and `versions_with` the versions that hold any of them. `devices` holds what a real node
    trains on and its fedext version, and `last_errors` the time and the text of its last fault, however long ago.
    """

    folder: Path
    label: Label
    settings: Mapping[str, Any]
    libraries: Mapping[str, str]
    unsaid: Collection[str] = ()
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
    versions: int = 0
    failures: int = 0
    dropped: int = 0
    bytes_down: int = 0
    bytes_up: int = 0
    seconds: float = 0.0
    stop_reason: str = "unfinished"
    stop_detail: str | None = None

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

    @property
    def soonest_time_to_target(self) -> float | None:
        """Return the time of the version after the last one seen to miss: it may have met the target unseen."""
        if (reached := self.at_target) is None:
            return None
        missed = (score.version for score in self.scores_of(self.metric) if score.version < reached.version)
        return self.spent_by_version.get(max(missed, default=-1) + 1, reached)[0]

    def final(self, metric: str | None) -> float | None:
        scores = self.scores_of(metric)
        return scores[-1].value if scores and not math.isnan(scores[-1].value) else None

    @property
    def spent(self) -> tuple[float, int, int]:
        """Return the seconds, updates and bytes so far."""
        return self.seconds, len(self.staleness), self.bytes_down + self.bytes_up

    @property
    def participation(self) -> float | None:
        """Return the share of the versions that hold a node's update, as a mean over the nodes."""
        chances = (len(self.spent_by_version) - 1) * len(self.spans)
        return self.versions_with.total() / chances if chances else None


def read_history(folder: Path) -> History:
    try:
        header = read_json(folder / RUN_FILE, FORMAT_VERSION)
        history = History(folder, label.read(folder, header["settings"]), header["settings"], header["versions"])
        history.unsaid = header.get("unsaid", ())
        history.names.update(enumerate(history.label.sites))
        reader = _Reader(history)
        for event in read_events(folder):
            reader.read(event)
        if not history.has_ended and is_locked(folder / EVENTS_FILE):
            history.stop_reason = "running"
            if not history.is_simulated:  # the log says nothing while the run waits
                history.seconds += max(0.0, time.time() - (folder / EVENTS_FILE).stat().st_mtime)
        reader.finish()
    except OSError as error:
        raise SettingError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise SettingError(f"The run in {folder} is damaged: {type(error).__name__} {error}.") from None
    return history


class _Reader:
    def __init__(self, history: History) -> None:
        self._history = history
        self._tasks: dict[int, tuple[int, int]] = {}  # task -> node, position among its spans
        self._open: set[int] = set()
        self._dispatches: dict[int, Mapping[str, Any]] = {}  # by node, while it has the task
        self._training = TrainingScores()
        self._warm: set[int] = set()

    def read(self, event: Mapping[str, Any]) -> None:
        history, time = self._history, event["time"]
        history.seconds = time
        trained = self._training.read(event)
        match event["kind"]:
            case "start":
                history.spans.update({node: [] for node in event["nodes"]})
                history.names |= {int(node): name for node, name in event.get("names", {}).items()}
            case "dispatch":
                history.bytes_down += event["bytes"]
                spans = history.spans[event["node"]]
                self._tasks[event["task"]] = (event["node"], len(spans))
                self._open.add(event["task"])
                self._dispatches[event["node"]] = event
                spans.append(Span(time, time, Activity.WORKING))
                if not (note := event.get("note", {})).get("probe"):
                    _keep_numbers(history.task_notes, {"steps": event["steps"]} | note, event)
            case "arrival" | "failure" | "reject" | "late" as kind:
                history.bytes_up += event["bytes"]
                history.failures += kind in ("failure", "reject")
                self._change(event["task"], end=time, **{} if kind == "arrival" else {"activity": Activity.WASTED})
                self._note_end(event)
                if "detail" in event and event["reason"] not in ("offline", "deadline"):
                    history.last_errors[event["node"]] = (time, event["detail"])
            case "device":
                history.devices[event["node"]] = (event["device"], event["fedext"])
            case "drop":
                history.dropped += 1
                self._change(event["task"], activity=Activity.WASTED)
            case "aggregate":
                history.versions = event["version"]
                history.staleness += event["staleness"]
                history.updates_of.update(event["nodes"])
                history.versions_with.update(set(event["nodes"]))
                note = event.get("note", {})
                size = {} if note.get("group") is None else {"group_size": event["nodes"]}
                _keep_numbers(history.version_notes, note | size, event)
                history.spent_by_version[event["version"]] = history.spent
                self._extend(history.train_scores, {**event, "metrics": trained})
            case "evaluate":
                self._extend(history.scores, event)
            case "federated_evaluate":
                history.federated, history.by_node = event["metrics"] or {}, event["by_node"]
                self._extend(history.client_scores, event)
            case "resume":
                self._warm.clear()
            case "leave":
                self._warm.discard(event["node"])
                history.gone_since[event["node"]] = time
            case "join":
                history.names |= {event["node"]: event["name"]} if "name" in event else {}
                left_at = history.gone_since.pop(event["node"], 0.0)
                history.spans[event["node"]].append(Span(left_at, time, Activity.OFFLINE))
            case "end":
                history.stop_reason, history.stop_detail = event["reason"], event.get("detail")

    def finish(self) -> None:
        end = self._history.seconds
        self._history.working_since = {node: event["time"] for node, event in self._dispatches.items()}
        for task in list(self._open):
            self._change(task, end=end)
        for node, left_at in self._history.gone_since.items():
            self._history.spans[node].append(Span(left_at, end, Activity.OFFLINE))

    def _note_end(self, event: Mapping[str, Any]) -> None:
        history, node = self._history, event["node"]
        if event.get("reason") in ("timeout", "deadline") or (sent := self._dispatches.pop(node, None)) is None:
            return  # the node is still at it
        if event["kind"] == "arrival" or "steps" in event:
            compute, steps, examples = (_if_positive(event.get(k)) for k in ("compute_seconds", "steps", "examples"))
            seconds = event["time"] - sent["time"] - event.get("queued", 0)
            costs = sent.get("costs", {})
            if "extra_examples" in event:
                costs = costs | {keys.EXTRA_EXAMPLES: event["extra_examples"] + costs.get(keys.EXTRA_EXAMPLES, 0)}
            sizes = {"download": sent["bytes"], "upload": event["bytes"]}
            timed = {
                way: (event[f"{way}_bytes"], event.get(f"{way}_seconds", 0)) for way in sizes if f"{way}_bytes" in event
            }
            task = Finished(
                seconds, compute, steps or sent["steps"], examples, costs, sizes, timed, node not in self._warm
            )
            self._warm.add(node)
            history.finished.setdefault(node, []).append(task)
            if not sent.get("note", {}).get("probe"):
                history.failing.pop(node, None)
        elif node not in history.gone_since and event.get("detail") != RESTARTED:
            history.lost[node] += 1
            if event.get("reason") != "offline":
                history.failing[node] = event.get("detail", "no reply came")

    def _extend(self, scores: dict[str, list[Evaluation]], event: Mapping[str, Any]) -> None:
        version = event["version"]
        cost = self._history.spent_by_version.get(version) or self._history.spent
        for name, value in (event["metrics"] or {}).items():
            if not isinstance(value, list):
                scores.setdefault(name, []).append(Evaluation(*cost, version, math.nan if value is None else value))

    def _change(self, task: int, **changes: Any) -> None:
        self._open.discard(task)
        node, position = self._tasks[task]
        spans = self._history.spans[node]
        spans[position] = spans[position]._replace(**changes)


def _keep_numbers(notes: dict[str, list[Noted]], note: Mapping[str, Any], event: Mapping[str, Any]) -> None:
    for name, value in note.items():
        number = len(value) if isinstance(value, list) else value
        if type(number) in (int, float):
            notes.setdefault(name, []).append(Noted(event["time"], event["version"], event.get("node"), number))


def _if_positive(reported: object) -> float | None:
    return reported if isinstance(reported, int | float) and reported > 0 else None
