"""A run that is yet to be made, and chains of runs in which each waits for those before it."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.trial import Trial
from fedext.runtime.settings import EventCallback


@dataclass(frozen=True)
class Plan:
    """`trial` is a position among the trials. A plan without a `folder` is for tuning, and only its score is kept."""

    trial: int
    candidate: Candidate
    rounds: int | None
    seconds: float | None
    folder: Path | None = None
    give_up_at: float | None = None


@dataclass(frozen=True)
class Score:
    """`final` is the last value of the metric. A run that was given up has none, and missed the target until then."""

    time_to_target: float | None = None
    final: float | None = None
    given_up_at: float | None = None
    error: str | None = None


# It yields plans that may run side by side. For each, it is sent a Score or, for one with a folder, its seconds.
Chain: TypeAlias = Generator[Sequence[Plan], Sequence[Any], None]


class _Outrun(Exception):
    pass


def carry_out(trial: Trial, plan: Plan, folder: Path, on_event: EventCallback | None = None) -> float:
    """Return the run's seconds."""

    def watch(event: Mapping[str, Any]) -> None:
        if on_event:
            on_event(event)
        if plan.give_up_at is not None and event["kind"] == "dispatch" and event["time"] > plan.give_up_at:
            raise _Outrun

    with suppress(_Outrun):
        return trial.run(plan.candidate, plan.rounds, plan.seconds, folder, watch)
    return plan.give_up_at or 0.0
