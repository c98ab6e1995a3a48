"""What a run returns."""

from dataclasses import dataclass, field

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result


@dataclass(repr=False)
class TimedResult(Result):
    """Flower's `Result`, with the times of a run and the reason why it ended.

    Where Flower's dictionaries of metrics are keyed by round, these are keyed by version. Times are seconds since the
    start.

    Attributes
    ----------
    times
        When each version was made. Version 0 is the initial model.
    seconds
        When the run ended.
    stop_reason
        "num_rounds", "max_seconds" or "target" for the limit that was reached, "privacy" if too few nodes may still
        take part, "no_examples" if no node has data, or a strategy's own reason, such as FedADM's "budget".
    time_to_target
        When the first version that met the target was made. None if it was missed, or there was none.
    updates
        How many updates went into the model.
    unapplied
        How many updates the strategy still held at the end.
    evaluate_metrics_by_node
        Each node's own metrics from evaluation on the nodes, by version and then by node.
    best_version
        The version with the lowest loss, where the strategy keeps one, as FedADM does.
    best_arrays
        That version's model. `arrays` is always the latest.
    epsilon
        Under `privacy`, what the versions so far have spent, at its delta. Otherwise None.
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
