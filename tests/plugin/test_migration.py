import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as old

from fedext import Fleet, VirtualGrid, migrate
from fedext.strategies import FedBuff, FedOpt
from fedext.wire.flower import server_identity
from tests.fake_grid import ThreadGrid
from tests.plugin.test_numpy_clients import numpy_app


class Client(NumPyClient):
    def get_parameters(self, config):
        return [np.array([100.0])]

    def fit(self, parameters, config):
        return [parameters[0] + config["step"]], 4, {"step": config["step"]}

    def evaluate(self, parameters, config):
        return float(parameters[0][0]), 2, {"tag": config["tag"]}


def run(legacy_strategy, strategy=None, **start_arguments):
    results = []
    components = ServerAppComponents(strategy=legacy_strategy, config=ServerConfig(num_rounds=3))
    app = migrate(lambda context: components, strategy or FedOpt(), on_result=results.append, **start_arguments)
    with server_identity():
        app(VirtualGrid(ThreadGrid(numpy_app(Client), [100, 201]), Fleet.equal(2)), Context(1, 0, {}, RecordDict(), {}))
    return results[0]


def test_a_legacy_servers_functions_are_all_kept():
    asked = []
    result = run(
        old.FedAvg(
            initial_parameters=ndarrays_to_parameters([np.zeros(1)]),
            on_fit_config_fn=lambda server_round: asked.append(server_round) or {"step": server_round},
            on_evaluate_config_fn=lambda server_round: {"tag": "x" * server_round},
            evaluate_fn=lambda server_round, arrays, config: (arrays[0][0], {"round": np.int64(server_round)}),
            fit_metrics_aggregation_fn=lambda replies: {"sum": sum(n * m["step"] for n, m in replies)},
            evaluate_metrics_aggregation_fn=lambda replies: {"letters": sum(n * len(m["tag"]) for n, m in replies)},
        )
    )
    assert asked == [1, 2, 3]
    assert result.evaluate_metrics_serverapp[3] == {"loss": 1 + 2 + 3, "round": 3}
    assert result.train_metrics_clientapp[3] == {"sum": 2 * 4 * 3}
    assert result.evaluate_metrics_clientapp[3] == {"loss": 6, "letters": 2 * 2 * 3}


def test_without_initial_parameters_a_client_gives_them_and_start_arguments_win():
    legacy_strategy = old.FedAvg(fraction_fit=0.5, fraction_evaluate=0, on_fit_config_fn=lambda _: {"step": 1})
    assert run(legacy_strategy, FedBuff(concurrency=1), num_rounds=5).arrays["0"].numpy() == 105


@pytest.mark.parametrize(
    "legacy_strategy",
    [old.FedMedian(), old.DifferentialPrivacyServerSideFixedClipping(old.FedAvg(), 1.0, 1.0, 2)],
    ids=type,
)
def test_logic_that_would_be_left_out_is_refused(legacy_strategy):
    with pytest.raises(ValueError, match=f"{type(legacy_strategy).__name__}.* would be left out"):
        run(legacy_strategy)
