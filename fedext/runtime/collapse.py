"""A run warns once if its model gets much worse, and then goes on:

    Training has collapsed: accuracy has gone from 0.8 at its best to 0.1 at version 9. Try halving ...

It watches the target's metric, or else an accuracy or a loss, both from `evaluate_fn` and from evaluation on the nodes.
Under `simulate` it does so for Flower's own strategies too.

- A score from 0 to 1, or an accuracy in percent, has collapsed when it is at least 10 points below its best, and has
  lost half of that best or four fifths of its gain since the first evaluation.
- A loss or an error has collapsed when it had halved and has lost four fifths of that gain, or when it is over three
  times its first value.
- Either has collapsed at once when it turns NaN or infinite.

Skewed data makes deep dips, so a fall must last for five evaluations and for a fifth of all so far. For the final model
one evaluation is enough, or three on the nodes. A run that never learns does not warn.
"""

import math
from collections.abc import Mapping
from typing import Any

from fedext.core.machine import Machine
from fedext.core.stored import Resumable
from fedext.core.target import Target, is_accuracy, lower_is_better, main_metric
from fedext.wire.flower import log

_LEAST_STREAK, _STREAK_SHARE = 5, 0.2
_LEAST_FALL = 0.1  # of a score between 0 and 1
_GAIN_LEFT = 0.2


class _Series(Resumable):
    """One metric over a run. Its first value stands for chance, unless the model came trained."""

    _saved = ("name", "first", "best", "last", "count", "streak")

    def __init__(self) -> None:
        self.name = ""
        self.first = self.best = self.last = 0.0
        self.count = self.streak = 0

    def add(self, name: str, value: float, is_lower_better: bool) -> None:
        if name != self.name:
            self.name, self.first, self.best, self.count = name, value, value, 0
        self.best = (min if is_lower_better else max)(self.best, value)
        self.last, self.count = value, self.count + 1
        self.streak = self.streak + 1 if (self._has_risen() if is_lower_better else self._has_fallen()) else 0

    def _has_fallen(self) -> bool:
        whole = 100 if is_accuracy(self.name) and self.best > 1 else 1
        is_low = self.last < max(self.best / 2, self.first + _GAIN_LEFT * (self.best - self.first))
        has_learned = self.best - self.first >= _LEAST_FALL * whole or self.last < self.best / 2
        return is_low and has_learned and self.best - self.last >= _LEAST_FALL * whole and 0 < self.best <= whole

    def _has_risen(self) -> bool:
        """Overfitting can multiply a small loss, so a rise is judged against the first value."""
        is_undone = self.best < self.first / 2 and self.last > self.first - _GAIN_LEFT * (self.first - self.best)
        return self.first > 0 and (is_undone or self.last > 3 * self.first)

    def __str__(self) -> str:
        return f"{self.name} has gone from {self.best:.3g} at its best to {self.last:.3g}"


class CollapseWatch(Resumable):
    """Follows the target's metric, or else the main one, on the server and on the nodes."""

    _saved = ("_server", "_nodes", "_were_finite", "_has_warned")

    def __init__(self, strategy: object, target: Target | None) -> None:
        self._strategy, self._target = strategy, target
        self._server, self._nodes = _Series(), _Series()
        self._were_finite: set[str] = set()
        self._has_warned = False

    def see(self, version: int, metrics: Mapping[str, Any], on_nodes: bool = False) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        target, series = self._target, self._nodes if on_nodes else self._server
        directions = {name: lower for name in numbers if (lower := lower_is_better(name)) is not None}
        if target and target.metric in numbers:
            main, directions[target.metric] = target.metric, target.at_least is None
        else:
            main = main_metric(directions) or ""
        for name, value in numbers.items():
            if math.isfinite(value):
                self._were_finite.add(name)
            elif name in self._were_finite and (name == main or "loss" in name or not main):
                self._warn(f"{name} is {value} at version {version}")
        if main and math.isfinite(numbers[main]):
            series.add(main, numbers[main], directions[main])
            if series.streak >= max(_LEAST_STREAK, _STREAK_SHARE * series.count):
                self._warn(f"{series} at version {version}")

    def finish(self) -> None:
        """The last model is the one that is used, so a short fall counts here. A sample of nodes is noisier."""
        for series, streak in ((self._server, 1), (self._nodes, 3)):
            if series.streak >= streak:
                self._warn(f"{series} at the end")

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("Training has collapsed: %s. Try %s.", what, self._remedies())

    def _remedies(self) -> str:
        remedies = ["halving the clients' learning rate"]
        if getattr(self._strategy, "server_optimizer", None):
            remedies += ["a lower lr in server_optimizer"]
        else:
            remedies += [f"a lower {name}" for name in ("server_lr", "alpha") if hasattr(self._strategy, name)]
        if hasattr(self._strategy, "buffer_size"):
            remedies += ["a larger buffer_size"]
        if isinstance(self._strategy, Machine):
            remedies += ["max_update_norm against a wild node"]
        return ", or ".join(remedies)
