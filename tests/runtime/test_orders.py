"""What an operator may tell a run in real time: to stop, and to resume under other rates."""

import pytest
from flwr.app import ConfigRecord

from fedext.core.errors import SettingError
from fedext.runtime.orders import RATES_VARIABLE, STOP_VARIABLE
from fedext.store.folder import read_events
from fedext.strategies import Adam, FedAsync, FedBuff, FedOpt, Momentum
from tests.fake_grid import ThreadGrid
from tests.helpers import assert_lawful, client, play, record

pytestmark = pytest.mark.usefixtures("assemble_at_once")
ADDS_ITS_RATE = client(lambda call: call.w + call.config["lr"])


def start(strategy, out, rounds, config=None, nodes=(100,), **options):
    config, grid = ConfigRecord(config or {"lr": 1.0}), ThreadGrid(ADDS_ITS_RATE, nodes)
    result = strategy.start(grid, record({"w": [0.0]}), rounds, train_config=config, out=out, resume=True, **options)
    return result.arrays["w"].numpy().item()


@pytest.fixture
def stop_file(tmp_path, monkeypatch):
    monkeypatch.setenv(STOP_VARIABLE, str(tmp_path / "stop"))
    return tmp_path / "stop"


def test_a_stop_saves_all_that_was_done_however_seldom_checkpoints_are_due(tmp_path, stop_file):
    def stop_at_3(event):
        if (event["kind"], event.get("version")) == ("aggregate", 3):
            stop_file.touch()

    with pytest.raises(KeyboardInterrupt):
        start(FedAsync(1), tmp_path, 5, checkpoint_seconds=1e6, on_event=stop_at_3)
    *_, end = read_events(tmp_path)
    assert (end["kind"], end["reason"], end["version"]) == ("end", "interrupted", 3)
    stop_file.unlink()
    assert start(FedAsync(1), tmp_path, 5) == 5
    assert_lawful(events := list(read_events(tmp_path)))
    assert [event["version"] for event in events if event["kind"] == "resume"] == [3]


def test_a_run_that_waits_for_its_first_node_stops_too(tmp_path, stop_file):
    stop_file.touch()
    with pytest.raises(KeyboardInterrupt):
        start(FedAsync(1), tmp_path, 2, nodes=[])
    assert [event["kind"] for event in read_events(tmp_path)] == ["start", "end"]
    stop_file.unlink()
    assert start(FedAsync(1), tmp_path, 2) == 2


# Two versions at the first rates, and two at the second. One node's update is never stale.
RATES = {
    "train_config.lr": (FedOpt, FedOpt, 0.25, [1.0, 0.25], 2.5),
    "strategy_arguments.server_lr": (FedBuff, lambda: FedBuff(server_lr=0.25), 1.0, [0.5, 0.25], 2.5),
    "strategy_arguments.alpha": (lambda: FedAsync(0.5), lambda: FedAsync(0.25), 1.0, [0.5, 0.25], 1.5),
    "strategy_arguments.server_optimizer.lr": (
        *(lambda lr=lr: FedOpt(server_optimizer=Momentum(lr, beta=0)) for lr in (2.0, 3.0)),
        *(1.0, [2.0, 3.0], 10),
    ),
    "strategy_arguments.server_optimizer": (
        *(FedOpt, lambda: FedOpt(server_optimizer=Momentum(3.0, beta=0)), 1.0),
        *([None, {"type": "Momentum", "lr": 3.0, "beta": 0}], 8),
    ),
}


@pytest.mark.parametrize("name", RATES)
def test_a_rate_changes_only_on_purpose_and_is_then_followed_and_logged(name, tmp_path, monkeypatch):
    first, second, lr, change, w = RATES[name]
    start(first(), tmp_path, 2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SettingError, match=f"{name} was .* --change-rates"):
        start(second(), tmp_path, 4, {"lr": lr})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    monkeypatch.setenv(RATES_VARIABLE, "1")
    assert start(second(), tmp_path, 4, {"lr": lr}) == w
    monkeypatch.delenv(RATES_VARIABLE)
    start(second(), tmp_path, 5, {"lr": lr})  # the new rates are now the run's own
    logged = [(event["version"], event["changes"]) for event in read_events(tmp_path) if event["kind"] == "rates"]
    assert logged == [(2, {name: change})]


@pytest.mark.parametrize(
    ("strategy", "config", "named"),
    [
        (FedBuff(2), {"lr": 0.5}, "buffer_size was 1"),
        (FedBuff(1), {"lr": 0.5, "batch-size": 8}, "batch-size was None"),
        (FedBuff(1, server_optimizer=Adam()), {"lr": 1.0}, "server_optimizer was None"),
    ],
)
def test_leave_to_change_rates_covers_no_other_setting(strategy, config, named, tmp_path, monkeypatch):
    monkeypatch.setenv(RATES_VARIABLE, "1")
    start(FedBuff(1), tmp_path, 1)
    with pytest.raises(SettingError, match=f"{named}.* Set it back"):
        start(strategy, tmp_path, 2, config)


def test_a_simulation_takes_no_orders(tmp_path, stop_file, monkeypatch):
    stop_file.touch()
    monkeypatch.setenv(RATES_VARIABLE, "1")
    assert play(FedAsync(1), [1], num_rounds=2, out=tmp_path).w == 2
    with pytest.raises(SettingError, match="Set it back"):
        play(FedAsync(0.5), [1], num_rounds=3, out=tmp_path, resume=True)
