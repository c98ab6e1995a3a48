"""The stock app through `simulate`. It also reports the rate of the app's own code on one core."""

import sys
import time

from flwr.app import Context, Message, RecordDict

from benchmarks.speed.stock_app import TimedFedAvg, client_app
from fedext import Fleet, simulate
from fedext.grids.threads import limited_threads
from fedext.wire.flower import server_identity

_OWN_TASKS = 100


def own_rate(strategy: TimedFedAvg) -> float:
    content = RecordDict({"arrays": strategy.arguments["initial_arrays"], "config": strategy.arguments["train_config"]})
    with server_identity(), limited_threads(1):
        request, started = Message(content, 0, "train"), time.perf_counter()
        for client in range(_OWN_TASKS):
            client_app(request, Context(0, client, {"partition-id": client}, RecordDict(), {}))
    return _OWN_TASKS / (time.perf_counter() - started)


if __name__ == "__main__":
    strategy = TimedFedAvg(sys.argv[1])
    result = simulate(strategy, client_app, fleet=Fleet.phones(strategy.work.clients), **strategy.arguments)
    strategy.report(result, own_rate=own_rate(strategy))
