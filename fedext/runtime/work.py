"""How much work a task is, in steps: gradient passes over one batch."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedext.core import checks, keys
from fedext.core.draws import derive_seed
from fedext.core.stored import Resumable
from fedext.wire.flower import log

PLACES = 2**32  # more than there are devices
ASSUMPTION = "The virtual clock assumes"
_REPORTING_WORK = [key for key, declared in keys.DECLARED.items() if declared.reports_work]


@dataclass(frozen=True, slots=True)
class Work:
    steps: float
    batch_size: int


class WorkMeter(Resumable):
    """Knows a task's size at dispatch, from its request or from the node's earlier replies."""

    _saved = ("_last_reply", "_reported")

    def __init__(self, run_config: Mapping[str, Any]) -> None:
        self._run_config = keys.with_hyphens(run_config)
        self._last_reply: dict[int, tuple[tuple[Any, ...], Any, Any]] = {}  # node -> its terms, steps, examples
        self._reported: dict[int, float] = {}  # node -> the extra examples that it last reported
        self._assumed: set[str] = set()

    def predict(self, node: int, config: Mapping[str, Any], needs_batch_size: bool) -> Work | None:
        """Return None if only the reply can tell."""
        if any(map(config.get, _REPORTING_WORK)):
            if node not in self._reported:
                return None
            config = {**config, keys.EXTRA_EXAMPLES: config.get(keys.EXTRA_EXAMPLES, 0) + self._reported[node]}
        steps = config.get(keys.LOCAL_STEPS)
        if steps is not None:
            checks.number(keys.LOCAL_STEPS, steps, at_least=0)
        elif node not in self._last_reply:
            return None
        else:
            terms, steps, examples = self._last_reply[node]
            if steps is not None and terms != self._terms(config):
                return None
            if steps is None:
                epochs = self._setting(config, keys.LOCAL_EPOCHS, keys.DEFAULT_EPOCHS)
                steps = epochs * math.ceil(examples / self._setting(config, keys.BATCH_SIZE, keys.DEFAULT_BATCH_SIZE))
        return self._charge(steps, config, needs_batch_size)

    def learn(self, node: int, config: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        if metrics and any(map(config.get, _REPORTING_WORK)):
            self._reported[node] = _count(metrics.get(keys.EXTRA_EXAMPLES)) or 0
        if keys.LOCAL_STEPS in config or not metrics:
            return
        steps, examples = (_count(metrics.get(key)) for key in (keys.LOCAL_STEPS, keys.NUM_EXAMPLES))
        if steps is not None or examples is not None:
            self._last_reply[node] = (self._terms(config), steps, examples)
        elif not {keys.LOCAL_STEPS, keys.NUM_EXAMPLES} & metrics.keys():
            self._assume(keys.LOCAL_STEPS, 1)

    def measure(self, node: int, config: Mapping[str, Any], metrics: Mapping[str, Any], needs_batch_size: bool) -> Work:
        """Return the work of a finished task. One whose reply says nothing of its size is one step."""
        self.learn(node, config, metrics)
        if node not in self._reported:  # it failed, and is charged for its steps alone
            config = {key: value for key, value in config.items() if key not in _REPORTING_WORK}
        return self.predict(node, config, needs_batch_size) or self._charge(1, config, needs_batch_size)

    def _charge(self, steps: float, config: Mapping[str, Any], needs_batch_size: bool) -> Work:
        batch_size = keys.DEFAULT_BATCH_SIZE
        if needs_batch_size or config.get(keys.EXTRA_EXAMPLES):
            batch_size = self._setting(config, keys.BATCH_SIZE, batch_size)
        return Work(passes_of(max(steps, 1), config, batch_size), batch_size)

    def _terms(self, config: Mapping[str, Any]) -> tuple[Any, ...]:
        """A reported step count holds only while these stay the same."""
        return config.get(keys.LOCAL_EPOCHS), config.get(keys.BATCH_SIZE)

    def _setting(self, config: Mapping[str, Any], key: str, default: int) -> Any:
        value = config.get(key, self._run_config.get(key))
        if value is None:
            return self._assume(key, default)
        checks.number(key, value, above=0)
        return value

    def _assume(self, key: str, default: int) -> int:
        if key not in self._assumed:
            self._assumed.add(key)
            log.warning("%s %s = %d. Put the true value into train_config.", ASSUMPTION, key, default)
        return default


def passes_of(steps: float, costs: Mapping[str, Any], batch_size: float) -> float:
    """If a task does more than plain steps, its strategy says so in the config, and the virtual clock charges for it:

        steps charged = local-steps * step-cost + extra-steps + extra-examples / batch-size

    **`step-cost`** is the work of one step, where a plain one is 1. **`extra-steps`** and **`extra-examples`** are
    further gradients, counted in batches and in examples. Clients ignore all three.
    """
    passes = steps * costs.get(keys.STEP_COST, 1) + costs.get(keys.EXTRA_STEPS, 0)
    return float(passes + costs.get(keys.EXTRA_EXAMPLES, 0) / batch_size)


def next_occasion(occasions: Counter[int], just_probed: set[int], device: int, is_probe: bool) -> int:
    """Count a device's tasks, a probe and the task that it prepares as one: both meet the same conditions."""
    if is_probe or device not in just_probed:
        occasions[device] += 1
    (just_probed.add if is_probe else just_probed.discard)(device)
    return occasions[device] - 1


def place_among_ties(seed: int, device: int, task: int, config: Mapping[str, Any]) -> int:
    """Order arrivals at one instant: by device, or by the seed where the last lose. The remainder is the device."""
    return device + (PLACES * derive_seed(seed, device, task, "ties") if config.get(keys.DRAW_TIES) else 0)


def _count(value: Any) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < math.inf else None
