"""Before any run, fedext rehearses two tasks and two evaluations, and keeps nothing of them.

That shows which metrics the app reports, and about how long the comparison will take on this machine, which it prints.
There is no such estimate with tuning, or with a strategy whose schedule hangs on what is learned, such as FedADM.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from threading import Timer
from time import perf_counter
from typing import Any

from flwr.app import Array, ConfigRecord, Message, MessageType, RecordDict

from fedext.core import keys
from fedext.experiment.setup.flower_app import FlowerApp
from fedext.grids.in_process import InProcessHost
from fedext.grids.seeding import seeded
from fedext.grids.threads import limited_threads
from fedext.migration import ServerSetup
from fedext.runtime.exchange import refuse_saved_file
from fedext.runtime.work import WorkMeter
from fedext.wire import flower, records

_MOST_NODES, _TIMES = 4, 2  # the first time may load the data or compile the model, so it is the second that counts
_SILENT_SECONDS, _ONCE_IS_ENOUGH_SECONDS = 60, 120


@dataclass
class Part:
    """Training, or one of the two evaluations: the names of its metrics, and the host's seconds for each time."""

    metrics: set[str] = field(default_factory=set)
    times: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return min(self.times, default=0.0)

    @property
    def is_known(self) -> bool:
        return len(self.times) >= _TIMES or self.seconds > _ONCE_IS_ENOUGH_SECONDS

    def gives(self, metric: str | None) -> bool:
        return metric in self.metrics if metric else bool(self.metrics)


class Rehearsal:
    """Nothing of it is kept, not the nodes' state either. A node that fails is left for the runs to tell of."""

    def __init__(self, app: FlowerApp, setup: ServerSetup, nodes: int, averages: bool) -> None:
        self._app, self._setup, self._nodes, self._averages = app, setup, nodes, averages
        self.training, self.on_server, self.on_nodes = Part(), Part(), Part()
        self.steps, self.clients_can_evaluate = 1.0, True
        self._model = setup.start["initial_arrays"]
        for request, reply in self._replies(self.training, MessageType.TRAIN):
            if reply.has_content():
                self._learn_from(request.content, reply.content)
        while (evaluate_fn := setup.start["evaluate_fn"]) and not self.on_server.is_known:
            with limited_threads(1), seeded(0), _timed(self.on_server.times.append):
                scores = evaluate_fn(0, records.detach_record(self._model))
            self.on_server.metrics.update(scores if isinstance(scores, Mapping) else ())

    def evaluate_on_nodes(self) -> None:
        for _, reply in self._replies(self.on_nodes, MessageType.EVALUATE):
            self.clients_can_evaluate &= not flower.lacks_evaluation(reply)

    def _learn_from(self, request: RecordDict, reply: RecordDict) -> None:
        if self._averages:
            sent, returned = (sum(len(array.data) for array in _arrays_in(one)) for one in (request, reply))
            refuse_saved_file(records.decode(self._model), has_grown=sent != returned)
        with flower.silenced():
            config, meter = keys.with_hyphens(records.config_of(request)), WorkMeter(self._app.run_config)
            self.steps = meter.measure(0, config, records.metrics_of(reply), needs_batch_size=False).steps

    def _replies(self, part: Part, kind: str) -> Iterator[tuple[Message, Message]]:
        with closing(InProcessHost(self._app.client_app, self._app.run_config, {})) as host:
            for node in host.node_ids(self._nodes)[:_MOST_NODES]:
                if part.is_known:
                    return
                seconds: list[float] = []
                with limited_threads(1), flower.server_identity(), _timed(seconds.append):
                    flower.set_message_id(request := self._request(node, kind), str(node))
                    host.submit(request, seed=node)
                    reply = host.fetch(str(node))
                if reply.has_content():
                    part.times += seconds
                    part.metrics.update(records.scores_in(reply.content))
                yield request, reply

    def _request(self, node: int, kind: str) -> Message:
        setup = self._setup
        config: dict[str, Any] = dict(setup.start.get(f"{kind}_config") or {})
        if function := setup.config_functions.get(f"configure_{kind}"):
            config |= function(1)
        content = {
            setup.shared.get("arrayrecord_key") or "arrays": records.detach_record(self._model),
            setup.shared.get("configrecord_key") or "config": ConfigRecord(config | {keys.SERVER_ROUND: 1}),
        }
        return Message(RecordDict(content), node, kind, group_id="1")


def _arrays_in(content: RecordDict) -> list[Array]:
    return [array for record in records.array_records(content).values() for array in record.values()]


@contextmanager
def _timed(keep: Callable[[float], object]) -> Iterator[None]:
    notice = Timer(
        _SILENT_SECONDS, flower.log.warning, ["The app is still at a task, which tells how long all will take."]
    )
    notice.start()
    started = perf_counter()
    try:
        yield
    finally:
        notice.cancel()
    keep(perf_counter() - started)
