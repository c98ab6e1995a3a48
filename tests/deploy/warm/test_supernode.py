"""`fedext supernode` on a stock SuperLink, which has no gateway and no database, and gets its apps from `flwr run`."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from fedext.deploy.processes import Child, flower_environment
from tests.deploy.warm.apps import CLIENT, NUMPY_CLIENT, write_app
from tests.deploy.warm.relay import Relay
from tests.processes import descendants, living, quiet_port, wait_until

pytestmark = pytest.mark.slow
SUPERNODE = [sys.executable, "-m", "fedext", "supernode"]
SERVER = """
import json, os, time
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp
from fedext.strategies import FedBuff, FedOpt

server_app = ServerApp()

def model(*sizes):
    return ArrayRecord({{f"w{{i}}": Array(np.arange(size, dtype=np.float32)) for i, size in enumerate(sizes)}})

def steps_of(arrays):
    "Return the set of all that was added to any weight."
    return sorted({{float(x) for a in arrays.values() for x in np.unique(a.numpy() - np.arange(a.shape[0]))}})

def train(grid, arrays, rounds, strategy=None, kinds=("arrival", "failure", "late"), **options):
    events = []
    strategy = strategy or FedBuff(1, server_lr=1, fraction_evaluate=0)
    result = strategy.start(grid, arrays, rounds, on_event=events.append, log_train_metrics=True, **options)
    return steps_of(result.arrays), [e for e in events if e["kind"] in kinds]

def ask(grid, do="", ttl=None):
    "As a ServerApp that knows nothing of fedext does."
    content = RecordDict({{"arrays": model(3, 70_000), "config": ConfigRecord({{"do": do}})}})
    ids = list(grid.push_messages([Message(content, next(iter(grid.get_node_ids())), "train", ttl=ttl)]))
    while not (replies := list(grid.pull_messages(ids))):
        time.sleep(0.05)
    (reply,) = replies
    if reply.has_error():
        return [reply.error.code, reply.error.reason]
    return dict(reply.content["metrics"], steps=steps_of(reply.content["arrays"]))

