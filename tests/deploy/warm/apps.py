"""Flower apps that use nothing of fedext on the client's side."""

from pathlib import Path

CLIENT = """
import atexit, ctypes, os, signal, subprocess, sys, time
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

client_app = ClientApp()
served, hoard = [], []

@client_app.train()
def train(message, context):
    served.append(1)
    count = context.state.setdefault("own", ConfigRecord({"count": 0}))
    count["count"] += 1
    exec(message.content["config"].get("do", ""))
    arrays = ArrayRecord({name: Array(array.numpy() + 1) for name, array in message.content["arrays"].items()})
    seen = {"num-examples": 1, "pid": os.getpid(), "served": len(served), "count": count["count"]}
    seen |= {"given": context.run_config["given"], "partition": context.node_config["partition-id"]}
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord(seen)}), reply_to=message)
"""
NUMPY_CLIENT = """
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

class Old(NumPyClient):
    def fit(self, parameters, config):
        return [array + 1 for array in parameters], 1, {}

client_app = ClientApp(client_fn=lambda context: Old().to_client())
"""
PROJECT = """
[project]
name = "trial"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedext"
components = { serverapp = "server:server_app", clientapp = "client:client_app" }
config = { out = "", given = 7 }
"""


def write_app(folder: Path, client=CLIENT, server=""):
    folder.mkdir()
    for name, text in {"client.py": client, "server.py": server, "pyproject.toml": PROJECT}.items():
        (folder / name).write_text(text)
    return folder
