"""`fedext supernode` takes the flags of `flower-supernode`, with the same TLS and authentication.

It serves any ClientApp, `NumPyClient`s included, on any SuperLink and under any strategy. The two kinds of node can
train together. It has no Runtime API, so `--host`, `--port` and the `--ssl` flags have no effect, and an AgentApp is
refused.

The warm node rests on calls that are private to Flower, and knows Flower 1.40, 1.41 and 1.42. On another release, and
with `--isolation process`, the command says so and runs Flower's own node. `--max-memory` and `--task-timeout` then
have no effect.
"""

import math
import os
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from fedext.deploy.processes import search_path
from fedext.wire import flower


def run_node(flags: Sequence[str], task_seconds: float | None, memory_mib: float | None) -> None:
    if not flower.knows_fleet_api():
        known = ", ".join(flower.FLEET_API_RELEASES)
        _run_flowers(flags, f"The warm node knows Flower {known}, and this is {metadata.version('flwr')}")
    from fedext.deploy.warm.keeper import Limits
    from fedext.deploy.warm.node import WarmNode
    from fedext.wire import fleet_api

    settings = fleet_api.node_flags(flags)
    if settings.isolation == "process":
        _run_flowers(flags, "With --isolation process, another program runs the ClientApp")
    limits = Limits(task_seconds or math.inf, memory_mib or math.inf, settings.runtime_dependency_install)
    with ExitStack() as stack, suppress(KeyboardInterrupt):  # as with Flower's node, a stop on request is no failure
        if settings.health_server_address:
            stack.enter_context(fleet_api.health_server(settings.health_server_address))
        WarmNode(settings, limits).serve()


def flowers_help() -> str:
    if not flower.knows_fleet_api():
        return "  See 'flower-supernode --help'.\n"
    from fedext.wire import fleet_api

    return fleet_api.node_help()


def _run_flowers(flags: Sequence[str], reason: str) -> NoReturn:
    print(f"{reason}, so flower-supernode runs. It starts a process for each task.", file=sys.stderr, flush=True)
    program = Path(sysconfig.get_path("scripts"), "flower-supernode")
    os.execve(program, [program.name, *flags], os.environ | {"PATH": search_path()})
