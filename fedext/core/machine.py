"""A strategy as a state machine, and all that it may know of the run."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any, Generic, TypeVar

from fedext.core import checks, keys
from fedext.core.arrays import Arrays, Layout
from fedext.core.events import Drop, Send, Stop, Task, Timer, Update, Version
from fedext.core.ranges import Ranges
from fedext.core.selection import NodeSet, Selector
from fedext.core.stored import EDITION_KEY

State = TypeVar("State")


@dataclass
class Run:
    """The run as a strategy sees it. The loop keeps it current, and a strategy only reads it.

    Attributes
    ----------
    now
        Seconds since the start.
    version
        The number of the current version.
    model
        That version's arrays by name, read-only.
    config
        The training config, over the run config.
    online
        The nodes that are online, as a collection of ids.
    idle
        Those of them that can be given a task.
    running
        How many tasks are awaited.
    seen
        How many nodes have ever been online, less those known to have no examples.
    resting
        The nodes that sit some versions out.
    rng
        A `random.Random` that the run's seed fixes.
    last_version
        The run's `num_rounds`, or None.
    last_time
        The run's `max_seconds`, or None.
    selection
        The state of the strategy's selector.
    """

    model: Arrays
    layout: Layout
    rng: Random
    concurrency_for: Callable[[int], int]
    config: Mapping[str, Any]
    last_version: int | None
    last_time: float | None
    now: float = 0.0
    version: int = 0
    running: int = 0
    seen: int = 0
    online: NodeSet = field(default_factory=NodeSet)
    idle: NodeSet = field(default_factory=NodeSet)
    resting: set[int] = field(default_factory=set)
    selector: Selector = field(default_factory=Selector)
    selection: Any = None
    is_repeatable: bool = True

    def __post_init__(self) -> None:
        self.selection = self.selector.initial_state()

    @property
    def concurrency(self) -> int:
        """How many nodes should be training at once."""
        return self.concurrency_for(len(self.online))

    @property
    def free_slots(self) -> int:
        """How many more tasks may start: `concurrency` less `running`."""
        return self.concurrency - self.running

    def secret(self) -> int:
        """Return a seed for noise. A simulation can repeat it. On real nodes nobody can, even from a checkpoint."""
        return (self.rng.getrandbits if self.is_repeatable else secrets.randbits)(128)

    def draw(self, count: int, excluding: Collection[int] = ()) -> list[int]:
        """Pick up to `count` idle nodes: uniformly, unless the strategy has a selector."""
        return self.selector.select(self, count, excluding) if count > 0 else []

    def has_quorum(self, nodes: int) -> bool:
        """Say whether a round of this many can open. A resting node counts, since only a version brings it back."""
        missing = nodes - len(self.idle)
        return bool(self.idle) and (missing <= 0 or missing <= sum(node in self.online for node in self.resting))

    def configured_steps(self) -> int | None:
        """The config's `local-steps`, if it has any."""
        return checks.optional_whole(
            keys.LOCAL_STEPS, self.config.get(keys.LOCAL_STEPS, self.config.get("local_steps"))
        )


class Machine(ABC, Generic[State]):
    """An algorithm is a state machine: it is told what has happened, and answers with decisions.

    To write one, derive a dataclass from `EventStrategy[YourState]`, and give it `initial_state`, `on_update` and
    whichever other methods below it needs. After each event one `on_` method is called, and then `assign`. A node that
    joins or leaves has no method, and shows in `run.online` and `run.idle`.

    - Keep all that changes in `self.state`, as [plain data](docs/reference/checkpoints.md#what-is-saved-of-a-strategy),
      and checkpoints need no code.
    - Take the time from `run.now` and randomness from `run.rng`, and do not rely on the order of a set. Otherwise a
      seed no longer fixes the run.
    - To take the argument `concurrency`, declare the field `concurrency: int | None = None`. The
      [other shared arguments](docs/reference/strategies.md#arguments) are inherited. To check your own, override
      `__post_init__` and call `super()`.
    - If a task does more than plain steps, declare that with the
      [cost keys](docs/reference/message-keys.md#the-cost-of-a-task).
    """

    state: State
    concurrency: int | None = None
    defaults_edition: int | None = None  # set by one that relies on a default which release 0.1.0 did not have

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> Ranges:
        """Return the values that `--tune` may try for each parameter, in order, when this many nodes train at once."""
        return {}

    def keep_former_defaults(self) -> None:
        """Give the arguments that were left out the meaning that they had in release 0.1.0."""
        vars(self).pop(EDITION_KEY, None)

    @abstractmethod
    def initial_state(self, run: Run) -> State:
        """Return the first value of `self.state`. The first nodes are online by now."""

    def assign(self, run: Run) -> Iterable[Send | Timer | Stop]:
        """Decide who trains now. By default, idle nodes drawn at random fill the free slots."""
        return [Send(node=node) for node in run.draw(run.free_slots)]

    @abstractmethod
    def on_update(self, run: Run, update: Update) -> Version | Drop | None:
        """A valid update has arrived. Return a `Version`, a `Drop`, or None to hold it for a later version."""

    def on_failure(self, run: Run, task: Task) -> Version | None:
        """A task has raised, timed out, lost its node, or sent a bad or empty reply. No update will follow."""
        return None

    def on_timer(self, run: Run, key: int) -> Version | None:
        """The `Timer` with this `key` has fired."""
        return None

    def on_end(self, run: Run) -> Version | None:
        """`max_seconds` has come, and this is the last chance to apply what is held. No other limit calls it."""
        return None

    def on_evaluation(self, version: int, model: Arrays, metrics: Mapping[str, Any]) -> None:
        """`evaluate_fn` has scored a version. This is for `best` alone: it must not steer the training."""
        return

    def best(self) -> tuple[int, Arrays] | None:
        """Return the best version and its model, if the algorithm keeps one."""
        return None
