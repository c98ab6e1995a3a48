"""Runs an app that was built on `server_fn` and `flwr.server.strategy` under one of our strategies."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.common import parameters_to_ndarrays
from flwr.server import ServerAppComponents
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import Grid, ServerApp

from fedext.core import keys
from fedext.core.errors import RunError, SettingError
from fedext.runtime.result import TimedResult
from fedext.runtime.settings import EvaluateFn, MetricsAggregator
from fedext.strategies import EventStrategy
from fedext.wire import flower, legacy, records

_LEGACY_HOOKS = (
    "initialize_parameters",
    "configure_fit",
    "aggregate_fit",
    "configure_evaluate",
    "aggregate_evaluate",
    "evaluate",
)
_FIRST_NODE_SECONDS = 600
_Configure = Callable[..., Iterable[Message]]
RoundOf = Callable[[int, Any], int]  # of a strategy's own round, and the Grid


def migrate(
    server_fn: Callable[[Context], ServerAppComponents],
    strategy: EventStrategy[Any],
    *,
    on_result: Callable[[TimedResult], None] | None = None,
    **start_arguments: Any,
) -> ServerApp:
    """Return a ServerApp that takes its settings from a legacy `server_fn`, and trains with one of fedext's strategies.

    Use it in the place of `ServerApp(server_fn=server_fn)`. From the FedAvg that `server_fn` returns, it keeps the
    fractions and minimums, `initial_parameters`, `evaluate_fn`, both config functions and both metric aggregation
    functions. From the `ServerConfig` it keeps the rounds and the timeout. Without `initial_parameters` it asks a
    client, as Flower does.

    Parameters
    ----------
    server_fn
        It must return a plain `flwr.server.strategy.FedAvg`. A strategy with logic of its own is refused when the app
        runs, and so is a server or a client manager of your own, since that logic would be lost.
    strategy
        One of fedext's. The fractions and minimums of `server_fn` take the place of its own, but a `concurrency` wins
        over `fraction_fit`.
    on_result
        Called with what the strategy's `start` returns.
    **start_arguments
        Further keywords for `start`, such as `num_rounds` or `out`. They win over those of `server_fn`.

    Examples
    --------
    FedBuff makes several [versions](docs/concepts.md#versions) for each of FedAvg's rounds, so it is given more:

    >>> from flwr.server import ServerAppComponents, ServerConfig
    >>> from flwr.server.strategy import FedAvg
    >>> from fedext import migrate
    >>> from fedext.strategies import FedBuff
    >>> def server_fn(context):
    ...     strategy = FedAvg(fraction_fit=0.5, on_fit_config_fn=lambda server_round: {"local_epochs": 2})
    ...     return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=10))
    >>> app = migrate(server_fn, FedBuff(), num_rounds=40)

    Notes
    -----
    `fit_metrics_aggregation_fn` sees only those metrics that are numbers.
    """
    if not isinstance(strategy, EventStrategy):
        raise SettingError(f"strategy must be one of fedext's, such as FedBuff(), not {strategy!r}.")
    app = ServerApp(server_fn=server_fn)

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        setup = ServerSetup.from_legacy(server_fn(context), grid)
        result = setup.equip(copy.copy(strategy)).start(grid, **setup.start | start_arguments)
        if on_result:
            on_result(result)

    return app


@dataclass(frozen=True)
class ServerSetup:
    """What an app's server brings to any strategy: FedAvg's arguments, `start`'s, and a config for each round.

    `left_out` names the app's strategy, if that has logic of its own.
    """

    shared: Mapping[str, Any]
    start: dict[str, Any]
    config_functions: Mapping[str, Callable[[int], Mapping[str, Any]]] = field(default_factory=dict)
    left_out: str | None = None

    @classmethod
    def from_legacy(cls, components: ServerAppComponents, grid: Grid) -> "ServerSetup":
        old = components.strategy or LegacyFedAvg()
        changed = [hook for hook in _LEGACY_HOOKS if getattr(type(old), hook) is not getattr(LegacyFedAvg, hook)]
        if changed or components.server or components.client_manager or not isinstance(old, LegacyFedAvg):
            own = f"{type(old).__name__}.{changed[0]}" if changed else "the app's own server or client manager"
            raise SettingError(
                f"{own} would be left out, and with it any privacy or robustness that it gives. Have server_fn return "
                "a plain FedAvg, and move that logic into a subclass of the new strategy."
            )
        shared = {
            "fraction_train": old.fraction_fit,
            "fraction_evaluate": old.fraction_evaluate,
            "min_train_nodes": old.min_fit_clients,
            "min_evaluate_nodes": old.min_evaluate_clients,
            "min_available_nodes": old.min_available_clients,
            "train_metrics_aggr_fn": _aggregator(old.fit_metrics_aggregation_fn, with_loss=False),
            "evaluate_metrics_aggr_fn": _aggregator(old.evaluate_metrics_aggregation_fn, with_loss=True),
        }
        given = old.initial_parameters
        start = {
            "initial_arrays": ArrayRecord(parameters_to_ndarrays(given)) if given else _ask_a_client(grid),
            "num_rounds": components.config.num_rounds if components.config else 1,
            "evaluate_fn": _evaluate_fn(old.evaluate_fn) if old.evaluate_fn else None,
        }
        if components.config and components.config.round_timeout:
            start["timeout"] = components.config.round_timeout
        functions = {"configure_train": old.on_fit_config_fn, "configure_evaluate": old.on_evaluate_config_fn}
        return cls(shared, start, {hook: function for hook, function in functions.items() if function})

    def equip(self, strategy: Any, round_of: RoundOf = lambda server_round, _: server_round) -> Any:
        """Give a strategy these settings. A `concurrency` of its own takes the place of `fraction_train`.

        `round_of` gives the round that the config functions are asked for.
        """
        for name, value in self.shared.items():
            if value is not None and not (name == "fraction_train" and getattr(strategy, "concurrency", None)):
                setattr(strategy, name, value)
        for hook, function in self.config_functions.items():
            setattr(strategy, hook, _with_config(getattr(strategy, hook), function, round_of))
        return strategy


def _with_config(own: _Configure, function: Callable[[int], Mapping[str, Any]], round_of: RoundOf) -> _Configure:
    once_per_round = lru_cache(maxsize=1)(function)

    def configure(server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid) -> Iterable[Message]:
        added = once_per_round(round_of(server_round, grid))
        return own(server_round, arrays, ConfigRecord({**config, **added}), grid)

    return configure


def _evaluate_fn(function: Callable[..., Any]) -> EvaluateFn:
    def evaluate(version: int, arrays: ArrayRecord) -> MetricRecord | None:
        if (scores := function(version, arrays.to_numpy_ndarrays(), {})) is None:
            return None
        return MetricRecord({**legacy.numbers_in(scores[1]), "loss": float(scores[0])})

    return evaluate


def _aggregator(function: Callable[..., Any] | None, with_loss: bool) -> MetricsAggregator | None:
    if function is None:
        return None

    def aggregate(contents: list[RecordDict], weighted_by_key: str) -> MetricRecord:
        replies = [records.config_of(content) | records.metrics_of(content) for content in contents]
        combined = legacy.numbers_in(function([(metrics.pop(keys.NUM_EXAMPLES), metrics) for metrics in replies]))
        loss = {"loss": records.mean_metrics(contents, weighted_by_key)["loss"]} if with_loss else {}
        return MetricRecord(combined | loss)

    return aggregate


def _ask_a_client(grid: Grid) -> ArrayRecord:
    """Get the first model as the legacy server does when it has none."""
    give_up = time.monotonic() + _FIRST_NODE_SECONDS
    while not (nodes := sorted(grid.get_node_ids())) and time.monotonic() < give_up:
        time.sleep(0.2)
    content = RecordDict({"getparametersins.config": ConfigRecord()})
    requests = [Message(content, node, "get_parameters") for node in nodes[:1]]
    for reply in grid.send_and_receive(requests, timeout=_FIRST_NODE_SECONDS):
        if reply.has_error():
            raise RunError(f"A client could not give the first model: {flower.reason_of(reply)}")
        (arrays,) = records.array_records(reply.content).values()
        if "0" in arrays:
            return ArrayRecord(arrays.to_numpy_ndarrays())
    raise RunError("No client gave the first model. Implement get_parameters, or set initial_parameters.")
