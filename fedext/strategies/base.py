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
    """A Flower strategy that reacts to each event instead of waiting for rounds.

    An algorithm is a dataclass that derives from this one and writes `initial_state`, `on_update` and whichever
    other methods of `Machine` it needs. Every strategy takes the arguments below, which are those of Flower's
    FedAvg but for the last six.

    Parameters
    ----------
    fraction_train, min_train_nodes
        Without `concurrency`, this share of the online nodes trains at once, and at least this many.
    fraction_evaluate, min_evaluate_nodes
        The same for federated evaluation, which is off by default, but under `flwr run` without an `evaluate_fn`.
    min_available_nodes
        The run starts once this many nodes are online. It then goes on with however many remain.
    weighted_by_key, arrayrecord_key, configrecord_key
        The names of the example count in a reply, and of the two records in a request.
    train_metrics_aggr_fn, evaluate_metrics_aggr_fn
        Combine the metrics of several replies. The default is a mean weighted by examples.
    federated_evaluate_every
        Versions between federated evaluations. The default is once per `concurrency` updates. The final
        model is always evaluated.
    statistics
        Names or positions of running statistics that are not recognised by themselves. They are averaged,
        never stepped.
    max_update_norm
        Shorten any update whose change to the weights has a larger L2 norm, so that one wild device does little harm.
    selector
        Which idle nodes get work: a `Selector`, or a function (nodes, count, run) that returns up to `count` of
        `nodes`. The default draws uniformly.
    aggregator
        How a buffer's updates become one step, for a strategy that steps along their mean. The default is that mean.
    privacy
        A `Privacy`, for FedBuff, FADAS or FedOpt: the server clips each update, and adds noise to their sum.

    Attributes
    ----------
    client_parts
        The `fedext.clients.Part` classes that follow instructions of the strategy's own. A `TorchClient` is given
        them by `simulate`, and on the devices of a deployed experiment.
    """

    client_parts: ClassVar[Sequence[type]] = ()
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
        """Train until the first limit is reached. Seconds are simulated on a `VirtualGrid`, and otherwise real.

        Parameters
        ----------
        grid, initial_arrays, train_config, evaluate_config, evaluate_fn
            As in Flower's `Strategy.start`. In real time, `evaluate_fn` runs in a thread of its own.
        num_rounds
            How many versions of the model to make. None sets no limit.
        timeout
            Seconds after which one task counts as failed. In real time it also bounds each wait for nodes.
        max_seconds
            Stop at this time. Events at that very instant are still handled.
        target
            Stop once the metrics of `evaluate_fn` meet it.
        evaluate_every
            `evaluate_fn` sees version 0 and every n-th after it. With 0 it sees only the final model.
        evaluate_gap
            Skip a version that comes within this many seconds of the last one evaluated.
        evaluate_last
            Also evaluate the final model, wherever it falls.
        max_federated_evaluations
            Evaluate on the nodes at most this often, spread over the run, and once more at its end.
        out
            A folder for the settings, the event log, the model and a checkpoint. Without it, a run in real time
            takes the folder in FEDEXT_OUT, or under `flwr run` a new one in Flower's home.
        resume
            Continue the run in `out`, or start one if it has none. Later limits extend a finished run.
        checkpoint_seconds
            The host's seconds between checkpoints. By default they come as often as takes about 3% of the time, but
            in a simulation at most every 10 s.
        on_event
            Called with each event of the log as it happens.
        log_train_metrics
            Put the numbers of each training reply into its `arrival` event.
        compression
            "float16", "int8" or "topk:0.01". Nodes upload their changes in that form, and real ones need
            `fedext.clients.compression_mod`.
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
        """Return the messages to send now, often none. It is called after every event."""
        return self._running_loop.plan(server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Handle one reply, or a timer if there is none. Arrays come back only when a version is made."""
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
