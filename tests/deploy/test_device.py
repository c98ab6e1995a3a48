"""What runs on a device: its data, and the state that outlasts it."""

import sys

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from PIL import Image

from fedext.clients import DurableState, TorchClient
from fedext.core.errors import RunError, SettingError
from fedext.deploy import client_app
from fedext.deploy.brief import Brief
from fedext.deploy.node.data import load_node_data
from fedext.deploy.server_app import Deployment
from fedext.experiment.options.names import STRATEGIES, YARDSTICKS
from fedext.experiment.options.spec import Spec
from fedext.runs.reading import read_history
from fedext.strategies import FedAsync, FedBuff
from fedext.tasks.datasets import digits
from fedext.tasks.models import MODELS, linear
from fedext.wire.flower import server_identity
from tests.fake_grid import ThreadGrid, finish_tasks_of
from tests.helpers import client, play, record

pytestmark = pytest.mark.usefixtures("assemble_at_once")
BRIEF = Brief("digits", "iid", 2, 0, "linear", [1, 8, 8], 10)
X, Y = np.zeros((5, 8, 8)), np.arange(5)


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name not in YARDSTICKS])
def test_every_name_of_the_command_line_deploys_and_resumes(name, tmp_path):
    count = 5 if name in ("median", "trimmed-mean") else 2  # each bucket needs a node

    def run(rounds):
        grid = ThreadGrid(client_app.app, [100 + 101 * index for index in range(count)])
        for node in grid.nodes:
            config = {"partition-id": node % 100, "data": "partition", "state-dir": str(tmp_path / "state")}
            grid.contexts[node] = Context(1, node, config, RecordDict(), {})
        spec = Spec(strategies=(name,), clients=count, partition="iid", lr=0.2, rounds=rounds, timeout=60)
        Deployment(spec).start(grid, tmp_path)
        return read_history(tmp_path)

    assert run(1).versions == 1
    history = run(4)
    assert (history.versions, history.failures, history.label.strategy) == (4, 0, name)
    assert history.final("loss") < history.curves["loss"][0][1]


@pytest.mark.parametrize("name", YARDSTICKS)
def test_a_reference_row_is_not_deployed(name):
    with pytest.raises(SettingError, match="a reference for a simulated comparison"):
        Deployment(Spec(strategies=(name,)))


def test_a_device_keeps_its_data_and_its_model_until_the_file_changes(tmp_path, monkeypatch):
    def examples():
        config = ConfigRecord({"task": BRIEF.to_json(), "lr": 0.1})
        with server_identity():
            request = Message(RecordDict({"arrays": first, "config": config}), 0, "train")
        return client_app.app(request, context).content["metrics"]["num-examples"]

    finish_tasks_of(client_app.app)
    first, calls = BRIEF.recipe().client_app([], [], "cpu").initial_arrays(), []
    context = Context(1, 0, {"data": str(tmp_path / "own.npz"), "state-dir": str(tmp_path)}, RecordDict(), {})
    monkeypatch.setitem(MODELS, "linear", lambda *arguments: calls.append("model") or linear(*arguments))
    monkeypatch.setattr(client_app, "load_node_data", lambda *given: calls.append("data") or load_node_data(*given))
    np.savez(tmp_path / "own.npz", x=X, y=Y)
    assert ([examples() for _ in range(3)], calls) == ([5, 5, 5], ["data", "model"])
    np.savez(tmp_path / "own.npz", x=X[:4], y=Y[:4])
    assert examples() == 4


def test_an_npz_file_gives_training_and_test_data(tmp_path):
    np.savez(tmp_path / "own.npz", x=X, y=Y.astype(np.uint8), x_test=X[:2], y_test=Y[:2])
    train, test = load_node_data(BRIEF, {"data": str(tmp_path / "own.npz")})
    assert (len(train), len(test), train[0][0].shape, train[4][1].item()) == (5, 2, (1, 8, 8), 4)


def test_a_function_gives_any_data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "ward.py").write_text("import torch\ndef load(): return [(torch.zeros(1, 8, 8), 3)] * 7")
    assert [len(part) for part in load_node_data(BRIEF, {"data": "ward:load"})] == [7, 0]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"images": X, "y": Y}, "must hold x and y"),
        ({"x": X, "y": Y[:3]}, "one label for each"),
        ({"x": X, "y": Y, "x_test": X}, "x_test and y_test"),
        ({"x": X.astype(np.uint8), "y": Y}, "scaled as the server's"),
        ({"x": X * np.nan, "y": Y}, "finite"),
        ({"x": X[:, :4], "y": Y}, r"shape \[4, 8\], but the model takes \[1, 8, 8\]"),
        ({"x": X, "y": Y + 6}, "outside 0 to 9"),
        ({"x": X[:0], "y": Y[:0]}, "no training examples"),
        ({"x": np.array([{}]), "y": Y}, "not a .npz file of numbers"),
    ],
)
def test_data_that_does_not_fit_is_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "own.npz", **arrays)
    with pytest.raises(SettingError, match=words):
        load_node_data(BRIEF, {"data": str(tmp_path / "own.npz")})


def test_a_node_never_falls_back_on_data_that_it_was_not_given():
    with pytest.raises(SettingError, match="must say where the data is"):
        load_node_data(BRIEF, {"partition-id": 0})


def counting(folder):
    return client(lambda call: call.reply(call.w, count=call.task + 1), mods=[DurableState(folder)])


def counts(result):
    return [metrics["count"] for metrics in result.train_metrics_clientapp.values()]


