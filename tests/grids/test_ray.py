import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch
from zlib import crc32

import numpy as np
import pytest

from fedext.cli import main
from fedext.deploy.processes import free_port
from fedext.grids.local_ray import _OFFLINE, local_ray
from fedext.grids.shipping import Sources
from fedext.grids.threads import environment
from fedext.store.folder import read_events
from fedext.strategies import FedBuff, FedOpt
from tests.helpers import assert_same_study, client, play
from tests.processes import wait_until


@pytest.fixture(scope="class")
def _ray():
    with local_ray(cpus=2):
        yield


@pytest.mark.usefixtures("_ray")
@pytest.mark.broad
class TestOnWorkers:
    def test_a_dead_actor_is_replaced_and_its_task_gives_the_same_result(self, tmp_path, monkeypatch):
        # Ray passes large arguments through its store, where a replacement must still find them.
        monkeypatch.setattr(Sources, "imported", lambda: Sources({}, {"large.py": bytes(2**20)}))

        def train(call):
            marker = tmp_path / f"died-{call.node}"
            if call.task == 1 and os.getpid() != server and not marker.exists():
                marker.touch()
                os._exit(1)
            return call.w + np.random.random()

        server = os.getpid()
        undisturbed, disturbed = (play(FedBuff(2), [1, 2], client(train), num_rounds=6, workers=n) for n in (0, 2))
        assert len(list(tmp_path.iterdir())) == 2
        assert (disturbed.events, disturbed.result) == (undisturbed.events, undisturbed.result)

    def test_each_version_goes_to_the_object_store_once(self, monkeypatch):
        import ray

        def counted(value):
            stored.append(value)
            return put(value)

        stored, put = [], ray.put
        monkeypatch.setattr(ray, "put", counted)
        play(FedOpt(), [1] * 12, num_rounds=3, workers=2)
        assert [value["w"].numpy().item() for value in stored if not isinstance(value, bytes)] == [0, 1, 2]

    @pytest.mark.usefixtures("no_page")
    def test_compare_runs_side_by_side_and_writes_the_same_files(self, tmp_path):
        options = "--strategy fedavg --strategy compass --seed 1 --seed 2 --rounds 3 --clients 4"
        for workers in ("0", "2"):
            assert main(["compare", *options.split(), "--workers", workers, "--out", str(tmp_path / workers)]) == 0
        assert main(["report", str(tmp_path / "2")]) == 0
        assert_same_study(tmp_path / "0", tmp_path / "2", files=9)


@pytest.fixture(scope="class")
def _four_gpus():
    """Ray takes our word for them, and only hands out their numbers."""
    with environment(_OFFLINE), patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1,2,3"):
        import ray

        with patch.object(ray, "init", partial(ray.init, num_gpus=4)), local_ray(cpus=2):
            yield


OWN_MODEL = """
import pathlib, sys
from torch import nn
from far.sizes import PIXELS

class Model(nn.Linear):
    def __init__(self):
        super().__init__(PIXELS, 10)

    def forward(self, x):
        if (ray := sys.modules["ray"]).get_runtime_context().worker.mode == ray.WORKER_MODE:
            pathlib.Path(__file__).with_name(f"gpus-{len(ray.get_gpu_ids())}").touch()
        return super().forward(x.flatten(1))
"""


