"""The zip file holds `state.json`, with a `format` of its own, and the byte strings that this names by digest.

An array is stored as the bytes of a `.npy` file, and a model that many tasks share is stored once. Unlike a pickle, the
file can name no code. It can only fill in dataclasses that the reader knows, and their constructors are not called.
"""

# In state.json, JSON's own values stand for themselves, and anything else is {kind: contents}.

import dataclasses
import json
import math
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from random import Random
from typing import Any, get_args, get_type_hints

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from fedext.core.arrays import Tensor
from fedext.core.errors import FedextError, SettingError
from fedext.core.selection import NodeSet
from fedext.core.stored import former_values
from fedext.store import blobs
from fedext.store.blobs import Blob, Blobs
from fedext.store.files import refuse_newer, replacing
from fedext.wire import flower, records

_INDEX = "state.json"
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, NodeSet)}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, OrderedDict, Counter, ArrayRecord, ConfigRecord, MetricRecord, RecordDict)
}
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_AS_THEY_ARE = {type(None), bool, int, str}


class NotPlain(Exception):
    """The message names a type that cannot be saved."""


def classes_within(roots: Iterable[Any]) -> dict[str, type]:
    """Find the dataclasses and enums among `roots`, and among the types of their fields. The first of a name wins."""
    found: dict[str, type] = {}
    waiting = deque(roots)
    while waiting:
        kind = waiting.popleft()
        waiting.extend(get_args(kind))
        is_data = isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, Enum))
        if is_data and kind.__name__ not in found:
            found[kind.__name__] = kind
            with suppress(NameError):  # a type that is imported for type checkers alone
                waiting.extend(get_type_hints(kind).values())
    return found


class Encoder:
    """Collects byte strings in `blobs` by their digest, so that a model that many tasks share is kept once."""

    def __init__(self) -> None:
        self.blobs: dict[str, Blob] = {}
        self._digests: dict[int, tuple[bytes, str]] = {}  # by id; holding the bytes keeps that id theirs
        self._classes: Mapping[str, type] = {}

    def encode(self, value: Any, classes: Mapping[str, type]) -> Any:
        self._classes = classes
        return self._one(value)

    def _one(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return self._all(value)
        if _COLLECTIONS.get(name := kind.__name__) is kind:
            return {name: self._all(value)}
        if _MAPPINGS.get(name) is kind:
            return {name: [self._all(value.keys()), self._all(value.values())]}
        if self._classes.get(name) is kind:
            if isinstance(value, Enum):
                return {"enum": [name, value.name]}
            return {"class": [name, {f.name: self._one(getattr(value, f.name)) for f in dataclasses.fields(value)}]}
        return self._other(value)

    def _other(self, value: Any) -> Any:
        match value:
            case bytes():
                return {"bytes": self._keep(value)}
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return self._array(value)
            case Array():
                return {"Array": self._all([value.dtype, tuple(value.shape), value.stype, value.data])}
            case deque():
                return {"deque": [self._all(value), value.maxlen]}
            case defaultdict(default_factory=type() as default) if default in _DEFAULTS.values():
                return {"defaultdict": [default.__name__, self._one(dict(value))]}
            case Random():
                return {"Random": self._one(value.getstate())}
            case Message():
                body = value.content if value.has_content() else (int(value.error.code), value.error.reason)
                return {"Message": [flower.address_of(value), self._one(body)]}
        raise NotPlain(type(value).__qualname__)

    def _all(self, values: Iterable[Any]) -> list[Any]:
        return [value if type(value) in _AS_THEY_ARE else self._one(value) for value in values]

    def _array(self, array: Tensor | np.generic) -> Any:
        data = records.bytes_behind(array)
        kind = "scalar" if isinstance(array, np.generic) else "array" if array.flags.writeable else "view"
        return {kind: self._add(blobs.blob_of(array)) if data is None else self._keep(data)}

    def _keep(self, data: bytes) -> str:
        if id(data) not in self._digests:
            self._digests[id(data)] = (data, self._add((data,)))
        return self._digests[id(data)][1]

    def _add(self, blob: Blob) -> str:
        self.blobs.setdefault(digest := blobs.digest_of(blob), blob)
        return digest


class Decoder:
    """Data that an `Encoder` did not write raises whatever error it runs into."""

    def __init__(self, stored: Blobs, classes: Mapping[str, type]) -> None:
        self._blobs, self._classes = stored, classes

    def decode(self, value: Any) -> Any:
        if type(value) is list:
            return [self.decode(item) if type(item) in (list, dict) else item for item in value]
        if type(value) is not dict:
            return value
        ((kind, contents),) = value.items()
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self.decode(contents))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(*self.decode(contents), strict=True)))
        return self._other(kind, contents)

    def _other(self, kind: str, contents: Any) -> Any:
        match kind:
            case "float":
                return float(contents)
            case "bytes":
                return self._blobs.shared(contents)
            case "view":
                return records.view_of(self._blobs.shared(contents))
            case "array":
                return self._blobs.own_array(contents)
            case "scalar":
                return records.view_of(self._blobs.shared(contents))[()]
            case "Array":
                return Array(*self.decode(contents))
            case "deque":
                return deque(*self.decode(contents))
            case "defaultdict":
                return defaultdict(_DEFAULTS[contents[0]], self.decode(contents[1]))
            case "Random":
                generator = Random()
                generator.setstate(self.decode(contents))
                return generator
            case "Message":
                body = self.decode(contents[1])
                return flower.message_at(contents[0], body if isinstance(body, RecordDict) else Error(*body))
            case "enum":
                return vars(self._classes[contents[0]])["_member_map_"][contents[1]]
            case "class":
                return self._instance(self._classes[contents[0]], contents[1])
        raise ValueError(f"{kind!r} is no kind of value")

    def _instance(self, kind: Any, fields: Mapping[str, Any]) -> Any:
        names = {field.name for field in dataclasses.fields(kind)}
        values = {name: self.decode(value) for name, value in fields.items()}
        if added := names - values.keys():
            values |= {name: value for name, value in former_values(kind).items() if name in added}
        if differing := values.keys() ^ names:
            raise ValueError(f"{kind.__name__} has other fields now: {', '.join(sorted(differing))}")
        instance = object.__new__(kind)
        for name, value in values.items():
            object.__setattr__(instance, name, value)
        return instance


def write_archive(path: Path, document: Mapping[str, Any], encoder: Encoder) -> None:
    """`document` is JSON with a `format`, and may hold what `encoder` has returned."""
    with replacing(path, durable=True) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX), json.dumps(document, allow_nan=False, separators=(",", ":")))
        for digest, blob in encoder.blobs.items():
            blobs.write(archive, digest, blob)


class Archive:
    def __init__(self, file: zipfile.ZipFile, path: Path) -> None:
        self._blobs = Blobs(file, path)
        self.document: dict[str, Any] = json.loads(file.read(_INDEX))

    def decode(self, key: str, classes: Mapping[str, type]) -> Any:
        return Decoder(self._blobs, classes).decode(self.document[key])


@contextmanager
def reading_archive(path: Path, format_version: int, advice: str) -> Iterator[Archive]:
    """Any error in the block is put down to the file. Zip's checksums find damage to the bytes."""
    try:
        with zipfile.ZipFile(path) as file:
            archive = Archive(file, path)
            refuse_newer(path, archive.document["format"], format_version)
            yield archive
    except (FedextError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise SettingError(f"{path} is damaged ({type(error).__name__}: {error}). {advice}") from error
