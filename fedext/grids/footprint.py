"""Tells whether a program has changed what it holds, such as a list in a closure or a global model.

A copy of the process would keep such a change to itself. So only work that leaves no trace may go to one.
"""

import gc
import io
import logging
import random
import socket
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fedext.grids.shipping import is_users

_MOST_OBJECTS, _MOST_ITEMS, _MOST_NUMBERS = 4000, 1024, 4096
_PLAIN = {int, float, bool, str, bytes, type(None)}
_IGNORED = (logging.Logger, BuiltinFunctionType, CodeType)


class Footprint:
    """What can be reached from `root`, nearest first and within limits, but not through a library's globals."""

    def __init__(self, root: object) -> None:
        self._held, self._marks = {id(root): root}, list[object]()  # held, so that no other object takes an id
        waiting = deque([root])
        while waiting and len(self._held) < _MOST_OBJECTS:
            mark, inner = _look_at(waiting.popleft())
            self._marks += mark, [one if type(one) in _PLAIN else id(one) for one in inner]
            for one in inner:
                if type(one) not in _PLAIN and id(one) not in self._held:
                    self._held[id(one)] = one
                    waiting.append(one)

    def is_that_of(self, root: object) -> bool:
        return Footprint(root)._marks == self._marks


def _look_at(value: Any) -> tuple[object, list[Any]]:
    """Return its own state, and the objects that it holds."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in (tuple, list, dict, set, deque) and len(value) > _MOST_ITEMS:
        return len(value), list(islice(value.values() if kind is dict else value, 8))
    if kind is FunctionType:
        names = _names_in(value.__code__) if is_users(value.__module__) else ()
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__, *vars(value).values()]
        return None, [*own, *map(value.__globals__.get, names)]
    if issubclass(kind, ModuleType | type):
        is_own = is_users(value.__module__ if issubclass(kind, type) else vars(value).get("__name__"))
        return None, [one for name, one in vars(value).items() if name == "__call__" or name[:2] != "__"] * is_own
    if torch and issubclass(kind, torch.Tensor):
        return value.is_inference() or value._version, []
    if torch and kind is torch.Generator:
        return zlib.crc32(value.get_state().numpy()), []
    return _state_of(value), [] if issubclass(kind, _IGNORED) else gc.get_referents(value)


def _state_of(value: Any) -> object:
    """Return what is kept out of Python's sight. A new object stands for a state that cannot be read."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return value.flat[:_MOST_NUMBERS].tobytes()
    if issubclass(kind, np.random.BitGenerator):
        return repr(value.state)
    if kind is random.Random:
        return value.getstate()
    if issubclass(kind, io.IOBase):
        with suppress(OSError, ValueError):  # it is a stream, or closed
            return value.tell()
    elif issubclass(kind, Iterator | socket.socket):
        return object()
    return len(value) if kind.__module__ in ("builtins", "array") and issubclass(kind, Sized) else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
