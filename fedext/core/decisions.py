"""What a strategy answers with."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fedext.core import checks, keys
from fedext.core.arrays import Arrays
from fedext.core.errors import RunError
from fedext.core.events import Receipt
from fedext.core.stored import plain


@dataclass(frozen=True, slots=True, kw_only=True)
class Send:
    """Send the current model to an idle node.

    Parameters
    ----------
    node
        One of `run.idle`.
    steps
        The exact number of optimiser steps. None leaves that to the config and the client.
    instructions
        Config entries that the reply must repeat in its metrics, to confirm that they were followed.
        A list is confirmed by its length.
    config
        Config entries that need no confirmation.
    reports
        Further metrics that the reply must hold.
    returns
        The names of the arrays to upload. None means all of them.
    attachments
        Arrays to send beside the model, as {attachment: {name: array}}. They are charged as the model's bytes are.
    collects
        The attachments that the reply must hold, each with an array for every floating-point one that it uploads.
    time_limit
        Seconds after which the task counts as failed.
    allow_fewer_steps
        Accept a reply that did only some of its steps.
    note
        JSON values for the event log.
    """

    node: int
    steps: int | None = None
    instructions: Mapping[str, float | list[str]] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    reports: Collection[str] = ()
    returns: Collection[str] | None = None
    attachments: Mapping[str, Arrays] = field(default_factory=dict)
    collects: Collection[str] = ()
    time_limit: float | None = None
    allow_fewer_steps: bool = False
    note: Mapping[str, Any] = field(default_factory=dict)

    def settled(self) -> "Send":
        """Return a copy of plain data, which a checkpoint can hold and which no later change to a view can reach."""
        return replace(
            self,
            node=int(self.node),
            instructions=checks.python_numbers(self.instructions),
            config=checks.python_numbers(self.config) | ({keys.COLLECTS: list(self.collects)} if self.collects else {}),
            reports=list(self.reports),
            returns=None if self.returns is None else list(self.returns),
            attachments={},  # the request has them
            collects=(),
            note=plain(self.note),
        )


@dataclass(frozen=True, slots=True)
class Timer:
    """Have `on_timer` called with `key` at time `at`, after any reply that arrives at that instant."""

    at: float
    key: int = 0


@dataclass(frozen=True, slots=True)
class Version:
    """Make the next model from the updates in `receipts`.

    `arrays` holds those that change, in any precision: they are cast back to the model's dtypes.
    """

    arrays: Arrays
    receipts: Sequence[Receipt]
    note: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        are_receipts = isinstance(self.receipts, Sequence) and all(isinstance(r, Receipt) for r in self.receipts)
        if not (isinstance(self.arrays, Mapping) and are_receipts):
            raise RunError("A Version takes arrays by name and a list of receipts: Version({...}, [update.receipt]).")


@dataclass(frozen=True, slots=True)
class Drop:
    """Never apply the update that has just arrived."""

    reason: str


@dataclass(frozen=True, slots=True)
class Stop:
    """End the run."""

    reason: str
