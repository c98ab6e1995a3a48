"""What a real node says of itself: the `device` that it trains on, and its version of `fedext`.

That is a record of a reply, or the end of an error's text. A server that knows of neither is not disturbed.
"""

import re
from collections.abc import Mapping

from flwr.app import Error, Message

from fedext.core.errors import cause_in
from fedext.wire.flower import entries

RECORD = "fedext-node"
_LONGEST = 80
_POSTSCRIPT = re.compile(r" \[fedext (?P<fedext>\S{1,80}) on (?P<device>[^]]{1,80})\]")


def as_postscript(facts: Mapping[str, str]) -> str:
    return f" [fedext {facts['fedext']} on {facts['device']}]"


def take(reply: Message) -> dict[str, str] | None:
    """Remove it from a reply, and return it."""
    if reply.has_content():
        said = entries(reply.content).pop(RECORD, None)
    elif found := _POSTSCRIPT.search(reason := reply.error.reason or ""):
        said, reply.error = found.groupdict(), Error(reply.error.code, reason.replace(found[0], ""))
    else:
        said = None
    return None if said is None else {name: cause_in(said.get(name, ""), _LONGEST) for name in ("device", "fedext")}
