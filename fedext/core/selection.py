"""Which idle nodes get work."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any

from fedext.core.errors import RunError, SettingError
from fedext.core.events import Send, Update

if TYPE_CHECKING:
    from fedext.core.machine import Run


class NodeSet:
    """Adding, removing and drawing one node each take constant time, so nothing scans a large fleet."""

    def __init__(self, nodes: Iterable[int] = ()) -> None:
        self._nodes = list(nodes)
        self._position = {node: index for index, node in enumerate(self._nodes)}

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, node: object) -> bool:
        return node in self._position

    def __iter__(self) -> Iterator[int]:
        return iter(self._nodes)

    def add(self, node: int) -> None:
        if node not in self._position:
            self._position[node] = len(self._nodes)
            self._nodes.append(node)

    def discard(self, node: int) -> None:
        index = self._position.pop(node, None)
        if index is None:
            return
        last = self._nodes.pop()
        if last != node:
            self._nodes[index] = last
            self._position[last] = index

    def sample(self, count: int, rng: Random, excluding: Collection[int] = ()) -> list[int]:
        """Draw up to `count` nodes uniformly, and return them in order of id."""
        if count <= 0:
            return []
        enough = count + sum(node in self for node in excluding)
        drawn = self._nodes if enough >= len(self._nodes) else rng.sample(self._nodes, enough)
        return sorted([node for node in drawn if node not in excluding][:count])


@dataclass(frozen=True)
class Selector:
    """The rule by which idle nodes get work. It answers a strategy's calls of `run.draw`, and this class draws
    uniformly.

    For another rule, derive a frozen dataclass from it. Keep what it learns in `run.selection`, as plain data, so that
    checkpoints hold it, and take any randomness from `run.rng`. A rule that learns nothing can be a function
    `(nodes, count, run)` that returns up to `count` of the idle `nodes`.

    Examples
    --------
    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import FedOpt, Selector
    >>> class LowestIds(Selector):
    ...     def select(self, run, count, excluding):
    ...         return sorted(set(run.idle) - set(excluding))[:count]
    >>> strategy = FedOpt(concurrency=2, selector=LowestIds())
    >>> simulate_timing(strategy, 1000, Fleet.equal(9), train_config={"local-steps": 1}, num_rounds=5).contributors
    {0, 1}
    """

    def initial_state(self) -> Any:
        """Return the first value of `run.selection`."""
        return None

    def select(self, run: "Run", count: int, excluding: Collection[int]) -> list[int]:
        """Return up to `count` of `run.idle`, and none of `excluding`."""
        return run.idle.sample(count, run.rng, excluding)

    def prepare(self, send: Send) -> Send:
        """Return the task, with whatever the rule needs its node to do or to report."""
        return send

    def observe(self, run: "Run", update: Update) -> None:
        """Learn from a valid update, before the strategy sees it."""


@dataclass(frozen=True)
class ByFunction(Selector):
    """A user's function of the candidates, their wanted number and the run."""

    function: Callable[[list[int], int, "Run"], Iterable[int]]

    def __post_init__(self) -> None:
        if not callable(self.function) or isinstance(self.function, type):
            raise SettingError(f"selector must be a Selector or a function (nodes, count, run), not {self.function!r}.")

    def select(self, run: "Run", count: int, excluding: Collection[int]) -> list[int]:
        if not (candidates := {node for node in run.idle if node not in excluding}):
            return []
        count = min(count, len(candidates))
        chosen = [int(node) for node in self.function(sorted(candidates), count, run)]
        if len(candidates.intersection(chosen)) < len(chosen) or len(chosen) > count:
            raise RunError(f"selector must return up to {count} of the nodes that it is given, each once: {chosen}.")
        return chosen
