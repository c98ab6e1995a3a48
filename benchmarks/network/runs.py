"""One run of the softmax app on real nodes, and how well a calibrated fleet predicts it."""

import json
import statistics
import sys
import time
from bisect import bisect_left
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.network.app import softmax
from benchmarks.network.hosts import SERVER_ADDRESS, Hosts, running
from benchmarks.waiting import wait_for
from fedext import Fleet
from fedext.deploy import bundles
from fedext.fleet.fleet_file import write_fleet
from fedext.runs.calibration import measure_fleet
from fedext.store.folder import EVENTS_FILE, read_events
from fedext.tasks.datasets import digits, share_out
from fedext.timing import Timing, simulate_timing

NODES = len(softmax.SECONDS_PER_STEP)
_SEEDS = range(50)


def write_data(folder: Path, seed: int, is_tuning: bool = False) -> Path:
    data = digits(None).for_tuning() if is_tuning else digits(None)
    (folder := folder / f"data-{seed}").mkdir(exist_ok=True)
    parts = [data.train[list(part.indices)] for part in share_out(data, "dirichlet:0.5", NODES, seed)[0]]
    for name, (x, y) in [*enumerate(parts), ("test", data.test.tensors)]:
        np.savez(folder / f"{name}.npz", x=np.c_[x.flatten(1).numpy(), np.ones(len(y), np.float32)], y=y.numpy())
    return folder


@dataclass(frozen=True)
class RealRun:
    out: Path
    strategy: str
    lr: float
    steps: int
    seconds: float
    ballast: int = 0

    def deploy(self, hosts: Hosts, data: Path, partition: tuple[float, float] | None = None) -> None:
        """`partition` says from when to when the first node is cut off."""
        out, fedext = self.out, (sys.executable, "-m", "fedext", "deploy")
        server, *devices = bundles.create(out / "lab", SERVER_ADDRESS, None, [f"node-{i}" for i in range(NODES)])
        (out / "plan.json").write_text(json.dumps(vars(self) | {"test": data / "test.npz"}, default=str))
        with ExitStack() as stack:
            serve = (*fedext, "server", server, "--app", Path(softmax.__file__).parent, "--out", out)
            process = stack.enter_context(running(hosts.server, *serve, log=out / "server.log"))
            for index, (host, device) in enumerate(zip(hosts.nodes, devices, strict=True)):
                own, settings = f'data = "{data / f"{index}.npz"}"\njournal = "{out / "journal"}"', device / "node.toml"
                settings.write_text(settings.read_text().replace('data = "partition"', own))
                stack.enter_context(running(host, *fedext, "node", device, log=out / f"{device.name}.log"))
            wait_for(lambda: (out / EVENTS_FILE).exists() and any(read_events(out)), 180, "the run to start")
            before = psutil.cpu_times()
            if partition:
                for seconds, is_up in ((partition[0], False), (partition[1] - partition[0], True)):
                    time.sleep(seconds)
                    hosts.connect(0, is_up)
            if process.wait(self.seconds + 120):
                raise RuntimeError((out / "server.log").read_text())
        after = psutil.cpu_times()
        stolen = (after.steal - before.steal) / (sum(after) - sum(before))
        print(f"{out.name}: a hypervisor kept back {stolen:.0%} of the cores' time.", flush=True)

    def account(self) -> str:
        """Hold the serial numbers that the nodes wrote down against those that went into the model."""
        trained, applied = ((self.out / name).read_text().split() for name in ("journal", "applied"))
        events = list(read_events(self.out))
        kinds, held = Counter(event["kind"] for event in events), events[-1]["unapplied"]
        still_out = kinds["dispatch"] - kinds["arrival"] - kinds["failure"] - kinds["reject"]
        unexplained = len(set(trained) - set(applied)) - held - still_out - kinds["failure"] - kinds["drop"]
        lost = max(unexplained, kinds["arrival"] - len(applied) - held - kinds["drop"])
        return f"{len(applied)} | {kinds['failure']} | {lost} | {len(applied) - len(set(applied) & set(trained))}"

    def calibrated(self) -> Fleet:
        if not (path := self.out / "fleet.csv").exists():
            write_fleet(path, measure_fleet(self.out).rows)
        return Fleet.from_csv(path)

    def progress(self) -> tuple[int, int, float]:
        """Return the versions, the updates in them, and the time of the last."""
        versions = [event for event in read_events(self.out) if event["kind"] == "aggregate"]
        return len(versions), sum(len(event["tasks"]) for event in versions), versions[-1]["time"]

    def prediction(self, fleet: Fleet, by_updates: bool = False) -> str:
        """Say by what share a simulation misses the time of this run's versions, or of its updates.

        That is the median over the seeds, and the range that holds eight of them in ten.
        """
        (versions, updates, seconds), make = self.progress(), softmax.STRATEGIES[self.strategy]
        model, config = softmax.first_model(self.ballast), softmax.train_config(self.lr, self.steps)

        def error(seed: int) -> float:
            def until(version: int) -> Timing:
                return simulate_timing(make(), model, fleet, seed, train_config=config, num_rounds=version)

            last = bisect_left(range(updates), updates, key=lambda v: until(v).updates) if by_updates else versions
            return until(last).seconds / seconds - 1

        deciles = statistics.quantiles(map(error, _SEEDS), n=10)
        return f"{deciles[4]:+.1%} ({deciles[0]:+.0%} to {deciles[-1]:+.0%})"
