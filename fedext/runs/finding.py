"""Where the runs are, in the folders that a user names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from fedext.core.errors import SettingError
from fedext.runs.history import SUPERSEDED
from fedext.store.folder import RUN_FILE


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """Expand folders that hold several runs, in the order in which those began."""
    found: dict[Path, Path] = {}
    for folder in folders:
        files = [folder / RUN_FILE] if (folder / RUN_FILE).exists() else list(folder.glob(f"*/{RUN_FILE}"))
        files = [file for file in files if file.parent != folder / SUPERSEDED]
        if not files:
            raise SettingError(f"There is no run in {folder}: neither it nor a folder in it holds {RUN_FILE}.")
        for file in sorted(files, key=lambda file: (file.stat().st_mtime_ns, file)):
            found.setdefault(file.parent.resolve(), file.parent)
    return list(found.values())


def latest_run(folder: Path) -> Path | None:
    """Return the run that was last begun or resumed, of a folder and those in it. An app may make several."""
    files = [*folder.glob(RUN_FILE), *folder.glob(f"*/{RUN_FILE}")]
    return max(files, key=lambda file: file.stat().st_mtime_ns).parent if files else None


def find_run(folder: Path) -> Path:
    """Return the folder if it is a run, or else the only run that it holds."""
    first, *others = find_runs(find_comparisons(folder) or [folder])
    if others:
        raise SettingError(f"{folder} holds several runs. Name one, such as {first}.")
    return first


def find_comparisons(folder: Path, depth: int = 6) -> list[Path]:
    """Return the folder itself if it is a run or holds runs, and otherwise those below it that hold runs."""
    if not depth or not folder.is_dir():
        return []
    inner = [path for path in folder.iterdir() if path.name != SUPERSEDED and not path.name.startswith(".")]
    if any(os.path.exists(path / RUN_FILE) for path in (folder, *inner)):  # noqa: PTH110, as it may be unreadable
        return [folder]
    inner.sort(key=lambda path: re.sub(r"(?<![.\d])\d+", lambda digits: digits[0].zfill(20), path.name))
    return [found for path in inner if not path.is_symlink() for found in find_comparisons(path, depth - 1)]
