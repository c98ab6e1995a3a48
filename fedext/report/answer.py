"""The answer says in one sentence which strategy was best, and in another how far the runs bear that out.

Unless [the seeds support a winner](docs/reference/studies.md#who-wins), it begins with "No clear winner", or after a
single seed with "With this seed". The second sentence gives a winner's lead, or names the strategies that the seeds do
not tell apart, or those whose runs ended too soon to prove them slower. Of a single run, the answer says how it ended.
It also warns you of these things:

- Some node failed every task, or the seeds changed nothing.
- The target is too easy: it took no more than two updates, or every run met it when it was first scored.
- A rival may have met the target first, between two evaluations. Raise `--evaluations`, or lower `--evaluate-every`.

A tuned strategy is shown with the setting that won, and the number tried. Any that were not tuned beside it are named.
"""

import math

from fedext.core.target import ASK_DIRECTION, Target, is_accuracy
from fedext.runs.formats import format_metric, format_seconds, format_setting, listed
from fedext.runs.history import History
from fedext.runs.ranking import Ranking, Standing, range_of
from fedext.runs.verdict import FEWEST_SEEDS, Lead, lead_over, seeds_changed_nothing, verdict

_FEWEST_UPDATES = 2


def headline(ranking: Ranking) -> str:
    """Say in a sentence which strategy was best, and by how much. Only one that the seeds support is a winner."""
    if ranking.obstacle:
        asks = ASK_DIRECTION.format(ranking.first.metric) in ranking.obstacle
        return ranking.obstacle if ranking.runs[1:] or asks else _how_it_went(ranking.first)
    names = listed([one.title for one in ranking.standings if one.badness == ranking.standings[0].badness])
    target, of_seeds = ranking.first.label.target, " (median of the runs)" if ranking.has_repeats else ""
    text = _first_to(target, ranking, names, of_seeds) if target else _best_at_the_end(ranking, names, of_seeds)
    if not verdict(ranking).close:
        return text
    return f"No clear winner. {text}" if ranking.has_repeats else f"With this seed, {text}"


def caveat(ranking: Ranking) -> str:
    """Say how far the runs bear the headline out."""
    doubts = (_broken_nodes,) if ranking.obstacle else (_broken_nodes, _too_easy, _over_seeds, _between_evaluations)
    return " ".join(filter(None, (doubt(ranking) for doubt in doubts)))


def advisable(ranking: Ranking) -> History | None:
    """Return a run of the strategy that was first to the target, unless the runs cannot bear that out.

    A tie with FedAvg is no reason to change. Among the others, FedBuff is the one to start with.
    """
    best, *others = ranking.standings
    if ranking.obstacle or not (others and ranking.first.label.target) or math.isinf(best.badness):
        return None
    if ranking.baseline and ranking.baseline.badness == best.badness:
        best = ranking.baseline
    else:
        equals = [one for one in ranking.standings if _is_as_good(one, best)]
        best = next((one for one in equals if one.runs[0].settings["strategy"] == "FedBuff"), best)
    return None if _broken_nodes(ranking) or _too_easy(ranking) else best.runs[0]


def _is_as_good(rival: Standing, best: Standing) -> bool:
    """It ties, or there were enough seeds to tell the two apart, and they do not."""
    lead = lead_over(best, rival) if best.badness < rival.badness < math.inf else None
    return rival.badness == best.badness or bool(lead and not lead.is_sure)


def _how_it_went(run: History) -> str:
    """One run has nothing to be ranked against."""
    length = f"{run.versions:,} version{'s' * (run.versions != 1)} in {format_seconds(run.seconds)}"
    if run.has_diverged:
        return f"{run.title} diverged after {length}."
    final, target = run.final(run.metric), run.label.target
    score = f"no {run.metric or 'metric'}" if final is None else f"{format_metric(run.metric, final)} {run.metric}"
    if run.is_complete:
        return f"{run.title} ended with {score}, after {length}."
    goal = f" The target is {format_metric(target.metric, target.level)}." if target else ""
    return f"{run.title} has not finished. It has {score} so far, after {length}.{goal}"


def _broken_nodes(ranking: Ranking) -> str:
    """A model that has never seen some nodes' data is not the one that was asked for."""
    for run in ranking.runs:
        if broken := [node for node in run.nodes_in_order() if node in run.failing and node not in run.finished]:
            error = run.failing[broken[0]].rstrip(".")
            names = listed([run.names.get(node, f"node {node}") for node in broken])
            every = f"In the run {run.folder.name}, every" if ranking.runs[1:] else "Every"
            return f"{every} task failed on {len(broken)} of {len(run.spans)} nodes ({names}): {error}."
    return ""


def _too_easy(ranking: Ranking) -> str:
    best, *others = ranking.standings
    updates = range_of(best.costs("updates"))
    if others and updates and updates.median <= _FEWEST_UPDATES:
        return f"It took no more than {_FEWEST_UPDATES} updates, so the target is too easy to rank by."
    if others and all(map(_is_there_at_once, ranking.runs)):
        return "Every run met the target when it was first scored, so that is too easy to rank by."
    return ""


def _is_there_at_once(run: History) -> bool:
    trained = [score for score in run.scores_of(run.metric) if score.version]
    return len(trained) > 1 and run.at_target == trained[0]


