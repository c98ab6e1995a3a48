"""The files in a user's folder, and their text."""

import os
import unicodedata
from collections.abc import Collection
from pathlib import Path

from fedext.core.errors import SettingError
from fedext.core.text import decode

MAX_FILES = 2_000_000


def existing(folder: Path | None, dataset: str, holding: str) -> Path:
    if folder is None:
        raise SettingError(f"--dataset {dataset} needs --data-dir, a folder of {holding}.")
    if not folder.is_dir():
        fault = "is not a folder" if folder.exists() else "does not exist"
        raise SettingError(f"{folder} {fault}. Point --data-dir at a folder of {holding}.")
    return folder


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """List them at any depth, in the same order on every system."""
    files, waiting, seen = [], [folder], set()
    while waiting:
        if (place := waiting.pop()).resolve() in seen:  # links can form a loop
            continue
        seen.add(place.resolve())
        entries = _entries(place)
        waiting += [Path(entry) for entry in reversed(entries) if entry.is_dir()]
        files += [path for e in entries if not e.is_dir() and (path := place / e.name).suffix.lower() in suffixes]
        if len(files) > MAX_FILES:
            raise SettingError(f"{folder} has over {MAX_FILES:,} files, the limit. Load it through module:function.")
    if odd := next((path for path in files if not path.is_file()), None):
        raise SettingError(f"{odd} is a broken link, or not a plain file. Remove it.")
    return files


def name_of(path: Path) -> str:
    """macOS stores an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", path.name)


def read_text(path: Path) -> str:
    """Return the same text for any of the usual encodings and line ends."""
    try:
        text = decode(path.read_bytes(), path, errors="replace")
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise SettingError(f"{path} is not text. Remove it, or save it in UTF-8.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Leave out what operating systems and editors put there."""
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "~$"))]
    except OSError as error:
        raise SettingError(f"Cannot read {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: unicodedata.normalize("NFC", entry.name))
