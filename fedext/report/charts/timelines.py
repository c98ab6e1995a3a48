"""Who was working when."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from fedext.report.charts import canvas
from fedext.report.charts.canvas import Chart, Looks
from fedext.runs.history import Activity, History, Span

ACTIVITY_COLOURS = {Activity.WASTED: "#f2b8b5", Activity.OFFLINE: "#d9dce1"}
_MAX_NODES, _MAX_BARS_IN_A_ROW = 30, 60


class Timelines:
    """The same nodes and the same stretch of time for runs on the same devices, to be read side by side."""

    def __init__(self, runs: Sequence[History], task_seconds: Mapping[int, float]) -> None:
        self._runs = runs
        nodes = {node for run in runs for node in run.spans}
        self.all_nodes = len(nodes)
        if len(nodes) > _MAX_NODES:  # in a large fleet, most rows would be empty
            nodes = {node for run in runs for node, spans in run.spans.items() if spans} or nodes
        self.nodes = sorted(nodes, key=lambda node: (task_seconds.get(node, math.inf), node))
        if len(nodes) > _MAX_NODES:
            self.nodes = [self.nodes[round(row * (len(nodes) - 1) / (_MAX_NODES - 1))] for row in range(_MAX_NODES)]
        # Show as much of the runs as leaves single tasks visible.
        rows = (run.spans.get(node, ()) for run in runs for node in self.nodes)
        crowded = [spans[_MAX_BARS_IN_A_ROW].start for spans in rows if len(spans) > _MAX_BARS_IN_A_ROW]
        self.is_cut = bool(crowded)
        self.seconds = min([max(run.seconds for run in runs), *crowded])

    def charts(self, looks: Looks) -> Iterator[Chart]:
        for run in self._runs if self.nodes else ():
            name, rows = run.label.strategy, len(self.nodes)
            if run.is_simulated and rows > 1:  # its nodes' numbers say nothing, and are slow to draw
                figure, axes = canvas.new_axes(canvas.time_label(run), "", max(0.5, 0.07 * rows), ["fast", "slow"])
                canvas.name_ticks(axes.yaxis, [0, rows - 1], ["fast", "slow"])
                axes.set_ylim(rows - 0.4, -0.6)
            else:
                names = [run.names.get(node, str(node)[-6:]) for node in self.nodes]
                figure, axes = canvas.new_axes(canvas.time_label(run), "", max(0.5, 0.115 * rows), names)
            for activity in Activity:
                bars = [
                    _bar(span, row, gap=self.seconds / 500)
                    for row, node in enumerate(self.nodes)
                    for span in run.spans.get(node, ())
                    if span.activity is activity and span.start < self.seconds
                ]
                fill = ACTIVITY_COLOURS.get(activity, looks[name]["color"])
                if bars:  # as one path, which is far smaller in a file than a thousand
                    outline = Path.make_compound_path_from_polys(np.array(bars))
                    axes.add_artist(PathPatch(outline, facecolor=fill, linewidth=0))
            axes.set_xlim(0, self.seconds or 1)
            caption = f"Devices did useful work for {100 * busy_share(run):.3g}% of their time online."
            yield Chart(f"timeline-{name}", name, caption, figure)


def busy_share(run: History) -> float:
    """Return the share of the nodes' online time that went into work that was not lost."""
    totals = dict.fromkeys(Activity, 0.0)
    for spans in run.spans.values():
        for span in spans:
            totals[span.activity] += span.end - span.start
    online = run.seconds * len(run.spans) - totals[Activity.OFFLINE]
    return totals[Activity.WORKING] / online if online > 0 else 0.0


def _bar(span: Span, row: int, gap: float) -> list[tuple[float, float]]:
    """The gap parts a task from the next, but never swallows it."""
    top, bottom, end = row - 0.4, row + 0.4, span.end - min(gap, (span.end - span.start) / 4)
    return [(span.start, top), (end, top), (end, bottom), (span.start, bottom)]
