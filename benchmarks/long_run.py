"""The server's memory over a long run in real time, with its log and checkpoints: python -m benchmarks.long_run

The Grid is a stand-in that answers at once, since real SuperNodes would need days. Linux only.
"""

import logging
import resource
import tempfile
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedext.strategies import FedBuff, FedCompass
from fedext.wire import flower, records

NODES, UPDATES, WEIGHTS = 20, 10_000, 250_000


class EchoGrid:
    def __init__(self) -> None:
        self._ids = count()
        self._requests: dict[str, Message] = {}

    def get_node_ids(self) -> list[int]:
        return list(range(2, 2 + NODES))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        (message,) = messages
        flower.set_message_id(message, str(next(self._ids)))
        self._requests[message.metadata.message_id] = message
        return [message.metadata.message_id]

    def pull_messages(self, ids: Iterable[str]) -> Iterable[Message]:
        for request in map(self._requests.pop, ids):
            (w,) = records.array_records(request.content)["arrays"].to_numpy_ndarrays()
            metrics = MetricRecord(
                {"num-examples": 1, "local-steps": records.config_of(request.content)["local-steps"]}
            )
            yield Message(RecordDict({"arrays": ArrayRecord([w + 1e-3]), "metrics": metrics}), reply_to=request)


class Enough(Exception):
    pass


def resident_megabytes_by_updates(strategy: Any) -> dict[int, float]:
    sizes: dict[int, float] = {}
    arrivals = count(1)

    def watch(event: Mapping[str, Any]) -> None:
        if event["kind"] == "arrival":
            updates, pages = next(arrivals), int(Path("/proc/self/statm").read_text().split()[1])
            span = -(-updates // 2000) * 2000
            sizes[span] = max(sizes.get(span, 0), pages * resource.getpagesize() / 1e6)
            if updates == UPDATES:
                raise Enough

    model, config = ArrayRecord([np.zeros(WEIGHTS, np.float32)]), ConfigRecord({"local-steps": 10})
    with tempfile.TemporaryDirectory() as out:
        try:
            strategy.start(EchoGrid(), model, 10**9, train_config=config, out=out, on_event=watch)
        except Enough:
            return sizes
    raise RuntimeError("The run ended early.")


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for kind in (FedBuff, FedCompass):
        peaks = resident_megabytes_by_updates(kind())
        print(kind.__name__, ", ".join(f"{size:.0f} MB up to {updates:,}" for updates, size in peaks.items()))
