"""Only the weights in an upload are compressed.

- Downloads travel as they are. So do running statistics, counters, and attachments such as FedADM's gradient.
- With top-k, each node keeps what it has not sent in `context.state`, which takes a float32 copy of the model. A
  simulation holds one for every node that has trained, and so does its checkpoint. What a rarely used node has kept
  grows stale, and a reply that the server drops loses what it carried.
- An upload with a change that is not finite, or too large for its form, is sent plain, so that the server can say what
  is wrong with it.
- A config with `clipping_norm` is refused, because a compressed update can be longer than the clipped one. Flower's
  `fixedclipping_mod` and its client-side central privacy use that key.
- For a bfloat16 model, use top-k only with `exchange="trainable"`. Otherwise the rounding of the server's float32 copy
  is fed back as if it were a change.
"""

# Arrays are packed just before they travel and unpacked as they arrive, so no strategy or client sees them packed. A
# request's config says how: `upload-compression` names a method, and `bfloat16-arrays` lists those of the model's
# arrays that go both ways in two bytes. A packed array has its own `stype`.

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedext.core import keys
from fedext.core.arrays import Layout, Tensor, narrow
from fedext.core.errors import SettingError
from fedext.wire import compression, flower, records
from fedext.wire.compression import Compression

UNSENT_KEY = "fedext-unsent"  # in a node's `context.state`: what top-k has yet to send
_PREFIX, _BFLOAT16 = "fedext.", "bfloat16"
_CLIPPING_NORM = "clipping_norm"  # by which Flower's central differential privacy has nodes clip
_NO_ARRAYS = ArrayRecord()


class FirstArrays(ArrayRecord):
    """A run's first arrays, with the `config` that each request for them must carry."""

    def __init__(self, arrays: ArrayRecord | None = None, config: Mapping[str, Any] | None = None) -> None:
        super().__init__(dict(arrays or {}))
        vars(self)["config"] = ConfigRecord(dict(config or {}))

    config: ConfigRecord


def pack_request(request: Message, method: str | None = None, exact: Collection[str] = ()) -> Message:
    """On the server. The request itself is left as it is. `exact` names arrays that must not be compressed."""
    config = records.config_of(request.content)
    halved = set(config.get(keys.BFLOAT16_ARRAYS, ()))
    if not (method or halved):
        return request
    if method and _CLIPPING_NORM in config:
        raise SettingError(
            "A compressed update can be longer than the norm that its node clipped it to, which would break this "
            "strategy's privacy. Leave out compression."
        )
    content = records.detach(request.content)
    if method:
        if not records.config_records(content):
            content["config"] = ConfigRecord()
        told = next(iter(records.config_records(content).values()))
        told[keys.COMPRESSION] = method
        if exact:  # by position, which a NumPyClient's layout keeps
            told[keys.EXACT_ARRAYS] = json.dumps([i for i, name in enumerate(_model_in(content)) if name in exact])
    _halve(_model_in(content), halved)
    return flower.copy_message(request, content)


class Unpacker:
    """On the server. It warns once if a node has not compressed what it was asked to."""

    def __init__(self, method: str | None) -> None:
        self._expects_packing = method is not None

    def unpack(self, reply: Message, request: Message) -> None:
        """Work in place. What is damaged is left for the reply checks."""
        arrays = _model_in(reply.content) if reply.has_content() else _NO_ARRAYS
        packed = {name: array for name, array in flower.entries(arrays).items() if array.stype.startswith(_PREFIX)}
        if self._expects_packing and arrays and not packed:
            self._expects_packing = False
            flower.log.warning(
                "Node %d did not compress its upload. A real node needs fedext.clients.compression_mod among its "
                "app's mods, and changes that are finite.",
                reply.metadata.src_node_id,
            )
        sent = records.decode(_model_in(request.content)) if packed else {}
        for name, array in packed.items():
            with suppress(ValueError, IndexError, KeyError), np.errstate(all="ignore"):
                base, method = sent[name], array.stype.removeprefix(_PREFIX)
                if method in compression.METHODS:
                    change = compression.decode(method, array.data, base.shape)
                    total = change.astype(np.promote_types(base.dtype, change.dtype), copy=False)
                    arrays[name] = _plain(narrow(np.add(total, base, out=total), base.dtype))
                elif method == _BFLOAT16:
                    arrays[name] = _plain(_widened(array.data).reshape(base.shape))


