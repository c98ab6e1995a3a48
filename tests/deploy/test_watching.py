"""`fedext deploy status` and the Prometheus metrics, on runs that threads have made."""

import gc
import json
import os
import shutil
import socket
import sys
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch
from flwr.app import ConfigRecord, Context, RecordDict
from prometheus_client.parser import text_string_to_metric_families

from fedext.cli import main
from fedext.core.errors import SettingError
from fedext.deploy import client_app
from fedext.deploy.bundles import ServerBundle, create, prometheus_address
from fedext.deploy.server.metrics import Metrics, exporting
from fedext.deploy.server.status import write_note
from fedext.deploy.server_app import Deployment
from fedext.experiment.options.spec import Spec
from fedext.runs.nodes import health
from fedext.runs.reading import read_history
from fedext.store.files import lock
from fedext.store.folder import read_events
from fedext.strategies import FedAsync, FedOpt
from fedext.wire import about
from tests.fake_grid import ThreadGrid
from tests.helpers import client, record

pytestmark = pytest.mark.usefixtures("assemble_at_once")
DATA, MODEL = Path(__file__).parents[1] / "data", record({"w": [0.0]})
NAMES = {100: "pi-10", 201: "pi-2"}


class NamedGrid(ThreadGrid):
    def get_nodes(self):
        return [SimpleNamespace(node_id=node, last_activated_at="", name=NAMES[node]) for node in self.nodes]


@pytest.fixture
def bundle(tmp_path):
    return ServerBundle.read(create(tmp_path / "lab", "127.0.0.1", None, [*NAMES.values(), "spare"])[0])


@pytest.fixture
def status(bundle, capsys):
    def status(*options, folder=bundle.folder):
        capsys.readouterr()
        assert main(["deploy", "status", str(folder), *options]) == 0
        shown = capsys.readouterr().out
        return json.loads(shown) if options else shown

    return status


def column(status, name):
    return [node[name] for node in status["nodes"]]


def test_before_any_run_the_devices_are_listed_and_nothing_is_written(bundle, status):
    shown = status("--json")
    assert (shown["state"], shown["version"], shown["value"]) == ("not started", 0, None)
    assert (column(shown, "name"), column(shown, "state")) == (["pi-2", "pi-10", "spare"], ["absent"] * 3)
    assert "3 absent" in status()
    assert not bundle.state.exists()


def test_a_waiting_server_shows_who_has_connected_and_a_moved_bundle_finds_its_run(bundle, status):
    FedOpt().start(NamedGrid(client(), NAMES), MODEL, 3, out=bundle.folder / "elsewhere")
    with bundle.claimed():
        shutil.copy(DATA / "serving-1" / "serving.json", bundle.state)
        shown = status("--json")
    assert (shown["state"], shown["version"], shown["prometheus"]) == ("waiting", 3, "http://127.0.0.1:9464/metrics")
    assert column(shown, "state") == ["connected", "absent", "absent"]
    assert (status("--json")["state"], status("--json")["prometheus"]) == ("complete", None)


def test_each_device_says_what_it_is_even_one_that_cannot_train(bundle, status, tmp_path, device):
    grid, out = NamedGrid(client_app.app, NAMES), tmp_path / "out"
    for node, data in zip(NAMES, ["partition", "lost.npz"], strict=True):
        config = {"partition-id": 0, "data": data, "state-dir": str(tmp_path / str(node)), "device": device}
        grid.contexts[node] = Context(1, node, config, RecordDict(), {})
    with bundle.claimed():
        write_note(bundle, out, None, [])
        Deployment(Spec(strategies=("fedavg",), clients=2, model="linear", rounds=3)).start(grid, out)
    shown, events = status("--json"), list(read_events(out))
    accuracy = [event["metrics"]["accuracy"] for event in events if event["kind"] == "evaluate"][-1]
    assert [shown[key] for key in ("state", "version", "metric", "value")] == ["complete", 3, "accuracy", accuracy]
    assert (column(shown, "state"), column(shown, "updates")) == (["failing", "ok", "absent"], [0, 3, 0])
    name = "cpu" if device == "cpu" else torch.cuda.get_device_name(0)
    assert column(shown, "device") == [name, name, None]
    assert column(shown, "fedext") == [metadata.version("fedext")] * 2 + [None]
    error, *others = column(shown, "last_error")
    assert ("lost.npz" in error, "[fedext" in error, others) == (True, False, [None, None])
    assert [event["kind"] for event in events].count("device") == 2
    assert read_history(out).partitions == {100: 0}
    assert status("--json", folder=out)["nodes"] == shown["nodes"][:2]


