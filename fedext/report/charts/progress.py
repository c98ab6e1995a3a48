"""How soon each strategy got there: its outcome in every run, and the metric against time, updates and bytes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from fedext.report.charts import canvas
from fedext.report.charts.canvas import Chart, Looks
from fedext.runs.formats import format_bytes
from fedext.runs.history import History
from fedext.runs.ranking import Cost, Ranking, Standing, range_of

_MOST_POINTS = 400
_MOST_BANDS = 8  # more would hide the lines
_WIDE_RATIO = 20  # of the greatest value to the least, above which a loss gets a logarithmic axis


class Band(NamedTuple):
    x: NDArray[np.float64]
    median: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def charts(ranking: Ranking, looks: Looks) -> Iterator[Chart]:
    metric = ranking.first.metric
    if metric is None or not any(run.scores_of(metric) for run in ranking.runs):
        return
    yield _curves(ranking, metric, "seconds", looks)
    if ranking.obstacle is None and len(ranking.runs) > 1:
        yield from _outcomes(ranking, metric, looks)
    yield _curves(ranking, metric, "updates", looks)
    yield _curves(ranking, metric, "bytes", looks)


def band(runs: Sequence[History], metric: str, cost: Cost) -> Band | None:
    """Take the runs' curves as steps: a model stays as it is until the next, and after its run has ended."""
    runs = [run for run in runs if run.scores_of(metric)]
    if not runs:
        return None
    curves = [np.array([(getattr(s, cost), s.value) for s in run.scores_of(metric)], dtype=float).T for run in runs]
    ends = [run.seconds for run in runs] if cost == "seconds" else []
    x = np.unique(np.concatenate([ends, *(own_x for own_x, _ in curves)]))
    x = x[x >= max(own_x[0] for own_x, _ in curves)]
    if len(x) > _MOST_POINTS:  # thinned least at the start, where most happens
        x = x[np.unique(((len(x) - 1) * np.linspace(0, 1, _MOST_POINTS) ** 2).round().astype(int))]
    values = np.array([own_y[np.searchsorted(own_x, x, side="right") - 1] for own_x, own_y in curves])
    values[np.isnan(values)] = np.inf if runs[0].lower_is_better else -np.inf
    parts = np.array([np.median(values, axis=0), values.min(axis=0), values.max(axis=0)])
    return Band(x, *np.where(np.isfinite(parts), parts, np.nan))


def _curves(ranking: Ranking, metric: str, cost: Cost, looks: Looks) -> Chart:
    legend = {one.title: looks[one.title] for one in _drawn(ranking, metric, cost)}
    x_label = {"seconds": canvas.time_label(ranking.first), "updates": "Client updates", "bytes": "Bytes moved"}
    figure, axes = canvas.new_axes(x_label[cost], canvas.capitalized(metric), legend=legend)
    captions = {
        "seconds": draw_curves(axes, ranking, metric, cost, looks),
        "updates": "What the devices computed: an update is one task's result that went into the model.",
        "bytes": "What the network carried: the arrays of all training tasks, down and up, lost ones included.",
    }
    what = "time" if cost == "seconds" else cost
    return Chart(f"metric-by-{what}", f"{canvas.capitalized(metric)} against {what}", captions[cost], figure)


def _drawn(ranking: Ranking, metric: str, cost: Cost) -> list[Standing]:
    """A reference has a time, but sends nothing."""
    standings = ranking.everyone if cost == "seconds" else ranking.standings
    return [one for one in standings if any(run.scores_of(metric) for run in one.runs)]


def draw_curves(axes: Axes, ranking: Ranking, metric: str, cost: Cost, looks: Looks) -> str:
    """Return what a reader must be told of them."""
    standings = _drawn(ranking, metric, cost)
    bands = {one.title: found for one in standings if (found := band(one.runs, metric, cost))}
    target = ranking.first.label.target if ranking.is_one_task else None
    has_bands, reached_at = ranking.has_repeats and len(bands) <= _MOST_BANDS, []
    for standing in reversed(standings):  # the best on top
        if (own := bands.get(standing.title)) is None:
            continue
        look = looks[standing.title]
        if has_bands:
            axes.fill_between(own.x, own.low, own.high, step="post", color=look["color"], alpha=0.1, linewidth=0)
        axes.plot(own.x, own.median, drawstyle="steps-post", markevery=[-1], **look)
        if target and (reached := range_of(standing.costs(cost))) and math.isfinite(reached.median):
            axes.plot(reached.median, target.level, markersize=6, zorder=3, **look)
            reached_at.append(reached.median)
    if target:
        axes.axhline(target.level, color=canvas.GREY, linestyle=":", linewidth=0.8)
    is_zoomed = _fit_metric_axis(axes, ranking.first, list(bands.values()), [target.level] if target else [])
    soonest = min(reached_at, default=math.inf)
    if _fit_cost_axis(axes, cost, list(bands.values()), soonest):
        axes.set_xlabel(f"{axes.get_xlabel()}, logarithmic")
    remarks = {
        "Lines are medians, and bands run from the worst run to the best.": has_bands,
        "Lines are medians of the runs.": ranking.has_repeats and not has_bands,
        "The dotted line is the target, and a marker on it shows when it was reached.": bool(reached_at),
        "The axis leaves out the lowest values.": is_zoomed,
    }
    return " ".join(remark for remark, holds in remarks.items() if holds)


