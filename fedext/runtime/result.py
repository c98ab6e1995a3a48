"""What a run returns."""

from dataclasses import dataclass, field

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result


@dataclass(repr=False)
class TimedResult(Result):
    """Flower's `Result`, keyed by version, with times in seconds since the start.

    Attributes
    ----------
    times
        When each version was made. Version 0 is the initial model.
    seconds
        When the run ended.
    stop_reason
        "num_rounds", "max_seconds", "target", "privacy", or a strategy's own reason.
    time_to_target
        When the first version that met the target was made. None if it was missed, or there was none.
    updates, unapplied
        How many updates went into the model, and how many were still held at the end.
    evaluate_metrics_by_node
        Each node's own metrics from federated evaluation, by version and then by node.
    best_version, best_arrays
        The model with the lowest loss, where the strategy keeps one, as FedADM does. `arrays` is always the latest.
    epsilon
        Under `privacy`, what the versions so far have spent, at its delta.
    """

    times: dict[int, float] = field(default_factory=dict)
    seconds: float = 0.0
    stop_reason: str = ""
    time_to_target: float | None = None
    updates: int = 0
    unapplied: int = 0
    evaluate_metrics_by_node: dict[int, dict[int, MetricRecord]] = field(default_factory=dict)
    best_version: int | None = None
    best_arrays: ArrayRecord | None = None
    epsilon: float | None = None
