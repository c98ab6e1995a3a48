"""Who is left out: each device's part in the model and its score, by its speed; and how stale updates were."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fedext.core.target import PERSONAL, WORST
from fedext.report.charts import canvas
from fedext.report.charts.canvas import Chart, Looks
from fedext.runs.history import History
from fedext.runs.nodes import MAX_BINS, Bin, Speeds, by_speed
from fedext.runs.ranking import Ranking

SPEED_LABEL = "Device's time for a standard task (s)"


def shares_by_speed(runs: Sequence[History], speeds: Speeds) -> list[Bin]:
    """Return each device's updates in the model, as a multiple of an equal share."""
    return by_speed(
        (seconds, run.updates_of[node] * len(run.spans) / len(run.staleness))
        for run in runs
        if run.staleness
        for node, seconds in speeds.of(run).items()
    )


def scores_by_speed(runs: Sequence[History], speeds: Speeds, metric: str) -> list[Bin]:
    return by_speed(
        (speeds.of(run)[int(node)], value)
        for run in runs
        for node, metrics in run.by_node.items()
        if int(node) in speeds.of(run) and isinstance(value := metrics.get(metric), int | float)
    )


def participation(ranking: Ranking, speeds: Speeds, looks: Looks) -> Iterator[Chart]:
    lines = {one.title: bins for one in ranking.standings if (bins := shares_by_speed(one.runs, speeds))}
    if not lines:
        return
    figure, axes = canvas.new_axes(SPEED_LABEL, "Updates ÷ an equal share", legend={n: looks[n] for n in lines})
    axes.axhline(1, color=canvas.GREY, linestyle=":", linewidth=0.8)
    _plot_means(axes, lines, looks)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    caption = "A device below the dotted line has fewer updates in the model than the average one. Lines may coincide. "
    caption += _pooling(lines)
    if unknown := max(len(run.spans.keys() - speeds.of(run).keys()) for run in ranking.runs):
        caption += f" Devices that finished no task have no known speed, and are not shown: {unknown:,} at most."
    yield Chart("participation", "Participation against device speed", caption, figure)


def client_scores(ranking: Ranking, speeds: Speeds, looks: Looks) -> Iterator[Chart]:
    metric = (ranking.first.metric or "accuracy").removeprefix(PERSONAL).removeprefix(WORST)
    lines, styles = {}, {}
    for standing in ranking.standings:
        look = looks[standing.title]
        hollow = {**look, "linestyle": ":", "markerfacecolor": "white", "markeredgecolor": look["color"], "mew": 0.8}
        for suffix, key, style in (("", metric, look), (", personal", PERSONAL + metric, hollow)):
            if bins := scores_by_speed(standing.runs, speeds, key):
                lines[standing.title + suffix], styles[standing.title + suffix] = bins, style
    if not lines:
        return
    figure, axes = canvas.new_axes(SPEED_LABEL, f"{canvas.capitalized(metric)} on own data", legend=styles)
    _plot_means(axes, lines, styles)
    values = [value for bins in lines.values() for own in bins for value in own.values]
    canvas.linear(axes.yaxis, canvas.metric_ticks(metric, values))
    caption = "Each device's score on its own test data, in the last federated evaluation. " + _pooling(lines)
    yield Chart("client-scores", f"{canvas.capitalized(metric)} against device speed", caption, figure)


def _plot_means(axes: Axes, lines: Mapping[str, Sequence[Bin]], looks: Looks) -> None:
    for name, bins in reversed(list(lines.items())):
        axes.plot([own.seconds for own in bins], [statistics.fmean(own.values) for own in bins], **looks[name])
    canvas.speed_axis(axes, [own.seconds for bins in lines.values() for own in bins])


def _pooling(lines: Mapping[str, Sequence[Bin]]) -> str:
    is_pooled = any(len(own.values) > 1 for bins in lines.values() for own in bins)
    groups = f", in up to {MAX_BINS} groups over all runs. A marker is a group's mean" if is_pooled else ""
    return f"Slower devices are to the right{groups}."


def staleness(ranking: Ranking, looks: Looks) -> Iterator[Chart]:
    """Yield nothing if no update was stale."""
    pooled = {one.title: values for one in ranking.standings if (values := [s for r in one.runs for s in r.staleness])}
    if not (most := max(map(max, pooled.values()), default=0)):
        return
    figure, axes = canvas.new_axes("Staleness (versions)", rows=list(pooled))
    axes.grid(axis="x")
    for row, (name, values) in enumerate(pooled.items()):
        least, low, median, high, greatest = np.percentile(values, [0, 25, 50, 75, 100])
        look: dict[str, Any] = {**looks[name], "linestyle": ""}
        axes.plot([least, greatest], [row, row], color=look["color"], linewidth=0.7)
        axes.barh(row, high - low, 0.55, low, color=look["color"], alpha=0.35, linewidth=0)
        axes.plot(median, row, markersize=5, **look)
    if most > 30:
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        factors = (1, 3) if most < 1000 else (1,)
        ticks = [0, *(factor * 10**power for power in range(int(math.log10(most)) + 1) for factor in factors)]
        canvas.name_ticks(axes.xaxis, ticks, list(map(canvas.compact, ticks)))
        axes.set_xlim(-0.3, 1.2 * most)
    else:
        canvas.linear(axes.xaxis, whole=True)
        axes.set_xlim(-0.04 * most, 1.04 * most)
    caption = "The marker is the median of all updates, the box their middle half, and the line their whole range."
    yield Chart("staleness", "Staleness of the updates", caption, figure)
