"""Code that is imported on demand: what a user names as "module:name", and the packages of an extra."""

import sys
import zlib
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from fedext.core.errors import SettingError, cause_in

_PROVIDED: dict[str, tuple[Any, int]] = {}


def provide(objects: Mapping[str, tuple[Any, int]]) -> None:
    """Let references stand for objects that no file holds, such as a notebook's. Each has its fingerprint."""
    _PROVIDED.update(objects)


def search_in(folder: Path) -> None:
    """Look for modules there too, after those that are installed."""
    if str(folder.resolve()) not in sys.path:
        sys.path.append(str(folder.resolve()))


def resolve(reference: str) -> Any:
    """Import it, from the working folder too."""
    if reference in _PROVIDED:
        return _PROVIDED[reference][0]
    module, _, attribute = reference.partition(":")
    if module == "python":
        raise ImportError("it stands for an object that a program gave to fedext.compare, and only that one has it")
    search_in(Path.cwd())
    return getattr(import_module(module), attribute)


def load(option: str, reference: str) -> Any:
    """Resolve what an option names, or say in one line why not."""
    try:
        return resolve(reference)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and reference.startswith(f"{error.name}")
        hint = ". Put its file beside the experiment file, or in the working folder." if is_absent else ""
        hint = f". Write {reference.replace('.py:', ':')}." if ".py:" in reference else hint
        raise SettingError(f"Cannot load {option} {reference}: {type(error).__name__}: {error}{hint}") from error


def source_digest(reference: str) -> int:
    """Tell whether the module's own file has changed. What it imports is not followed."""
    if reference in _PROVIDED:
        return _PROVIDED[reference][1]
    module: Any = sys.modules.get(reference.partition(":")[0])
    try:
        return zlib.crc32(module.__loader__.get_data(module.__file__))  # a worker may have been sent it, without a file
    except (AttributeError, OSError, TypeError):
        return 0


def import_extra(module: str, needed_by: str) -> ModuleType:
    """Import a package that only the `huggingface` extra installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingError(
            f"{needed_by} needs {error.name}: run pip install '.[huggingface]' in a copy of fedext's repository."
        ) from error


def import_torchvision(needed_by: str) -> ModuleType:
    try:
        return import_module("torchvision")
    except (ImportError, RuntimeError, AttributeError) as error:  # the last two, if it was built for another PyTorch
        state = "" if isinstance(error, ModuleNotFoundError) else f", which fails to load ({cause_in(error)})"
        raise SettingError(
            f"{needed_by} needs torchvision{state}: run pip install torchvision. If your PyTorch is a vendor's, "
            "install that vendor's torchvision instead, or pip would replace it."
        ) from error