def test_an_error_is_remembered_while_the_run_goes_on_and_cannot_steer_the_terminal(bundle, status):
    def train(call):
        if call.task == 0:
            raise type("Odd", (Exception,), {"__repr__": lambda _: "\x1b[2Jout of\x07 memory"})
        reply = call.reply()
        reply.content[about.RECORD] = ConfigRecord({"device": "\x1b]0;Orin" + "!" * 500, "fedext": 7})
        return reply

    def look(event):
        if (event["kind"], event.get("version")) == ("aggregate", 2):
            seen.extend([status("--json"), status()])

    seen = []
    (bundle.folder / "devices" / "pi-10.pub").unlink()
    FedAsync().start(NamedGrid(client(train), [100]), MODEL, 3, out=bundle.folder / "run", on_event=look)
    assert (seen[0]["state"], seen[0]["version"]) == ("running", 2)
    assert column(seen[0], "state") == ["absent", "removed", "absent"]
    assert "[2Jout of  memory" in seen[1]
    assert all(line.isprintable() and len(line) < 200 for line in seen[1].split("\n"))


@pytest.mark.parametrize(("reason", "state"), [("num_rounds", "ok"), ("interrupted", "overdue")])
def test_a_task_that_a_complete_run_did_not_wait_for_is_not_overdue(status, tmp_path, reason, state):
    FedAsync().start(NamedGrid(client(), [100]), MODEL, 2, out=(out := tmp_path / "out"))
    *events, end = read_events(out)
    sent = next(event for event in events if event["kind"] == "dispatch") | {"task": 99, "time": end["time"]}
    events += [sent, end | {"reason": reason, "time": 10 * end["time"]}]  # nine times as long as all tasks together
    (out / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    assert column(status("--json", folder=out), "state") == [state]


def test_a_run_of_the_first_release_has_a_status_with_unknown_devices(status):
    shown = status("--json", folder=DATA / "format-1" / "checkpoints" / "real")
    assert (shown["version"], column(shown, "name"), column(shown, "fedext")) == (2, ["100", "201"], [None, None])


@pytest.mark.parametrize(("folder", "advice"), [("lab/devices/spare", "deploy check"), ("lab/devices", "server.toml")])
def test_another_folder_gets_advice(bundle, tmp_path, capsys, folder, advice):
    assert main(["deploy", "status", str(tmp_path / folder)]) == 2
    assert advice in capsys.readouterr().err


def scrape(url):
    families = text_string_to_metric_families(httpx.get(url, trust_env=False).text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_the_metrics_follow_a_run_and_count_nothing_twice_when_it_is_resumed(tmp_path):
    def start(rounds):
        grid = NamedGrid(client(lambda call: 1 / 0 if (call.node, call.task) == (1, 0) else call.w + 1), NAMES)
        score = lambda version, arrays: {"height": arrays["w"].numpy().item()}  # noqa: E731
        FedOpt().start(grid, MODEL, rounds, evaluate_fn=score, out=tmp_path, resume=True)

    with exporting(Metrics(tmp_path, lambda: 3), "0", print) as url:
        assert url.startswith("http://127.0.0.1:")
        assert scrape(url)["fedext_version",] == 0
        start(3)
        assert scrape(url)["fedext_version",] == 3
        start(5)
        found = scrape(url)
    # Five rounds of two tasks, with 8 bytes each way. pi-2 fails the first task of each of its two sessions.
    expected = {
        ("fedext_version",): 5,
        ("fedext_devices",): 3,
        ("fedext_score", "height", "server"): 5,
        ("fedext_node_online", "pi-2"): 1,
        ("fedext_node_updates_total", "pi-10"): 5,
        ("fedext_node_updates_total", "pi-2"): 3,
        ("fedext_node_failures_total", "pi-2", "error"): 2,
        ("fedext_bytes_total", "down"): 80,
        ("fedext_bytes_total", "up"): 64,
        ("fedext_task_seconds_count",): 8,
        ("fedext_staleness_bucket", "0.0"): 8,
    }
    assert {key: found[key] for key in expected} == expected


def bytes_held_by(root):
    """tracemalloc would also count other threads, and the interpreter's caches."""
    found, waiting = {}, [root]
    while waiting:
        if id(one := waiting.pop()) not in found and not callable(one):
            found[id(one)] = one
            waiting += gc.get_referents(one)
    return sum(map(sys.getsizeof, found.values()))


def test_the_metrics_keep_nothing_for_each_update_and_read_no_line_twice(tmp_path):
    def append(versions):
        with (tmp_path / "events.jsonl").open("a") as log:
            for version in versions:
                task = {"time": version, "node": version % 200, "task": version, "bytes": 8}
                applied = {"version": version, "nodes": [version % 200], "staleness": [1]}
                for kind, fields in (("dispatch", task), ("arrival", task), ("aggregate", applied)):
                    log.write(json.dumps({"kind": kind} | fields) + "\n")

    (tmp_path / "run.json").touch()
    metrics = Metrics(tmp_path, lambda: 200)
    append(range(1, 201))
    metrics.catch_up()
    with (tmp_path / "events.jsonl").open("r+b") as log:
        log.write(b"?" * 1000)
    kept = []
    for versions in (range(201, 601), range(601, 2001)):
        append(versions)
        metrics.catch_up()
        kept.append(bytes_held_by(metrics))
    assert kept[1] - kept[0] < 8 * 1400, "less than a pointer for each update"
    (updates,) = (family for family in metrics.collect() if family.name == "fedext_node_updates")
    assert [one.value for one in updates.samples if one.name.endswith("total")] == [10] * 200


def test_a_taken_port_costs_only_a_notice(tmp_path):
    said = []
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with exporting(Metrics(tmp_path, lambda: 1), str(taken.getsockname()[1]), said.append) as url:
            assert scrape(url)["fedext_devices",] == 1
        assert ("is taken" in said[0], url in said[1]) == (True, True)


def test_metrics_stay_on_loopback_unless_a_host_is_named(bundle):
    assert prometheus_address(bundle.prometheus) == ("127.0.0.1", 9464)
    given = ["9000", "0.0.0.0:9000", "[::]:9000", "off"]
    assert list(map(prometheus_address, given)) == [("127.0.0.1", 9000), ("0.0.0.0", 9000), ("::", 9000), None]
    settings = (path := bundle.folder / "server.toml").read_text()
    for value, wanted in (('"off"', "off"), ("9000", "9000")):
        path.write_text(f"{settings}prometheus = {value}\n")
        assert ServerBundle.read(bundle.folder).prometheus == wanted
    for value in ('":9000"', '"70000"', '"localhost"', '"http://a:1"', "true"):
        path.write_text(f"{settings}prometheus = {value}\n")
        with pytest.raises(SettingError, match=r"server\.toml: prometheus must be"):
            ServerBundle.read(bundle.folder)


def event(kind, time, node=None, **fields):
    task = {"node": node, "version": 0, "task": node, "bytes": 8} | ({"steps": 1} if kind == "dispatch" else {})
    return {"kind": kind, "time": time} | task | fields


@pytest.fixture
def running(tmp_path):
    """Give a function that makes these events the log of a run that is going, and returns its folder."""

    def running(*events):
        log.write_text("".join(json.dumps(one) + "\n" for one in (event("start", 0, nodes=[1]), *events)))
        os.utime(log, (2**32, 2**32))  # so that no time has passed since
        return log.parent

    FedAsync().start(NamedGrid(client(), [100]), MODEL, 1, out=tmp_path / "out")
    with (log := tmp_path / "out" / "events.jsonl").open("a") as file:
        assert lock(file)
        yield running


def test_a_pause_shows_until_the_node_joins_again(status, running):
    failure = event("failure", 10, 1, reason="error", detail="no data")
    events = [event("dispatch", 0, 1), failure, event("pause", 10, 1, seconds=60), event("join", 30, 2)]
    assert [node.get("paused_seconds") for node in status("--json", folder=running(*events))["nodes"]] == [40, None]
    assert "failing, paused for 40 s" in status(folder=running(*events))
    assert "paused" not in status(folder=running(*events, event("leave", 31, 1), event("join", 32, 1)))


@pytest.mark.parametrize(("waited", "state"), [(59, "ok"), (61, "overdue")])
def test_a_first_task_may_take_three_times_the_longest_first_task(status, running, waited, state):
    times = [0, 20, 21, 22, 23]  # a first task of 20 s, and three of 1 s
    events = [one for sent, end in pairwise(times) for one in (event("dispatch", sent, 1), event("arrival", end, 1))]
    events += [event("dispatch", 23, 1), event("resume", 25), event("join", 25, 2), event("dispatch", 25, 2)]
    folder = running(*events, event("evaluate", 25 + waited, metrics={}))
    assert column(status("--json", folder=folder), "state") == [state] * 2


def test_the_metric_comes_with_the_version_that_was_scored(status, running):
    made = event("aggregate", 2, version=42, nodes=[1], staleness=[0])
    folder = running(event("evaluate", 1, metrics={"accuracy": 0.5}), made)
    assert [status("--json", folder=folder)[key] for key in ("version", "scored_version")] == [42, 0]
    assert "accuracy 50.0%, at version 0" in status(folder=folder)


def test_after_a_complete_run_no_node_is_working_and_an_outage_counts_as_a_failure(running):
    outage = [event("leave", 1, 1), event("failure", 1, 1, reason="offline", detail="gone"), event("join", 2, 1)]
    folder = running(event("dispatch", 0, 1), *outage, event("dispatch", 2, 1), event("end", 3, reason="num_rounds"))
    assert [(line["Now"], line["Failures"]) for line in health(read_history(folder)).lines] == [("done", "1")]
