"""Tunes each strategy in simulation, runs it on the network, and then predicts each run from the others' logs."""

import json
import logging
import math
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import permutations, product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.network.app import softmax
from benchmarks.network.hosts import SERVER_ADDRESS, Hosts, bad_network, running
from benchmarks.waiting import wait_for
from fedext import Fleet, Target, TimedResult, simulate
from fedext.deploy import bundles
from fedext.fleet.fleet_file import write_fleet
from fedext.runs.calibration import measure_fleet
from fedext.runs.history import read_history
from fedext.store.folder import EVENTS_FILE, read_events
from fedext.tasks.datasets import digits, share_out

TARGET = Target("accuracy", at_least=0.9)
NODES = len(softmax.SECONDS_PER_STEP)
RATES, STEPS = (0.25, 0.5, 1.0, 2.0, 4.0), (5, 10, 20, 40)
ASSUMED_FLEET = Fleet.scripted(softmax.SECONDS_PER_STEP).replace(latency=3)
PARTITION_FROM, PARTITION_SECONDS = 20, 75
CALIBRATION_SECONDS, CALIBRATION_STEPS = 200, 20


def write_data(folder: Path, seed: int, is_tuning: bool) -> Path:
    data = digits(None).for_tuning() if is_tuning else digits(None)
    (folder := folder / f"data-{seed}").mkdir(exist_ok=True)
    parts = [data.train[list(part.indices)] for part in share_out(data, "dirichlet:0.5", NODES, seed)[0]]
    for name, (x, y) in [*enumerate(parts), ("test", data.test.tensors)]:
        np.savez(folder / f"{name}.npz", x=np.c_[x.flatten(1).numpy(), np.ones(len(y), np.float32)], y=y.numpy())
    return folder


def simulated(strategy: str, lr: float, steps: int, fleet: Fleet, data: Path, seed: int, **limits: Any) -> TimedResult:
    return simulate(
        softmax.STRATEGIES[strategy](),
        softmax.client_app,
        softmax.first_model(),
        fleet,
        seed,
        node_config=lambda node: {"data": str(data / f"{node}.npz")},
        train_config=softmax.train_config(lr, steps),
        evaluate_fn=softmax.accuracy_on(data / "test.npz"),
        **limits,
    )


def median_time(strategy: str, setting: tuple[float, int], fleet: Fleet, data: dict[int, Path]) -> float:
    runs = (simulated(strategy, *setting, fleet, data[s], s, target=TARGET, max_seconds=600) for s in data)
    return statistics.median(run.time_to_target or math.inf for run in runs)


def deploy(hosts: Hosts, out: Path, plan: dict[str, Any], data: Path, with_partition: bool) -> None:
    names, fedext = [f"node-{index}" for index in range(NODES)], (sys.executable, "-m", "fedext", "deploy")
    server, *devices = bundles.create(out / "lab", SERVER_ADDRESS, None, names)
    (out / "plan.json").write_text(json.dumps(plan | {"test": str(data / "test.npz")}))
    with ExitStack() as stack:
        serve = (*fedext, "server", server, "--app", Path(softmax.__file__).parent, "--out", out)
        process = stack.enter_context(running(hosts.server, *serve, log=out / "server.log"))
        for index, (host, device) in enumerate(zip(hosts.nodes, devices, strict=True)):
            own = f'data = "{data / f"{index}.npz"}"\njournal = "{out / "journal"}"'
            (device / "node.toml").write_text((device / "node.toml").read_text().replace('data = "partition"', own))
            stack.enter_context(running(host, *fedext, "node", device, log=out / f"{device.name}.log"))
        wait_for((out / EVENTS_FILE).exists, 180, "the run to start")
        for seconds, is_up in ((PARTITION_FROM, False), (PARTITION_SECONDS, True)) if with_partition else ():
            time.sleep(seconds)
            hosts.connect(0, is_up)
        if process.wait(plan["seconds"] + 120):
            raise RuntimeError((out / "server.log").read_text())


def account(out: Path) -> str:
    """Hold the serial numbers that the nodes wrote down against those that went into the model."""
    trained, applied = ((out / name).read_text().split() for name in ("journal", "applied"))
    events = list(read_events(out))
    kinds = Counter(event["kind"] for event in events)
    still_out = kinds["dispatch"] - kinds["arrival"] - kinds["failure"] - kinds["reject"]
    unexplained = len(set(trained) - set(applied)) - events[-1]["unapplied"] - still_out - kinds["failure"]
    lost = max(unexplained, kinds["arrival"] - len(applied) - events[-1]["unapplied"])
    return f"{len(applied)} | {kinds['failure']} | {lost} | {len(applied) - len(set(applied) & set(trained))}"


def main(folder: Path) -> None:
    tuning = {seed: write_data(folder, seed, is_tuning=True) for seed in range(100, 105)}
    data = {seed: write_data(folder, seed, is_tuning=False) for seed in range(20)}
    best = {
        name: min(product(RATES, STEPS), key=lambda setting: median_time(name, setting, ASSUMED_FLEET, tuning))
        for name in softmax.STRATEGIES
    }
    with bad_network(NODES, folder, delay_ms=40, jitter_ms=10, loss_percent=2) as hosts:
        for name, (lr, steps) in best.items():
            seconds = 2 * median_time(name, (lr, steps), ASSUMED_FLEET, tuning) + PARTITION_FROM + PARTITION_SECONDS
            plan = {"strategy": name, "lr": lr, "steps": steps, "seconds": seconds}
            deploy(hosts, folder / name, plan, data[0], with_partition=True)
            steady = plan | {"steps": CALIBRATION_STEPS, "seconds": CALIBRATION_SECONDS}
            deploy(hosts, folder / f"{name}-steady", steady, data[0], with_partition=False)
    fleets = {}
    for name in best:
        write_fleet(folder / f"{name}.csv", measure_fleet(folder / f"{name}-steady").rows)
        fleets[name] = Fleet.from_csv(folder / f"{name}.csv")

    print("| Strategy | Rate, steps | Seconds | Applied | Failed tasks | Lost | Twice | Simulated seconds |")
    for name, setting in best.items():
        curve = read_history(folder / name).curves[TARGET.metric]
        seconds = next((at for at, value in curve if TARGET.is_met(value)), math.inf)
        predicted = median_time(name, setting, fleets["fedbuff"], data)
        print(f"| {name} | {setting} | {seconds:.0f} | {account(folder / name)} | {predicted:.0f} |")
    print("\n| Calibrated from | Predicting | Versions | Real seconds | Predicted | Error |")
    for source, other in permutations(best, 2):
        last = [event for event in read_events(folder / f"{other}-steady") if event["kind"] == "aggregate"][-1]
        versions, setting = last["version"], (best[other][0], CALIBRATION_STEPS)
        runs = (simulated(other, *setting, fleets[source], data[0], seed, num_rounds=versions) for seed in data)
        predicted = statistics.median(run.seconds for run in runs)
        error = predicted / last["time"] - 1
        print(f"| {source} | {other} | {versions} | {last['time']:.0f} | {predicted:.0f} | {error:+.1%} |")


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    kept = Path(tempfile.mkdtemp(prefix="fedext-network-"))
    print(f"The runs are kept in {kept}.", flush=True)
    main(kept)
