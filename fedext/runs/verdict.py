"""A strategy is called the winner only if the seeds support it.

Under one seed, all strategies meet the same split, first model and devices, so they are compared seed by seed. With a
target, the **lead** of one over another is the geometric mean of the ratios of their times to it. Without one, it is
the mean difference in the final metric. A lead comes with Student's paired 95% interval. The strategy with the best
median **wins** if, against every other strategy, that whole interval lies in its favour.

- It takes at least three seeds, and a winner must reach the target with each.
- A rival's run that misses the target counts as meeting it when the run ended. Without a target, one that diverges
  counts with the score of its first model. The lead is then only a lower bound, and reads "over". If that bound is
  too weak to name a winner, the answer says so, and longer runs will settle it.
- Such a run may lie far from the other seeds, which widens the interval. With a target, one that diverges early
  even counts as quick. So a rival that diverges with one seed can leave a comparison without a winner.
- The interval covers the luck of the seeds. It does not cover the luck of the tuning, nor another data set.

In a study's table, a winner is bold, or has `*` in the terminal. If there is none, the first and those that the seeds
do not tell from it are underlined, or have `~`. One whose median is a miss, or has diverged, gets no mark.
"""

import math
import statistics
from typing import NamedTuple

from fedext.runs.ranking import Ranking, Standing

FEWEST_SEEDS = 3
_CONFIDENCE = 0.95


class Lead(NamedTuple):
    """How many times as fast, or by how much better. It `is_bound` where the rival missed or diverged."""

    rival: Standing
    size: float
    low: float
    high: float
    is_sure: bool
    is_bound: bool


class Verdict(NamedTuple):
    """`close` are the strategies that the seeds do not tell from the first, and `nearest` its lead over the second."""

    winner: Standing | None
    close: list[Standing]
    nearest: Lead | None


def verdict(ranking: Ranking) -> Verdict:
    best, *others = ranking.standings
    if ranking.obstacle or not others or math.isinf(best.badness):
        return Verdict(None, [], None)
    leads = [None if seeds_changed_nothing(ranking) else lead_over(best, rival) for rival in others]
    close = [rival for rival, lead in zip(others, leads, strict=True) if not (lead and lead.is_sure)]
    return Verdict(None if close else best, close, leads[0])


def seeds_changed_nothing(ranking: Ranking) -> bool:
    return all(len({str(run.curves) for run in standing.runs}) == 1 for standing in ranking.standings)


def lead_over(best: Standing, rival: Standing) -> Lead | None:
    """Return None if there are too few seeds, or if `best` itself missed or diverged with one."""
    from scipy.special import stdtrit

    own, its = ({run.seed: (run, value) for run, value in zip(s.runs, s.outcomes, strict=True)} for s in (best, rival))
    by_time, differences, is_bound = bool(best.runs[0].label.target), [], False
    for seed, (_, value) in own.items():
        run, other = its[seed]
        if value is None or other is None or not math.isfinite(value) or (by_time and not (value and other)):
            return None
        if not math.isfinite(other):  # the time that it had, or its first model's score
            is_bound, other = True, run.seconds if by_time else run.scores_of(run.metric)[0].value
        if by_time:
            differences.append(math.log(max(other, 1e-300) / value))
        else:
            differences.append(other - value if run.lower_is_better else value - other)
    if len(differences) < FEWEST_SEEDS or not all(map(math.isfinite, differences)):
        return None
    mean, count = statistics.fmean(differences), len(differences)
    margin = float(stdtrit(count - 1, (1 + _CONFIDENCE) / 2)) * statistics.stdev(differences) / math.sqrt(count)
    size, low, high = (math.exp(min(x, 700)) if by_time else x for x in (mean, mean - margin, mean + margin))
    return Lead(rival, size, low, high, mean > margin, is_bound)
