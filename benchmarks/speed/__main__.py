"""Runs every contender in a process of its own, in turn, and prints the medians. SPEED_DEVICE=cuda takes a GPU."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

from benchmarks.speed.work import DEVICE, WORKS

FLOWER, PFL, BARE, OURS, STOCK = "Flower on Ray", "pfl-research", "A bare loop", "`fedext run`", "The stock app"
SMALL = ("linear", "mlp", "cnn")
STRATEGIES = ("fedavg", "fedbuff", "compass", "timelyfl", "asypfl", "fedadm", "fedadm-20")
_ACCURACY_TOLERANCE = 0.03
_LIMIT_SECONDS = 1800


def contenders(work: str, arguments: argparse.Namespace) -> dict[str, tuple[str, ...]]:
    own = {STOCK: (sys.executable, "on_simulate"), **{name: (sys.executable, "passes", name) for name in STRATEGIES}}
    return {
        FLOWER: (arguments.flower_python, "on_flower", *([] if DEVICE == "cpu" else [str(arguments.actors)])),
        OURS: (sys.executable, "on_fedext_run"),
        **({PFL: (arguments.pfl_python, "on_pfl")} if arguments.pfl_python else {}),
        BARE: (sys.executable, "bare"),
        **(own if work in SMALL and DEVICE == "cpu" else {}),
    }


def measure(python: str, module: str, *variant: str, work: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")  # or Flower's Ray asks cloud metadata addresses
        offline = {
            "FLWR_TELEMETRY_ENABLED": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        models = {"HF_HOME": str(Path.home() / ".cache/huggingface")}
        environment = models | dict(os.environ) | offline | {"HOME": home, "FLWR_HOME": home}
        command, started = [python, "-m", f"benchmarks.speed.{module}", work, *variant], time.time()
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_LIMIT_SECONDS)
    if "RESULT " not in done.stdout:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    result: dict[str, float] = json.loads(done.stdout.partition("RESULT ")[2].splitlines()[0])
    return result | {"first_round": result["first_round_at"] - started}


def print_table(title: str, works: Sequence[str], names: Sequence[str], cell: Callable[[str, str], str]) -> None:
    if not works:
        return
    print(f"\n| {title} | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for work in works:
        print(f"| {work} | {' | '.join(cell(name, work) for name in names)} |")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("flower_python")
    parser.add_argument("pfl_python", nargs="?")
    parser.add_argument("--actors", type=int, default=8, help="how many of Flower's share a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    arguments = parser.parse_args()
    works, runs = arguments.works, dict[tuple[str, str], list[dict[str, float]]]()
    for _, work in product(range(arguments.repeats), works):
        for name, command in contenders(work, arguments).items():
            runs.setdefault((name, work), []).append(result := measure(*command, work=work))
            print(f"{work}, {name}: {result}", file=sys.stderr, flush=True)

    def median(name: str, work: str, figure: str = "speed") -> float:
        return statistics.median(run[figure] for run in runs[name, work])

    def over(base: str, figure: str = "speed") -> Callable[[str, str], str]:
        def cell(name: str, work: str) -> str:
            return f"{(own := median(name, work, figure)):,.2f} ({own / median(base, work, figure):.2f})"

        return cell

    def share_of_own(name: str, work: str) -> str:
        return f"{median(name, work) / median(name, work, 'own_rate') / len(os.sched_getaffinity(0)):.0%}"

    peers = [name for name in (FLOWER, PFL, BARE, OURS) if (name, works[0]) in runs]
    small = [work for work in works if (STOCK, work) in runs]
    print_table("Updates a second", works, peers, over(FLOWER))
    print_table("Updates a second", small, [STOCK], over(FLOWER))
    print_table("Share of its own code's rate on each core", small, [STOCK], share_of_own)
    print_table("Gradient passes a second", small, STRATEGIES, over(STRATEGIES[0]))
    print_table("Passes in a task", small, STRATEGIES, lambda name, work: f"{median(name, work, 'per_task'):.0f}")
    print_table("Seconds to the first round", works, peers, over(FLOWER, "first_round"))
    print_table("Accuracy", works, peers, lambda name, work: f"{median(name, work, 'accuracy'):.1%}")
    for name, work in product((OURS, STOCK), small):  # the others are too short to tell
        if median(name, work, "accuracy") < median(FLOWER, work, "accuracy") - _ACCURACY_TOLERANCE:
            sys.exit(f"{name} has not learnt as much as Flower on the {work} model.")


if __name__ == "__main__":
    main()
