"""Tells whether an object that no file holds has changed, so that a study does not keep the runs of an earlier one."""

import sys
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_DEEPEST = 40


def fingerprint(value: Any) -> int:
    """Follow its code, its attributes and the globals of its own module that it names. Libraries count by name."""
    crc = 0
    for piece in _pieces(value, {}, _DEEPEST):
        crc = zlib.crc32(piece if isinstance(piece, bytes) else piece.encode(errors="replace"), crc)
    return crc


def _pieces(value: Any, seen: dict[int, Any], depth: int) -> Iterator[bytes | str]:
    if isinstance(value, str | bytes | int | float | complex | None):
        yield repr(value)
        return
    yield type(value).__qualname__
    if id(value) in seen or not depth:
        return
    seen[id(value)] = value  # holding it keeps that id its own
    if hasattr(value, "detach") and hasattr(value, "numpy") and not isinstance(value, type):
        value = value.detach().cpu().float().numpy()
    if hasattr(value, "tobytes") and not isinstance(value, type):
        yield value.tobytes()
        return
    for part in _parts(value):
        yield from _pieces(part, seen, depth - 1)


def _parts(value: Any) -> list[Any]:
    match value:
        case CodeType():  # without its file and lines, which change each time that a cell is run
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType() if _is_users(value.__module__) and not value.__code__.co_filename.startswith(_INSTALLED):
            named = [value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__]
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, named]
        case type() if _is_users(value.__module__):
            own = {name: one for name, one in vars(value).items() if name[0] != "_" or isinstance(one, FunctionType)}
            return [value.__name__, own, value.__bases__]
        case FunctionType() | type():
            return [value.__module__, value.__qualname__]
        case MethodType() | classmethod() | staticmethod():
            return [value.__func__, getattr(value, "__self__", None)]
        case property():
            return [value.fget]
        case partial():
            return [value.func, value.args, value.keywords]
        case Mapping():
            return list(value.items())
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(map(repr, value))
    if type(value).__name__ == "module":
        return [value.__name__]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [type(value), getattr(value, "__dict__", None), slots]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_in(inner))


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if module == "__main__" or module not in sys.modules:
        return True
    return bool(file) and not str(file).startswith(_INSTALLED) and str(module).partition(".")[0] != "fedext"
