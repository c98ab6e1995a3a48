"""Tunes each strategy in simulation, runs it on the network, and then predicts each run from the others' logs."""

import logging
import math
import statistics
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks.network.app import softmax
from benchmarks.network.hosts import bad_network
from benchmarks.network.runs import NODES, RealRun, write_data
from fedext import Fleet, Target, simulate
from fedext.runs.reading import read_history

TARGET = Target("accuracy", at_least=0.9)
RATES, STEPS = (0.25, 0.5, 1.0, 2.0, 4.0), (5, 10, 20, 40)
ASSUMED_FLEET = Fleet.scripted(softmax.SECONDS_PER_STEP).replace(latency=0.25)
SECONDS, PARTITION = max(70, 600 * softmax.STEP_SECONDS), (3, 63)


def median_time(strategy: str, setting: tuple[float, int], fleet: Fleet, data: dict[int, Path]) -> float:
    runs = (
        simulate(
            softmax.STRATEGIES[strategy](),
            softmax.client_app,
            softmax.first_model(),
            fleet,
            seed,
            node_config=lambda node, folder=folder: {"data": str(folder / f"{node}.npz")},
            train_config=softmax.train_config(*setting),
            evaluate_fn=softmax.accuracy_on(folder / "test.npz"),
            target=TARGET,
            max_seconds=SECONDS,
        )
        for seed, folder in data.items()
    )
    return statistics.median(run.time_to_target or math.inf for run in runs)


def report(runs: list[RealRun], cut_off: RealRun, data: dict[int, Path]) -> None:
    print("| Strategy | Rate, steps | Seconds | Simulated seconds | Applied | Failed tasks | Lost | Twice |")
    for run in (*runs, cut_off):
        curve = read_history(run.out).curves[TARGET.metric]
        seconds = next((at for at, value in curve if TARGET.is_met(value)), math.inf)
        usual = median_time(run.strategy, (run.lr, run.steps), runs[0].calibrated(), data)
        print(f"| {run.out.name} | {run.lr:g}, {run.steps} | {seconds:.1f} | {usual:.1f} | {run.account()} |")
    # FedCompass alone puts no fixed number of updates into a version.
    columns = [*((run, False) for run in runs), *((run, True) for run in runs if run.strategy == "compass")]
    heads = (
        f"{run.strategy}: {f'{updates} updates' if by_updates else f'{versions} versions'}, {seconds:.1f} s"
        for run, by_updates in columns
        for versions, updates, seconds in [run.progress()]
    )
    print(f"\n| Calibrated from | Overhead, start-up | {' | '.join(heads)} |")
    for source in runs:
        fleet = source.calibrated()
        overhead = statistics.fmean(2 * device.latency for device in fleet)
        startup = statistics.fmean(device.startup_seconds for device in fleet)
        errors = " | ".join(run.prediction(fleet, by_updates) for run, by_updates in columns)
        print(f"| {source.strategy} | {overhead:.2f} s, {startup:.1f} s | {errors} |")


def main(folder: Path) -> None:
    tuning = {seed: write_data(folder, seed, is_tuning=True) for seed in range(100, 105)}
    data = {seed: write_data(folder, seed) for seed in range(20)}
    runs = {}
    for name in softmax.STRATEGIES:
        best = min(product(RATES, STEPS), key=lambda setting: median_time(name, setting, ASSUMED_FLEET, tuning))
        runs[name] = RealRun(folder / name, name, *best, SECONDS)
    cut_off = replace(runs["fedbuff"], out=folder / "fedbuff-cut-off", seconds=PARTITION[1] + 15)
    with bad_network(NODES, folder, delay_ms=40, jitter_ms=10, loss_percent=2) as hosts:
        for run in runs.values():
            run.deploy(hosts, data[0])
        cut_off.deploy(hosts, data[0], PARTITION)
    report(list(runs.values()), cut_off, data)


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    kept = Path(tempfile.mkdtemp(prefix="fedext-network-"))
    print(f"The runs are kept in {kept}.", flush=True)
    main(kept)
