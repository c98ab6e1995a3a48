"""Carries the user's own modules to workers, since a cluster's machines need share no disk."""

import site
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Self

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def _own_file(name: str) -> str | None:
    module = sys.modules.get(name)
    spec = vars(module).get("__spec__") if type(module) is ModuleType else None
    if spec is None or spec.name != name or name.partition(".")[0] == "fedext" or not spec.has_location:
        return None
    return spec.origin if spec.origin.endswith(".py") and not spec.origin.startswith(_INSTALLED) else None


def is_users(module: str | None) -> bool:
    """Say whether code of this module is the user's own: neither installed nor fedext's."""
    return module == "__main__" or module not in sys.modules or _own_file(str(module)) is not None


class Sources(MetaPathFinder, SourceLoader):  # type: ignore[misc]  # its bases disagree in typeshed
    """At the end of a worker's `sys.meta_path`, it serves the modules that the worker does not find by itself."""

    def __init__(self, files: Mapping[str, str], texts: Mapping[str, bytes]) -> None:
        self._files, self._texts = files, texts

    @classmethod
    def imported(cls) -> Self:
        """Collect the Python files that this process has imported from outside its installed packages."""
        files, texts = {}, {}
        for name in list(sys.modules):
            if file := _own_file(name):
                with suppress(OSError):
                    texts[file], files[name] = Path(file).read_bytes(), file
        return cls(files, texts)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._files:
            return spec_from_loader(name, self)
        is_folder = any(other.startswith(f"{name}.") for other in self._files)  # one without an __init__.py
        return ModuleSpec(name, None, is_package=True) if is_folder else None

    def get_filename(self, fullname: str) -> str:
        return self._files[fullname]

    def get_data(self, path: str) -> bytes:
        if path not in self._texts:
            raise FileNotFoundError(f"{path} is not on this machine, and only Python modules are sent to workers.")
        return self._texts[path]
