"""A search tries one setting after another, and stops a run once it is well behind the best so far.

Its runs train on four fifths of the training set, and are scored on the last fifth. They never see the test set. Their
seeds are those of `--tuning-seed`, and then others from 1000 on that are not reported.

1. It starts near the defaults, and moves one setting at a time. Optuna's Gaussian process then proposes settings near
   the best so far.
2. Each run races the best so far on simulated time. By 20%, 40% and 70% of that one's time to the target, it must have
   got as far as that one had by 8%, 24% and 50%. It is stopped at 115% in any case. While no run has met a target, it
   must by 25% and 50% of the time be where the best was at 4% and 20%.
3. With N of 8 or more, up to a quarter of the runs repeat the leaders on fresh seeds. With 24 runs, that is three
   leaders on two seeds each. The one with the best mean over all its seeds is chosen.

Stopping early can lose a setting that starts slowly and ends well, and a few runs cannot cover five settings. So raise
N where a comparison is close, or where a warning names settings that were never varied. A low target favours rates that
are quick but unsteady, so aim near the accuracy that you want to end with.

The same command gives the same search with any number of `--workers`, and `--resume` repeats no run that is done.
Another release of Optuna, or a processor that rounds differently, may lead to other settings.
"""

# However a run ends, it has a lag: how many times as long as the best it took to get as far as it did. The Gaussian
# process models that. Each proposal follows from the scores before it and a seed, so a search resumes by replaying
# study.json.

import math
import statistics
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from fedext.core.draws import derive_seed
from fedext.core.errors import SettingError, cause_in
from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.space import Point, Space, final_round
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study.plans import Chain, Plan, Race
from fedext.experiment.study.scores import Score, Scores, refuse_if_all_failed
from fedext.grids.threads import limited_threads
from fedext.runs.formats import format_setting
from fedext.wire.flower import log, silenced

_LARGEST_LAG = 8.0
_GRACE = 1.15  # a run that is this much slower than the best may still be the better on other seeds
# By this share of the best run's time, a run must be where that one was at this share. A final value takes patience.
_TO_A_TARGET, _TO_THE_END = ((0.2, 0.08), (0.4, 0.24), (0.7, 0.5)), ((0.25, 0.04), (0.5, 0.2))


