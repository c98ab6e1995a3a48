"""The table of strategies, for the terminal, the page, CSV and LaTeX alike."""

import math
import re
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from fedext.report import answer
from fedext.report.summary import level_column, metric_column
from fedext.runs.formats import (
    format_bytes,
    format_count,
    format_joules,
    format_metric,
    format_seconds,
    format_setting,
    listed,
)
from fedext.runs.ranking import Range, Ranking, Standing, range_of
from fedext.runs.verdict import verdict

MEAN = "Mean ± SD"
_PERSONAL_ACCURACY = "personal-accuracy"
_FIRST_MEASURES = (
    *("time_to_target_s", "updates_to_target", "bytes_to_target", "final_metric"),
    *("personal_accuracy", "participation", "updates", "bytes"),
)


class Cell(NamedTuple):
    """A median, and the range around it if the runs differed. `mark` is "winner", or "front" for those tied first."""

    text: str
    range: tuple[str, str] | None = None
    below: str = ""
    mark: str = ""


BLANK = Cell("-")


def cells(ranking: Ranking) -> list[dict[str, Cell]]:
    """Return a line for each strategy, by heading. Columns that would say nothing are left out."""
    lines = [_line(standing, ranking) for standing in ranking.everyone]
    spoken = [heading for heading in lines[0] if any(line[heading] != BLANK for line in lines)]
    return [{heading: line[heading] for heading in spoken} for line in lines]


def explanation(ranking: Ranking) -> str:
    if not ranking.has_repeats:
        return ""
    counts = {len(standing.runs) for standing in ranking.standings}
    return f"Medians of {counts.pop() if len(counts) == 1 else 'the'} runs, with the least and the greatest."


def notes(ranking: Ranking) -> list[str]:
    return list(filter(None, (explanation(ranking), *remarks(ranking))))


def remarks(ranking: Ranking) -> list[str]:
    """Say what is not ranked, what an epsilon stands for, and what was tuned."""
    names = [standing.title for standing in ranking.references]
    deltas = {run.settings["strategy_arguments"]["privacy"]["delta"] for run in ranking.runs if run.epsilon is not None}
    return [
        *([f"For reference, and not ranked: {listed(names)}."] if names else []),
        *(f"Epsilon is what one run has spent for a node, at a delta of {delta:g}." for delta in sorted(deltas)),
        *answer.tuning_notes(ranking),
    ]


def numbers(ranking: Ranking) -> list[dict[str, Any]]:
    """Return the same unrounded, with the same first columns every time. What is missed or unknown is None."""
    lines, winner = [], verdict(ranking).winner
    for standing in ranking.everyone:
        first, speedup = standing.runs[0], standing.speedup_over(ranking.baseline)
        line: dict[str, Any] = {
            "strategy": standing.name,
            "runs": len(standing.runs),
            "metric": first.metric,
            "target": first.label.target and first.label.target.level,
            "reached": standing.reached if first.label.target else None,
            "speedup_over_fedavg": speedup[0] if speedup and not speedup[1] else None,
        }
        later: dict[str, Any] = {"method": standing.title, "is_winner": standing is winner}
        for name, values in _measures(standing, ranking).items():
            spread = dict(zip(("median", "min", "max"), range_of(values) or (math.nan,) * 3, strict=True))
            moments = dict(zip(("mean", "sd"), mean_and_deviation(values), strict=True))
            # Columns keep the places that they had before there were others.
            for target, own in ((line if name in _FIRST_MEASURES else later, spread), (later, moments)):
                target |= {f"{name}_{suffix}": value if math.isfinite(value) else None for suffix, value in own.items()}
        lines.append(line | {"chosen": format_setting(first.label.chosen), "tried": first.label.tried} | later)
    return lines


def mean_and_deviation(values: Iterable[float | None]) -> tuple[float, float]:
    """With a miss among the values, both are NaN. The deviation is the sample's, which takes two values."""
    known = [value for value in values if value is not None]
    if not (known and all(map(math.isfinite, known))):
        return math.nan, math.nan
    return statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else math.nan


def outcome_cell(standing: Standing) -> Cell:
    """Return what it is ranked by."""
    if standing.runs[0].label.target:
        return cell(standing.outcome, format_seconds, _missed(standing))
    return cell(standing.outcome, partial(format_metric, standing.runs[0].metric), "diverged")


def mean_of(standing: Standing) -> str:
    """Return the mean and the deviation of the same."""
    first, (mean, deviation) = standing.runs[0], mean_and_deviation(standing.outcomes)
    if math.isnan(deviation):
        return ""
    if first.label.target:
        return f"{format_seconds(mean).removesuffix(' s')} ± {format_seconds(float(f'{deviation:.2g}'))}"
    if (text := format_metric(first.metric, mean)).endswith("%"):
        return f"{text[:-1]} ± {deviation:.1%}"
    return f"{text} ± {deviation:.2g}"


