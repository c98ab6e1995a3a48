"""`simulate`: wires a strategy, a ClientApp and a fleet together."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy

from fedext.core import checks
from fedext.core.draws import derive_seed
from fedext.core.errors import SettingError
from fedext.core.target import Target
from fedext.fleet.fleet import Fleet, had_former_outages, with_former_outages
from fedext.grids.fork_host import ForkHost
from fedext.grids.in_process import InProcessHost, NodeConfig
from fedext.grids.jobs import Host, OwnClient
from fedext.grids.local_ray import local_ray
from fedext.grids.rounds import RoundsGrid
from fedext.grids.seeding import seeded
from fedext.grids.threads import free_cores, limited_threads
from fedext.grids.virtual import VirtualGrid
from fedext.runtime.result import TimedResult
from fedext.runtime.settings import EvaluateFn, EventCallback, RunSettings
from fedext.store.folder import fleet_digests, refuse_taken
from fedext.strategies import EventStrategy
from fedext.wire import flower, records


def simulate(
    strategy: Strategy,
    client_app: ClientApp,
    initial_arrays: ArrayRecord,
    fleet: Fleet,
    seed: int = 0,
    workers: int = 0,
    run_config: Mapping[str, Any] | None = None,
    node_config: NodeConfig | None = None,
    *,
    threads: int = 1,
    num_rounds: int | None = None,
    timeout: float | None = None,
    train_config: ConfigRecord | None = None,
    evaluate_config: ConfigRecord | None = None,
    evaluate_fn: EvaluateFn | None = None,
    max_seconds: float | None = None,
    target: Target | None = None,
    evaluate_every: int = 1,
    evaluate_gap: float = 0.0,
    evaluate_last: bool = False,
    max_federated_evaluations: int | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_seconds: float | None = None,
    on_event: EventCallback | None = None,
    compression: str | None = None,
    log_train_metrics: bool = False,
) -> TimedResult:
    """Run a strategy and a ClientApp on a simulated fleet, and return the result.

    The clients really train. Only the time is modelled, and nothing sleeps. Give `num_rounds`, `max_seconds` or both.
    The keywords from `num_rounds` on are those of [a strategy's `start`](docs/reference/strategies.md), except that
    `num_rounds` and `timeout` set no limit by default.

    Parameters
    ----------
    strategy
        One of fedext's, or any `flwr.serverapp.strategy.Strategy`.
    client_app
        Any ClientApp. Node i has `partition-id` i and runs on device i of `fleet`.
    initial_arrays
        The first model, which is version 0.
    fleet
        The [simulated devices](docs/concepts.md#fleets), one for each node.
    seed
        Fixes the sampling of nodes, the devices' variations and each task's random numbers. See
        docs/reference/simulation.md#what-a-seed-promises.
    workers
        0 needs no Ray, and trains on [this machine's cores](docs/reference/simulation.md#every-core). A debugger works.
        n trains on n [Ray actors](docs/reference/simulation.md#ray).
    run_config
        What each client finds in `context.run_config`.
    node_config
        What each client finds in `context.node_config`. It may be a function of the node's number.
    threads
        Threads for the numerical work of each task. A library that is first loaded during the run keeps this limit
        afterwards.

    Returns
    -------
    TimedResult
        Flower's `Result`, with the simulated time of each version in `times`.

    Examples
    --------
    Three devices take 2, 3 and 100 seconds a step. FedBuff makes a version of every two updates. Those come at 2, 3, 4,
    6, 6 and 8 seconds, while FedAvg's first round waits for the slowest device.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
    >>> from flwr.clientapp import ClientApp
    >>> from flwr.serverapp.strategy import FedAvg
    >>> from fedext import Fleet, simulate
    >>> from fedext.strategies import FedBuff
    >>> app = ClientApp()
    >>> @app.train()
    ... def train(message, context):
    ...     (w,) = message.content["arrays"].to_numpy_ndarrays()
    ...     content = {"arrays": ArrayRecord([w + 1]), "metrics": MetricRecord({"num-examples": 10})}
    ...     return Message(RecordDict(content), reply_to=message)
    >>> model, fleet = ArrayRecord([np.zeros(3)]), Fleet.scripted([2, 3, 100])
    >>> config = ConfigRecord({"local-steps": 1})
    >>> simulate(FedBuff(buffer_size=2), app, model, fleet, num_rounds=3, train_config=config).times
    {0: 0.0, 1: 3.0, 2: 6.0, 3: 8.0}
    >>> simulate(FedAvg(fraction_evaluate=0), app, model, fleet, num_rounds=1, train_config=config).times
    {0: 0.0, 1: 100.0}
    """
    evaluate_fn = evaluate_fn and _shielded(evaluate_fn, seed)
    settings = RunSettings.among(locals())
    if not isinstance(strategy, Strategy):
        raise SettingError(
            f"strategy must be an object such as FedBuff() or flwr.serverapp.strategy.FedAvg(), not {strategy!r}."
        )
    if not isinstance(client_app, ClientApp):
        raise SettingError(f"client_app must be a flwr.clientapp.ClientApp, not {client_app!r}.")
    checks.whole("workers", workers, at_least=0)
    checks.whole("threads", threads)
    if resume and not isinstance(strategy, EventStrategy):
        raise SettingError(
            f"Flower's {type(strategy).__name__} keeps its state in its own loop, so it cannot resume. Leave out "
            "resume, or use a fedext strategy: FedOpt() is FedAvg."
        )
    if out is not None and not resume:
        refuse_taken(Path(out))

    if out and isinstance(fleet, Fleet) and had_former_outages(fleet, fleet_digests([Path(out)], seed)):
        fleet = with_former_outages(fleet)
    parts = getattr(strategy, "client_parts", ())
    with (
        limited_threads(threads),
        client_app.following(parts) if parts and isinstance(client_app, OwnClient) else nullcontext(),
        _host(client_app, run_config or {}, node_config or {}, workers, threads) as host,
        flower.server_identity(),
        records.quick_reading(),
        seeded(derive_seed(seed, "server")),
    ):
        if not isinstance(strategy, EventStrategy):
            return RoundsGrid(host, fleet, seed, strategy, settings).drive()
        return strategy.start(VirtualGrid(host, fleet, seed), **settings.keywords_for(strategy.start))


@contextmanager
def _host(
    app: ClientApp, run_config: Mapping[str, Any], node_config: NodeConfig, workers: int, threads: int
) -> Iterator[Host]:
    if workers == 0:
        kind = ForkHost if threads == 1 else InProcessHost  # OpenMP's threads do not survive a fork
        with closing(kind(app, run_config, node_config, free_cores() // threads)) as own:
            yield own
        return
    with local_ray(cpus=workers):
        from fedext.grids.ray_host import RayHost

        with closing(RayHost(app, run_config, node_config, workers, threads)) as host:
            host.wait_until_ready()
            yield host


def _shielded(evaluate_fn: EvaluateFn, seed: int) -> EvaluateFn:
    """Give evaluation random draws of its own, so that how often it runs changes nothing else."""

    def evaluate(version: int, arrays: ArrayRecord) -> MetricRecord | None:
        with seeded(derive_seed(seed, "evaluate", version)):
            return evaluate_fn(version, arrays)

    return evaluate