@server_app.main()
def main(grid, context):
    found = json.dumps({expression})
    with open(context.run_config["out"] + ".part", "w") as file:
        file.write(found)
    os.rename(file.name, context.run_config["out"])
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One warm node, which reaches the SuperLink through a relay."""
    folder, port, said = tmp_path_factory.mktemp("stock"), quiet_port(), []
    environment = flower_environment(folder) | {"PYTHONPATH": str(Path(__file__).parents[3])}
    (folder / "config.toml").write_text(f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    with Child(["flower-superlink", "--insecure", "--port", port], environment, said.append):
        assert wait_until(lambda: any("Uvicorn running" in line for line in said))
        relay = Relay(port)
        flags = ["--insecure", "--superlink", f"127.0.0.1:{relay.port}", "--node-config", "partition-id=3"]
        with Child([*SUPERNODE, *flags], environment, said.append) as node:
            assert wait_until(lambda: any("SuperNode ID" in line for line in said))
            yield SimpleNamespace(port=port, relay=relay, node=node, environment=environment, said=said)
        relay.close()


@pytest.fixture
def run(lab, tmp_path):
    """Return what the ServerApp finds an expression to be."""

    def run(expression, client=CLIENT):
        app, out = write_app(tmp_path / "app", client, SERVER.format(expression=expression)), tmp_path / "out.json"
        command = ["flwr", "run", app, "own", "--run-config", f"out='{out}' given=8"]
        subprocess.run(command, env=lab.environment, check=True)
        assert wait_until(out.exists, 240), "\n".join(line for line in lab.said if "200" not in line)
        return json.loads(out.read_text())

    yield run
    lab.relay.drops = lambda data: None


@pytest.mark.transport
def test_it_serves_any_serverapp_from_one_process_and_reports_faults_in_time(lab, run):
    asked = "[ask(grid), ask(grid), ask(grid, 'time.sleep(600)', ttl=10), ask(grid, 'os._exit(1)'), ask(grid)]"
    first, second, hung, crashed, last = run(asked)
    same = {"steps": [1], "given": 8, "partition": 3, "num-examples": 1}
    assert first == same | {"pid": first["pid"], "served": 1, "count": 1}
    assert second == first | {"served": 2, "count": 2}
    assert (hung[0], crashed[0]) == (8, 8), "the node says so itself, before the message expires"
    assert last == same | {"pid": last["pid"], "served": 1, "count": 3}
    assert not any("torch" in region.path for region in psutil.Process(lab.node.pid).memory_maps())


def test_with_our_strategies_a_model_takes_a_few_requests_and_a_hung_task_ends_at_its_timeout(lab, run):
    calls = Counter()
    lab.relay.drops = lambda data: calls.update(call for call in (b"pull-object", b"push-object") if call in data[:40])
    hangs_once = "ConfigRecord({'do': 'len(served) == 5 and time.sleep(600)'})"
    asked = (
        f"[train(grid, model(*range(2000, 2128)), 3), train(grid, model(5), 2, timeout=10, train_config={hangs_once})]"
    )
    (many, arrivals), (small, events) = run(asked)
    assert (many, small) == ([3], [2])
    assert [event["metrics"]["served"] for event in arrivals] == [1, 2, 3]
    assert all(event["download_bytes"] > 4 * 128 * 2000 for event in arrivals)
    assert calls.total() < 128, "Flower's form would take 256 each way, for each task"
    assert [event["kind"] for event in events] == ["arrival", "failure", "late", "arrival"]
    assert events[2]["time"] - events[0]["time"] < 19, "and not when the message expires, after 20 s"
    assert wait_until(lambda: len(descendants(lab.node.pid)) == 1), "earlier runs have no workers"


def test_a_numpy_client_is_served(run):
    steps, events = run("train(grid, model(5, 100_000), 3, kinds=('arrival', 'failure', 'device'))", NUMPY_CLIENT)
    assert (steps, [event["kind"] for event in events]) == ([3], ["device", *["arrival"] * 3])
    assert (events[0]["fedext"], events[0]["partition"]) == (metadata.version("fedext"), 3)


@pytest.mark.transport
def test_a_link_that_drops_in_every_part_of_an_upload_still_delivers(lab, run):
    plan = [(b"pull-object", "after"), (b"push-messages", "after"), (b"push-object", "after"), (b"", "before")]
    plan += [(b"push-object", None), (b"push-object", None), (b"", None), (b"", "before"), (b"push-object", "after")]

    def drops(data):
        return plan.pop(0)[1] if plan and plan[0][0] in data[:40] else None

    lab.relay.drops = drops
    steps, events = run("train(grid, model(500_000), 2)")
    assert (steps, [event["kind"] for event in events], plan) == ([2], ["arrival"] * 2, [])


def test_flowers_node_and_a_warm_one_train_together(lab, run):
    flags = ["--insecure", "--superlink", f"127.0.0.1:{lab.port}", "--port", quiet_port()]
    with Child(["flower-supernode", *flags, "--node-config", "partition-id=4"], lab.environment, print):
        steps, events = run("train(grid, model(5, 100_000), 2, FedOpt(min_available_nodes=2, fraction_evaluate=0))")
    assert steps == [2]
    served = sorted((event["metrics"]["partition"], event["metrics"]["served"]) for event in events)
    assert served == [(3, 1), (3, 2), (4, 1), (4, 1)]


def test_it_leaves_when_told_to_and_gives_up_as_its_flags_say(lab):
    said = []
    with Child(
        [*SUPERNODE, "--insecure", "--superlink", f"127.0.0.1:{lab.port}"], lab.environment, said.append
    ) as node:
        assert wait_until(lambda: any("SuperNode ID" in line for line in said))
    assert node.wait(0) == 0
    assert node.pid not in living()
    assert wait_until(lambda: f"Deactivated node_id={said[-1].split()[-1]}" in "".join(lab.said), 10)
    flags = ["--insecure", "--superlink", f"127.0.0.1:{quiet_port()}", "--max-retries", "1"]
    done = subprocess.run([*SUPERNODE, *flags], env=lab.environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "does not answer" in done.stderr.splitlines()[-1]) == (1, True)


@pytest.mark.transport
def test_an_app_without_a_trusted_signature_is_not_run(lab, run, tmp_path):
    key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
    (tmp_path / "trusted.yaml").write_text(f"signer: {key}")
    flags = ["--insecure", "--superlink", f"127.0.0.1:{lab.port}", "--trusted-entities", tmp_path / "trusted.yaml"]
    with Child([*SUPERNODE, *flags], lab.environment | {"FLWR_HOME": str(tmp_path / "home")}, print):
        _, events = run("train(grid, model(5), 1, FedOpt(min_available_nodes=2, fraction_evaluate=0))")
    (failure,) = (event for event in events if event["kind"] == "failure")
    assert "not signed by any of the trusted" in failure["detail"]
    assert not os.path.lexists(tmp_path / "home" / "apps")
