"""The stock app in Flower's Ray simulation, with an actor for each core. The variant is how many share a GPU."""

import sys
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from benchmarks.speed.stock_app import TimedFedAvg, client_app
from benchmarks.speed.work import WORKS

server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = TimedFedAvg(sys.argv[1])
    strategy.report(strategy.start(grid, **strategy.arguments))


if __name__ == "__main__":
    resources: Any = {"client_resources": {"num_cpus": 1, "num_gpus": 1 / int(sys.argv[2]) if sys.argv[2:] else 0}}
    run_simulation(server_app, client_app, WORKS[sys.argv[1]].clients, backend_config=resources)
