"""A look into a SuperLink's database. It takes microseconds, where asking the SuperLink takes 10 ms of its one core.

What it shows is only a hint of when to ask.
"""

import sqlite3
import time
from pathlib import Path
from typing import Any

DATABASE_VARIABLE = "FEDEXT_SUPERLINK_DATABASE"  # `fedext deploy server` sets it for its ServerApp


class Peephole:
    """One thread at a time may look. `query` gives one column, and takes the time as its parameter."""

    def __init__(self, database: Path, query: str) -> None:
        self._address, self._query = f"{database.resolve().as_uri()}?mode=ro", query
        self._database: sqlite3.Connection | None = None
        self._changes: object = None
        self._seen: set[Any] = set()

    def look(self) -> set[Any] | None:
        """Return None if the database cannot be read just now."""
        try:
            if self._database is None:
                self._database = sqlite3.connect(self._address, timeout=0, uri=True, check_same_thread=False)
            if (changes := self._database.execute("PRAGMA data_version").fetchall()) != self._changes:
                self._seen = {value for (value,) in self._database.execute(self._query, [time.time()])}
                self._changes = changes
        except sqlite3.Error:
            self.close()
            return None
        return self._seen

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
        self._database = self._changes = None
