"""What a deployment hands to the server and the devices, with threads in the place of Flower's programs."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.app import Context, RecordDict

from fedext.cli import main
from fedext.core.errors import SettingError
from fedext.deploy import client_app, server_app
from fedext.deploy.server.supervisor import Server
from fedext.runs.reading import read_history
from tests.fake_grid import ThreadGrid

pytestmark = pytest.mark.usefixtures("assemble_at_once")
TABLE = "site,x,y\n" + "".join(f"{'ab'[n % 2]},{-9 if n % 5 == 0 else 200 + n},{'pq'[n % 3 % 2]}\n" for n in range(60))


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Return the list that gets each input that a device trains on."""
    configs, seen, load = [], [], client_app.load_node_data

    def serve(server, on_ready):
        on_ready()
        grid = ThreadGrid(client_app.app, list(range(100, 100 + len(configs))))
        for node, config in zip(grid.nodes, configs, strict=True):
            grid.contexts[node] = Context(1, node, config, RecordDict(), {})
        server_app.app(grid, Context(1, 0, {}, RecordDict(), dict(server._submission.run_config)))

    def recorded(*arguments):
        train, test = load(*arguments)
        seen.extend(tuple(x.tolist()) for x, _ in train)
        return train, test

    def supernode(bundle, **_):
        configs.append({"state-dir": str(bundle.state), **bundle.node_config})
        return nullcontext(SimpleNamespace(kill=configs.clear))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedext.report.page.write_page", lambda ranking, path, figures: path.write_text("a page"))
    monkeypatch.setattr("fedext.deploy.local.supernode", supernode)
    monkeypatch.setattr(client_app, "load_node_data", recorded)
    monkeypatch.setattr(Server, "_serve", serve)
    return seen


@pytest.mark.parametrize("name", ["sites/all.csv", "latest.csv", "cached.csv"])
def test_a_table_in_the_data_dir_and_its_code_for_a_gap_reach_the_devices(inputs, name):
    Path("tables/sites").mkdir(parents=True)
    for file in ("tables/sites/all.csv", "tables/sites/0f3a"):
        Path(file).write_text(TABLE)
    Path("tables/latest.csv").symlink_to("sites/all.csv")
    Path("tables/cached.csv").symlink_to("sites/0f3a")
    table = f"--data-dir tables --dataset {name} --label y --client-column site --missing-value -9"
    assert main(f"deploy local {table} --model linear --rounds 4 --out o".split()) == 0
    history = read_history(Path("o"))
    assert (history.versions, history.failures) == (4, 0)
    # x is spread evenly, so it lies within the root of 3 deviations. As a number, -9 would lie about 14 away.
    assert 1 < max(abs(value) for row in inputs for value in row) < 3


@pytest.mark.parametrize("name", ["ca2fl", "fadas", "delayed-nesterov", "scaffold", "fednova", "oort", "median"])
def test_a_method_deploys_by_its_name_and_resumes(inputs, name):
    command = ["deploy", "local", "--model", "linear", "--strategy", name, "--out", "o", "--rounds"]
    assert [main([*command, rounds]) for rounds in ("2", "4")] == [0, 0]
    history = read_history(Path("o"))
    assert (history.versions, history.failing) == (4, {})
    assert history.scores["loss"][-1].value < history.scores["loss"][0].value


def test_a_private_deployment_ends_when_its_budget_is_spent(inputs, capsys):
    options = "--strategy fedavg --privacy epsilon=2,clip-norm=1,participations=2 --also-metric macro-f1 --rounds 9"
    assert main(["deploy", "local", "--model", "linear", *options.split(), "--out", "o"]) == 0
    history = read_history(Path("o"))
    assert (history.versions, history.stop_reason, history.epsilon) == (2, "privacy", 2)
    assert {"Epsilon", "macro-f1"} <= set(capsys.readouterr().out.split())


def test_a_complete_run_stays_complete_when_other_settings_are_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise SettingError("The checkpoint has other settings.")

    assert main(["deploy", "init", str(tmp_path), "pi", "--host", "127.0.0.1"]) == 0
    command = ["deploy", "server", str(tmp_path), "--model", "linear", "--lr"]
    monkeypatch.setattr(Server, "_serve", lambda *_: None)
    assert main([*command, "0.1"]) == 0
    monkeypatch.setattr(Server, "_serve", refuse)
    assert [main([*command, rate]) for rate in ("0.2", "0.1")] == [2, 0]


def test_a_file_in_the_reports_way_is_refused_before_any_training(inputs):
    Path("o").mkdir()
    Path("o/report-figures").write_text("mine")
    assert main(["deploy", "local", "--model", "linear", "--rounds", "1", "--out", "o"]) == 2
    assert [path.name for path in Path("o").iterdir()] == ["report-figures"]


def test_the_same_folder_is_resumed_with_its_clients_and_their_personal_models(inputs):
    command = ["deploy", "local", "--model", "linear", "--strategy", "asypfl", "--out", "o", "--rounds"]
    assert main([*command, "1", "--clients", "2"]) == 0
    before = {path: path.read_bytes() for path in Path("o/node-state").glob("*.zip")}
    assert main([*command, "3"]) == 0
    history = read_history(Path("o"))
    assert (history.versions, len(history.spans), history.failures) == (3, 2, 0)
    assert set(Path("o/node-state").glob("*.zip")) == before.keys()
    assert [path.read_bytes() == old for path, old in before.items()] == [False, False]


def test_a_run_on_real_devices_is_not_taken_over_by_local_ones(inputs, capsys):
    command = ["deploy", "local", "--model", "linear", "--out", "o", "--rounds"]
    assert main([*command, "1"]) == 0
    log = Path("o/events.jsonl")
    log.write_text(log.read_text().replace('"nodes":', '"names": {"100": "jetson"}, "nodes":', 1))
    assert main([*command, "2"]) == 2
    assert "already holds a run" in capsys.readouterr().err


@pytest.mark.parametrize(("options", "on_cpu"), [([], False), (["--device", "cpu"], True)])
def test_the_nodes_take_a_gpu_unless_told_otherwise(inputs, gpu, capsys, options, on_cpu):
    assert main(["deploy", "local", "--clients", "1", "--rounds", "1", "--out", "o", *options]) == 0
    assert [device == "cpu" for device, _ in read_history(Path("o")).devices.values()] == [on_cpu]
    assert "no use of" not in capsys.readouterr().err


def test_a_device_that_is_lacking_is_refused_before_anything_starts(inputs, capsys):
    assert main(["deploy", "local", "--device", "cuda:99", "--out", "o"]) == 2
    assert ("no CUDA device" in capsys.readouterr().err, Path("o").exists()) == (True, False)
