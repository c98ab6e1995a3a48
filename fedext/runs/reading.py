"""Makes a `History` of a run's events."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.core.target import PERSONAL, WORST, lower_is_better
from fedext.runs import label as labels
from fedext.runs.history import Activity, Evaluation, Finished, History, Noted, Span
from fedext.runs.label import Label
from fedext.runs.training import TrainingScores
from fedext.runtime.clock import RESTARTED
from fedext.store.files import is_locked, read_json
from fedext.store.folder import EVENTS_FILE, FORMAT_VERSION, RUN_FILE, read_events


def read_history(folder: Path) -> History:
    try:
        header = read_json(folder / RUN_FILE, FORMAT_VERSION)
        history = History(folder, labels.read(folder, header["settings"]), header["settings"], header["versions"])
        history.unsaid, history.watts = header.get("unsaid", ()), header.get("watts", {})
        history.epsilon = 0.0 if "epsilon" in (history.settings["strategy_arguments"].get("privacy") or ()) else None
        history.names.update(enumerate(history.label.sites))
        reader = Reader(history)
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


class Reader:
    def __init__(self, history: History) -> None:
        self._history = history
        self._tasks: dict[int, tuple[int, int]] = {}  # task -> node, position among its spans
        self._open: set[int] = set()
        self._dispatches: dict[int, Mapping[str, Any]] = {}  # by node, while it has the task
        self._training = TrainingScores()
        self._warm: set[int] = set()
        self._resumed_at = 0.0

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
                history.paused_until.pop(event["node"], None)
                spans.append(Span(time, time, Activity.WORKING))
                if not (note := event.get("note", {})).get("probe"):
                    _keep_numbers(history.task_notes, {"steps": event["steps"]} | note, event)
            case "arrival" | "failure" | "reject" | "late" as kind:
                history.bytes_up += event["bytes"]
                if kind in ("failure", "reject"):
                    history.failures += 1
                    history.failures_of[event["node"]] += 1
                self._change(event["task"], end=time, **{} if kind == "arrival" else {"activity": Activity.WASTED})
                self._note_end(event)
                if "detail" in event and event["reason"] not in ("offline", "deadline"):
                    history.last_errors[event["node"]] = (time, event["detail"])
            case "device":
                history.devices[event["node"]] = (event["device"], event["fedext"])
                history.partitions |= {event["node"]: event["partition"]} if "partition" in event else {}
            case "pause":
                history.paused_until[event["node"]] = time + event["seconds"]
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
                history.epsilon = event.get("epsilon")
                if history.watts:
                    history.joules_by_version[event["version"]] = history.joules
                self._extend(history.train_scores, {**event, "metrics": trained})
            case "evaluate":
                self._extend(history.scores, event)
            case "federated_evaluate":
                history.federated, history.by_node = event["metrics"] or {}, event["by_node"]
                self._extend(history.client_scores, event)
                self._extend(history.worst_scores, {**event, "metrics": _worst_tenth(event["by_node"], history.label)})
            case "resume":
                self._warm.clear()
                self._resumed_at = time  # when the tasks in flight are sent again
                history.paused_until.clear()
            case "leave":
                self._warm.discard(event["node"])
                history.gone_since[event["node"]] = time
            case "join":
                history.names |= {event["node"]: event["name"]} if "name" in event else {}
                if not history.is_simulated:
                    history.paused_until.pop(event["node"], None)
                left_at = history.gone_since.pop(event["node"], 0.0)
                history.spans[event["node"]].append(Span(left_at, time, Activity.OFFLINE))
            case "end":
                history.stop_reason, history.stop_detail = event["reason"], event.get("detail")
                history.has_diverged = event.get("diverged") is True

    def finish(self) -> None:
        end = self._history.seconds
        sent = self._dispatches.items()
        self._history.working_since = {node: max(event["time"], self._resumed_at) for node, event in sent}
        self._history.cold = self._history.spans.keys() - self._warm
        for task in list(self._open):
            self._change(task, end=end)
        for node, left_at in self._history.gone_since.items():
            self._history.spans[node].append(Span(left_at, end, Activity.OFFLINE))

    def _note_end(self, event: Mapping[str, Any]) -> None:
        history, node = self._history, event["node"]
        if event.get("reason") in ("timeout", "deadline") or (sent := self._dispatches.pop(node, None)) is None:
            return  # the node is still at it
        if watts := history.watts.get(str(node)):
            history.joules += joules_of(event["time"] - sent["time"], event.get("compute_seconds"), *watts)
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


def joules_of(seconds: float, compute_seconds: object, watts: float, link_watts: float) -> float:
    """A task takes `watts` while it computes, and `link_watts` for the rest of its time.

    Without `link_watts`, or where a task reports no `compute-seconds`, all of it counts at `watts`. A task counts when
    it ends, whether or not its update is used. Idle devices, evaluation and the server are not counted.
    """
    computing = min(_if_positive(compute_seconds) or seconds, seconds)
    return watts * computing + link_watts * (seconds - computing)


def _worst_tenth(by_node: Mapping[str, Mapping[str, Any]], label: Label) -> dict[str, float]:
    """A node counts with its own model, where it has one. Only what the run was asked for is worked out."""
    means = {}
    for wanted in (name for name in {label.metric or "", *label.also} if name.startswith(WORST)):
        name = wanted.removeprefix(WORST)
        is_lower = lower_is_better(wanted, label.better if wanted == label.metric else None)
        values = [own.get(PERSONAL + name, own[name]) for own in by_node.values() if name in own]
        if len(values) > 1 and is_lower is not None:
            worst = sorted(filter(lambda one: one is not None, values), reverse=is_lower)[: math.ceil(len(values) / 10)]
            means[wanted] = math.nan if None in values else sum(worst) / len(worst)
    return means


def _keep_numbers(notes: dict[str, list[Noted]], note: Mapping[str, Any], event: Mapping[str, Any]) -> None:
    for name, value in note.items():
        number = len(value) if isinstance(value, list) else value
        if type(number) in (int, float):
            notes.setdefault(name, []).append(Noted(event["time"], event["version"], event.get("node"), number))


def _if_positive(reported: object) -> float | None:
    return reported if isinstance(reported, int | float) and reported > 0 else None
