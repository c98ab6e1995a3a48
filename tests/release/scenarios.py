"""The runs that release 0.1.0 made for these tests. What it gave is stored, so none of them may change."""

import shlex
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ConfigRecord, Context, Message, Metadata, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch.utils.data import TensorDataset

from fedext import Fleet
from fedext.cli import main
from fedext.clients import TorchClient
from fedext.deploy.client_app import app as client_app
from fedext.deploy.server_app import app as server_app
from fedext.strategies import FedADM, FedBuff, FedOpt
from tests.fake_grid import ThreadGrid
from tests.helpers import client, play, record
from tests.strategies.contenders import CONFIG, MODEL, STRATEGIES, obedient

_DIGITS = "--model linear --local-steps 2 --lr 0.1 --evaluations 4"
_TABLE = "--dataset patients.csv --label outcome --client-column site --ignore-column patient_id --model linear"

# By folder of format-1/commands: its options, its --max-seconds, and those to which it is extended.
COMMANDS = {
    "table": (f"--strategy fedbuff {_TABLE} --fleet sites.csv --local-steps 2 --evaluations 4", 5, 12),
    "app": ("--strategy fedbuff --app halving --fleet devices.csv", 5, 12),
    "traces": (
        f"--strategy fedbuff {_DIGITS} --fleet devices.csv --availability trace.csv --bandwidth links.csv",
        7,
        30,
    ),
    "outages": (f"--strategy fedbuff {_DIGITS} --fleet devices.csv --seed 1", 7, 30),
    "momentum": (
        f"--strategy fedavgm {_DIGITS} --fleet equal --clients 3 --momentum 0.9 --weight-decay 0.05 "
        "--lr-schedule step:2,0.5",
        0.35,
        0.85,
    ),
    "augment": (f"--strategy fedasync {_DIGITS} --fleet devices.csv --augment crop-flip", 5, 12),
    "own-code": ("experiment.toml", 5.5, 12),
}
REPORT = f"run --strategy fedavg {_DIGITS} --fleet equal --clients 2 --rounds 1"
SWEEP = "compare sweep.toml"
DEMO = "compare --max-seconds 200 --evaluations 4"
DEPLOYED = "--strategy fedasync --model linear --local-steps 2 --momentum 0.5 --lr-schedule inverse:0.1 --rounds 2"
DEPLOYED_TABLE = f"--strategy fedasync {_TABLE} --rounds 2"


def fedext(line):
    assert main(shlex.split(line)) == 0


def torch_client(**options):
    inputs = np.random.RandomState(0).randint(-8, 9, (4, 16, 3)).astype(np.float32) / 8
    labels = inputs[..., 0] > np.arange(4)[:, None] / 4 - 0.5
    data = [TensorDataset(torch.tensor(x), torch.tensor(y).long()) for x, y in zip(inputs, labels, strict=True)]
    app = TorchClient(lambda: torch.nn.Linear(3, 2), data, device="cpu", **options)
    return {"app": app, "model": app.initial_arrays(), "config": {"local-steps": 2, "batch-size": 4, "lr": 0.1}}


def _traces(**options):
    fleet = Fleet.from_csv("devices.csv").with_bandwidth("links.csv").with_availability("trace.csv", start=1)
    return play(FedBuff(2), fleet, obedient(), MODEL, CONFIG, **options)


def _gradients(**options):
    fleet = Fleet.scripted([0.25, 0.5, 0.5, 1]).replace([2], latency=2)
    return play(FedADM(100, max_steps=3, upload_gradients=True), fleet, **torch_client(), **options)


def _stacked(**options):
    return play(FedBuff(3), [0.5, 0.75, 2, 6], **torch_client(stack=True), **options)


def _ties(**options):
    return play(FedOpt(concurrency=2, over_selection=1), [1] * 4, client(), **options)


# By folder of format-1/simulations, in which it runs: the run, its max_seconds, and those to which it is extended.
SIMULATIONS = {
    "traces": (_traces, 9, 40),
    "gradients": (_gradients, 16.75, 40),
    "stacked": (_stacked, 5.25, 20),
    "ties": (_ties, 2.5, 8.5),
}


def contest(name):
    """Return the log of a contender, or of Flower's FedAvg, on phones that lose tasks and come and go."""
    strategy = (STRATEGIES | {"flower-fedavg": FedAvg})[name](fraction_evaluate=0.5)
    if name != "flower-fedavg":
        strategy.keep_former_defaults()
    fleet = Fleet.phones(6, seed=1).replace(dropout=0.1).with_churn(online_seconds=60, offline_seconds=15, seed=2)
    return play(strategy, fleet, obedient(), MODEL, CONFIG, seed=3, max_seconds=100, timeout=40).events


def _device(data, state):
    return Context(1, 0, {"data": data, "device": "cpu", "partition-id": 0, "state-dir": str(state)}, RecordDict(), {})


def serve(experiment, out, state):
    """Run the app that a server submits, with two devices of which the second never answers. Return the requests."""
    grid = ThreadGrid(client_app, [0, 1])
    grid.contexts[0], grid.lose = _device("partition", state), lambda message: message.metadata.dst_node_id == 1
    server_app(grid, Context(1, 0, {}, RecordDict(), {"experiment": str(experiment), "out": str(out)}))
    return grid.pushed


def evaluate_at_one_site(task):
    """Return what a device with one site's rows of the sample table says of the stored model."""
    header, *rows = Path("patients.csv").read_text(encoding="utf-8").splitlines()
    Path("own.csv").write_text("\n".join([header, *(row for row in rows if "Malmö" in row)]), encoding="utf-8")
    with np.load("out/fedbuff-seed0/model.npz") as model:
        content = RecordDict({"arrays": record(model), "config": ConfigRecord({"task": task})})
    metadata = Metadata(1, "request", 1, 0, "", "", time.time(), 600, "evaluate")
    return dict(client_app(Message(content, metadata=metadata), _device("own.csv", "node")).content["metrics"])