@pytest.mark.usefixtures("_four_gpus")
@pytest.mark.broad
class TestWithGpus:
    def test_five_actors_are_spread_evenly_over_four_gpus_and_give_them_back(self):
        import ray

        from fedext.grids.ray_actors import Actor, Actors

        class Telling(Actor):
            def gpus(self):
                return ray.get_gpu_ids()

        with closing(Actors(Telling, None, 5, threads=1)) as actors:
            used = Counter(gpu for (gpu,) in ray.get([actors.call("gpus") for _ in range(5)], timeout=300))
        assert sorted(used.values()) == [1, 1, 1, 2]
        assert wait_until(lambda: ray.available_resources().get("GPU") == 4)

    @pytest.mark.usefixtures("no_page")
    @pytest.mark.parametrize(
        ("options", "gpus"),
        [("--workers 1 --device auto", 1), ("--workers 1", 0), ("--workers 2 --seed 0 --seed 1", 0)],
        ids=["tasks on auto", "tasks on the CPU", "whole runs on the CPU"],
    )
    def test_workers_are_sent_the_users_modules_and_take_a_gpu_only_to_use_it(self, options, gpus, tmp_path):
        (tmp_path / "far").mkdir()
        (tmp_path / "far/nets.py").write_text(OWN_MODEL)
        (tmp_path / "far/sizes.py").write_text("PIXELS = 64")
        with patch.object(sys, "path", [*sys.path, str(tmp_path)]):  # workers cannot find it, as on another machine
            module = import_module("far.nets")
        try:
            command = f"compare --strategy fedbuff --model far.nets:Model --rounds 2 --stack off {options}".split()
            assert main([*command, "--out", str(tmp_path / "out")]) == 0
        finally:
            for name in ("far", "far.nets", "far.sizes"):
                del sys.modules[name]
        assert [path.name for path in tmp_path.glob("far/gpus-*")] == [f"gpus-{gpus}"]
        assert str(crc32(Path(module.__file__).read_bytes())) in (tmp_path / "out/fedbuff-seed0/label.json").read_text()


TWO_NODES = """
import subprocess, sys
from fedext.grids.local_ray import _OFFLINE, _offline_internals
from fedext.grids.threads import environment

with environment(_OFFLINE), _offline_internals():
    from ray.cluster_utils import Cluster
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
        done = subprocess.run([sys.executable, *sys.argv[1:], "--ray-address", cluster.address])
    finally:
        cluster.shutdown()
sys.exit(done.returncode)
"""
TELLING_MODEL = """
import pathlib, sys
from torch import nn

class Model(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        if (ray := sys.modules.get("ray")) and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            pathlib.Path(__file__).with_name("on-" + ray.get_runtime_context().get_node_id()).touch()
        return super().forward(x.flatten(1))
"""
PAIRS_OF_ACTORS = """
import sys
from fedext.grids.local_ray import local_ray

with local_ray(2, sys.argv[-1]):
    import ray
    from fedext.grids.ray_actors import Actor, Actors

    class Telling(Actor):
        def node(self):
            return ray.get_runtime_context().get_node_id()

    for _ in range(8):  # placed at random, all would be apart one time in 256
        actors = Actors(Telling, None, 2, threads=1)
        assert len(set(ray.get([actors.call("node") for _ in range(2)]))) == 2
        actors.close()
"""


def on_two_nodes(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", TWO_NODES, *arguments], env=environment, check=True, timeout=300)


@pytest.mark.slow
def test_two_actors_on_two_nodes_are_always_apart():
    on_two_nodes("-c", PAIRS_OF_ACTORS)


@pytest.mark.slow
@pytest.mark.usefixtures("no_page")
def test_a_cluster_of_two_nodes_shares_the_work_and_changes_no_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "telling.py").write_text(TELLING_MODEL)
    command = ["run", "--model", "telling:Model", "--rounds", "8", "--stack", "off"]
    assert main([*command, "--out", "here"]) == 0
    on_two_nodes("-m", "fedext", *command, "--out", "there")
    assert len(list(tmp_path.glob("on-*"))) == 2
    assert list(read_events(tmp_path / "there/fedbuff-seed0")) == list(read_events(tmp_path / "here/fedbuff-seed0"))


def test_an_address_where_no_ray_answers_gets_one_line(tmp_path, capsys):
    assert main(["run", "--ray-address", f"127.0.0.1:{free_port()}", "--out", str(tmp_path)]) == 2
    assert "No Ray answers" in capsys.readouterr().err


@pytest.mark.parametrize(("step", "copies"), [(100, 1), (1, 1), (1, 3)], ids=["a hundredth", "all", "three views"])
def test_a_partition_is_sent_once_and_without_the_storage_behind_it(step, copies):
    import torch
    from ray import cloudpickle

    from fedext.grids.ray_actors import packed

    whole = torch.randn(100, 100, 66)
    parts = [whole[index] for _ in range(copies) for index in range(0, 100, step)]
    sent = packed(parts)
    assert len(sent) == pytest.approx(whole.nbytes / step, rel=0.05)
    torch.testing.assert_close(cloudpickle.loads(sent), parts, rtol=0, atol=0)