@dataclass(frozen=True)
class Unpacked:
    """On a node: a request as its app should see it, and how the reply must be packed."""

    request: Message
    method: Compression | None
    halved: frozenset[str]
    model: ArrayRecord
    exact: list[int]

    @classmethod
    def of(cls, request: Message) -> Self | None:
        """Return None if nothing is to be done. That includes what comes out of here, so mods may be nested."""
        config = records.config_of(request.content)
        if keys.COMPRESSION not in config and keys.BFLOAT16_ARRAYS not in config:
            return None
        content = records.detach(request.content)
        for record in records.config_records(content).values():
            for key in (keys.COMPRESSION, keys.EXACT_ARRAYS, keys.BFLOAT16_ARRAYS):
                record.pop(key, None)
        model = _model_in(content)
        halved = frozenset(name for name, array in model.items() if array.stype == _PREFIX + _BFLOAT16)
        for name in halved:
            model[name] = _plain(_widened(model[name].data).reshape(model[name].shape))
        method = compression.parse(config[keys.COMPRESSION]) if keys.COMPRESSION in config else None
        exact = json.loads(config.get(keys.EXACT_ARRAYS, "[]"))
        return cls(flower.copy_message(request, content), method, halved, records.detach_record(model), exact)

    def pack(self, reply: Message, state: RecordDict, seed: int) -> None:
        """Work in place. `state` is the node's, and `seed` decides the rounding."""
        if reply.has_content():
            reply.content = records.detach(reply.content)
            arrays = _model_in(reply.content)
            if self.method:
                self._compress(arrays, self.method, state, np.random.default_rng(seed))
            _halve(arrays, self.halved)

    def _compress(self, arrays: ArrayRecord, method: Compression, state: RecordDict, rng: np.random.Generator) -> None:
        """Statistics and counters stay exact. So does what the server would reject, which it can then explain."""
        layout = Layout.of(model := records.decode(self.model), self.exact)
        sent = {name: model[own] for name, own in self._names_for(arrays).items() if layout.is_weight(own)}
        trained, is_fed_back = records.decode(arrays), method.method == "topk"
        unsent = records.array_records(state).get(UNSENT_KEY, ArrayRecord())
        owed = records.decode(unsent) if is_fed_back else {}
        changes = {}
        for name, base in sent.items():
            new = trained.get(name, np.empty(0))
            is_float = base.dtype.kind == new.dtype.kind == "f"
            if is_float and new.size and new.shape == base.shape:
                wide = np.promote_types(base.dtype, np.float32)
                changes[name] = np.asarray(np.subtract(new, base, dtype=wide) + owed.get(name, 0))
        if not changes or not all(np.abs(change).max() <= method.largest for change in changes.values()):
            return
        for name, data in method.encode(changes, rng).items():
            arrays[name] = Array(str(sent[name].dtype), sent[name].shape, _PREFIX + method.method, data)
            if is_fed_back:
                rest = changes[name] - compression.decode(method.method, data, sent[name].shape)
                unsent[name] = _plain(np.asarray(rest, np.float32))
        if is_fed_back:
            state[UNSENT_KEY] = unsent

    def _names_for(self, arrays: ArrayRecord) -> dict[str, str]:
        """Map the reply's names to the request's. A NumPyClient's positions close up over frozen arrays."""
        listed = records.config_of(self.request.content).get(keys.FROZEN_ARRAYS)
        if not isinstance(listed, str) or len(arrays) == len(self.model):
            return {name: name for name in self.model}
        frozen = set(json.loads(listed))
        kept = (name for position, name in enumerate(self.model) if position not in frozen)
        return {str(position): name for position, name in enumerate(kept)}


def _model_in(content: RecordDict) -> ArrayRecord:
    return next(iter(records.array_records(content).values()), _NO_ARRAYS)


def _plain(array: Tensor) -> Array:
    return records.encode({"": array})[""]


def _halve(record: ArrayRecord, names: set[str] | frozenset[str]) -> None:
    """bfloat16 is the upper half of a float32. Round to the nearest, and ties to the even one, as PyTorch does."""
    chosen = ArrayRecord({n: a for n, a in record.items() if n in names and not a.stype.startswith(_PREFIX)})
    for name, array in records.decode(chosen).items():
        bits = np.ascontiguousarray(array, "<f4").view("<u4")
        rounded = np.where(np.isnan(array), 0x7FC0, (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16)
        record[name] = Array(_BFLOAT16, array.shape, _PREFIX + _BFLOAT16, rounded.astype("<u2").tobytes())


def _widened(data: bytes) -> Tensor:
    return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
