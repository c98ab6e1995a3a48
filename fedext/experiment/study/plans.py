"""A run that is yet to be made, and chains of runs in which each waits for those before it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from fedext.core.target import Target
from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.trial import Trial
from fedext.runtime.settings import EventCallback


@dataclass(frozen=True)
class Race:
    """How a search judges a run. It is stopped if, by the time of a milestone, it has never had that one's value."""

    metric: str
    better: str
    target: Target | None
    seconds: float
    milestones: tuple[tuple[float, float], ...] = ()
    pace: float = 0.0  # about how long it will take

    @property
    def sign(self) -> int:
        """The factor on a value that makes less better."""
        return 1 if self.better == "lower" else -1


@dataclass(frozen=True)
class Plan:
    """`trial` is a position among the trials. A plan without a `folder` is for tuning, and only its score is kept."""

    trial: int
    candidate: Candidate
    rounds: int | None
    seconds: float | None
    folder: Path | None = None
    give_up_at: float | None = None
    race: Race | None = None

    def carry_out(self, trial: Trial, folder: Path, on_event: EventCallback) -> float:
        """Return the run's seconds."""
        return trial.run(self.candidate, self.rounds, self.seconds, folder, on_event)


# It yields plans that may run side by side. For each, it is sent a Score or, for one with a folder, its seconds.
Chain: TypeAlias = Generator[Sequence[Plan], Sequence[Any], None]
