"""Holds a run to its `Privacy`: who may still take part, what has been spent, and what would void it."""

import math
from collections import Counter
from typing import Any

from fedext.core import keys
from fedext.core.errors import RunError, SettingError
from fedext.core.machine import Run
from fedext.core.privacy import Privacy
from fedext.core.stored import Resumable
from fedext.runtime.pool import Pool
from fedext.runtime.settings import RunSettings, Steered
from fedext.wire.flower import log


class Warden(Resumable):
    """A node that may not give an update is kept from `run.idle`, so no strategy or subclass can send to it."""

    _saved = ("_counts", "_most", "_spent")

    def __init__(self, privacy: Privacy | None, run: Run, pool: Pool, settings: RunSettings) -> None:
        self._privacy, self._run, self._pool = privacy, run, pool
        self._counts: Counter[int] = Counter()
        self._most = self._spent = 0  # a node's participations, and the nodes that have none left
        if privacy and run.layout.statistics:
            raise SettingError(
                f"Privacy cannot hide running statistics such as {min(run.layout.statistics)!r}. Use group norm or "
                "layer norm in the place of batch norm."
            )
        if privacy and settings.log_train_metrics:
            raise SettingError("Privacy adds no noise to the clients' metrics. Score the model with an evaluate_fn.")
        if privacy and run.configured_steps() is None:
            advice = "Under privacy, a task's time must not tell how much data its node has. Set local-steps"
            if keys.LOCAL_EPOCHS in keys.with_hyphens(run.config):
                raise SettingError(f"{advice} in the place of local-epochs.")
            log.warning("%s, and have the clients follow it.", advice)

    @property
    def epsilon(self) -> float | None:
        """Return what the busiest node has spent once the updates held are in a version."""
        return self._privacy.epsilon_after(self._most) if self._privacy else None

    def warn_if_swamped(self, strategy: Steered[Any]) -> None:
        """In n weights the noise has the length sqrt(n) * z * S / K, and a mean of clipped updates at most S."""
        if (privacy := self._privacy) is None:
            return
        run, size = self._run, strategy._size(self._run)
        weights = sum(array.size for name, array in run.model.items() if name not in run.layout.carried)
        if (least := math.sqrt(weights) * privacy.noise_multiplier) > size:
            log.warning(
                "Privacy's noise will swamp the updates. With K = %d in a version, each weight gets noise of %.3g "
                "(z * clip_norm / K), and over %s weights that is longer than any update until K is %d. Use a larger "
                "buffer_size, more nodes or a larger epsilon.",
                size,
                privacy.noise_multiplier * privacy.clip_norm / size,
                f"{weights:,}",
                math.ceil(least),
            )

    def charge(self, node: int) -> None:
        """The strategy has taken the node's update."""
        if self._privacy is None:
            return
        if self._privacy.delta * self._run.seen >= 1:
            raise SettingError(
                f"With {self._run.seen} nodes, a delta of {self._privacy.delta:g} would allow one's data to be "
                f"published. Set it well below {1 / self._run.seen:.2g}."
            )
        self._counts[node] += 1
        self._most = max(self._most, self._counts[node])
        self._pool.hold(node)
        if self._counts[node] < self._privacy.participations:
            self._pool.set_aside(node)
        else:
            self._spent += 1

    def is_exhausted(self, nodes_needed: int) -> bool:
        """Say whether too few nodes are left to make another version."""
        run = self._run
        if not self._counts or run.running:
            return False
        if run.seen - self._spent - sum(node in self._counts for node in run.resting) >= max(1, nodes_needed):
            return False
        if not run.version:
            raise RunError(
                f"Under privacy a buffer takes each node once, so {run.seen} nodes cannot fill it. Lower buffer_size."
            )
        return True