def _over_seeds(ranking: Ranking) -> str:
    (best, *others), target = ranking.standings, ranking.first.label.target
    if math.isinf(best.badness):
        return _nearest_miss(target, ranking) if target else ""
    if not ranking.has_repeats:
        return "Each strategy ran once, so the order may be luck. Repeat with other seeds." if others else ""
    if seeds_changed_nothing(ranking):
        return "The seeds changed nothing, so these are copies of one run."
    found, runs = verdict(ranking), len(best.runs)
    misses = runs - best.reached if target else 0
    text = f"{best.title} missed the target in {misses} of {runs} runs. " if misses else ""
    if found.winner and found.nearest:
        size, interval = lead_in_words(found.nearest, ranking)
        return f"It beats every other strategy seed by seed, and {found.nearest.rival.title} by {size} ({interval})."
    if found.close and len({run.seed for run in best.runs}) < FEWEST_SEEDS:
        return f"{text}It takes {FEWEST_SEEDS} seeds or more to settle which is best."
    cut_short = [one.title for one in found.close if _ran_out_of_time(one)]
    if rivals := listed([one.title for one in found.close if one.title not in cut_short]):
        text += f"These seeds do not tell {best.title} from {rivals}. "
    if cut_short:
        limit = "--rounds" if any(run.stop_reason == "num_rounds" for run in ranking.runs) else "--max-seconds"
        text += f"The runs ended too soon to prove {listed(cut_short)} slower. Raise {limit}."
    return text.strip()


def _ran_out_of_time(standing: Standing) -> bool:
    """Its median is a miss, and not for a reason that more time would leave as it is, such as diverging."""
    missed = (run for run in standing.runs if not run.at_target)
    is_miss = standing.runs[0].label.target and math.isinf(standing.badness)
    return bool(is_miss) and all(run.stop_reason in ("max_seconds", "num_rounds") for run in missed)


def lead_in_words(lead: Lead, ranking: Ranking) -> tuple[str, str]:
    """Return its size, and its interval."""
    if ranking.first.label.target:
        size, low, high = f"{lead.size:.2f}x", f"{lead.low:.2f}", f"{lead.high:.2f}"
    elif (
        is_accuracy(ranking.first.metric)
        and abs(lead.size) <= 1
        and (ranking.first.final(ranking.first.metric) or 0) <= 1
    ):
        size, low, high = f"{100 * lead.size:.1f} points", f"{100 * lead.low:.1f}", f"{100 * lead.high:.1f}"
    else:
        size, low, high = (f"{value:.2g}" for value in (lead.size, lead.low, lead.high))
    return f"{'over ' * lead.is_bound}{size}", f"95%: {low} to {high}"


def _between_evaluations(ranking: Ranking) -> str:
    best, *others = ranking.standings
    if not (close := listed([other.title for other in others if other.soonest < best.badness < math.inf])):
        return ""
    doubt = f"{close} may have met the target sooner than {best.title}, between two evaluations."
    return f"{doubt} Raise --evaluations, or give --evaluate-every 1."


def tuning_notes(ranking: Ranking) -> list[str]:
    """Say what each strategy was tuned to. One that was not, beside others that were, is at a disadvantage."""
    labels = {standing.title: standing.runs[0].label for standing in ranking.everyone}
    data = "by the app's own scores" if "app" in ranking.first.label.task else "on validation data"
    notes = [
        f"{title}: {format_setting(label.chosen)}, the best of {label.tried} settings {data}."
        for title, label in labels.items()
        if label.chosen
    ]
    untuned = [title for title, label in labels.items() if not label.chosen]
    return [*notes, f"Not tuned: {', '.join(untuned)}."] if notes and untuned else notes


def _first_to(target: Target, ranking: Ranking, names: str, of_seeds: str) -> str:
    best, baseline = ranking.standings[0].badness, ranking.baseline
    goal = f"{format_metric(target.metric, target.level)} {target.metric}"
    if math.isinf(best):
        return f"The target of {goal} was missed{of_seeds}."
    clock = "simulated" if ranking.first.is_simulated else "real"
    first = " first," if len(ranking.standings) > 1 else ""
    text = f"{names} reached {goal}{first} after {format_seconds(best)} of {clock} time"
    if baseline and math.isinf(baseline.badness):
        misses = f" in {len(baseline.runs) - baseline.reached} of {len(baseline.runs)} runs" if of_seeds else ""
        return f"{text}{of_seeds}, and FedAvg missed it{misses}."
    if baseline and baseline.badness > best > 0:
        text += f": {baseline.badness / best:.1f} times as fast as FedAvg"
    return f"{text}{of_seeds}."


def _best_at_the_end(ranking: Ranking, names: str, of_seeds: str) -> str:
    best, baseline, metric = ranking.standings[0], ranking.baseline, ranking.first.metric or ""
    if math.isinf(best.badness):
        return f"No strategy ended with a finite {metric}{of_seeds}."

    def final(standing: Standing) -> str:
        return format_metric(metric, standing.outcome.median if standing.outcome else None)

    extreme = "lowest" if ranking.first.lower_is_better else "highest"
    if len(ranking.standings) == 1:
        return f"{names} ended with {final(best)} {metric}{of_seeds}."
    text = f"{names} ended with the {extreme} {metric}, {final(best)}"
    if baseline and baseline.badness > best.badness:
        text += ", and FedAvg diverged" if math.isinf(baseline.badness) else f", against {final(baseline)} for FedAvg"
    return f"{text}{of_seeds}."


def _nearest_miss(target: Target, ranking: Ranking) -> str:
    ends = {
        standing.title: final.median
        for standing in ranking.standings
        if (final := range_of(standing.finals(target.metric))) and math.isfinite(final.median)
    }
    if not ends:
        return ""
    name = min(ends, key=lambda name: abs(ends[name] - target.level))
    who = f"{name} ended nearest," if len(ranking.standings) > 1 else "It ended"
    return f"{who} at {format_metric(target.metric, ends[name])}. Allow more time, or set an easier target."
