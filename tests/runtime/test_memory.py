import gc
import tracemalloc
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord

from benchmarks import server_memory
from fedext import Fleet, simulate
from fedext.strategies import Adam, FedAsync, FedBuff, FedOpt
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


WEIGHTS = 1_500_000
# The caller's model, the current version, a stale one and a reply take 4 bytes each, and the buffer's sums 8.
HELD, BLOCKS = 24, 0.9


def peak_per_weight(strategy, shape="one-array", clock="virtual", **settings):
    model = server_memory.model_of(WEIGHTS, shape)
    tracemalloc.start()
    try:
        server_memory.play(strategy, model, clock, **settings)
        return 4 + tracemalloc.get_traced_memory()[1] / WEIGHTS
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("size", "shape", "clock"),
    [(2, "one-array", "virtual"), (2, "layers", "virtual"), (2, "one-array", "real"), (7, "one-array", "virtual")],
)
def test_fedbuff_with_checkpoints_makes_no_copy_of_the_model(tmp_path, size, shape, clock):
    peak = peak_per_weight(FedBuff(size), shape, clock, out=tmp_path, checkpoint_seconds=0)
    assert peak < HELD + BLOCKS
    assert peak > HELD or clock == "real", "the run must come to the worst case"


def test_a_part_filled_buffer_is_saved_and_resumed_without_a_copy(tmp_path):
    assert peak_per_weight(FedBuff(2), out=tmp_path, max_seconds=server_memory.PAUSE) < HELD + BLOCKS
    assert peak_per_weight(FedBuff(2), out=tmp_path, resume=True) < HELD + BLOCKS


@pytest.mark.parametrize(
    ("strategy", "held"),
    [
        (FedAsync(), HELD),
        (FedOpt(), HELD - 4),  # no version is stale
        (FedOpt(Adam()), HELD - 4 + 16),  # two moments
    ],
    ids=["fedasync", "fedavg", "fedadam"],
)
def test_nor_do_other_strategies_copy_it(tmp_path, strategy, held):
    assert peak_per_weight(strategy, out=tmp_path, num_rounds=4) < held + 2 * BLOCKS
