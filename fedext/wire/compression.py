"""A node sends the change that it has made to the model, in one of three forms:

- `"float16"` sends each value in half precision, which is half the size of float32.
- `"int8"` sends one byte for each value, which is a quarter. Each array also has its least value and a step of (max -
  min) / 255, in 8 bytes. A value is rounded up or down at random, so that its mean is right (Alistarh et al., QSGD,
  NeurIPS 2017).
- `"topk:SHARE"`, such as `"topk:0.01"`, sends that share of the whole model's values, the largest in magnitude. Each
  takes 8 bytes with its index, so the size is twice the share. The rest is kept, and added to the node's next change
  (Stich et al., Sparsified SGD with Memory, NeurIPS 2018).
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fedext.core.arrays import Arrays, Tensor
from fedext.core.errors import SettingError

METHODS = ("float16", "int8", "topk")
_LEVELS = 255
_ENTRY = np.dtype([("index", "<u4"), ("value", "<f4")])


@dataclass(frozen=True)
class Compression:
    method: str
    share: float = 1.0

    @property
    def largest(self) -> float:
        """The largest change that can be written."""
        return float(np.finfo(np.float16 if self.method == "float16" else np.float32).max)

    def encode(self, changes: Arrays, rng: np.random.Generator) -> dict[str, bytes]:
        if self.method == "topk":
            return _largest_entries(changes, self.share)
        if self.method == "int8":
            return {name: _quantised(change.ravel(), rng) for name, change in changes.items()}
        return {name: change.astype("<f2").tobytes() for name, change in changes.items()}


def parse(text: object) -> Compression:
    if text in ("float16", "int8"):
        return Compression(str(text))
    with suppress(ValueError):
        if isinstance(text, str) and text.startswith("topk:") and 0 < (share := float(text[5:])) <= 1:
            return Compression("topk", share)
    raise SettingError(
        f"compression must be float16, int8, or topk: and the share of values to send, as in topk:0.01. It is {text!r}."
    )


def decode(method: str, data: bytes, shape: tuple[int, ...]) -> Tensor:
    """Return a change of this shape. Bytes that are none raise a ValueError or an IndexError."""
    if method == "topk":
        entries, change = np.frombuffer(data, _ENTRY), np.zeros(math.prod(shape), np.float32)
        change[entries["index"]] = entries["value"]
    elif method == "int8":
        least, step = np.frombuffer(data, "<f4", count=2)
        change = least + np.frombuffer(data, np.uint8, offset=8) * step
    else:
        change = np.frombuffer(data, "<f2").astype(np.float32)
    return change.reshape(shape)


def _quantised(values: Tensor, rng: np.random.Generator) -> bytes:
    least, step = scale = np.array([values.min(), (float(values.max()) - float(values.min())) / _LEVELS], "<f4")
    levels = (values - least) / step if step else np.zeros_like(values)
    codes = np.floor(levels)
    codes += rng.random(len(values), np.float32) < levels - codes
    return scale.tobytes() + codes.clip(0, _LEVELS).astype(np.uint8).tobytes()


def _largest_entries(changes: Mapping[str, Tensor], share: float) -> dict[str, bytes]:
    """Of equal values, the first are sent."""
    sizes = np.concatenate([np.abs(change).ravel() for change in changes.values()])
    count = max(1, round(share * len(sizes)))
    sizes.partition(-count)
    threshold = sizes[-count]
    ties = int((sizes[-count:] == threshold).sum())
    encoded = {}
    for name, change in changes.items():
        values = change.ravel()
        is_sent = np.abs(values) > threshold
        tied = np.flatnonzero(np.abs(values) == threshold)[:ties]
        is_sent[tied], ties = True, ties - len(tied)
        entries = np.empty(int(is_sent.sum()), _ENTRY)
        entries["index"], entries["value"] = np.flatnonzero(is_sent), values[is_sent]
        encoded[name] = entries.tobytes()
    return encoded