@dataclass
class Search:
    """`trials` are by their position. The first is searched on, and the others are for the leaders."""

    space: Space
    trials: Mapping[int, Trial]
    runs: int
    race: Race
    results: dict[int, dict[Point, Score]] = field(default_factory=dict)  # by trial

    @property
    def best(self) -> Candidate:
        return replace(self.space.candidate(self._best_point), tried=len(self._searched))

    def chain(self, known: Scores, on_progress: Callable[[int, int, Candidate], None]) -> Chain:
        (first, *fresh), (leaders, seeds) = self.trials, final_round(self.runs)
        self.results[first] = {}
        for point in self._proposals(self.runs - leaders * seeds):
            yield from self._run(first, point, known)
            on_progress(len(self._searched), self.runs, self.best)
        refuse_if_all_failed(self.space.name, self._searched.values(), self.trials[first])
        lags = self._lags(self._searched)
        finalists = sorted(lags, key=lags.__getitem__)[:leaders]
        for position in fresh[:seeds] if len(finalists) > 1 else ():
            for point in finalists:
                yield from self._run(position, point, known)
        on_progress(self.runs, self.runs, self.best)
        if self.race.target and self._searched[self._best_point].time_to_target is None and not self._has_reached():
            log.warning("No setting of %s met the target in tuning, so the final value chose.", self.space.name)
        places = zip(self.space.axes, zip(*self._searched, strict=True), strict=True)
        if unvaried := [axis.name for axis, tried in places if len(set(tried)) == 1 < len(axis.values)]:
            log.warning("The search for %s never varied %s. Raise --tune.", self.space.name, ", ".join(unvaried))

    def lines(self) -> Iterator[dict[str, Any]]:
        """Yield a line for each run, for tuning.csv."""
        best = self._best_point
        for position, scores in self.results.items():
            for point, score in scores.items():
                setting = format_setting(self.space.candidate(point).chosen)
                line = {"strategy": self.space.name, "setting": setting, "is_best": point == best}
                yield line | {"seed": self.trials[position].seed} | score.line(self.race.metric)

    @property
    def _searched(self) -> dict[Point, Score]:
        return next(iter(self.results.values()))

    def _has_reached(self) -> bool:
        return any(one.time_to_target is not None for scores in self.results.values() for one in scores.values())

    @property
    def _best_point(self) -> Point:
        """The finalist with the least mean lag over the seeds or, if no run met a target, the best mean at the end."""
        finalists = list(self.results.values())[-1]
        if self._has_reached():
            lags = list(map(self._lags, self.results.values()))
            return min(finalists, key=lambda point: math.prod(own[point] for own in lags))
        ends = {point: [self._badness(scores[point]) for scores in self.results.values()] for point in finalists}
        return min(ends, key=lambda point: [statistics.fmean(part) for part in zip(*ends[point], strict=True)])

    def _run(self, position: int, point: Point, known: Scores) -> Generator[Sequence[Plan], Sequence[Any], None]:
        trial, scores, candidate = self.trials[position], self.results.get(position, {}), self.space.candidate(point)
        race, give_up_at = self._race_against(scores, may_fall_behind=scores is self._searched)
        key = f"{trial.label(candidate).digest}-{derive_seed(repr(race), repr(give_up_at)):x}"
        if key not in known.by_key:
            try:
                with silenced():
                    trial.strategy(candidate, self.race.seconds)
            except SettingError as error:  # a range need not suit all that the user has set
                known.add({key: Score(error=cause_in(error))})
            else:
                (score,) = yield [Plan(position, candidate, None, self.race.seconds, give_up_at=give_up_at, race=race)]
                known.add({key: score})
        self.results.setdefault(position, {})[point] = known.by_key[key]

    def _race_against(self, scores: Mapping[Point, Score], may_fall_behind: bool) -> tuple[Race, float | None]:
        pace = min(self._searched.values(), key=self._badness, default=Score()).time_to_target
        pace = pace or self.race.seconds / (3 if self.race.target else 1)
        best = min(scores.values(), key=self._badness, default=Score())
        if not best.curve:
            return replace(self.race, pace=pace), None
        length, (times, values) = best.time_to_target or self.race.seconds, zip(*best.curve, strict=True)
        shares = () if not may_fall_behind else _TO_A_TARGET if best.time_to_target else _TO_THE_END
        milestones = [(by * length, float(np.interp(then * length, times, values))) for by, then in shares]
        give_up_at = _GRACE * best.time_to_target if best.time_to_target else None
        return replace(self.race, pace=pace, milestones=tuple(milestones)), give_up_at

    def _badness(self, score: Score) -> tuple[float, bool, float]:
        time = math.inf if score.time_to_target is None else score.time_to_target
        return time, score.given_up_at is not None, math.inf if score.final is None else self.race.sign * score.final

    def _lags(self, scores: Mapping[Point, Score]) -> dict[Point, float]:
        best, sign = min(scores.values(), key=self._badness), self.race.sign

        def lag(score: Score) -> float:
            if score is best or (score.time_to_target is not None and not best.time_to_target):
                return 1.0
            if score.time_to_target is not None and best.time_to_target:
                return score.time_to_target / best.time_to_target
            if not (score.curve and best.curve and score.seconds) or score.final is None:
                return _LARGEST_LAG
            level = score.curve[-1][1] if best.time_to_target else score.final
            times, values = np.array(best.curve).T
            sooner = min(float(np.interp(-sign * level, -sign * values, times)), best.time_to_target or math.inf)
            return max(1.0, score.seconds / sooner) if sooner else _LARGEST_LAG

        return {point: min(lag(score), _LARGEST_LAG) for point, score in scores.items()}

    def _proposals(self, count: int) -> Iterator[Point]:
        sizes, searched = [len(axis.values) for axis in self.space.axes], self._searched

        def leader() -> Point:
            return min(searched, key=lambda point: self._badness(searched[point]))

        yield self.space.start
        for index, axis in enumerate(self.space.axes):
            origin, step = leader(), max(1, round(sizes[index] / 6)) * (-1 if axis.path == "local_steps" else 1)
            for place in (origin[index] + step, origin[index] - step):
                if 0 <= place < sizes[index] and leader() == origin and 2 * len(searched) <= count:
                    yield (*origin[:index], place, *origin[index + 1 :])
        while len(searched) < min(count, math.prod(sizes)):
            seed, lags = derive_seed(next(iter(self.trials.values())).seed, len(searched)) % 2**32, self._lags(searched)
            yield _nearest_untried(_propose(lags, _region(leader(), sizes), seed), sizes, lags)


def _region(centre: Point, sizes: Sequence[int]) -> list[range]:
    """Left to itself, a Gaussian process spends its few runs in the far corners, where everything diverges."""
    reaches = (max(1, math.ceil(size / 5)) for size in sizes)
    return [
        range(max(0, at - far), min(size, at + far + 1)) for at, far, size in zip(centre, reaches, sizes, strict=True)
    ]


def _propose(lags: Mapping[Point, float], region: Sequence[range], seed: int) -> Point:
    """A lag is measured against the best so far, so all of them change, and the study is made anew each time."""
    import optuna

    axes: dict[str, Any] = {
        f"{i:02}": optuna.distributions.IntDistribution(one[0], one[-1]) for i, one in enumerate(region)
    }
    lags = {point: lag for point, lag in lags.items() if all(map(range.__contains__, region, point))}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed, n_startup_trials=1))
        for point, lag in lags.items():
            places = dict(zip(axes, point, strict=True))
            study.add_trial(optuna.trial.create_trial(params=places, distributions=axes, value=math.log(lag)))
        with limited_threads(1):
            asked = study.ask(axes)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return tuple(asked.params[name] for name in axes)


def _nearest_untried(point: Point, sizes: Sequence[int], tried: Mapping[Point, float]) -> Point:
    """A run would only repeat itself, so step away from a point that was tried. Some neighbour of one is untried."""
    if point not in tried:
        return point
    neighbours = (
        (*one[:index], one[index] + step, *one[index + 1 :])
        for one in sorted(tried, key=lambda one: (one != point, tried[one]))
        for index, step in product(range(len(sizes)), (1, -1))
        if 0 <= one[index] + step < sizes[index]
    )
    return next(one for one in neighbours if one not in tried)
