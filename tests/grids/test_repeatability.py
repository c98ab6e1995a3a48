import os
import random
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import TensorDataset

from fedext import Fleet
from fedext.clients import TorchClient
from fedext.grids.local_ray import local_ray
from fedext.grids.seeding import seeded
from fedext.strategies import FedAsync, FedBuff
from tests.helpers import client, play
from tests.processes import descendants, wait_until


@pytest.fixture(scope="class")
def _ray():
    with local_ray(cpus=2):
        yield


def real_delay(message, context, call_next):
    time.sleep(random.SystemRandom().uniform(0, 0.01))
    return call_next(message, context)


def noisy_torch_client():
    generator = torch.Generator().manual_seed(0)
    data = [TensorDataset(torch.randn(40, 300, generator=generator), torch.arange(40) % 3) for _ in range(5)]
    return TorchClient(
        lambda: nn.Sequential(nn.Linear(300, 400), nn.BatchNorm1d(400), nn.Dropout(), nn.Linear(400, 3)),
        data,
        device="cpu",
        mods=[real_delay],
    )


def counting(call):
    return call.reply(call.w + random.random() + np.random.random(), count=call.task + 1)


def meddling(call):
    call.context.state["tasks"] = call.context.state.get("tasks") or call.message.content["config"]
    call.context.state["tasks"]["count"] = 1000
    return {"tasks": call.task}


@pytest.mark.usefixtures("_ray")
@pytest.mark.broad
class TestOnWorkers:
    def test_a_seed_gives_the_same_bits_for_any_number_of_workers(self, tmp_path):
        def run(workers, seed):
            app, out = noisy_torch_client(), tmp_path / f"{workers}-{seed}"
            fleet, config = Fleet.phones(5).replace(dropout=0.1), {"lr": 0.05, "batch-size": 16}
            play(
                FedBuff(2, 4),
                fleet,
                app,
                app.initial_arrays(),
                config,
                num_rounds=12,
                seed=seed,
                workers=workers,
                out=out,
            )
            return [(out / name).read_bytes() for name in ("events.jsonl", "model.npz")]

        expected = run(0, seed=1)
        assert run(1, seed=1) == expected
        assert run(2, seed=1) == expected
        assert all(ours != other for ours, other in zip(expected, run(0, seed=2), strict=True))

    @pytest.mark.parametrize("make", [FedAsync, FedAvg])
    def test_state_follows_its_node_and_evaluation_cannot_write_to_it(self, make):
        app = client(counting, meddling)
        off = play(make(fraction_evaluate=0), [1, 1, 1], app, max_seconds=3)
        for workers in (0, 2):
            on = play(make(fraction_evaluate=1), [1, 1, 1], app, max_seconds=3, workers=workers)
            assert on.result.arrays == off.result.arrays
            counts = [round(metrics["count"], 9) for metrics in on.result.train_metrics_clientapp.values()]
            assert counts == ([1, 1, 1, 2, 2, 2, 3, 3, 3] if make is FedAsync else [1, 2, 3])
            assert [metrics["tasks"] for metrics in on.result.evaluate_metrics_clientapp.values()] == pytest.approx(
                [1, 2, 3]
            )

    def test_a_clients_error_is_shown(self):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            play(FedBuff(), [1, 1], client(lambda call: 1 / 0), num_rounds=1, workers=1)

    def test_a_task_that_kills_every_worker_is_an_error(self):
        with pytest.raises(RuntimeError, match="Workers keep dying on node 0"):
            play(FedBuff(), [1], client(lambda call: os._exit(1)), num_rounds=1, workers=1)

    def test_a_client_that_cannot_be_sent_is_refused(self):
        lock = threading.Lock()
        with pytest.raises(ValueError, match="cannot be sent to workers"):
            play(FedBuff(), [1], client(lambda call: lock.locked()), num_rounds=1, workers=1)


