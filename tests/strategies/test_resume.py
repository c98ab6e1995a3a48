"""Every strategy, stopped and resumed, does what it would have done unbroken."""

from contextlib import suppress
from itertools import count

import pytest
from flwr.app import ConfigRecord

from fedext import Fleet
from fedext.store.folder import read_events
from tests.fake_grid import ThreadGrid
from tests.helpers import assert_lawful, play, record
from tests.strategies.contenders import CONFIG, MODEL, STRATEGIES, obedient, train

pytestmark = pytest.mark.parametrize("make", STRATEGIES.values(), ids=list(STRATEGIES))
FLEET = Fleet.phones(7).replace(dropout=0.1, latency=0.2).with_churn(60, 15)


def remembering(call):
    """Depend on `context.state`, and fail on one node."""
    if call.node == 2:
        raise ValueError("broken")
    answer = train(call)
    if "w" in answer.content.get("arrays", ()):
        answer.content["arrays"].update(record({"w": call.w + 0.01 * call.task}))
    return answer


def run(make, out, **options):
    options = {"timeout": 11, "evaluate_fn": lambda version, arrays: {"w": float(arrays["w"].numpy()[0])}} | options
    strategy = make(concurrency=4, fraction_evaluate=0.5)
    return play(strategy, FLEET, obedient(remembering), MODEL, CONFIG, out=out, evaluate_last=True, **options)


def stored(folder):
    return [(folder / name).read_bytes() for name in ("events.jsonl", "model.npz", "run.json")]


@pytest.mark.broad
def test_interrupted_after_every_few_events(make, tmp_path):
    unbroken, resumed, stops = run(make, tmp_path / "unbroken", max_seconds=45), None, 0
    while resumed is None:
        arrivals = count()

        def interrupt(event, arrivals=arrivals):
            if event["kind"] in ("arrival", "failure", "leave") and next(arrivals) == 1:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            resumed = run(make, tmp_path / "broken", max_seconds=45, resume=True, checkpoint_seconds=0, watch=interrupt)
        stops += 1
    assert stops > 8
    assert stored(tmp_path / "broken") == stored(tmp_path / "unbroken")
    assert resumed.result == unbroken.result


def test_a_later_max_seconds_extends_a_finished_run(make, tmp_path):
    run(make, tmp_path / "unbroken", max_seconds=45)
    for seconds in (0.1, 13, 30, 30, 45):
        run(make, tmp_path / "extended", max_seconds=seconds, resume=True)
    assert stored(tmp_path / "extended") == stored(tmp_path / "unbroken")


@pytest.mark.usefixtures("assemble_at_once")
def test_in_real_time_no_task_is_lost_or_counts_twice(make, tmp_path):
    def start(**options):
        grid = ThreadGrid(obedient(), [100, 201, 302])
        options |= {"train_config": ConfigRecord(CONFIG), "out": tmp_path, "resume": True, "checkpoint_seconds": 0}
        return make().start(grid, record(MODEL), 6, **options)

    def interrupt(event):
        if event["kind"] == "aggregate" and event["version"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(on_event=interrupt)
    assert list(start().times) == list(range(7))
    events = list(read_events(tmp_path))
    assert_lawful(events)
    assert [event["version"] for event in events if event["kind"] == "resume"] == [2]
    assert "failure" not in [event["kind"] for event in events]
