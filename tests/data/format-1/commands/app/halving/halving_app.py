"""Each task halves the distance to its node's goal."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client, server = ClientApp(), ServerApp()


@client.train()
def train(message, context):
    w = message.content["arrays"]["0"].numpy()
    goal = context.run_config["goal"] + context.node_config["partition-id"] - 1
    arrays = ArrayRecord([w + message.content["config"]["share"] * (goal - w)])
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 5})}), reply_to=message)


@server.main()
def main(grid, context):
    def evaluate(version, arrays):
        return MetricRecord({"loss": abs(context.run_config["goal"] - arrays["0"].numpy().item())})

    config = ConfigRecord({"share": 0.5})
    FedAvg().start(grid, ArrayRecord([np.zeros(1)]), 3, train_config=config, evaluate_fn=evaluate)
