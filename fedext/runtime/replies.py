"""Checks a reply before any strategy sees it.

A reply that is broken raises `BadReply`, which costs one task. A client that does not speak the strategy's
protocol raises `RunError`, since every later reply would be as useless.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedext.core import keys
from fedext.core.arrays import Arrays, Tensor
from fedext.core.decisions import Send
from fedext.core.errors import RunError
from fedext.wire import records


class BadReply(Exception):
    """The message says what is wrong with the reply."""


def read_examples(metrics: Mapping[str, Any], key: str, node: int) -> float:
    examples = _number(metrics, key, node, "len(dataset)")
    if examples < 0:
        raise BadReply(f"{key!r} is {examples}")
    return examples


def check_instructions(metrics: Mapping[str, Any], send: Send, sent: Mapping[str, Any]) -> None:
    """Make sure that the node did as it was told. `sent` is the request's config."""
    for key in [*([keys.LOCAL_STEPS] if send.steps is not None else []), *send.instructions]:
        if key not in sent:
            continue
        is_list = isinstance(sent[key], list)
        asked = len(sent[key]) if is_list else sent[key]
        done = _number(metrics, key, send.node, f"len(config[{key!r}])" if is_list else f"config[{key!r}]")
        stopped_early = key == keys.LOCAL_STEPS and send.allow_fewer_steps and 1 <= done < asked
        if not stopped_early and not math.isclose(done, asked, rel_tol=1e-6):
            raise RunError(
                f"Node {send.node} was told {key!r} = {asked:g}, but its reply says {done:g}. The client must "
                f"follow config[{key!r}] and repeat it in its metrics, as fedext.clients.train does."
            )
    for key in send.reports:
        _number(metrics, key, send.node, "...")


def read_arrays(content: RecordDict, preferred_name: str, expected: Arrays) -> dict[str, Tensor]:
    """Return the reply's arrays, which must have the names and shapes of `expected`."""
    found = records.array_records(content)
    if not expected:
        return {}
    if len(found) != 1 and preferred_name not in found:
        raise BadReply(f"it holds {len(found)} ArrayRecords, not one")
    record = found[preferred_name] if preferred_name in found else next(iter(found.values()))
    if missing := [name for name in expected if name not in record]:
        raise BadReply(f"it lacks the array {missing[0]!r}")
    if extra := [name for name in record if name not in expected]:
        raise BadReply(f"it holds the array {extra[0]!r}, which was not asked for")
    try:
        arrays = records.decode(record)
    except Exception as error:  # NumPy's parser raises many kinds on damaged bytes
        raise BadReply(f"its arrays cannot be read: {error}") from None
    for name, base in expected.items():
        _check_array(name, arrays[name], base)
    return {name: arrays[name] for name in expected}


def _check_array(name: str, array: Tensor, base: Tensor) -> None:
    if array.shape != base.shape:
        raise BadReply(f"{name!r} has shape {array.shape}, not {base.shape}")
    if array.dtype != base.dtype:
        if array.dtype.kind not in "biuf" or base.dtype.kind not in "biufc":
            raise BadReply(f"{name!r} has dtype {array.dtype}, not {base.dtype}")
        with np.errstate(over="ignore", invalid="ignore"):
            cast = array.astype(base.dtype)
        if base.dtype.kind in "biu" and not np.array_equal(cast, array):
            raise BadReply(f"{name!r} holds values that {base.dtype} cannot")
        array = cast
    if array.dtype.kind not in "fc" or (finite := np.isfinite(array)).all():
        return
    if not np.array_equal(array[~finite], base[~finite], equal_nan=True):  # a mask may keep its infinities
        raise BadReply(f"{name!r} holds NaN or infinity; if training has diverged, lower the learning rate")


def _number(metrics: Mapping[str, Any], key: str, node: int, example: str) -> float:
    if key not in metrics:
        raise RunError(
            f"The reply of node {node} lacks the metric {key!r}, which the strategy needs. Have the client "
            f"honour it and return the metric {{{key!r}: {example}}}, as fedext.clients.train does."
        )
    value = metrics[key]
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise BadReply(f"{key!r} is {value}, not a finite number")
    return value