def test_state_outlasts_reboots_and_a_resume_but_is_not_carried_into_another_run(tmp_path):
    def start(rounds, out):
        grid = ThreadGrid(counting(tmp_path / "node"), [100])
        grid.lose = lambda message: grid.contexts.clear()  # a reboot before each task
        return counts(FedAsync().start(grid, record({"w": [0.0]}), rounds, out=tmp_path / out, resume=True))

    assert (start(2, "a"), start(4, "a"), start(2, "b")) == ([1, 2], [1, 2, 3, 4], [1, 2])


def test_damaged_state_fails_the_task_and_is_left_alone(tmp_path):
    def damage(event):
        for path in tmp_path.glob("state-*.zip"):
            path.write_bytes(b"damaged")

    with pytest.raises(RunError, match="Remove it to start"):
        FedAsync().start(ThreadGrid(counting(tmp_path), [100]), record({"w": [0.0]}), 3, on_event=damage)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"damaged"]


def test_a_simulation_writes_no_state(tmp_path):
    assert counts(play(FedAsync(), [1], counting(tmp_path), num_rounds=2).result) == [1, 2]
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_fails_the_task_and_not_the_run(device):
    def greedy_once(outputs, targets):
        calls.append(1)
        if len(calls) == 2:
            torch.empty(2**60, dtype=torch.uint8, device=device)
        return torch.nn.functional.cross_entropy(outputs, targets)

    calls, events = [], []
    app = TorchClient(lambda: linear((1, 8, 8), 10), [digits(None).train], loss=greedy_once, device=device)
    config = ConfigRecord({"lr": 0.1, "local-steps": 1})
    FedBuff(1).start(ThreadGrid(app, [100]), app.initial_arrays(), 3, train_config=config, on_event=events.append)
    (failure,) = (event for event in events if event["kind"] == "failure")
    assert "memory" in failure["detail"]
    assert events[-1]["version"] == 3


def test_a_task_that_is_sent_again_counts_once_in_the_nodes_state(tmp_path):
    def start(**options):
        grid = ThreadGrid(counting(tmp_path / "node"), [100])
        return FedAsync().start(grid, record({"w": [0.0]}), 4, out=tmp_path, resume=True, **options)

    def crash(event):
        if event["kind"] == "arrival" and event["task"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(on_event=crash, checkpoint_seconds=0)
    assert counts(start()) == [1, 2, 3, 4]


def task_for(**options):
    return Brief.from_json(Deployment(Spec(strategies=("fedbuff",), clients=2, rounds=1, **options)).brief.to_json())


def test_a_devices_images_are_scaled_and_numbered_as_the_servers(tmp_path):
    for folder, greys in (("server", {"cat": 50, "dog": 150}), ("device", {"dog": 150, "cat": 200})):
        for split, name in ((split, name) for split in ("train", "test") for name in greys):
            (place := tmp_path / folder / split / name).mkdir(parents=True)
            for index in range(2):
                Image.new("L", (8, 8), greys[name]).save(place / f"{index}.png")
    task = task_for(dataset="images", data_dir=tmp_path / "server", partition="iid")
    inputs, labels = load_node_data(task, {"data": str(tmp_path / "device")})[0].tensors
    # The server's greys have a mean of 100 and a deviation of 50.
    assert inputs[:, 0, 0, 0].tolist() == pytest.approx([2, 2, 1, 1], abs=1e-5)
    assert labels.tolist() == [0, 0, 1, 1]
    for split in ("train", "test"):
        (tmp_path / "device" / split / "cat").rename(tmp_path / "device" / split / "fox")
    with pytest.raises(SettingError, match="the class 'fox', which the server's data lacks"):
        load_node_data(task, {"data": str(tmp_path / "device")})


@pytest.mark.parametrize("data", ["device", "device/play.txt"])
def test_a_devices_text_gets_the_servers_tokens(data, tmp_path):
    for folder, text in (("server", "abcd"), ("device", "db")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "play.txt").write_text(text * 300)
    task = task_for(dataset="text", data_dir=tmp_path / "server", partition="iid")
    inputs, targets = load_node_data(task, {"data": str(tmp_path / data)})[0][0]
    assert (inputs[:3].tolist(), targets[:3].tolist()) == ([3, 1, 3], [1, 3, 1])


def test_a_table_reaches_a_device_as_its_own_rows_or_its_partition_and_no_site_is_named(tmp_path):
    rows = [f"{'Ayr' if row < 10 else 'Bath'},{row},{'ab'[row % 2]}" for row in range(30)]
    (tmp_path / "all.csv").write_text("\n".join(["site,x,y", *rows]))
    (tmp_path / "own.csv").write_text("\n".join(["site,x,y", *rows[10:]]))
    task = task_for(dataset=str(tmp_path / "all.csv"), label="y", client_column="site", momentum=0.5)
    assert "Ayr" not in task.to_json()
    assert task.recipe().options.momentum == 0.5
    own, _ = load_node_data(task, {"data": str(tmp_path / "own.csv")})
    share, _ = load_node_data(task, {"data": "partition", "partition-id": 1, "data-dir": str(tmp_path)})
    assert sorted(float(x) for x, _ in own) == sorted(float(x) for x, _ in share)
    assert len(own) == 16
    with pytest.raises(SettingError, match=r'data = "own\.csv"'):
        load_node_data(task, {"data": "partition", "partition-id": 1})


def test_the_servers_table_may_have_fewer_sites_than_there_are_devices(tmp_path):
    (tmp_path / "sample.csv").write_text("site,x,y\n" + "".join(f"{'ab'[n % 2]},{n},{n % 3}\n" for n in range(30)))
    spec = Spec(strategies=("fedbuff",), dataset=str(tmp_path / "sample.csv"), label="y", client_column="site")
    assert [Deployment(spec, devices).brief.clients for devices in (1, 5)] == [1, 2]
