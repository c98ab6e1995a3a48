"""The base class that turns a state machine into a Flower `Strategy`."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedext.core import checks, keys
from fedext.core.errors import RunError, SettingError
from fedext.core.machine import State
from fedext.core.target import Target
from fedext.runtime.app_folder import with_folder
from fedext.runtime.clock import ClockedGrid, is_real
from fedext.runtime.exchange import refuse_saved_file
from fedext.runtime.loop import Loop
from fedext.runtime.realtime.wall_clock import WallClock
from fedext.runtime.result import TimedResult
from fedext.runtime.settings import EvaluateFn, EventCallback, RunSettings, Steered
from fedext.wire import flower, records
from fedext.wire.flower import log


@dataclass(eq=False, kw_only=True)
class EventStrategy(Steered[State]):
    """The base class of every fedext strategy: a Flower `Strategy` that reacts to each reply as it arrives.

    Every strategy takes the arguments below, as keywords. Those up to `evaluate_metrics_aggr_fn` have the names that
    they have in Flower's FedAvg. Each of fedext's algorithms also takes `concurrency`, the number of nodes that train
    at once. By default all the online nodes do.

    Parameters
    ----------
    fraction_train
        Another way to give `concurrency`: this share of the online nodes trains at once.
    min_train_nodes
        With `fraction_train`, at least this many train at once. A synchronous round opens once this many are idle,
        counting those that rest for want of examples.
    fraction_evaluate
        The share of the online nodes that [evaluate the model](docs/reference/strategies.md#evaluation). The default is
        0, except under `flwr run` without an `evaluate_fn`.
    min_evaluate_nodes
        If any nodes evaluate, at least this many do.
    min_available_nodes
        The run starts once this many nodes are online. It then goes on with however many remain.
    weighted_by_key
        The name of the example count in a reply's metrics, "num-examples" by default.
    arrayrecord_key
        The name of the model's record in a request.
    configrecord_key
        The name of the config's record in a request.
    train_metrics_aggr_fn
        Combines the metrics of a version's updates, and gets the replies without their arrays. The default is a mean
        weighted by examples.
    evaluate_metrics_aggr_fn
        The same for the nodes' evaluations.
    federated_evaluate_every
        The number of versions between evaluations on the nodes. By default there is one for every `concurrency`
        updates, or for every fifth as many updates as nodes evaluate, if that is more.
    statistics
        Names or positions of [running statistics](docs/reference/strategies.md#arrays-that-are-not-weights) that fedext
        does not recognise by itself.
    max_update_norm
        An update whose change to the weights has a larger L2 norm is shortened to this, and its running statistics move
        back by the same factor. Those may also move by at most max(1, `max_update_norm`) * max(1, their own norm). This
        limits the harm that one wild device can do, and is no privacy guarantee.
    selector
        Which idle nodes get work: a [`Selector`](docs/reference/strategy-parts.md#selectors), or a function
        `(nodes, count, run)` that returns up to `count` of `nodes`. The default draws uniformly.
    aggregator
        [How several updates become one step](docs/reference/strategy-parts.md#buffers-and-aggregators), for a strategy
        that steps along their mean. The default is that mean.
    privacy
        A `Privacy`, for FedBuff, FADAS or FedOpt: the server clips each update, and
        [adds noise to their sum](docs/how-to/protect.md).

    Examples
    --------
    Half of ten equal nodes train at once, so three rounds take 15 updates.

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import FedOpt
    >>> strategy, fleet = FedOpt(fraction_train=0.5), Fleet.scripted([1] * 10)
    >>> simulate_timing(strategy, 1000, fleet, train_config={"local-steps": 1}, num_rounds=3).updates
    15
    """

    client_parts: ClassVar[Sequence[type]] = ()
    """The `fedext.clients.Part` classes that follow this strategy's own instructions in the PyTorch loop.

    A `TorchClient` gets them by itself under `simulate` and the command line. A deployed device imports them, so their
    module must be installed there or lie in its bundle. In an app of your own, pass them as `parts=...` to
    `TorchClient` or to `fedext.clients.train`. Any other client must follow the instructions by hand.
    """
    _loop: Loop | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.optional_whole("concurrency", self.concurrency)
        if self.concurrency is not None and self.fraction_train != 1:
            raise SettingError("concurrency and fraction_train both say how many nodes train: give one.")

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = 3,
        timeout: float | None = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        *,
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
        log_train_metrics: bool = False,
        compression: str | None = None,
    ) -> TimedResult:
        """Train until the first limit is reached, and return a `TimedResult`.

        A ServerApp calls this as it would Flower's `Strategy.start`, and `fedext.simulate` passes its keywords on to
        it. Seconds are simulated on a [virtual clock](docs/concepts.md#the-virtual-clock), and otherwise real.

        Parameters
        ----------
        grid
            The Grid that the ServerApp was given.
        initial_arrays
            The first model. It must consist of weights, so boosted trees are refused.
        num_rounds
            How many [versions](docs/concepts.md#versions) of the model to make. None sets no limit. An asynchronous
            strategy needs many more than the default of 3, and the run warns if it ends before most nodes have
            contributed.
        timeout
            Seconds after which one task counts as failed. In real time it also bounds each wait for nodes.
        train_config
            The config that is sent with each task.
        evaluate_config
            The config that is sent with each evaluation on a node.
        evaluate_fn
            Scores a model on the server: it is given the version and its arrays, and returns a MetricRecord or None.
        max_seconds
            Stop at this time. Events at that very instant are still handled. For this limit alone, pass
            `num_rounds=None`.
        target
            A `Target`. The run stops once the metrics of `evaluate_fn` meet it.
        evaluate_every
            `evaluate_fn` sees version 0 and every n-th after it. With 0 it sees only the final model.
        evaluate_gap
            Skip a version that comes within this many seconds of the last one evaluated.
        evaluate_last
            Also evaluate the final model, wherever it falls.
        max_federated_evaluations
            Evaluate on the nodes at most this often, spread over the run, and once more at its end.
        out
            A [folder](docs/reference/run-folder.md) for the settings, the event log, the model and a checkpoint.
            Without it, a run in real time
            [may get one by itself](docs/reference/strategies.md#the-folder-that-an-app-gets).
        resume
            Continue the run in `out` from its [checkpoint](docs/reference/checkpoints.md), or start one if the folder
            has none. Later limits extend a finished run.
        checkpoint_seconds
            The real seconds between checkpoints. By default the gap follows from how long one takes to write.
        on_event
            Called with each [event of the log](docs/reference/run-folder.md#events) as it happens.
        log_train_metrics
            Put the numbers of each training reply into its `arrival` event.
        compression
            "float16", "int8" or "topk:0.01". Nodes upload their changes [in that form](docs/reference/compression.md),
            and real ones need `fedext.clients.compression_mod`.

        Examples
        --------
        Each task adds 1 to the model's one weight. A round waits 2 s for the slower node, so 7 s allow three.

        >>> import numpy as np
        >>> from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
        >>> from flwr.clientapp import ClientApp
        >>> from fedext import Fleet, simulate
        >>> from fedext.strategies import FedOpt
        >>> app = ClientApp()
        >>> @app.train()
        ... def train(message, context):
        ...     arrays = ArrayRecord([w + 1 for w in message.content["arrays"].to_numpy_ndarrays()])
        ...     metrics = MetricRecord({"num-examples": 1, "local-steps": 1})
        ...     return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
        >>> result = simulate(FedOpt(), app, ArrayRecord([np.zeros(1)]), Fleet.scripted([1, 2]), max_seconds=7)
        >>> result.stop_reason, result.times, result.arrays.to_numpy_ndarrays()
        ('max_seconds', {0: 0.0, 1: 2.0, 2: 4.0, 3: 6.0}, [array([3.])])
        """
        settings = RunSettings.among(locals())
        if self._loop is not None:
            raise RunError("This strategy is running already. Make one strategy object for each run.")
        refuse_saved_file(records.decode(initial_arrays))
        clock = grid if isinstance(grid, ClockedGrid) else WallClock(grid, timeout)
        if is_real(clock):
            settings = with_folder(settings, grid, is_private=self.promised_privacy is not None)
        self._loop = Loop(self, grid, clock, settings)
        try:
            with flower.server_identity():
                return self._loop.drive()
        finally:
            self._loop = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the messages to send now, often none. It is called after every event, and not once a round.

        Each call gets a copy of the config as it was when the current version was made, and the last call's copy is
        kept for the next version. So `config["lr"] *= 0.5` in an override halves the rate once for each version,
        however many tasks are sent.

        An override may change a message's arrays, and the update is then measured against what was really sent. If it
        leaves a message out, that task counts as failed, and the node sits out until the next version.
        """
        return self._running_loop.plan(server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Handle one reply, or a timer if there is none. Arrays come back only when a version is made.

        An override may call `super()` once. Replies are checked after the override has had them, and one that it does
        not pass on counts as a failed task.
        """
        is_overridden = getattr(self.aggregate_train, "__func__", None) is not EventStrategy.aggregate_train
        return self._running_loop.react(list(replies), spend=not is_overridden)  # an override may read them afterwards

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if (fraction := self._loop.evaluation.fraction if self._loop else self.fraction_evaluate) == 0:
            return []
        loop = self._running_loop
        count = max(1, int(len(loop.run.online) * fraction), self.min_evaluate_nodes)
        config[keys.SERVER_ROUND] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        nodes = loop.run.online.sample(count, loop.evaluation.rng)
        return [Message(content, node, MessageType.EVALUATE, group_id=str(server_round)) for node in nodes]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        contents = self._running_loop.evaluation.usable(replies, self.weighted_by_key)
        aggregate = self.evaluate_metrics_aggr_fn or records.mean_metrics
        return aggregate(contents, self.weighted_by_key) if contents else None

    def summary(self) -> None:
        shared = {f.name for f in dataclasses.fields(EventStrategy)}
        own = [f"{f.name}={getattr(self, f.name)!r}" for f in dataclasses.fields(self) if f.name not in shared]
        log.info("%s(%s)", type(self).__name__, ", ".join(own))
        if self._loop is not None:
            run = self._loop.run
            log.info("\t├── Nodes: %d online, %d at a time", len(run.online), run.concurrency)
            log.info("\t├── Arrays: %d", len(run.model))
            log.info("\t├── Averaged as statistics: %s", _some(run.layout.statistics))
            log.info("\t└── Taken from the latest reply: %s", _some(run.layout.carried))

    @property
    def _running_loop(self) -> Loop:
        if self._loop is not None:
            return self._loop
        if type(self).start is not EventStrategy.start:
            raise RunError(
                f"{type(self).start.__qualname__} works in rounds of its own, which cannot drive a strategy that "
                "reacts to each reply. Have it call super().start(), and move its logging and saving into evaluate_fn."
            )
        raise RunError(
            f"{type(self).__name__} must be run by its own start(). A loop or a wrapper that works in synchronous "
            "rounds, as Flower's differential privacy wrappers do, cannot drive it: use FedAvg there."
        )


def _some(names: frozenset[str], shown: int = 4) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + more if names else "none"
