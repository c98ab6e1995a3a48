"""Compares an event log with the one that release 0.1.0 gave."""

import gzip
import json
from pathlib import Path

import pytest

EXPECTED = Path(__file__).parents[1] / "data" / "release-0.1.0"
# Processors differ in the last bits of exp and log, which draw a device's times, and by far more in training.
_CLOCK, _LEARNING = {"rel": 1e-12}, {"rel": 1e-3, "abs": 1e-6}
_ACCURACY = {"abs": 0.01}


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def written(folder):
    return parsed(Path(folder, "events.jsonl").read_text(encoding="utf-8"))


def released(name):
    return parsed(gzip.decompress((EXPECTED / f"{name}.jsonl.gz").read_bytes()))


def _near(value, tolerance, name=""):
    if isinstance(value, dict):
        within = {"metrics": _LEARNING, "by_node": _LEARNING, "note": _LEARNING}
        return {key: _near(part, within.get(key, tolerance), key) for key, part in value.items()}
    if isinstance(value, list):
        return [_near(part, tolerance, name) for part in value]
    if isinstance(value, float):
        return pytest.approx(value, **(_ACCURACY if "accuracy" in name else tolerance))
    return value


def assert_same(events, expected):
    """Kinds, order, nodes, steps and bytes must be equal. Federated evaluation is judged apart from the training."""

    def split(log):
        evaluations = [event for event in log if event["kind"] == "federated_evaluate"]
        return [event for event in log if event["kind"] != "federated_evaluate"], evaluations

    training, evaluations = split(json.loads(json.dumps(events)))
    expected_training, expected_evaluations = split(_near(expected, _CLOCK))
    assert training == expected_training
    assert evaluations == expected_evaluations
