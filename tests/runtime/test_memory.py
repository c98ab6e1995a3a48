import gc
import tracemalloc
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord

from fedext import Fleet, simulate
from fedext.strategies import FedAsync, FedBuff
from tests.helpers import client, record

VALUES = 100_003
SIZE = 8 * VALUES


def models_held(strategy, fleet, versions, moments, kind="dispatch"):
    """Count the blocks of memory as large as the model, at the given counts of one kind of event."""
    counts, seen = [], [0]

    def on_event(event):
        seen[0] += event["kind"] == kind
        if event["kind"] == kind and seen[0] in moments:
            blocks = tracemalloc.take_snapshot().traces
            counts.append((sum(b.size >= SIZE for b in blocks), sum(b.size for b in blocks)))

    model, config = record({"w": np.zeros(VALUES)}), ConfigRecord({"local-steps": 1, "batch-size": 8})
    gc.collect()
    tracemalloc.start()
    try:
        simulate(strategy, client(), model, fleet, num_rounds=versions, train_config=config, on_event=on_event)
    finally:
        tracemalloc.stop()
    return counts


@pytest.mark.parametrize("make", [FedAsync, partial(FedBuff, 1)])
@pytest.mark.broad
def test_only_the_versions_in_use_are_held(make):
    fleet = Fleet.scripted(np.random.default_rng(0).uniform(1, 13, 1000)).replace(dropout=0.1)
    counts = models_held(make(concurrency=10), fleet, 500, range(50, 501, 50))
    assert len(counts) == 10
    assert max(blocks for blocks, _ in counts) <= 11
    beside_models = [total - blocks * SIZE for blocks, total in counts]
    assert beside_models[-1] - beside_models[0] < 2 * SIZE


def test_a_buffer_takes_the_same_memory_whatever_its_size():
    small, large = (models_held(FedBuff(size), Fleet.equal(1), 1, [size], "arrival") for size in (5, 100))
    assert small[0][0] == large[0][0]
