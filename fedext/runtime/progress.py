"""These events tell where the run stands. Each has a `version`.

- **`aggregate`**: a new version is made. `nodes`, `tasks` and `staleness` are lists with an entry for each update in
  it. It may have a `note`, and under privacy it has the `epsilon` spent so far.
- **`evaluate`**: `evaluate_fn` has returned these `metrics`.
- **`federated_evaluate`**: the nodes have evaluated. `metrics` is their aggregate, and `by_node` has each one's own.
- **`resume`**: a run on real nodes goes on from its checkpoint, and sends these `tasks` again.
- **`rates`**: that resume has [changed a rate](docs/reference/checkpoints.md#changing-a-rate). `changes` has the old
  and the new value of each.
- **`end`**: the run is over, with so many updates `unapplied`. The `reason` is the result's `stop_reason`,
  "interrupted" or "error". An error has a `detail`, and `diverged` if the model or the replies held NaN or infinity.
"""

# This module keeps a run's time, its versions, their scores and its target.

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

from flwr.app import ArrayRecord, MetricRecord

from fedext.core.errors import Diverged, RunError, cause_in
from fedext.core.events import Task
from fedext.core.machine import Machine
from fedext.core.stored import Resumable
from fedext.runtime.clock import ClockedGrid, is_real
from fedext.runtime.collapse import CollapseWatch
from fedext.runtime.commentary import Commentary
from fedext.runtime.recorder import Recorder
from fedext.runtime.result import TimedResult
from fedext.runtime.server_evaluation import Evaluator
from fedext.runtime.settings import RunSettings, SharedSettings
from fedext.wire import records
from fedext.wire.flower import log


