"""Looks at the processes that a test has started, and finds ports for them."""

import random
import socket
import subprocess
import time
from contextlib import suppress


def quiet_port():
    """Return a free port whose successor is free too, as Flower 1.39 needs.

    Both lie below the ports that Linux hands out, so that no connection of another test takes them in the meantime.
    """
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000, 2)
        with suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port


def living():
    """Return the parent and the command of each process, zombies aside."""
    with subprocess.Popen(["ps", "-A", "-ww", "-o", "pid=,ppid=,stat=,args="], stdout=subprocess.PIPE, text=True) as ps:
        rows = [line.split(None, 3) for line in ps.stdout]
    return {int(row[0]): (int(row[1]), row[-1]) for row in rows if row[2][0] != "Z" and int(row[0]) != ps.pid}


def descendants(pid):
    processes, found = living(), {}
    while new := {p: cmd for p, (parent, cmd) in processes.items() if p not in found and parent in {pid, *found}}:
        found |= new
    return found


def wait_until(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.1)
    return True
