import math
import sys

import pytest
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg

from fedext.core.errors import SettingError
from fedext.report.live import TensorBoard
from fedext.strategies import AdaptiveFedProx, FedBuff
from tests.helpers import client, play


@pytest.fixture
def read_back(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def read():
        events = accumulator.EventAccumulator(str(tmp_path), {accumulator.TENSORS: 0}).Reload()
        return {tag: events.Tensors(tag) for tag in events.Tags()["tensors"]}

    return read


def points(events):
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def test_scalars_stand_at_their_simulated_milliseconds(tmp_path, read_back):
    def evaluate(version, _):
        return MetricRecord({"accuracy": version / 4, "by-class": [0.5, 1.0], "loss": math.nan})

    with TensorBoard(tmp_path) as board:
        play(FedBuff(1), [1, 2.5], num_rounds=3, evaluate_fn=evaluate, watch=board)
    found = read_back()
    assert found.keys() == {"server/accuracy", "run/version", "run/updates", "run/staleness"}
    assert points(found["server/accuracy"]) == [(0, 0), (1000, 0.25), (2000, 0.5), (2500, 0.75)]
    assert points(found["run/staleness"]) == [(1000, 0), (2000, 0), (2500, 2)]
    first, *_, last = found["server/accuracy"]
    assert last.wall_time - first.wall_time == pytest.approx(2.5)


def test_the_clients_metrics_and_an_algorithms_state_are_there_before_the_writer_closes(tmp_path, read_back):
    app = client(lambda call: call.reply(proximal_mu=0.5), evaluate=lambda call: {"accuracy": call.node / 2})
    with TensorBoard(tmp_path) as board:
        play(AdaptiveFedProx(mu=0.5, mu_step=0, fraction_evaluate=1), [1, 2], app, num_rounds=1, watch=board)
        found = read_back()
    assert (points(found["clients/accuracy"]), points(found["state/mu"])) == ([(2000, 0.25)], [(2000, 0.5)])


def test_flowers_own_strategies_are_logged_too(tmp_path, read_back):
    with TensorBoard(tmp_path) as board:
        play(FedAvg(fraction_evaluate=0), [1, 2], num_rounds=2, watch=board)
    assert points(read_back()["run/updates"]) == [(2000, 2), (4000, 2)]


@pytest.mark.usefixtures("read_back")
def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(SettingError, match="Choose another folder"):
        TensorBoard(tmp_path / "taken")


def test_without_tensorboard_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    with pytest.raises(SettingError, match="pip install tensorboard"):
        TensorBoard(tmp_path / "logs")
    assert not (tmp_path / "logs").exists()
