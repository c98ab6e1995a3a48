"""Ray actors that make whole runs."""

from collections.abc import Sequence
from typing import Any

from fedext.experiment.setup.trial import Trial
from fedext.experiment.study.spread import run_elsewhere
from fedext.grids.ray_actors import Actor, Actors, takes_any_gpu


class _Runner(Actor):
    def run(self, *arguments: Any) -> Any:
        return run_elsewhere(self.held, *arguments)


class RayCrew:
    def __init__(self, trials: Sequence[Trial], workers: int) -> None:
        shares_gpus = takes_any_gpu(trials[0].spec.device)
        self._actors = Actors(_Runner, list(trials), workers, threads=1, shares_gpus=shares_gpus)
        self._calls: dict[Any, tuple[Any, str]] = {}  # Ray's future -> its ticket and its strategy
        self._is_ready = False

    @property
    def idle(self) -> int:
        return len(self._actors.load) - len(self._calls)

    def call(self, ticket: Any, *arguments: Any) -> None:
        if not self._is_ready:
            self._actors.wait_until_ready()
            self._is_ready = True
        self._calls[self._actors.call("run", *arguments)] = ticket, arguments[0].candidate.name

    def finished(self, block: bool) -> list[tuple[Any, Any]]:
        calls = [(future, *self._calls.pop(future)) for future in self._actors.finished(block)]
        return [(ticket, self._actors.result(future, f"the run of {name}")) for future, ticket, name in calls]

    def close(self) -> None:
        self._actors.close()
