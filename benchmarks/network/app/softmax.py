"""Softmax regression in NumPy: all nodes share one machine, so they must sleep and not compute."""

import json
import os
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedext import Fleet
from fedext.clients import LatencyMod
from fedext.runtime.settings import EvaluateFn
from fedext.strategies import EventStrategy, FedBuff, FedCompass, FedOpt
from fedext.wire import records

STEP_SECONDS = float(os.getenv("STEP_SECONDS", "0.25"))  # from the environment, since the nodes need it too
SECONDS_PER_STEP = [STEP_SECONDS] * 3 + [10 * STEP_SECONDS]
BATCH_SIZE = 16
STRATEGIES: dict[str, Callable[..., EventStrategy[Any]]] = {
    "fedavg": FedOpt,
    "over-selection": partial(FedOpt, concurrency=3, over_selection=1 / 3),
    "fedbuff": FedBuff,
    "compass": FedCompass,
}

client_app = ClientApp(mods=[LatencyMod(Fleet.scripted(SECONDS_PER_STEP))])
server_app = ServerApp()


def first_model(ballast: int = 0) -> ArrayRecord:
    """`ballast` is a number of bytes that only travel."""
    return ArrayRecord([np.zeros((65, 10), np.float32), np.zeros(max(1, ballast // 4), np.float32)])


def train_config(lr: float, steps: int) -> ConfigRecord:
    return ConfigRecord({"lr": lr, "local-steps": steps, "batch-size": BATCH_SIZE})


def accuracy_on(path: Path) -> EvaluateFn:
    data = dict(np.load(path))

    def evaluate(version: int, arrays: ArrayRecord) -> MetricRecord:
        guesses = (data["x"] @ arrays.to_numpy_ndarrays()[0]).argmax(1)
        return MetricRecord({"accuracy": float(np.mean(guesses == data["y"]))})

    return evaluate


@client_app.train()
def train(message: Message, context: Context) -> Message:
    started, config = time.perf_counter(), records.config_of(message.content)
    data = dict(np.load(str(context.node_config["data"])))
    w, ballast = records.array_records(message.content)["arrays"].to_numpy_ndarrays()
    for batch in np.random.randint(len(data["y"]), size=(config["local-steps"], BATCH_SIZE)):
        scores = data["x"][batch] @ w
        errors = np.exp(scores - scores.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        errors[range(BATCH_SIZE), data["y"][batch]] -= 1
        w -= config["lr"] * data["x"][batch].T @ errors / BATCH_SIZE
    ballast = np.random.rand(len(ballast)).astype(np.float32)  # pieces that are alike would travel only once
    serial = secrets.randbits(48)
    if journal := context.node_config.get("journal"):  # the node's own account, to hold against the server's
        with Path(str(journal)).open("a") as file:
            print(serial, file=file)
    metrics = {"num-examples": len(data["y"]), "local-steps": config["local-steps"], "serial": serial}
    metrics["compute-seconds"] = time.perf_counter() - started
    return Message(
        RecordDict({"arrays": ArrayRecord([w, ballast]), "metrics": MetricRecord(metrics)}), reply_to=message
    )


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    out = Path(str(context.run_config["out"]))
    plan = json.loads((out / "plan.json").read_text())

    def note_applied(contents: list[RecordDict], _: str) -> MetricRecord:
        with (out / "applied").open("a") as file:
            file.writelines(f"{records.metrics_of(content)['serial']}\n" for content in contents)
        return MetricRecord()

    STRATEGIES[plan["strategy"]](train_metrics_aggr_fn=note_applied).start(
        grid,
        first_model(plan["ballast"]),
        None,
        train_config=train_config(plan["lr"], plan["steps"]),
        evaluate_fn=accuracy_on(Path(plan["test"])),
        max_seconds=plan["seconds"],
        out=out,
    )