@pytest.mark.slow
def test_five_simulations_leave_no_process_behind():
    before = descendants(os.getpid())
    for _ in range(5):
        assert play(FedBuff(1), [1], num_rounds=2, workers=1).w == 2
    assert wait_until(lambda: descendants(os.getpid()).keys() <= before.keys())


@pytest.mark.broad
def test_our_ray_stays_on_this_machine_and_out_of_the_home_folder(tmp_path, monkeypatch):
    import ray

    monkeypatch.setenv("HOME", str(tmp_path))
    home, commands = str(tmp_path), []
    app = client(lambda call: float(os.environ["HOME"] == home))

    def look(version, arrays):
        commands.extend(descendants(os.getpid()).values())
        assert ray.util.get_node_ip_address() == "127.0.0.1"

    assert play(FedBuff(1), [1], app, num_rounds=1, workers=1, evaluate_fn=look).w == 1
    assert any("raylet" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands), "this one asks the cloud metadata addresses"
    assert list(tmp_path.iterdir()) == []


def test_the_callers_generators_and_threads_are_put_back():
    def draws():
        return random.random(), np.random.random(), torch.rand(()).item(), torch.get_num_threads()

    def seed_all():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    seed_all()
    expected = draws()
    seed_all()
    play(FedBuff(), [1, 2], client(lambda call: sum(draws())), num_rounds=3, evaluate_fn=lambda *_: seed_all())
    assert draws() == expected


def test_each_node_and_task_draws_its_own_numbers():
    seen = []
    play(
        FedBuff(),
        [1, 1],
        client(lambda _: seen.extend([random.random(), np.random.random(), torch.rand(()).item()])),
        max_seconds=3,
    )
    assert len(set(seen)) == len(seen) == 18


def test_the_context_holds_the_partition_and_both_configs():
    seen = []
    app = client(lambda call: seen.append((call.context.node_config, call.context.run_config)))
    play(FedBuff(2), [1, 1], app, num_rounds=1, run_config={"a": 1}, node_config=lambda node: {"site": f"s{node}"})
    assert seen == [({"partition-id": n, "num-partitions": 2, "site": f"s{n}"}, {"a": 1}) for n in (0, 1)]


def run_python(code):
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], cwd=root, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


def test_a_gpu_that_has_yet_to_start_is_left_with_the_seed_of_the_block_around(monkeypatch):
    seeds = []
    for name, value in {"is_available": lambda: True, "is_initialized": bool, "manual_seed_all": seeds.append}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    with seeded(7):
        with seeded(0):
            assert seeds[-1] == 0
        assert seeds[-1] == 7


@pytest.mark.broad
@pytest.mark.skipif(not torch.cuda.is_available(), reason="The pretend GPU has no random numbers of its own.")
def test_the_task_that_starts_a_real_gpu_draws_as_it_would_later():
    run_python("""
        import torch
        from fedext.clients import TorchClient
        from fedext.strategies import FedBuff
        from tests.clients.test_stacked_kinds import CONFIG, datasets, dropping
        from tests.helpers import play

        app = TorchClient(dropping, datasets()[:1], device="cuda", stack=False)
        first, second = (play(FedBuff(1), [1], app, app.initial_arrays(), CONFIG, num_rounds=1) for _ in range(2))
        assert all((array == second.arrays[name]).all() for name, array in first.arrays.items())
    """)


@pytest.mark.broad
def test_a_client_that_imports_torch_late_is_seeded_and_strategies_import_neither_torch_nor_ray():
    run_python("""
        import random, sys
        from fedext.strategies import FedBuff
        from tests.helpers import client, play

        def train(call):
            import torch
            return torch.rand(()).item() + random.random() + torch.get_num_threads()

        play(FedBuff(1), [1], num_rounds=1)
        assert not {"torch", "ray"} & set(sys.modules)
        first, second = (play(FedBuff(1), [1], client(train), num_rounds=1).w for _ in range(2))
        assert first == second
    """)
