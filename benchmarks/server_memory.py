"""The server's peak memory for each weight of a large model: python -m benchmarks.server_memory [--millions 250]

Two nodes of unequal speed answer with a changed copy of the model, and take no other memory. So the peak is the
server's, with the caller's model and one reply. Each figure comes from a fresh process. Linux only.
"""

import argparse
import io
import logging
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count, product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedext import Fleet, simulate
from fedext.strategies import Adam, EventStrategy, FedAsync, FedBuff, FedCompass, FedOpt
from fedext.wire import flower, records

# At these speeds, the third version is made while the slower node still holds the first: the worst case.
SECONDS, VERSIONS = (1.0, 2.3), 3
PAUSE = 4.2  # at this time, too, a buffer is part filled
SHARES = {"one-array": [1.0], "layers": [0.3] + [0.007] * 100}
STRATEGIES: dict[str, Callable[[], EventStrategy[Any]]] = {
    **{f"fedbuff-{size}": partial(FedBuff, size) for size in (2, 10, 50)},
    "fedasync": FedAsync,
    "fedavg": FedOpt,
    "fedadam": partial(FedOpt, Adam()),
    "fedcompass": FedCompass,
}


def model_of(weights: int, shape: str) -> ArrayRecord:
    draw = np.random.default_rng(0).random
    return records.encode({f"w{i}": draw(round(weights * share), np.float32) for i, share in enumerate(SHARES[shape])})


def reply_to(request: Message, context: object = None) -> Message:
    arrays = ArrayRecord({name: _nudged(array) for name, array in records.model_of(request)[1].items()})
    metrics = MetricRecord({"num-examples": 1, "local-steps": records.config_of(request.content)["local-steps"]})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=request)


def _nudged(array: Array) -> Array:
    """Make the one copy that a reply is. Flower's own conversions would make three."""
    file = io.BytesIO(array.data)
    np.frombuffer(file.getbuffer(), np.float32)[-array.shape[0] :] += 1e-3
    return Array(array.dtype, array.shape, array.stype, file.getvalue())


class TakingTurns:
    """A Grid in real time, whose nodes answer in the order of their `SECONDS`, each once the last reply has arrived."""

    def __init__(self) -> None:
        self._ids, self._now, self._turn = count(), 0.0, threading.Semaphore()
        self._tasks: dict[str, tuple[float, Message]] = {}

    def get_node_ids(self) -> list[int]:
        return [2, 3]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        (message,) = messages
        flower.set_message_id(message, name := str(next(self._ids)))
        self._tasks[name] = (self._now + SECONDS[message.metadata.dst_node_id - 2], message)
        return [name]

    def pull_messages(self, ids: Iterable[str]) -> list[Message]:
        tasks = self._tasks.copy()
        first = min(tasks, key=lambda name: tasks[name][0])
        if first not in ids or not self._turn.acquire(blocking=False):
            return []
        self._now, request = self._tasks.pop(first)
        return [reply_to(request)]

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "arrival":
            for call in (thread for thread in threading.enumerate() if thread.name == "fedext-grid"):
                call.join()  # on a busy machine, one that lags would hold a second reply
            self._turn.release()


def play(strategy: EventStrategy[Any], model: ArrayRecord, clock: str, **settings: Any) -> None:
    settings = {"num_rounds": VERSIONS, "train_config": ConfigRecord({"local-steps": 1}), **settings}
    if clock == "real":
        grid: Any = TakingTurns()
        strategy.start(grid, model, on_event=grid.on_event, **settings)
    else:
        app = ClientApp()
        app.train()(reply_to)
        simulate(strategy, app, model, Fleet.scripted(SECONDS), **settings)


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_per_weight(weights: int, shape: str, clock: str, strategy: str, **settings: Any) -> float:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    before = resident_bytes("VmRSS")
    gap = 0 if strategy == "fedbuff-2" else weights / 2e6  # the longer runs would take too long with one for each event
    settings["num_rounds"] = VERSIONS if strategy.startswith("fedbuff") else 2 * VERSIONS  # to reach their worst case
    play(STRATEGIES[strategy](), model_of(weights, shape), clock, checkpoint_seconds=gap, **settings)
    return (resident_bytes("VmHWM") - before) / weights


def measure(millions: int, shape: str, mode: str, strategy: str) -> float:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh, TemporaryDirectory() as out:
        run = partial(peak_per_weight, millions * 10**6, shape, mode, strategy, out=out)
        if mode == "resumed":
            fresh.submit(run, max_seconds=PAUSE).result()
        return fresh.submit(run, resume=mode == "resumed").result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[25])
    for name, choices in (("shapes", SHARES), ("modes", ["virtual", "real", "resumed"]), ("strategies", STRATEGIES)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    for case in product(*vars(parser.parse_args()).values()):
        print("{} million, {}, {}, {}:".format(*case), f"{measure(*case):.1f} bytes a weight", flush=True)
