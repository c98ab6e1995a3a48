"""On the nodes, evaluation goes on beside the training. It is off unless you give `fraction_evaluate`.

The exception is an app under `flwr run` that gives neither that nor an `evaluate_fn`. It would have no scores at all,
so all its nodes evaluate, as under Flower's FedAvg.

One version is evaluated at a time, and the next starts only when that has ended. The final model is always evaluated.
That waits for the tasks still running, so in real time it can overrun `max_seconds` by up to twice `timeout`.
Evaluations that fail are left out, with one warning.
"""

from collections.abc import Iterable
from random import Random
from typing import Any

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedext.core.stored import Resumable
from fedext.runtime.clock import ClockedGrid, Replied, is_real
from fedext.runtime.exchange import BadReply, read_examples
from fedext.runtime.progress import Progress
from fedext.runtime.settings import RunSettings, Steered, Unsaid
from fedext.wire import packing, records
from fedext.wire.flower import app_run_name, lacks_evaluation, log, reason_of

_MOST_PER_UPDATE = 5  # evaluations by one node, or their cost would grow with the square of the fleet


class FederatedEvaluation(Resumable):
    """Has one version evaluated at a time. The Grid queues each request behind its node's task."""

    _saved = ("rng", "_config", "_version", "_updates_then", "_asked", "_awaited", "_replies")

    def __init__(
        self,
        strategy: Steered[Any],
        grid: Grid,
        clock: ClockedGrid,
        progress: Progress,
        settings: RunSettings,
        rng: Random,
    ) -> None:
        self._strategy, self._grid, self._clock, self._progress, self.rng = strategy, grid, clock, progress, rng
        self._config = records.detach_record(settings.evaluate_config or ConfigRecord())
        self._warned = False
        self._version = 0
        self._updates_then = self._asked = 0
        self._awaited: set[str] = set()
        self._replies: list[Message] = []
        self._is_implied = settings.evaluate_fn is None and is_real(clock) and bool(app_run_name(grid))

    @property
    def fraction(self) -> float:
        """An app that says nothing of evaluation has relied on Flower's default, and would have no scores at all."""
        given = self._strategy.fraction_evaluate
        return 1.0 if self._is_implied and isinstance(given, Unsaid) else given

    def offer(self, concurrency: int) -> None:
        """Start on the newest version if it is due: by default, after a round's worth of updates."""
        if (every := self._strategy.federated_evaluate_every) is None:
            due = self._progress.result.updates - self._updates_then >= max(concurrency, self._asked / _MOST_PER_UPDATE)
        else:
            due = self._progress.version - self._version >= every
        if due and not self._awaited and self._progress.may_evaluate_on_nodes:
            self._start()

    def take(self, reply: Message) -> bool:
        """Keep the reply if it is ours, and say whether it was."""
        if reply.metadata.reply_to_message_id not in self._awaited:
            return False
        self._awaited.remove(reply.metadata.reply_to_message_id)
        records.take_transfers(reply)
        self._replies.append(reply)
        if not self._awaited:
            self._aggregate()
        return True

    def usable(self, replies: Iterable[Message], weighted_by_key: str) -> list[RecordDict]:
        """Return the contents that can be averaged."""
        contents = []
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                if reply.has_error():
                    raise BadReply(reason_of(reply))
                if read_examples(records.metrics_of(reply.content), weighted_by_key, node):
                    contents.append(reply.content)
            except BadReply as problem:
                if not self._warned:
                    self._warned = True
                    log.warning("Evaluations that fail are left out. The first was on node %d: %s", node, problem)
        return contents

    def finish(self, patience: float, running: int) -> None:
        """Evaluate the final model too. `running` counts the tasks that nodes still have."""
        if not self._awaited and self._progress.version > self._version:
            self._start()
        if self._awaited and is_real(self._clock):
            first = f" First they finish the tasks that are still running: {running}." * bool(running)
            log.info("Training has ended. Waiting for the nodes to evaluate the final model.%s", first)
        self._drain(patience)
        if self._progress.version > self._version:
            self._start()
            self._drain(patience)

    def _start(self) -> None:
        self._version, self._updates_then = self._progress.version, self._progress.result.updates
        arrays = self._progress.result.arrays
        if messages := list(self._strategy.configure_evaluate(self._version, arrays, self._config, self._grid)):
            packed = map(packing.pack_request, messages)
            self._awaited, self._asked = set(self._clock.push_messages(packed)), len(messages)

    def _drain(self, patience: float) -> None:
        until = self._clock.now + patience
        while self._awaited:
            event = self._clock.wait(until)
            if event is None:
                self._awaited.clear()
                self._aggregate()
            elif isinstance(event, Replied):
                self.take(event.message)

    def _aggregate(self) -> None:
        replies, self._replies = self._replies, []
        self._is_implied &= not (replies and all(map(lacks_evaluation, replies)))
        metrics = records.as_metrics(self._strategy.aggregate_evaluate(self._version, replies))
        self._progress.add_federated_evaluation(self._version, metrics, metrics_by_node(replies))


def metrics_by_node(replies: list[Message]) -> dict[int, MetricRecord]:
    return {
        reply.metadata.src_node_id: MetricRecord(records.metrics_of(reply.content))
        for reply in replies
        if reply.has_content()
    }
