"""The folder that a run in real time gets without asking for one."""

import pytest
from flwr.app import ConfigRecord

from fedext.core.errors import SettingError
from fedext.runtime.app_folder import OUT_VARIABLE
from fedext.runtime.orders import HOLD_VARIABLE
from fedext.store.folder import read_events
from fedext.strategies import FedAsync, FedOpt, Privacy
from tests.fake_grid import ThreadGrid
from tests.helpers import client, record

pytestmark = pytest.mark.usefixtures("assemble_at_once")


@pytest.mark.parametrize("names_it_too", [False, True])
@pytest.mark.parametrize("is_private", [False, True])
def test_it_logs_the_clients_metrics_unless_the_run_is_private(is_private, names_it_too, tmp_path, monkeypatch):
    monkeypatch.setenv(OUT_VARIABLE, str(tmp_path))
    strategy = FedOpt(privacy=Privacy(epsilon=8, clip_norm=1.0, participations=1) if is_private else None)
    grid = ThreadGrid(client(lambda call: call.reply(call.w + 1, loss=0.5)), [100, 101])
    config, out = ConfigRecord({"local-steps": 1}), tmp_path if names_it_too else None
    strategy.start(grid, record({"w": [0.0]}), 1, train_config=config, out=out)
    logged = [event.get("metrics") for event in read_events(tmp_path) if event["kind"] == "arrival"]
    assert logged == [None if is_private else {"loss": 0.5}] * 2  # one round of two nodes


@pytest.mark.parametrize("is_deployed", [False, True])
@pytest.mark.parametrize("words", ["strategy was 'FedOpt'", "no checkpoint.zip"])
def test_a_refused_resume_names_the_variable_that_asked_for_it(is_deployed, words, tmp_path, monkeypatch):
    monkeypatch.setenv(OUT_VARIABLE, str(tmp_path))
    if is_deployed:
        monkeypatch.setenv(HOLD_VARIABLE, str(tmp_path / "hold"))
    FedOpt().start(ThreadGrid(client(), [100]), record({"w": [0.0]}), 1)
    if "checkpoint" in words:
        (tmp_path / "checkpoint.zip").unlink()
    with pytest.raises(SettingError, match=words) as refusal:
        FedAsync().start(ThreadGrid(client(), [100]), record({"w": [0.0]}), 1)
    assert ("FEDEXT_OUT" in str(refusal.value)) is not is_deployed
