"""Scores a version by the metrics of training, for an app that evaluates nothing."""

import math
from collections.abc import Mapping
from typing import Any


class TrainingScores:
    """Takes the mean, by examples, over the latest update of as many different nodes as train at once.

    For FedAvg that is the round's mean, as Flower gives it. The few updates of an asynchronous version alone would
    meet a target by luck, and a fast node's by fitting its own data.
    """

    def __init__(self) -> None:
        self._working: set[int] = set()
        self._heard: set[int] = set()
        self._width = 0
        self._arrivals: dict[int, Mapping[str, Any]] = {}  # by task, until a version takes them
        self._latest: dict[int, Mapping[str, Any]] = {}  # by node, oldest first

    def read(self, event: Mapping[str, Any]) -> dict[str, float]:
        """Return the scores of the version that this event makes, if it has any."""
        match event["kind"]:
            case "dispatch":
                self._working.add(event["node"])
                self._width = max(self._width, len(self._working))
            case "arrival" | "failure" | "reject":
                self._working.discard(event["node"])
                self._heard.add(event["node"])
                if "metrics" in event:
                    self._arrivals[event["task"]] = event
            case "drop":
                self._arrivals.pop(event["task"], None)
            case "aggregate" if self._arrivals:
                for arrival in filter(None, (self._arrivals.pop(task, None) for task in event["tasks"])):
                    self._latest.pop(arrival["node"], None)
                    self._latest[arrival["node"]] = arrival
                self._latest = dict(list(self._latest.items())[-self._width :])
                return self._means() if len(self._heard) >= self._width else {}
        return {}

    def _means(self) -> dict[str, float]:
        terms: dict[str, list[tuple[float, float]]] = {}
        for arrival in self._latest.values():
            for name, value in arrival["metrics"].items():
                terms.setdefault(name, []).append((arrival["examples"] or 1, math.nan if value is None else value))
        return {name: sum(n * value for n, value in own) / sum(n for n, _ in own) for name, own in terms.items()}
