"""The time of a task beyond its training, on Flower's node and on the warm one: python -m benchmarks.nodes.overhead

A task lasts from one dispatch to the next, so the server's polls, pauses, arithmetic and checkpoints count. Links
other than loopback need what benchmarks/network/hosts.py does.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from benchmarks.network.hosts import SERVER_ADDRESS, bad_network
from benchmarks.nodes.lab import DEPLOY, make_lab, started
from fedext.store.folder import read_events

LINKS: dict[str, dict[str, float]] = {
    "loopback": {},
    "40ms": {"delay_ms": 20},
    "256kbit": {"delay_ms": 20, "kbps": 256},
}
MODELS = ("mlp", "resnet20", "resnet18-gn")
FLOWERS_PIECES = {"FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE": str(5 * 2**20)}  # fedext would give it smaller ones, and more
_LONGEST_SECONDS = 3600


def deploy(out: Path, link: str, is_warm: bool, plan: dict[str, int]) -> None:
    with ExitStack() as stack:
        there: list[list[str]] = [[], []]
        if LINKS[link]:
            out.mkdir()
            hosts = stack.enter_context(bad_network(1, out, **LINKS[link]))
            there = [["ip", "netns", "exec", host] for host in (hosts.server, *hosts.nodes)]
        server, device = make_lab(out, SERVER_ADDRESS if LINKS[link] else "127.0.0.1", ["node"], plan)
        join = [*there[1], *DEPLOY, "node", device, *([] if is_warm else ["--cold"])]
        stack.enter_context(started(join, out / "node.log", **FLOWERS_PIECES))
        serve = [*there[0], *DEPLOY, "server", server, "--app", Path(__file__).parent / "timed", "--out", out]
        if stack.enter_context(started(serve, out / "server.log")).wait(_LONGEST_SECONDS):
            raise RuntimeError((out / "server.log").read_text())


def overheads(run: Path) -> list[float]:
    events = list(read_events(run))
    if failures := [event for event in events if event["kind"] == "failure"]:
        raise RuntimeError(f"A task has failed: {failures[0]}")
    starts = [event["time"] for event in events if event["kind"] == "dispatch"]
    starts.append([event["time"] for event in events if event["kind"] == "aggregate"][-1])
    training = [event["compute_seconds"] for event in events if event["kind"] == "arrival"]
    return [end - start - seconds for (start, end), seconds in zip(pairwise(starts), training, strict=True)]


def main(folder: Path, links: list[str], models: list[str], warm_tasks: int, cold_tasks: int) -> None:
    print("| Link | Model | Flower's node | Warm node | Ratio | Warm: least to most | Warm: first task |")
    for link in links:
        for kind, tasks in (("warm", warm_tasks), ("cold", cold_tasks)):
            if tasks:
                deploy(folder / f"{link}-{kind}", link, kind == "warm", dict.fromkeys(models, tasks))
        for model in models:
            first, *later = overheads(folder / f"{link}-warm" / model)
            warm = statistics.median(later)
            cold = statistics.median(overheads(folder / f"{link}-cold" / model)) if cold_tasks else float("nan")
            figures = (
                f"{cold:.1f} | {warm:.3f} | {cold / warm:.0f} | {min(later):.3f} to {max(later):.3f} | {first:.1f}"
            )
            print(f"| {link} | {model} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=["loopback", "40ms"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--warm-tasks", type=int, default=10)
    parser.add_argument("--cold-tasks", type=int, default=3)
    kept = Path(tempfile.mkdtemp(prefix="fedext-overhead-"))
    print(f"The runs are kept in {kept}.", flush=True)
    main(kept, **vars(parser.parse_args()))
