"""Each update adds a serial number to one weight, and 1 to another. So the model itself says what went into it."""

import json
import secrets
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedext.core import keys
from fedext.strategies import FedBuff
from fedext.wire import records

BUFFER = 16  # a power of two, so that the mean of whole numbers is exact
WEIGHTS = 1250  # 10 kB
TIMEOUT_SECONDS = 300

client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    config, serial = records.config_of(message.content), secrets.randbits(32)
    time.sleep(config["sleep"])
    (w,) = records.model_of(message)[1].to_numpy_ndarrays()
    w[:2] += [serial, 1]
    with Path(str(context.node_config["journal"])).open("a") as journal:
        print(config[keys.MESSAGE_NUMBER], serial, file=journal)
    metrics = MetricRecord({"num-examples": 1, "serial": serial})
    return Message(RecordDict({"arrays": ArrayRecord([w]), "metrics": metrics}), reply_to=message)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    out = Path(str(context.run_config["out"]))
    plan, model = json.loads((out / "plan.json").read_text()), ArrayRecord([np.zeros(WEIGHTS)])
    if not (out / "busy").exists():  # a run is going on, but only one node has work
        config = ConfigRecord({"sleep": plan["idle-seconds"]})
        FedBuff(1, concurrency=1, fraction_evaluate=0).start(grid, model, 1, train_config=config, out=out / "idle")
    FedBuff(BUFFER, concurrency=plan["nodes"], server_lr=1, staleness_weight=lambda _: 1, fraction_evaluate=0).start(
        grid,
        model,
        plan["updates"] // BUFFER,
        timeout=TIMEOUT_SECONDS,
        train_config=ConfigRecord({"sleep": 0}),
        out=out / "busy",
        resume=True,
        log_train_metrics=True,
    )