def _fit_metric_axis(axes: Axes, run: History, bands: Sequence[Band], levels: list[float]) -> bool:
    """Say whether the axis was cut, as it is when the untrained model's score would squeeze the rest together."""
    values = [value for own in bands for value in own.median.tolist() if math.isfinite(value)] + levels
    canvas.linear(axes.yaxis, canvas.metric_ticks(run.metric, values))
    if not values or run.lower_is_better is None:
        return False
    if run.lower_is_better:
        if min(values) > 0 and max(values) > _WIDE_RATIO * min(values):
            canvas.logarithmic(axes.yaxis, min(values) / 1.3, min(max(values) * 1.3, min(values) * 1e6))
        return False
    ends = [float(own.median[-1]) for own in bands if math.isfinite(own.median[-1])] + levels
    least, most = min(values), max(values)
    floor = min(min(ends, default=least) - 0.15 * (most - least), (least + most) / 2)
    if floor <= least:
        return False
    best = max((value for own in bands for value in own.high.tolist() if math.isfinite(value)), default=most)
    axes.set_ylim(floor, max(best, most) + 0.04 * (most - floor))
    return True


def _fit_cost_axis(axes: Axes, cost: Cost, bands: Sequence[Band], soonest: float) -> bool:
    """Say whether the axis is logarithmic, as it is when a linear one would squeeze what matters into a corner."""
    ends, show = [own.x[-1] for own in bands], format_bytes if cost == "bytes" else canvas.compact
    starts = [own.x[own.x > 0][0] for own in bands if own.x[-1] > 0]
    least = min(2 * soonest, *ends)
    if len(bands) > 1 and 0 < 5 * least < max(ends):
        canvas.logarithmic(axes.xaxis, min(float(np.median(starts)), least / 4), 1.15 * max(ends), show)
        return True
    canvas.linear(axes.xaxis, show, whole=cost != "seconds")
    axes.set_xlim(0, 1.02 * max(ends) or 1)
    return False


def _outcomes(ranking: Ranking, metric: str, looks: Looks) -> Iterator[Chart]:
    outcomes = {one.title: [value for value in one.outcomes if value is not None] for one in ranking.standings}
    if not (finite := [value for values in outcomes.values() for value in values if math.isfinite(value)]):
        return
    by_time = ranking.first.label.target is not None
    title = "Time to target" if by_time else f"Final {metric}"
    x_label = canvas.time_label(ranking.first).replace(" (", " to target (") if by_time else title
    figure, axes = canvas.new_axes(x_label, height=0.22 * (len(outcomes) + 1), rows=list(outcomes))
    axes.grid(axis="x")
    for row, (name, values) in enumerate(outcomes.items()):
        own, colour = [value for value in values if math.isfinite(value)], looks[name]["color"]
        if (spread := range_of(values)) and math.isfinite(spread.median):
            if by_time:
                axes.barh(row, spread.median, 0.62, color=colour, alpha=0.35 if ranking.has_repeats else 1, linewidth=0)
            if ranking.has_repeats:
                axes.vlines(spread.median, row - 0.31, row + 0.31, color=colour)
        if own and (ranking.has_repeats or not by_time):
            axes.plot([min(own), max(own)], [row, row], color=colour, linewidth=0.7)
            axes.plot(own, [row] * len(own), clip_on=False, **{**looks[name], "linestyle": ""})
        if failed := len(values) - len(own):
            text = f"{failed if ranking.has_repeats else ''} {'missed' if by_time else 'diverged'}"
            axes.text(1, row, text, transform=axes.get_yaxis_transform(), ha="right", va="center", color=canvas.GREY)
    low, high = (0.0, 1.04 * max(finite) or 1) if by_time else axes.get_xlim()
    has_failures = len(finite) < len(ranking.runs)
    axes.set_xlim(low, high + 0.3 * (high - low) * has_failures)
    canvas.linear(axes.xaxis, canvas.compact if by_time else canvas.metric_ticks(metric, finite))
    caption = "A marker is a run, and the upright line the median. " if ranking.has_repeats else ""
    yield Chart("ranking", title, f"{caption}The best is at the top.", figure)
