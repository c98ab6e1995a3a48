"""One step of real training on each of some models, so that a task is nearly all overhead."""

import json
from functools import cache
from pathlib import Path

import torch
from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from torch.utils.data import TensorDataset

from fedext.clients import TorchClient
from fedext.clients.factories import reusing
from fedext.strategies import FedBuff
from fedext.tasks.models import model_builder
from fedext.wire import records

SHAPES = {"mlp": (1, 8, 8), "resnet20": (3, 32, 32), "resnet18-gn": (3, 32, 32)}

client_app, server_app = ClientApp(), ServerApp()


@cache
def client_of(model: str) -> TorchClient:
    data = TensorDataset(torch.randn(8, *SHAPES[model]), torch.arange(8))
    return TorchClient(reusing(model_builder(model, SHAPES[model], 10)), lambda _: data, device="cpu")


@client_app.train()
def train(message: Message, context: Context) -> Message:
    return client_of(records.config_of(message.content)["model"])(message, context)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    out = Path(str(context.run_config["out"]))
    for model, tasks in json.loads((out / "plan.json").read_text()).items():
        config = ConfigRecord({"model": model, "lr": 0.01, "local-steps": 1})
        strategy = FedBuff(1, fraction_evaluate=0)
        strategy.start(grid, client_of(model).initial_arrays(), tasks, train_config=config, out=out / model)
