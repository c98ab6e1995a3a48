"""A node's state on its disk, with enough of its past to go back with a server that resumes from a checkpoint.

A file holds the state `before` and `after` the `message` that changed it, and the number of the `previous` one that
did. So `before` is right for every message in between. The files that it replaced are in a folder beside it.
"""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from flwr.app import RecordDict

from fedext.core.errors import RunError
from fedext.store.codec import Encoder, reading_archive, write_archive
from fedext.store.files import remove_scratch

FORMAT_VERSION = 1
_MAX_EARLIER_FILES, _MAX_EARLIER_BYTES = 64, 2**28


class _Found(NamedTuple):
    state: RecordDict
    message: int | None
    previous: int | None


class NodeState:
    """Serves one message: first `before`, and then `write` if the state has changed."""

    def __init__(self, path: Path) -> None:
        self._path, self._past = path, path.with_suffix(".earlier")
        self._last: int | None = None
        self._previous: int | None = None

    def before(self, number: int | None) -> RecordDict | None:
        """Return the state that this message is to start from. If it comes again, what followed it is forgotten."""
        if not self._path.exists():
            shutil.rmtree(self._past, ignore_errors=True)  # the state was removed to start afresh
            return None
        found = _read(self._path, number)
        self._last, self._previous = found.message, found.previous
        if number is None or found.message is None or number > found.message:
            return found.state
        undone = [path for message, path in self._earlier() if message >= number]
        found = _read(undone[0], number) if undone else found
        is_kept = found.previous is None or found.previous < number
        # Written at once, so that the next message goes on from here even if this one fails.
        self._last, self._previous = number, found.previous if is_kept else number
        self.write(number, found.state, found.state)
        for path in undone:
            path.unlink()
        if not is_kept:
            raise RunError(
                "The server has gone back further than this node keeps its state, so this task cannot be repeated. "
                "The next one starts from the oldest state that is kept."
            )
        return found.state

    def write(self, number: int | None, before: RecordDict, after: RecordDict) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        remove_scratch(self._path)
        if self._last is not None and self._last != number:
            self._set_aside(self._last)
            self._previous = self._last
        encoder = Encoder()
        states = {"before": encoder.encode(before, {}), "after": encoder.encode(after, {})}
        header = {"format": FORMAT_VERSION, "message": number, "previous": self._previous}
        write_archive(self._path, header | states, encoder)

    def _set_aside(self, message: int) -> None:
        self._past.mkdir(exist_ok=True)
        (copy := self._past / f"{message}.zip").unlink(missing_ok=True)
        try:
            os.link(self._path, copy)
        except OSError:  # a file system without links
            shutil.copyfile(self._path, copy)
        room = min(_MAX_EARLIER_FILES, max(1, _MAX_EARLIER_BYTES // copy.stat().st_size))
        for _, path in self._earlier()[:-room]:
            path.unlink()

    def _earlier(self) -> list[tuple[int, Path]]:
        return sorted((int(path.stem), path) for path in self._past.glob("*.zip") if path.stem.isdecimal())


def _read(path: Path, number: int | None) -> _Found:
    with reading_archive(path, FORMAT_VERSION, "Remove it to start this node's state afresh.") as archive:
        message = archive.document["message"]
        is_again = None not in (number, message) and number <= message
        # Release 0.1.0 did not say, so its `before` is sure only for the message itself.
        previous = archive.document.get("previous", None if message is None else message - 1)
        return _Found(archive.decode("before" if is_again else "after", {}), message, previous)
