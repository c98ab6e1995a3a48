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


class Sources(MetaPathFinder, SourceLoader):  # type: ignore[misc]  # its bases disagree in typeshed
    """At the end of a worker's `sys.meta_path`, it serves the modules that the worker does not find by itself."""

    def __init__(self, files: Mapping[str, str], texts: Mapping[str, bytes]) -> None:
        self._files, self._texts = files, texts

    @classmethod
    def imported(cls) -> Self:
        """Collect the Python files that this process has imported from outside its installed packages."""
        installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
        files, texts = {}, {}
        for name, module in list(sys.modules.items()):
            spec = vars(module).get("__spec__") if type(module) is ModuleType else None
            if spec is None or spec.name != name or name.partition(".")[0] == "fedext":
                continue
            if spec.has_location and spec.origin.endswith(".py") and not spec.origin.startswith(installed):
                with suppress(OSError):
                    texts[spec.origin], files[name] = Path(spec.origin).read_bytes(), spec.origin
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
