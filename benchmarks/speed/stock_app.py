"""A ClientApp that knows nothing of fedext, and Flower's FedAvg. Both runtimes get them as they are."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, Result
from torch import nn

from benchmarks.speed.stopwatch import Stopwatch
from benchmarks.speed.work import BATCH, WORKS, travelling

client_app = ClientApp()


@cache
def _kept(name: str) -> nn.Module:
    return WORKS[name].first_model()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    request: Any = message.content
    work = WORKS[name := request["config"]["work"]]
    model = _kept(name) if name == "lora" else work.model()
    model.load_state_dict(request["arrays"].to_torch_state_dict(), strict=False)
    work.train(model, int(context.node_config["partition-id"]))
    content = RecordDict({"arrays": ArrayRecord(travelling(model)), "metrics": MetricRecord({"num-examples": 600})})
    return Message(content, reply_to=message)


class TimedFedAvg(FedAvg):
    def __init__(self, name: str) -> None:
        self.work = work = WORKS[name]
        super().__init__(work.cohort / work.clients, 0.0, work.cohort, min_available_nodes=work.clients)
        self._model, self._stopwatch = work.first_model(), Stopwatch(work.cohort)
        self.arguments: dict[str, Any] = {
            "initial_arrays": ArrayRecord(travelling(self._model)),
            "num_rounds": work.rounds,
            "train_config": ConfigRecord({"work": name, "local-steps": work.steps, "batch-size": BATCH}),
        }

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        replies = list(replies)
        aggregated = super().aggregate_train(server_round, replies)
        self._stopwatch.applied(sum(reply.has_content() for reply in replies))
        return aggregated

    def report(self, result: Result, **more: float) -> None:
        self._model.load_state_dict(result.arrays.to_torch_state_dict(), strict=False)
        self._stopwatch.report(accuracy=self.work.accuracy(self._model), **more)
