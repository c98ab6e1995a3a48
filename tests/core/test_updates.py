"""An update, and what is worked out from it: a buffer's sums and a node's speed."""

import numpy as np

from fedext.core.arrays import Layout
from fedext.core.buffer import Buffer
from fedext.core.events import Receipt, Task, Update
from fedext.core.speed import Speed


def update(metrics, seconds=1.0):
    base = {"w": np.zeros(1), "bn.running_var": np.ones(1)}
    trained = {name: array + 1 for name, array in base.items()}
    receipt = Receipt(Task(0, 0, 0, 0.0, None), metrics, "metrics")
    return Update(receipt, trained, base, Layout.of(base), examples=1, staleness=0, seconds=seconds, gradient={})


def test_an_update_of_no_weight_is_counted_and_moves_nothing():
    buffer = Buffer()
    buffer.add(update({}), weight=0)
    assert (len(buffer), buffer.mean_delta(), buffer.unstepped()) == (1, {}, {})


def test_a_node_cannot_have_computed_for_longer_than_its_task_took():
    assert Speed.of(update({"local-steps": 4, "compute-seconds": 100.0}, seconds=8)) == Speed(2, overhead=0)


def test_both_parts_of_a_speed_are_moving_averages():
    assert Speed(5, overhead=10).after(Speed(1, overhead=2), new_weight=0.25) == Speed(2, overhead=4)
