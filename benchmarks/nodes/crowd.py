"""Many warm nodes in one process: python -m benchmarks.nodes.crowd JOURNAL BUNDLE...

Each is the real node with its own key and connections, but it calls the app itself and has no worker. Now and then
one leaves in the middle of a task, and comes back later.
"""

import logging
import random
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from flwr.app import Context, Message

from benchmarks.nodes.tally.tally_app import client_app
from fedext.deploy.bundles import DeviceBundle, address
from fedext.deploy.warm.keeper import Keeper, Limits
from fedext.deploy.warm.node import WarmNode
from fedext.wire import fleet_api

TASKS_PER_ABSENCE, ABSENCE_SECONDS = 200, 20


class Leaving(Exception):
    pass


class InThread(Keeper):
    def __init__(self, *_: object) -> None:
        self._tasks = 0

    def handle(self, request: Message, context: Context, *_: Any, **__: Any) -> tuple[Message, Context]:
        if random.randrange(TASKS_PER_ABSENCE) == 0:
            raise Leaving
        return client_app(request, context), context

    def tend(self, reply: Message) -> None:
        pass

    def close(self) -> None:
        pass


def come_and_go(flags: Any) -> None:
    while True:
        with suppress(Leaving):
            WarmNode(flags, Limits(), InThread).serve()
        time.sleep(random.uniform(0, 2 * ABSENCE_SECONDS))


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    journal, *folders = sys.argv[1:]
    for bundle in (DeviceBundle.read(Path(folder)) for folder in folders):
        given = ["--superlink", address(bundle.host, bundle.port), "--root-certificates", str(bundle.authority)]
        given += ["--auth-supernode-private-key", str(bundle.key), "--node-config", f'journal="{journal}"']
        threading.Thread(target=come_and_go, args=(fleet_api.node_flags(given),), daemon=True).start()
    threading.Event().wait()
