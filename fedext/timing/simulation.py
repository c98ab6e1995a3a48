"""`simulate_timing`: checks its arguments, and wires a strategy to a fleet."""

import math
from collections.abc import Mapping
from random import Random
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fedext.core import checks, keys
from fedext.core.arrays import Layout, Tensor
from fedext.core.draws import derive_seed
from fedext.core.errors import SettingError
from fedext.core.machine import Run
from fedext.fleet import Fleet
from fedext.strategies import EventStrategy, FedADM
from fedext.timing.agenda import Agenda
from fedext.timing.schedule import Schedule, Timing
from fedext.wire import records

_LAYERS = 10


def simulate_timing(
    strategy: EventStrategy[Any],
    model: ArrayRecord | int,
    fleet: Fleet,
    seed: int = 0,
    *,
    train_config: Mapping[str, Any],
    num_rounds: int | None = None,
    max_seconds: float | None = None,
    timeout: float | None = None,
    examples: int = 1000,
    message_seconds: float = 0.0,
    aggregation_seconds: float = 0.0,
) -> Timing:
    """Run a strategy's scheduling and nothing else. With a free server, the times are those of `simulate`.

    Parameters
    ----------
    strategy
        One of fedext's. Overrides of `configure_train` and `aggregate_train` are not called.
    model
        The model, or its size in bytes. A size stands for ten equal layers.
    train_config
        It must hold `local-steps`, and `batch-size` if the devices scale with that.
    examples
        How many each node has.
    message_seconds, aggregation_seconds
        The server's time for each message that it sends or receives, and for each version. It does one thing at a time.

    The other arguments are those of `simulate`.
    """
    if not isinstance(strategy, EventStrategy):
        raise SettingError("Timing alone needs one of fedext's strategies. FedOpt() is FedAvg.")
    if isinstance(strategy, FedADM):
        raise SettingError("FedADM's schedule follows from what the clients learn, so it needs a real simulation.")
    if not isinstance(fleet, Fleet):
        raise SettingError("fleet must be a Fleet, such as Fleet.phones(100).")
    if checks.optional_whole("num_rounds", num_rounds, 0) is None and max_seconds is None:
        raise SettingError("The run has no end: give num_rounds, max_seconds or both.")
    if isinstance(model, ArrayRecord):
        layout = Layout.of(arrays := records.decode(model), strategy.statistics)
    else:
        size = int(checks.number("The model's size in bytes", model, at_least=1, at_most=1e15))
        arrays, layout = _stand_in(size), Layout(frozenset(), frozenset())
    run = Run(
        model=arrays,
        layout=layout,
        rng=Random(derive_seed(checks.whole("seed", seed, at_least=0), "sampling", "train")),
        concurrency_for=strategy.concurrency_for,
        config=keys.with_hyphens(train_config or {}),
        last_version=num_rounds,
        last_time=checks.optional_positive("max_seconds", max_seconds),
        selector=strategy.new_selector(),
    )
    costs = (
        checks.number(name, value, at_least=0)
        for name, value in (("message_seconds", message_seconds), ("aggregation_seconds", aggregation_seconds))
    )
    limit = checks.optional_positive("timeout", timeout) or math.inf
    agenda = Agenda(fleet, seed, run.config)
    return Schedule(strategy, run, agenda, limit, checks.whole("examples", examples), *costs).drive(len(fleet))


def _stand_in(size: int) -> dict[str, Tensor]:
    """Arrays that have a size, and take no memory."""
    sizes = (size // _LAYERS + (layer < size % _LAYERS) for layer in range(_LAYERS))
    return {f"layer{index}.weight": np.broadcast_to(np.uint8(0), (size,)) for index, size in enumerate(sizes)}
