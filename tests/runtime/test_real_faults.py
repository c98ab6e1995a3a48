"""What a real SuperLink does when nodes or links fail, played by a Grid in this process."""

import json
import threading
import zipfile
from types import SimpleNamespace

import pytest

from fedext import Target
from fedext.core.errors import RunError
from fedext.runtime import orders, pool
from fedext.runtime.realtime import courier, wall_clock
from fedext.store.folder import read_events
from fedext.strategies import FedBuff, FedOpt
from tests.fake_grid import ThreadGrid
from tests.helpers import assert_lawful, client, record
from tests.processes import wait_until

pytestmark = pytest.mark.usefixtures("assemble_at_once")
MODEL = record({"w": [0.0]})
PATIENCE = 30


def run(strategy, grid, rounds, **options):
    events = []
    result = strategy.start(grid, MODEL, rounds, on_event=events.append, **options)
    assert_lawful(events)
    return result.arrays["w"].numpy().item(), events


def kinds(events, *wanted):
    return [(event["kind"], event["node"]) for event in events if event["kind"] in wanted]


@pytest.mark.parametrize("new_id", [100, 200])
def test_a_node_that_restarts_mid_task_works_again_and_nothing_counts_twice(new_id):
    class Restarting(ThreadGrid):
        session = "first"

        def get_nodes(self):
            return [SimpleNamespace(node_id=node, last_activated_at=self.session, name="pi") for node in self.nodes]

    def restart(message):
        if is_lost := len(grid.pushed) == 2:
            grid.nodes[:], grid.session = [new_id], "second"
        return is_lost

    grid = Restarting(client(), [100])
    grid.lose = restart
    w, events = run(FedBuff(1), grid, 4, timeout=3600)
    assert w == 4
    assert kinds(events, "leave", "join", "failure") == [("leave", 100), ("join", new_id), ("failure", 100)]
    assert events[0]["names"] == {"100": "pi"}


