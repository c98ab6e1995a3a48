"""200 warm nodes on one SuperLink, idle and then at work under faults: python -m benchmarks.nodes.fleet

One node is a whole `fedext deploy node`. The others are in crowds, whose nodes come and go. Early in the run, the
server is killed with all its processes. Later, a crowd and that node's worker are killed again and again.
From a quarter of the run on, the SuperLink is kept on one core.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.nodes.lab import DEPLOY, make_lab, started
from benchmarks.nodes.tally.tally_app import BUFFER
from benchmarks.waiting import wait_for
from fedext.store.folder import EVENTS_FILE, read_events

IDLE_SECONDS, SETTLING_SECONDS = 60, 10
CROWDS = (0.1, 0.55)  # where the list of nodes is cut. The first crowd is the one that is killed
SERVER_KILLED_AT, OTHERS_KILLED_AT = 0.1, (0.3, 0.45, 0.6)
WEIGHED_AT = (0.25, 0.5, 0.75, 0.99)
ROLES = {"flower-superlink": "SuperLink", "flwr-serverapp": "ServerApp", "deploy server": "gateway"}
ROLES |= {"fedext supernode": "node", "warm.worker": "worker", "nodes.crowd": "crowds"}
SERVERS_ROLES = ("SuperLink", "ServerApp", "gateway", "other")


def processes(of: int | None = None) -> Iterator[tuple[str, psutil.Process]]:
    for process in psutil.Process(of).children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            yield next((role for sign, role in ROLES.items() if sign in command), "other"), process


class Load:
    """The cores that each role has used since this was made."""

    def __init__(self) -> None:
        self._since, self._before = time.monotonic(), {p: sum(p.cpu_times()[:2]) for _, p in processes()}

    def cores(self) -> dict[str, float]:
        used = dict.fromkeys([*ROLES.values(), "other"], 0.0)
        for role, process in processes():
            used[role] += (sum(process.cpu_times()[:2]) - self._before.get(process, 0)) / self.seconds
        return {role: round(cores, 3) for role, cores in used.items()}

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since


def mebibytes() -> dict[str, int]:
    return {role: p.memory_info().rss // 2**20 for role, p in processes() if role not in ("other", "crowds")}


def keep_superlink_on_one_core() -> None:
    """Its threads then stop passing Python's lock between cores."""
    for thread in (thread for role, process in processes() if role == "SuperLink" for thread in process.threads()):
        os.sched_setaffinity(thread.id, [min(os.sched_getaffinity(0))])


def account(out: Path) -> str:
    """Hold the model against the log, and the log against what the nodes wrote down."""
    events = list(read_events(out / "busy"))
    serials = {e["task"]: e["metrics"]["serial"] for e in events if e["kind"] == "arrival"}
    applied = [task for e in events if e["kind"] == "aggregate" for task in e["tasks"]]
    total, count = np.load(out / "busy" / "model.npz")["0"][:2] * BUFFER
    trained = {tuple(map(int, line.split())) for line in (out / "journal").read_text().splitlines()}
    times = [e["time"] for e in events if e["kind"] == "aggregate"]
    failures = [e for e in events if e["kind"] in ("failure", "reject")]
    return "\n".join(
        [
            f"Updates a second in the first tenth: {len(times) // 10 * BUFFER / times[len(times) // 10 - 1]:.1f}.",
            f"Updates in the model: {count:,.0f}. In the log: {len(applied):,}, of {len(set(applied)):,} tasks.",
            f"The model's sum of serial numbers less the log's: {total - sum(serials[task] for task in applied):.0f}.",
            f"Updates that no node wrote down: {len(serials.items() - trained)}.",
            f"Arrived and not applied: {len(serials) - len(applied) - events[-1]['unapplied']}.",
            f"Failed tasks: {dict(Counter((e['reason'], e['detail'][:60]) for e in failures))}.",
            f"Of those, trained first: {len({e['task'] for e in failures} & {task for task, _ in trained})}.",
            f"Events: {dict(Counter(e['kind'] for e in events))}.",
        ]
    )


def main(out: Path, nodes: int, updates: int) -> None:
    plan = {"nodes": nodes, "updates": updates, "idle-seconds": IDLE_SECONDS + 2 * SETTLING_SECONDS}
    server, device, *others = make_lab(out, "127.0.0.1", [f"node-{index}" for index in range(nodes)], plan)
    (journal := out / "journal").touch()
    with (device / "node.toml").open("a") as settings:
        print(f'journal = "{journal}"', file=settings)
    serve = [*DEPLOY, "server", server, "--app", Path(__file__).parent / "tally", "--out", out]
    shares = np.split(np.array(others), [round(cut * nodes) for cut in CROWDS])
    crowds = [[sys.executable, "-m", "benchmarks.nodes.crowd", journal, *share] for share in shares]

    def done() -> int:
        return journal.read_bytes().count(b"\n")

    with ExitStack() as stack:
        serving = stack.enter_context(started(serve, out / "server.log"))
        wait_for(lambda: "Listening" in (out / "server.log").read_text(), 120, "the server")
        stack.enter_context(started([*DEPLOY, "node", device], out / "node.log"))
        victim, *_ = [stack.enter_context(started(crowd, out / "crowds.log")) for crowd in crowds]
        wait_for((out / "idle" / EVENTS_FILE).exists, 300, "the run to start")
        time.sleep(SETTLING_SECONDS)
        load = Load()
        time.sleep(IDLE_SECONDS)
        idle = load.cores()
        print(f"Idle, in cores: {idle}. The server's: {sum(idle[role] for role in SERVERS_ROLES):.3f}", flush=True)
        wait_for((out / "busy" / EVENTS_FILE).exists, 120, "the work to start")
        journal.write_text("")
        for share in sorted([SERVER_KILLED_AT, *OTHERS_KILLED_AT, *WEIGHED_AT]):
            while done() < share * updates and serving.poll() is None:
                time.sleep(1)
            if share == SERVER_KILLED_AT:
                for process in [*(process for _, process in processes(serving.pid)), psutil.Process(serving.pid)]:
                    process.kill()
                serving = stack.enter_context(started(serve, out / "server.log"))
            elif share in OTHERS_KILLED_AT:
                victim.kill()
                for process in [process for role, process in processes() if role == "worker"]:
                    process.kill()
                victim = stack.enter_context(started(crowds[0], out / "crowds.log"))
            else:
                print(f"After {done():,} tasks, in MiB: {mebibytes()}", flush=True)
            if share == WEIGHED_AT[0]:
                keep_superlink_on_one_core()
                load, first = Load(), done()
        print(f"{(done() - first) / load.seconds:.1f} updates a second, in cores: {load.cores()}")
        if serving.wait(600):
            raise RuntimeError((out / "server.log").read_text()[-3000:])
    print(account(out))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--updates", type=int, default=20_000)
    kept = Path(tempfile.mkdtemp(prefix="fedext-fleet-"))
    print(f"The run is kept in {kept}.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main(kept, **vars(parser.parse_args()))
