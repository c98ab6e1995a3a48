"""What a strategy is told, of the tasks that it sent and the updates that came back, and what it answers with."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np

from fedext.core import checks, keys
from fedext.core.arrays import Arrays, Layout, Tensor, difference, elementwise, mix, narrow, norm, widen
from fedext.core.errors import RunError
from fedext.core.stored import plain


@dataclass(frozen=True, slots=True)
class Task:
    """The server's own record of one training request.

    Attributes
    ----------
    id
        Its number in the event log.
    node
        The node that it was sent to.
    version
        The version of the model that was sent.
    sent_at
        When it was sent.
    steps
        The request's `local-steps`, or None.
    """

    id: int
    node: int
    version: int
    sent_at: float
    steps: int | None


@dataclass(frozen=True, slots=True)
class Receipt:
    """An update without its arrays: cheap to keep until the update is applied."""

    task: Task
    metrics: Mapping[str, float | list[float]]
    metrics_name: str


@dataclass(frozen=True, slots=True)
class Update:
    """A reply that has passed every check.

    Attributes
    ----------
    arrays
        The trained model, read-only.
    base
        The model that the node started from, read-only.
    examples
        The node's number of examples.
    staleness
        How many versions were made between the task's dispatch and this arrival.
    seconds
        How long the task took.
    attachments
        What the task collected, as {attachment: {name: array}}.
    gradient
        The attachment of that name, or an empty mapping.
    receipt
        The update without its arrays: its `task` and its `metrics`. It is cheap to keep until a `Version` names it.
    """

    receipt: Receipt
    arrays: Arrays
    base: Arrays
    layout: Layout
    examples: float
    staleness: int
    seconds: float
    gradient: Arrays
    attachments: Mapping[str, Arrays] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        """The task that this answers."""
        return self.receipt.task

    @property
    def node(self) -> int:
        """The node that sent it."""
        return self.receipt.task.node

    @property
    def steps(self) -> int:
        """The steps done, for a task that was given a number of them."""
        return max(1, int(self.metric(keys.LOCAL_STEPS)))

    @property
    def compute_seconds(self) -> float | None:
        """The time spent training, if the node reported a credible one."""
        reported = self.receipt.metrics.get(keys.COMPUTE_SECONDS)
        return min(reported, self.seconds) if isinstance(reported, int | float) and reported > 0 else None

    def metric(self, key: str) -> float:
        """Read a number that the task asked for in its `instructions` or `reports`."""
        return cast(float, self.receipt.metrics[key])

    def clipped(self, max_norm: float) -> tuple["Update", float]:
        """Shorten the delta to `max_norm`, and move statistics back alike. Also return its norm, if that was more.

        Statistics have no common unit with weights, so their own limit is `max_norm` times their size, and at
        least that size. It holds back a node whose statistics alone are wild.
        """
        statistics = [name for name in self.arrays if name in self.layout.statistics]
        with np.errstate(over="ignore"):
            length = self.delta_norm()
            shift = norm(widen(self.base[name]) - self.arrays[name] for name in statistics)
        max_shift = max(1.0, max_norm) * max(1.0, norm(self.base[name] for name in statistics))
        share, arrays = max_norm / max(length, max_norm), dict(self.arrays)
        shares = dict.fromkeys(statistics, min(share, max_shift / max(shift, max_shift)))
        for name in arrays.keys() - self.layout.carried:
            if (own := shares.get(name, share)) < 1:
                arrays[name] = elementwise(partial(_shortened, own), self.base[name], arrays[name])
        return replace(self, arrays=arrays), length if share < 1 else shift if shift > max_shift else 0.0

    def delta(self) -> dict[str, Tensor]:
        """Return base minus trained for each weight: a pseudo-gradient, for the server to subtract."""
        return {name: difference(self.base[name], self.arrays[name]) for name in self._weights()}

    def delta_norm(self) -> float:
        """Return the L2 norm of `delta`, without holding all of that at once."""
        return norm(difference(self.base[name], self.arrays[name]) for name in self._weights())

    def _weights(self) -> Iterable[str]:
        return filter(self.layout.is_weight, self.arrays)


def _shortened(share: float, base: Tensor, trained: Tensor) -> Tensor:
    return narrow(mix(base, trained, share), base.dtype)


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
        Config entries that the reply must [confirm](docs/reference/message-keys.md#confirming-an-instruction).
    config
        Config entries that need no confirmation.
    reports
        Further metrics that the reply must hold.
    returns
        The names of the arrays that the reply must hold. None means all of them. This does not tell the client, so add
        an instruction that does, such as `frozen-arrays`.
    attachments
        Arrays to send beside the model, as {attachment: {name: array}}.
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
            collects=(),
            note=plain(self.note),
        )


@dataclass(frozen=True, slots=True)
class Timer:
    """Have `on_timer` called, after any reply that arrives at the same instant.

    Parameters
    ----------
    at
        A time that has not passed, such as `run.now + 5`. It is not a delay.
    key
        What `on_timer` is given, to tell several timers apart.
    """

    at: float
    key: int = 0


@dataclass(frozen=True, slots=True)
class Version:
    """Make the next model.

    Parameters
    ----------
    arrays
        The arrays that change, by name and in any precision. They are cast back to the model's dtypes. NaN or infinity
        in a weight ends the run.
    receipts
        The `receipt` of each update that went into them.
    note
        JSON values for the event log.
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
    """Never apply the update that has just arrived. The `reason` goes into the event log."""

    reason: str


@dataclass(frozen=True, slots=True)
class Stop:
    """End the run. The `reason` becomes the result's `stop_reason`."""

    reason: str