def _measures(standing: Standing, ranking: Ranking) -> dict[str, list[float | None]]:
    """Return each run's value of all that the table can show, by its name in CSV files."""
    runs, label, is_ranked = standing.runs, ranking.first.label, not any(standing is one for one in ranking.references)

    def if_ranked(values: Iterable[float | None]) -> list[float | None]:
        return list(values) if is_ranked else []

    measures: dict[str, list[float | None]] = {
        "time_to_target_s": standing.costs("seconds"),
        "updates_to_target": if_ranked(standing.costs("updates")),
        "bytes_to_target": if_ranked(standing.costs("bytes")),
        "final_metric": standing.finals(ranking.first.metric),
        "personal_accuracy": if_ranked(run.federated.get(_PERSONAL_ACCURACY) for run in runs),
        "participation": if_ranked(run.participation for run in runs),
        "updates": if_ranked(len(run.staleness) for run in runs),
        "bytes": if_ranked(run.bytes_down + run.bytes_up for run in runs),
    }
    for level in label.other_levels:
        measures[level_column(level)] = [math.inf if (t := run.time_to(level)) is None else t for run in runs]
    measures |= {metric_column(name): [run.final(name) for run in runs] for name in label.also}
    if any(run.watts for run in ranking.runs):
        measures["joules_to_target"] = if_ranked(run.joules_to_target for run in runs)
        measures["joules"] = if_ranked(run.joules if run.watts else None for run in runs)
    if any(run.epsilon is not None for run in ranking.runs):
        measures["epsilon"] = [run.epsilon for run in runs]
    return measures


def _missed(standing: Standing) -> str:
    return "missed" if standing.has_finished else "not yet"


def _line(standing: Standing, ranking: Ranking) -> dict[str, Cell]:
    metric, label, missed = ranking.first.metric, ranking.first.label, _missed(standing)
    spreads = {name: range_of(values) for name, values in _measures(standing, ranking).items()}
    # What it took to reach the target says more than the totals, which grow with the time allowed.
    show_totals = not any(other.reached for other in ranking.standings)
    show_count = standing.runs[0].label.target and ranking.has_repeats
    share, mean = partial(format_metric, "accuracy"), Cell(mean_of(standing) or "-")
    cut_short = (run for run in standing.runs if not run.is_complete)
    states = dict.fromkeys("diverged" if run.has_diverged else run.stop_reason for run in cut_short)
    return {
        "Strategy": Cell(standing.title),
        **{
            f"Time to {format_metric(metric, level)}": cell(spreads[level_column(level)], format_seconds, missed)
            for level in label.other_levels
        },
        "Time to target": cell(spreads["time_to_target_s"], format_seconds, missed),
        **({MEAN: mean} if label.target else {}),
        "Reached": Cell(f"{standing.reached} of {len(standing.runs)}") if show_count else BLANK,
        "Speed-up over FedAvg": _speedup(standing, ranking),
        f"Final {metric}": cell(spreads["final_metric"], partial(format_metric, metric), "diverged"),
        **({} if label.target else {MEAN: mean}),
        **{f"Final {name}": cell(spreads[metric_column(name)], partial(format_metric, name)) for name in label.also},
        "Personal accuracy": cell(None if metric == _PERSONAL_ACCURACY else spreads["personal_accuracy"], share),
        "Epsilon": cell(spreads.get("epsilon"), "{:.3g}".format),
        "Updates to target": cell(None if show_totals else spreads["updates_to_target"], format_count, missed),
        "Bytes to target": cell(None if show_totals else spreads["bytes_to_target"], format_bytes, missed),
        "Energy to target": cell(None if show_totals else spreads.get("joules_to_target"), format_joules, missed),
        "Updates": cell(spreads["updates"] if show_totals else None, format_count),
        "Bytes moved": cell(spreads["bytes"] if show_totals else None, format_bytes),
        "Energy": cell(spreads.get("joules") if show_totals else None, format_joules),
        "Participation": cell(spreads["participation"], lambda rate: f"{100 * rate:.3g}%"),
        "State": Cell(", ".join(states)) if states else BLANK,
    }


def cell(spread: Range | None, show: Callable[[float], str], infinite: str = "-") -> Cell:
    if spread is None:
        return BLANK
    median, low, high = (show(value) if math.isfinite(value) else infinite for value in spread)
    if low == high:
        return Cell(median)
    unit = re.search(r"( \w+|%)$", low)
    return Cell(median, (low.removesuffix(unit[0]) if unit and high.endswith(unit[0]) else low, high))


def _speedup(standing: Standing, ranking: Ranking) -> Cell:
    if (found := standing.speedup_over(ranking.baseline)) is None:
        return BLANK
    ratio, is_bound = found
    return Cell(f"> {math.floor(100 * ratio) / 100:.2f}x" if is_bound else f"{ratio:.2f}x")
