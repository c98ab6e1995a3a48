"""Tells warm nodes when there is work, so that they need not keep asking the SuperLink.

The bell takes no message: one that was handed to a connection that has since died would be lost. And it reads the
SuperLink's database, so it rings for any ServerApp, and 200 idle nodes cost the SuperLink nothing.
"""

import asyncio
from pathlib import Path

from fedext.wire import fleet_api
from fedext.wire.peephole import Peephole

_LOOK_SECONDS = 0.015


class Doorbell:
    """Use it from one event loop."""

    def __init__(self, database: Path) -> None:
        self._peephole = Peephole(database, fleet_api.NODES_WITH_MAIL)
        self._waiting: dict[asyncio.Future[bool | None], int] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def wait(self, node: int, seconds: float) -> bool | None:
        """Say whether the node has work by then, or return None if that cannot be known."""
        rung = asyncio.get_running_loop().create_future()
        self._waiting[rung] = node - 2**64 * (node >= 2**63)  # as SQLite has it
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            await asyncio.wait([rung], timeout=seconds)
        finally:
            self._waiting.pop(rung, None)
        return rung.result() if rung.done() else False

    async def _watch(self) -> None:
        while self._waiting:
            addressed = self._peephole.look()
            for rung, node in list(self._waiting.items()) if addressed != set() else ():
                if addressed is None or node in addressed:
                    rung.set_result(None if addressed is None else True)
                    del self._waiting[rung]
            await asyncio.sleep(_LOOK_SECONDS)
