"""Tasks and whole runs on copies of the process. Whatever happens to those, the result is that of one core."""

import logging
import os
import random
import signal
import subprocess
import sys
import time
from itertools import count

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn

from fedext import Fleet
from fedext.cli import main
from fedext.clients import TorchClient
from fedext.core.errors import SettingError
from fedext.experiment.study import spread
from fedext.grids import fork_host, forks
from fedext.grids.footprint import Footprint
from fedext.strategies import FedBuff, FedOpt
from fedext.wire.flower import log
from tests.clients.test_stacked import CONFIG, datasets
from tests.helpers import assert_same_study, client, play
from tests.processes import descendants, living, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")


@pytest.fixture
def on_cores(monkeypatch):
    """Fork at once, on so many cores."""
    if torch.cuda.is_initialized():
        pytest.skip("An earlier test has used the GPU, and so this process does not fork.")
    monkeypatch.setattr(fork_host, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(fork_host, "_SHORTEST_WORTH_SENDING", 0)
    monkeypatch.setattr(spread, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(forks, "_kilobytes", lambda path, *_: 2**40 if "meminfo" in path else 1)
    monkeypatch.setattr(sys, "gettrace", lambda: None)
    return lambda cores: monkeypatch.setenv("FEDEXT_CORES", str(cores))


def on_one_and_three(on_cores, make, app, **options):
    played, before = [], descendants(os.getpid())
    for cores in (1, 3):
        on_cores(cores)
        played.append(play(make(), Fleet.phones(8), app(), **{"num_rounds": 6} | options))
    assert (played[1].events, played[1].result) == (played[0].events, played[0].result)
    assert descendants(os.getpid()).keys() <= before.keys()
    return played[0]


def drawing(folder, elsewhere=lambda: None):
    """The folder gets a file for each fork that trains."""
    server = os.getpid()

    def train(call):
        if os.getpid() != server:
            (folder / str(os.getpid())).touch()
            elsewhere()
        return call.w + random.random() + np.random.random() + float(torch.rand(())) + call.task

    return lambda: client(train)


@pytest.mark.parametrize("make", [lambda: FedBuff(3), FedOpt, lambda: FedAvg(fraction_evaluate=0)])
def test_a_stock_app_uses_every_core_and_gives_the_same_bits(make, on_cores, tmp_path):
    on_one_and_three(on_cores, make, drawing(tmp_path))
    assert len(list(tmp_path.iterdir())) == 3


def test_a_resume_gives_the_unbroken_run(on_cores, tmp_path):
    def run(**options):
        return play(FedBuff(3), Fleet.phones(8), drawing(tmp_path)(), **options).result.arrays

    on_cores(3)
    run(num_rounds=4, out=tmp_path / "run")
    assert run(num_rounds=9, out=tmp_path / "run", resume=True) == run(num_rounds=9)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.drop = nn.LSTM(8, 3, batch_first=True), nn.Dropout()

    def forward(self, x):
        return self.cells(self.drop(x[:, 0]))[0][:, -1]


def test_a_torch_client_that_cannot_be_stacked_does_too(on_cores, monkeypatch):
    calls, call = [], forks.Forks.call
    monkeypatch.setattr(forks.Forks, "call", lambda *arguments: (calls.append(1), call(*arguments)))
    monkeypatch.setattr(fork_host.ForkHost, "_set_back", lambda _, reason: pytest.fail(reason))
    app = TorchClient(Recurrent, [*datasets(), *datasets()[:2]], device="cpu")
    on_one_and_three(on_cores, FedOpt, lambda: app, model=app.initial_arrays(), config=CONFIG)
    assert calls


@pytest.mark.parametrize(
    "mishap", [lambda: os._exit(1), lambda: 1 / 0, lambda: time.sleep(600)], ids=["dies", "raises", "stalls"]
)
def test_what_a_fork_cannot_do_is_done_here(mishap, on_cores, tmp_path, monkeypatch):
    monkeypatch.setattr(forks, "_STALLED_SECONDS", 0.1)
    played = on_one_and_three(on_cores, FedOpt, drawing(tmp_path, mishap), num_rounds=1)
    assert (played.of("failure"), bool(list(tmp_path.iterdir()))) == ([], True)


@pytest.mark.parametrize("first_noted", [0, 3], ids=["from the start", "only later"])
def test_an_app_that_writes_to_its_closure_loses_nothing(first_noted, on_cores):
    def train(call):
        if call.task >= first_noted:
            seen.append(call.node)
        return call.w + len(seen)

    on_cores(3)
    seen = []
    played = play(FedOpt(), [1] * 8, client(train), num_rounds=5)
    assert seen == [*range(8)] * (5 - first_noted)
    assert played.w == sum(8 * done + 4.5 for done in range(5 - first_noted))


def test_an_app_sees_what_the_server_changes(on_cores):
    on_cores(3)
    rate, app = {"now": 0}, client(lambda call: call.w + rate["now"])
    played = play(FedOpt(), [1] * 8, app, num_rounds=4, evaluate_fn=lambda version, _: rate.update(now=10**version))
    assert played.w == 1111


def test_what_a_fork_prints_or_logs_is_heard(on_cores, capsys, caplog):
    def train(call):
        print("trained")
        log.warning("careful")
        return call.w

    on_cores(3)
    play(FedOpt(), [1] * 8, client(train), num_rounds=3)
    assert (capsys.readouterr().out.count("trained"), caplog.messages.count("careful")) == (24, 24)


def test_a_file_that_is_open_for_reading_has_a_position_in_each_fork(on_cores, tmp_path):
    def train(call):
        os.lseek(file, call.node, os.SEEK_SET)
        time.sleep(0.01)
        return call.w + os.read(file, 1)[0]

    on_cores(3)
    (tmp_path / "data").write_bytes(bytes(range(8)))
    file = os.open(tmp_path / "data", os.O_RDONLY)
    try:
        assert play(FedOpt(), [1] * 8, client(train), num_rounds=4).w == 4 * 3.5
    finally:
        os.close(file)


TOTAL = 0


def add_to_total():
    global TOTAL
    TOTAL += 1


class Holder:
    made = 0

    def __call__(self):
        Holder.made += 1


def bound(make, change):
    held = make()
    return lambda: change(held)


@pytest.mark.parametrize(
    "app",
    [
        add_to_total,
        Holder(),
        bound(lambda: {"a": [0.5]}, lambda held: held["a"].__setitem__(0, 1.5)),
        bound(lambda: list(range(5000)), lambda held: held.append(0)),
        bound(lambda: np.zeros(3), lambda held: held.fill(1)),
        bound(lambda: nn.Linear(1, 1), lambda held: nn.init.zeros_(held.bias)),
        bound(np.random.default_rng, lambda held: held.random()),
        bound(random.Random, lambda held: held.random()),
        bound(torch.Generator, lambda held: torch.rand(1, generator=held)),
        bound(count, next),
    ],
)
def test_a_change_shows_in_the_footprint(app):
    footprint = Footprint(app)
    app()
    assert not footprint.is_that_of(app)


def test_reading_leaves_no_footprint():
    app = bound(lambda: (datasets(), logging.getLogger("own")), lambda held: held[1].debug(held[0][1][2]))
    footprint = Footprint(app)
    app()
    assert footprint.is_that_of(app)


SLEEPER = """
import os, time
from fedext.grids.forks import Forks
Forks(lambda: (os.write(1, b"%d\\n" % os.getpid()), time.sleep(600)), 1).call(None)
time.sleep(600)
"""


def test_a_fork_ends_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", SLEEPER], stdout=subprocess.PIPE) as parent:
        fork = int(parent.stdout.readline())
        parent.send_signal(signal.SIGKILL)
    assert wait_until(lambda: fork not in living())


def test_a_wrong_number_of_cores_is_refused(on_cores):
    on_cores("all")
    with pytest.raises(SettingError, match="FEDEXT_CORES must be a whole number"):
        play(FedOpt(), [1], num_rounds=1)


STUDY = (
    'strategy = ["fedavg", "fedbuff"]\nlr = [0.1, 0.5]\nseed = [0, 1]\nclients = 4\nmax-seconds = 60\nevaluations = 4'
)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("dies", [False, True])
def test_a_tuned_study_on_forks_writes_the_files_of_one_core(dies, on_cores, tmp_path, monkeypatch):
    def marked(trials, plan, files):
        (tmp_path / f"{'run' if plan.folder else 'tuned'}-elsewhere").touch()
        return os._exit(1) if dies and plan.folder else run_elsewhere(trials, plan, files)

    run_elsewhere = spread.run_elsewhere
    monkeypatch.setattr(spread, "run_elsewhere", marked)
    (tmp_path / "study.toml").write_text(STUDY)
    for cores in ("1", "2"):
        on_cores(cores)
        assert main(["compare", str(tmp_path / "study.toml"), "--out", str(tmp_path / cores)]) == 0
    assert len(list(tmp_path.glob("*-elsewhere"))) == 2
    assert_same_study(tmp_path / "1", tmp_path / "2", files=10)
