"""Packages that only the `huggingface` extra installs."""

from importlib import import_module
from types import ModuleType

from fedext.core.errors import SettingError


def import_extra(module: str, needed_by: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingError(f"{needed_by} needs {error.name}: run pip install 'fedext[huggingface]'.") from error
