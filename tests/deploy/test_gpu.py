"""A device with a GPU, and one that is told to use a GPU that it lacks."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedext.cli import main
from fedext.core.errors import RunError
from fedext.deploy import client_app
from fedext.deploy.brief import CONFIG_KEY, Brief
from fedext.deploy.bundles import create
from fedext.deploy.node import accelerator, checkup
from fedext.deploy.node.data import load_node_data
from fedext.deploy.processes import free_port
from fedext.wire.flower import server_identity
from tests.fake_grid import finish_tasks_of
from tests.helpers import arrays_of

NEEDS = {"the server is away": None, "its own app": {}, "an experiment": {"task": ""}}
BRIEF = Brief("digits", "iid", 2, 0, "mlp", [1, 8, 8], 10, {"momentum": 0.5, "clip_norm": 1.0})
TASK = {"lr": 0.1, "local-steps": 2, "proximal-mu": 0.1, "measure-start": 1}
TASK |= {"personal-lambda": 1.0, "personal-lr-scale": 1.0, "fisher-examples": 2, "evaluate-personal": 1}


def tasks_in_a_row(app, device, folder):
    """The first freezes a layer, and the second must train it again."""
    node = {"partition-id": 0, "data": "partition", "device": device, "state-dir": str(folder)}
    context, replies = Context(1, 0, node, RecordDict(), {}), []
    client = BRIEF.recipe().client_app([], [], "cpu")
    frozen = {"frozen-arrays": list(client.initial_arrays())[:2]}
    for seed, (kind, more) in enumerate([("train", frozen), ("train", {}), ("evaluate", {})]):
        torch.manual_seed(seed)
        config = ConfigRecord(TASK | more | {CONFIG_KEY: BRIEF.to_json()})
        with server_identity():
            request = Message(RecordDict({"arrays": client.initial_arrays(seed), "config": config}), 0, kind)
            replies.append(app(request, context).content)
    return replies


def test_the_deployed_client_does_on_a_gpu_what_a_new_client_for_each_task_does_on_the_cpu(gpu, tmp_path):
    def anew(message, context):
        train, test = load_node_data(BRIEF, context.node_config)
        return BRIEF.recipe().client_app([train], [test], "cpu")(message, context)

    def note(module, inputs):
        places.add(inputs[0].device.type)

    finish_tasks_of(client_app.app)
    expected, places = tasks_in_a_row(anew, "cpu", tmp_path), set()
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        replies = tasks_in_a_row(client_app.app, "auto", tmp_path)
    assert places == {"cuda"}
    for reply, other in zip(replies, expected, strict=True):
        untimed = {key: value for key, value in other["metrics"].items() if not key.endswith("seconds")}
        assert {key: reply["metrics"][key] for key in untimed} == pytest.approx(untimed, rel=1e-4)
        for name, array in arrays_of(other.get("arrays", {})).items():
            np.testing.assert_allclose(reply["arrays"][name].numpy(), array, atol=1e-5)


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """Makes that of a device whose server is away. Its processes see no GPU."""

    def make(wanted):
        _, folder = create(tmp_path, "127.0.0.1", free_port(), ["pi"])
        (folder / "node.toml").write_text((folder / "node.toml").read_text().replace('"auto"', f'"{wanted}"'))
        return str(folder)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return make


@pytest.fixture
def hidden_gpu(tmp_path, monkeypatch):
    """The machine has signs of a GPU, and PyTorch finds none."""
    monkeypatch.setattr(accelerator, "_NVIDIA_FILES", [tmp_path])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(accelerator, "_check_accelerator_apart", accelerator.check_accelerator)


def cuda_line(folder, capsys, monkeypatch, needs):
    monkeypatch.setattr(checkup, "ask_server", lambda _: checkup.Contact(needs is not None, [], needs))
    status = main(["deploy", "check", folder])
    return status, next(line for line in capsys.readouterr().out.splitlines() if line.split()[1] == "CUDA")


@pytest.mark.parametrize("server", NEEDS)
def test_the_check_fails_without_the_gpu_that_is_asked_for(server, bundle, capsys, monkeypatch):
    status, line = cuda_line(bundle("cuda:99"), capsys, monkeypatch, NEEDS[server])
    assert (status, line.split()[0]) == (1, "FAULT")


def test_the_check_names_a_gpu_that_works(gpu, bundle, capsys, monkeypatch):
    status, line = cuda_line(bundle("cuda"), capsys, monkeypatch, {})
    assert (status, line.split()[0]) == (0, "ok")
    assert torch.cuda.get_device_name(0) in line


def test_a_node_refuses_to_join_without_its_gpu_and_never_imports_pytorch(bundle):
    code = "import sys; from fedext.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "deploy", "node", bundle("cuda")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split()[-2:] == ["1", "False"]
    (line,) = done.stderr.splitlines()
    assert 'node.toml has device = "cuda", which cannot be used' in line


@pytest.mark.usefixtures("hidden_gpu")
@pytest.mark.parametrize("server", NEEDS)
def test_a_node_that_cannot_use_its_gpu_says_what_to_try(server):
    with pytest.raises(RunError, match="groups video and render"):
        accelerator.require_device({"device": "cuda"}, NEEDS[server], print)


@pytest.mark.usefixtures("hidden_gpu")
def test_auto_warns_of_a_gpu_that_stays_idle_and_cpu_does_not():
    said = []
    for wanted in ("auto", "cpu"):
        accelerator.require_device({"device": wanted}, NEEDS["an experiment"], said.append)
    (line,) = said
    assert line.startswith("WARNING: There is an NVIDIA GPU")
    assert line.endswith("trains on its CPU.")


@pytest.mark.usefixtures("hidden_gpu")
def test_another_name_binds_only_an_experiment():
    said = []
    for server in ("its own app", "the server is away"):
        accelerator.require_device({"device": "camera-3"}, NEEDS[server], said.append)
    assert len(said) == 1
    with pytest.raises(RunError, match="must be auto, cpu"):
        accelerator.require_device({"device": "camera-3"}, NEEDS["an experiment"], said.append)


@pytest.mark.parametrize(
    ("code", "seconds", "words"),
    [
        ("import os; os._exit(139)", 300, "status 139"),
        ("raise ImportError('libcudnn.so.9')", 300, "libcudnn.so.9"),
        ("import time; time.sleep(300)", 0.5, "did not answer"),
    ],
    ids=["crashes", "lacks a library", "hangs"],
)
def test_a_broken_pytorch_is_a_fault(code, seconds, words, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(accelerator, "_GPU_SECONDS", seconds)
    with pytest.raises(RunError, match=words):
        accelerator.require_device({"device": "cuda"}, None, print)
