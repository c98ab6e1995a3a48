"""Hosts in network namespaces, each behind a link with delay, loss and a rate.

Needs root, and Debian's iproute2, vde-switch and vde-wirefilter. The namespaces have no route out.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.waiting import wait_for

SERVER_ADDRESS = "10.77.0.1"
_QUEUE_SECONDS, _LEAST_QUEUE_BYTES = 0.5, 16_000


class Hosts:
    def __init__(self, nodes: int) -> None:
        self.server = f"fedext-{os.getpid()}"
        self.nodes = [f"{self.server}-{index}" for index in range(nodes)]

    def connect(self, node: int, is_up: bool) -> None:
        ip(self.server, f"link set near{node} {'master switch' if is_up else 'nomaster'}")


@contextmanager
def namespaces(*hosts: str) -> Iterator[None]:
    """Make hosts that have loopback, and no other link yet."""
    with ExitStack() as stack:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host], check=False)
            ip(host, "link set lo up")
        yield


@contextmanager
def running(host: str, *command: object, log: Path | None = None) -> Iterator["subprocess.Popen[bytes]"]:
    with (log or Path(os.devnull)).open("ab") as output:
        line = ["ip", "netns", "exec", host, *map(str, command)]
        # Both VDE programs end when their input does.
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=output, stderr=output) as process:
            try:
                yield process
            finally:
                process.terminate()


@contextmanager
def bad_network(
    nodes: int, scratch: Path, *, delay_ms: float, jitter_ms: float = 0, loss_percent: float = 0, kbps: float = 0
) -> Iterator[Hosts]:
    """Each figure holds in each direction, so a round trip takes twice the delay. A rate of 0 sets no limit."""
    hosts, faults = Hosts(nodes), ["-d", f"{delay_ms}+{jitter_ms}", "-l", loss_percent]
    if rate := round(kbps * 1000 / 8):  # a router's queue is finite, or TCP would never learn of the limit
        faults += ["-b", rate, "-c", max(round(rate * (_QUEUE_SECONDS + delay_ms / 1000)), _LEAST_QUEUE_BYTES)]
    with namespaces(hosts.server, *hosts.nodes), ExitStack() as stack:
        ip(hosts.server, "link add switch type bridge", f"addr add {SERVER_ADDRESS}/24 dev switch")
        ip(hosts.server, "link set switch address 02:00:00:00:00:01 up")
        for index, host in enumerate(hosts.nodes):
            near, far, hub = f"near{index}", f"far{index}", scratch / f"hub{index}"
            ip(hosts.server, f"tuntap add {near} mode tap", f"link set {near} master switch up")
            stack.enter_context(running(host, "vde_switch", "--hub", "--tap", far, "--sock", hub))
            wait_for((hub / "ctl").exists, 10, "vde_switch")
            stack.enter_context(running(hosts.server, "wirefilter", "-v", f"{hub}:tap://{near}", *faults))
            ip(host, f"addr add 10.77.0.{10 + index}/24 dev {far}", f"link set {far} up")
        yield hosts


def ip(host: str, *commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", "-n", host, *command.split()], check=True)
