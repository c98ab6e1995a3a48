"""A real worker with a real FAB, and all that can go wrong in it."""

import math
import os
import signal
import time
from contextlib import closing
from hashlib import sha256

import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.cli.build import build_fab_from_disk

from fedext.deploy.warm.keeper import Keeper, Limits
from fedext.wire import flower
from fedext.wire.fleet_api import run_pb2
from tests.deploy.warm.apps import CLIENT, write_app
from tests.helpers import record
from tests.processes import living, wait_until

pytestmark = [pytest.mark.broad, pytest.mark.filterwarnings("ignore::DeprecationWarning:pathspec")]


class Node:
    def __init__(self, folder, client=CLIENT, **limits):
        fab = build_fab_from_disk(write_app(folder, client))
        run = run_pb2.Run(run_id=1, fab_id="fedext/trial", fab_version="1.0.0", fab_hash=sha256(fab).hexdigest())
        self.keeper = Keeper(run, fab, Limits(**limits))
        self.context = Context(1, 5, {"partition-id": 0}, RecordDict(), {"given": 7})
        self.close = self.keeper.close

    def ask(self, do="", seconds=math.inf):
        with flower.server_identity():
            request = Message(
                RecordDict({"arrays": record({"w": [1.0]}), "config": ConfigRecord({"do": do})}), 5, "train"
            )
        flower.set_message_id(request, "asked")
        reply, self.context = self.keeper.handle(request, self.context, time.monotonic() + seconds, lambda: None)
        self.keeper.tend(reply)
        assert reply.metadata.reply_to_message_id == "asked"
        return (reply.error.code, flower.reason_of(reply)) if reply.has_error() else dict(reply.content["metrics"])


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keeper")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLWR_HOME", str(folder / "home"))
        with closing(Node(folder / "app", memory_mib=900)) as node:
            yield node


def test_globals_and_the_state_outlive_a_message(node):
    first, second = node.ask(), node.ask()
    assert second == first | {"served": first["served"] + 1, "count": first["count"] + 1}


@pytest.mark.parametrize(
    ("do", "code", "words", "counted"),
    [
        ("1 / 0", 2, "ZeroDivisionError: division by zero", 1),  # as on Flower's node, the state is kept
        ("ctypes.string_at(0)", 8, "has crashed (Segmentation fault)", 0),
        ("sys.exit(3)", 8, "has ended with status 3", 0),
        ("os.kill(os.getpid(), signal.SIGKILL)", 8, "lack of memory", 0),
        ("os.fork() or time.sleep(600); os._exit(4)", 8, "status 4", 0),  # its child holds the pipe open
        ("hoard.append(np.ones(2**27)); time.sleep(600)", 8, "of the 900 that are allowed", 0),
        ("os.kill(os.getpid(), signal.SIGSTOP)", 8, "had not finished after", 0),
    ],
)
def test_a_fault_costs_one_task_and_leaves_no_process(node, do, code, words, counted):
    before = node.ask()
    failure = node.ask(do, seconds=1 if "SIGSTOP" in do else 120)
    assert failure[0] == code
    assert words in failure[1]
    after = node.ask()
    assert (after["served"], after["count"]) == (1, before["count"] + counted + 1)
    assert wait_until(lambda: not any(is_in_group(pid, before["pid"]) for pid in living()), 10)


def is_in_group(pid, group):
    try:
        return os.getpgid(pid) == group
    except ProcessLookupError:
        return False


def test_a_worker_that_dies_while_idle_costs_no_task(node):
    os.kill(pid := node.ask()["pid"], signal.SIGKILL)
    # It shows as a zombie once its first thread has ended, but its parent is told only after the last.
    assert wait_until(lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    assert node.ask()["served"] == 1


def test_a_worker_that_leaks_is_replaced_between_tasks(node):
    node.ask("1 / 0")
    settled = [node.ask()["served"] for _ in range(3)]
    leaking = [node.ask("hoard.append(np.ones(100 * 2**17))")["served"] for _ in range(4)]  # 100 MiB each
    assert settled + leaking == [1, 2, 3, 4, 5, 6, 1]


def test_an_app_that_cannot_be_loaded_says_why_at_each_task(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    with closing(Node(tmp_path / "app", "import lacking")) as node:
        assert node.ask() == node.ask() == (1, "ModuleNotFoundError: No module named 'lacking'")


def test_at_the_end_the_apps_exit_handlers_run(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    with closing(Node(tmp_path / "app")) as node:
        node.ask(f"atexit.register(os.mkdir, {str(tmp_path / 'farewell')!r})")
    assert (tmp_path / "farewell").exists()
