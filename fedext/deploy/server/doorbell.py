"""Tells warm nodes when there is work, so that they need not keep asking the SuperLink.

The bell takes no message: one that was handed to a connection that has since died would be lost. And it reads the
SuperLink's database, so it rings for any ServerApp, and 200 idle nodes cost the SuperLink nothing.
"""

import asyncio
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from fedext.wire import fleet_api

_LOOK_SECONDS = 0.01


class Doorbell:
    """Use it from one event loop."""

    def __init__(self, database: Path) -> None:
        self._address = f"{database.resolve().as_uri()}?mode=ro"
        self._waiting: dict[asyncio.Future[bool | None], int] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def wait(self, node: int, seconds: float) -> bool | None:
        """Say whether the node has work by then, or return None if that cannot be known."""
        rung = asyncio.get_running_loop().create_future()
        self._waiting[rung] = node
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            await asyncio.wait([rung], timeout=seconds)
        finally:
            self._waiting.pop(rung, None)
        return rung.result() if rung.done() else False

    async def _watch(self) -> None:
        try:
            with closing(sqlite3.connect(self._address, timeout=0, uri=True)) as database:
                seen, addressed = None, set[int]()
                while self._waiting:
                    if (changes := database.execute("PRAGMA data_version").fetchall()) != seen:
                        rows = database.execute(fleet_api.NODES_WITH_MAIL, [time.time()]).fetchall()
                        seen, addressed = changes, {node % 2**64 for (node,) in rows}
                    for rung in [rung for rung, node in self._waiting.items() if node in addressed]:
                        rung.set_result(True)
                        del self._waiting[rung]
                    await asyncio.sleep(_LOOK_SECONDS)
        except sqlite3.Error:
            for rung in self._waiting:
                rung.set_result(None)
            self._waiting.clear()
