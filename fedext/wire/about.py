"""What a real node says of itself: the `device` that it trains on, its version of `fedext`, and its `partition`.

That is a record of a reply, or without the partition the end of an error's text. A server that knows of neither is not
disturbed.
"""

import re
from collections.abc import Mapping
from typing import Any

from flwr.app import Error, Message

from fedext.core.errors import cause_in
from fedext.wire.flower import entries

RECORD = "fedext-node"
_LONGEST = 80
_POSTSCRIPT = re.compile(r" \[fedext (?P<fedext>\S{1,80}) on (?P<device>[^]]{1,80})\]")


def as_postscript(facts: Mapping[str, str]) -> str:
    return f" [fedext {facts['fedext']} on {facts['device']}]"


def partition_in(node_config: Mapping[str, Any]) -> dict[str, int]:
    return _if_partition(node_config.get("partition-id"))


def _if_partition(value: object) -> dict[str, int]:
    return {"partition": value} if type(value) is int and 0 <= value < 2**63 else {}


def take(reply: Message) -> dict[str, Any] | None:
    """Remove it from a reply, and return it."""
    if reply.has_content():
        said = entries(reply.content).pop(RECORD, None)
    elif found := _POSTSCRIPT.search(reason := reply.error.reason or ""):
        said, reply.error = found.groupdict(), Error(reply.error.code, reason.replace(found[0], ""))
    else:
        said = None
    if said is None:
        return None
    texts = {name: cause_in(said.get(name, ""), _LONGEST) for name in ("device", "fedext")}
    return {**texts, **_if_partition(said.get("partition"))}