class Progress(Resumable):
    """However the `with` block ends, the log gets an `end` event and the folder the latest model."""

    _saved = ("result", "version", "contributors", "_origin", "_evaluator", "_collapse")

    def __init__(self, strategy: object, grid: ClockedGrid, settings: RunSettings) -> None:
        self.result = TimedResult(arrays=settings.initial_arrays, times={0: 0.0})
        if isinstance(strategy, SharedSettings) and strategy.promised_privacy:
            self.result.epsilon = 0.0
        self.version = 0
        self.contributors: set[int] = set()
        self._strategy, self._grid, self._settings, self._origin = strategy, grid, settings, grid.now
        self._evaluator = Evaluator(settings, in_background=is_real(grid))
        self._collapse = CollapseWatch(strategy, settings.target)
        self._recorder = Recorder(strategy, grid, settings)
        self.folder, self.logs_train_metrics = self._recorder.folder, settings.log_train_metrics
        # Flower's own strategies speak for themselves.
        self._commentary = Commentary(settings, is_real(grid)) if isinstance(strategy, Machine) else None

    def __enter__(self) -> Self:
        if self.folder:
            self.folder.open(self._settings.resume)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._evaluator.close()
        result, details = self.result, dict[str, object]()
        if isinstance(error, Exception):
            result.stop_reason, details = "error", {"detail": cause_in(error)}
            details |= {"diverged": True} if isinstance(error, Diverged) else {}
        elif error is not None:
            result.stop_reason = "interrupted"
        result.seconds = self.now
        with ExitStack() as stack:
            if error is not None:  # a full disk must not hide why the run ended
                stack.enter_context(suppress(RunError))
            if self.folder:
                stack.callback(self.folder.close)
                self.folder.write_model(result.arrays)
            self.log("end", reason=result.stop_reason, version=self.version, unapplied=result.unapplied, **details)

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"log_mark": self.folder and self.folder.mark}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        if self.folder:
            self.folder.mark = saved["log_mark"]
        self.result.time_to_target = None  # the target may be a new one
        for version, metrics in self.result.evaluate_metrics_serverapp.items():
            self._check_target(version, metrics)

    @property
    def now(self) -> float:
        """Seconds since the run began. The Grid's clock may be older."""
        return self._grid.now - self._origin

    def name_of(self, node: int) -> str:
        return self._grid.node_names.get(node, str(node))

    def to_grid_time(self, time: float | None) -> float:
        return math.inf if time is None else self._origin + time

    @property
    def target_met(self) -> bool:
        return self.result.time_to_target is not None

    def log(self, kind: str, **fields: Any) -> None:
        self._recorder.record(kind, self.now, fields)

    def add_version(
        self,
        version: int,
        arrays: ArrayRecord,
        metrics: MetricRecord | None,
        tasks: Sequence[Task],
        note: Mapping[str, Any] | None = None,
        epsilon: float | None = None,
        save: Callable[[], None] | None = None,
    ) -> None:
        """`save` comes before anyone hears of the version. If it fails, the folder does not get the model either."""
        nodes, released = [task.node for task in tasks], self.result.arrays
        self.version = version
        self.contributors.update(nodes)
        self.result.arrays, self.result.epsilon = arrays, epsilon
        self.result.times[version] = self.now
        self.result.updates += len(tasks)
        self.result.unapplied -= len(tasks)
        if metrics is not None:
            self.result.train_metrics_clientapp[version] = metrics
        fields = {
            "version": version,
            "nodes": nodes,
            "staleness": [version - 1 - task.version for task in tasks],
            "tasks": [task.id for task in tasks],
            **({"note": note} if note else {}),
            **({} if epsilon is None else {"epsilon": epsilon}),
        }
        with self._recorder.recording("aggregate", self.now, fields):
            try:
                if save:
                    save()
            except BaseException:
                self.result.arrays = released
                raise
        if self._commentary:
            self._commentary.trained(version, self.now, len(tasks), metrics)

    def skip_version(self, version: int) -> None:
        """Note a round that left the model as it was. Flower's own strategies count it all the same."""
        self.version = version
        self.result.times[version] = self.now

    def evaluate(self) -> None:
        """Evaluate the newest version on the server, if it is due."""
        self._evaluator.offer(self.version, self.now, self.result.arrays)
        self.collect_evaluations()

    def finish(self, reason: str) -> None:
        if self._commentary:
            self._commentary.flush()
        self._evaluator.offer_last(self.version, self.result.arrays)
        self.collect_evaluations(block=True)
        self._collapse.finish()
        self.result.stop_reason = reason
        if self._commentary:
            self._commentary.ended(reason, self.version, self.now, self.result.updates)
        if isinstance(self._strategy, Machine) and (best := self._strategy.best()):
            self.result.best_version, self.result.best_arrays = best[0], records.encode(best[1])
        if not self.result.updates and reason == "max_seconds":
            unapplied = self.result.unapplied
            held = f" The strategy holds {unapplied} updates, and returned no Version." if unapplied else ""
            log.warning("Time ran out before the first version was made, so the model is untrained.%s", held)
        if self._settings.target and not self.target_met:
            log.warning("The target, %s, was missed.", self._settings.target)

    def collect_evaluations(self, block: bool = False) -> None:
        for version, arrays, metrics in self._evaluator.collect(block):
            if isinstance(self._strategy, Machine):
                self._strategy.on_evaluation(version, records.decode(arrays), metrics)
            self.result.evaluate_metrics_serverapp[version] = metrics
            self.log("evaluate", version=version, metrics=metrics)
            log.info("Version %d, at %.6g s: %s", version, self.result.times[version], metrics)
            self._collapse.see(version, metrics)
            self._check_target(version, metrics)

    def _check_target(self, version: int, metrics: MetricRecord) -> None:
        if (target := self._settings.target) is None or self.target_met:
            return
        value = metrics.get(target.metric)
        if not isinstance(value, int | float):
            raise RunError(f"The target needs the number {target.metric!r}, but evaluate_fn returned {list(metrics)}.")
        if target.is_met(value):
            self.result.time_to_target = self.result.times[version]

    @property
    def may_evaluate_on_nodes(self) -> bool:
        """Spread `max_federated_evaluations` evenly over the run."""
        done, most = self._settings.share_done(self.version, self.now), self._settings.max_federated_evaluations
        return most is None or len(self.result.evaluate_metrics_by_node) < done * most

    def add_federated_evaluation(
        self, version: int, metrics: MetricRecord | None, by_node: dict[int, MetricRecord]
    ) -> None:
        if metrics is not None:
            self.result.evaluate_metrics_clientapp[version] = metrics
            self._collapse.see(version, metrics, on_nodes=True)
        if by_node:
            self.result.evaluate_metrics_by_node[version] = by_node = dict(sorted(by_node.items()))
            self.log("federated_evaluate", version=version, metrics=metrics, by_node=by_node)
            if self._commentary:
                self._commentary.evaluated(version, self.result.times[version], len(by_node), metrics)