class StalledUpload(ThreadGrid):
    """A pull that includes node 201's reply blocks, as Flower's does while the arrays are awaited."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.released, self.stalls = threading.Event(), 0

    def pull_messages(self, message_ids):
        if any(m.metadata.dst_node_id == 201 and m.metadata.message_id in message_ids for m in self.pushed):
            self.stalls += 1
            self.released.wait(PATIENCE)
        return super().pull_messages(message_ids)


def test_a_blocked_pull_holds_up_no_other_node_and_its_reply_still_counts():
    def release(event):
        if event.get("version") == 5:
            stalls.append(grid.stalls)
            grid.released.set()

    grid, stalls, events = StalledUpload(client(), [100, 201]), [], []
    FedBuff(1).start(grid, MODEL, 12, on_event=lambda event: (events.append(event), release(event)))
    assert stalls[0] == 1
    applied = [event["nodes"] for event in events if event["kind"] == "aggregate"]
    assert applied[:5] == [[100]] * 5
    assert [201] in applied


def test_a_blocked_pull_holds_up_no_timer():
    grid = StalledUpload(client(), [100, 201])
    w, events = run(FedOpt(deadline=2), grid, 1)
    assert (w, grid.released.is_set()) == (1, False)
    assert [(e["node"], e["reason"]) for e in events if e["kind"] == "failure"] == [(201, "deadline")]
    grid.released.set()


class Outage(ThreadGrid):
    """From the third message on, each kind of call fails a number of times."""

    def __init__(self, failures, error=ConnectionRefusedError):
        super().__init__(client(), [100])
        self.left, self.error = dict.fromkeys(("nodes", "push", "pull"), failures), error

    def fail(self, call):
        if len(self.pushed) >= 2 and self.left[call]:
            self.left[call] -= 1
            raise self.error

    def get_node_ids(self):
        self.fail("nodes")
        return super().get_node_ids()

    def push_messages(self, messages):
        self.fail("push")
        return super().push_messages(messages)

    def pull_messages(self, message_ids):
        self.fail("pull")
        return super().pull_messages(message_ids)


def test_an_outage_of_the_superlink_loses_nothing(monkeypatch):
    monkeypatch.setattr(courier, "_RETRY_SECONDS", 0)
    grid = Outage(failures=3)
    w, events = run(FedBuff(1), grid, 5)
    assert (w, kinds(events, "failure"), grid.left["push"], grid.left["pull"]) == (5, [], 0, 0)


def test_an_outage_without_end_ends_the_run_which_can_be_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(wall_clock, "_LEAST_PATIENCE_SECONDS", 0)
    with pytest.raises(RunError, match="SuperLink has not answered"):
        FedBuff(1).start(Outage(failures=10**9), MODEL, 5, timeout=1, out=tmp_path)
    assert FedBuff(1).start(Outage(failures=0), MODEL, 5, out=tmp_path, resume=True).arrays["w"].numpy() == 5
    assert_lawful(list(read_events(tmp_path)))
    assert "has not answered" in (tmp_path / "undone.jsonl").read_text()


def test_any_other_error_of_the_grid_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run(FedBuff(1), Outage(failures=1, error=ZeroDivisionError), 5)


def test_tasks_in_flight_are_sent_again_or_fail_if_their_node_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("fedext.runtime.realtime.roster._ASSEMBLY_MAX_SECONDS", 0)
    first = ThreadGrid(client(), [100, 201, 302])
    first.lose = lambda message: message.metadata.dst_node_id != 100
    FedBuff(1, staleness_weight=lambda _: 1).start(first, MODEL, 2, out=tmp_path)
    second = ThreadGrid(client(), [201])
    result = FedBuff(1, staleness_weight=lambda _: 1).start(second, MODEL, 3, out=tmp_path, resume=True)
    events = list(read_events(tmp_path))
    assert_lawful(events)
    assert second.pushed[0].content["arrays"] == MODEL  # the model that its task began with
    assert (result.arrays["w"].numpy(), events[-2]["nodes"], events[-2]["staleness"]) == (3, [201], [2])
    assert ("failure", 302) in kinds(events, "failure")


def test_while_no_node_is_heard_from_checkpoints_are_written_and_the_target_is_noticed(tmp_path):
    def saved_version():
        with zipfile.ZipFile(tmp_path / "checkpoint.zip") as checkpoint:
            return json.loads(checkpoint.read("state.json"))["version"]

    def evaluate(version, arrays):
        return {"saved": float(version == 1 and wait_until(lambda: saved_version() == 1, PATIENCE))}

    grid = ThreadGrid(client(), [100])
    grid.lose = lambda message: len(grid.pushed) > 1
    options = {"evaluate_fn": evaluate, "target": Target("saved", at_least=1), "max_seconds": 2 * PATIENCE}
    assert FedBuff(1).start(grid, MODEL, 5, out=tmp_path, checkpoint_seconds=1, **options).stop_reason == "target"


def test_an_error_of_the_grid_during_a_resume_is_not_blamed_on_the_checkpoint(tmp_path):
    class FailsOnceAssembled(ThreadGrid):
        looks = 0

        def get_node_ids(self):
            self.looks += 1
            return super().get_node_ids() if self.looks == 1 else 1 / 0

    FedBuff(1).start(ThreadGrid(client(), [100]), MODEL, 1, out=tmp_path)
    with pytest.raises(ZeroDivisionError):
        FedBuff(1).start(FailsOnceAssembled(client(), [100]), MODEL, 2, out=tmp_path, resume=True)


@pytest.mark.parametrize("cure", ["restart", "resume"])
def test_a_paused_node_is_tried_at_once_when_it_may_have_been_mended(cure, tmp_path, monkeypatch, caplog):
    class Restarting(ThreadGrid):
        def get_nodes(self):
            return [SimpleNamespace(node_id=n, last_activated_at=sessions[n], name=f"pi{n}") for n in self.nodes]

    def train(call):
        if call.node == 1 and not is_mended.is_set():
            raise OSError("no data")
        return call.w + 1

    def watch(event):
        events.append(event)
        if event["kind"] == "pause":
            is_mended.set()
            sessions[101] = "second"
            if cure == "resume":
                stop.touch()
        elif (event["kind"], event.get("node")) == ("arrival", 101):
            stop.touch()

    failed = pool.Backoff.failed
    monkeypatch.setattr(pool.Backoff, "failed", lambda self, node, _: failed(self, node, 1000.0))
    monkeypatch.setenv(orders.STOP_VARIABLE, str(stop := tmp_path / "stop"))
    sessions, events, is_mended = {100: "first", 101: "first"}, [], threading.Event()
    options = {"max_seconds": PATIENCE, "out": tmp_path / "out", "resume": True, "on_event": watch}
    for _ in range(1 + (cure == "resume")):
        stop.unlink(missing_ok=True)
        with pytest.raises(orders.StopOrdered):
            FedBuff(1).start(Restarting(client(train), [100, 101]), MODEL, 10**9, **options)
    assert [event["seconds"] for event in events if event["kind"] == "pause"] == [600]  # far beyond max_seconds
    assert ("arrival", 101) in kinds(events, "arrival")
    assert caplog.text.count("Node pi101 has failed 2 tasks in a row, so it is paused for up to 600 s.") == 1


def test_the_log_says_that_the_final_evaluation_waits_for_a_running_task(caplog):
    def train(call):
        if call.node == 1:
            wait_until(lambda: "Waiting for the nodes to evaluate the final model" in caplog.text)
        return call.w + 1

    caplog.set_level("INFO", "flwr")
    run(FedBuff(1, fraction_evaluate=1.0), ThreadGrid(client(train), [100, 101]), 1)
    assert caplog.text.count("the tasks that are still running: 1.") == 1
