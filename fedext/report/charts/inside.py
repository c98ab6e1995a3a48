"""Inside single runs: who was working when, and what the algorithm chose, from the notes in its log."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from fedext.report.charts import canvas
from fedext.report.charts.canvas import Chart, Looks
from fedext.report.charts.devices import SPEED_LABEL
from fedext.runs.history import Activity, History, Noted, Span
from fedext.runs.nodes import Speeds, by_speed

ACTIVITY_COLOURS = {Activity.WASTED: "#f2b8b5", Activity.OFFLINE: "#d9dce1"}
_MAX_NODES, _MAX_BARS_IN_A_ROW = 30, 60
_MOST_CHARTS, _MOST_POINTS, _HEIGHT = 4, 500, 1.15
_LABELS = {
    "mu": "Proximal mu",
    "steps": "Local steps",
    "period": "Period (rounds)",
    "share": "Share of the model",
    "group_size": "Updates in a group",
    "missed": "Count of late devices",
}
# Bookkeeping, and the inputs of decisions that are shown themselves.
_NOT_SHOWN = {
    "FedCompass": {"group", "expected", "latest", "seconds_per_step"},
    "TimelyFL": {"epochs", "round_seconds", "empty_rounds"},
    "FedADM": {"loss", "dissimilarity", "lipschitz", "smoothness", "divergence"},
    "AsyPFL": {"steps"},
}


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
            name, rows = run.title, len(self.nodes)
            if run.is_simulated and rows > 1:  # its nodes' numbers say nothing, and are slow to draw
                figure, axes = canvas.new_axes(canvas.time_label(run), "", 0.07 * rows, ["fast", "slow"])
                canvas.name_ticks(axes.yaxis, [0, rows - 1], ["fast", "slow"])
                axes.set_ylim(rows - 0.4, -0.6)
            else:
                names = [run.names.get(node, str(node)[-6:]) for node in self.nodes]
                figure, axes = canvas.new_axes(canvas.time_label(run), "", 0.115 * rows, names)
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
            yield Chart(f"timeline-{run.label.strategy}", name, caption, figure)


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


class Quantity(NamedTuple):
    """One that differs between the tasks of a version is a choice for each device."""

    key: str
    notes: Sequence[Noted]
    is_by_device: bool
    label: str
    is_constant: bool


def quantities(run: History) -> list[Quantity]:
    notes, hidden = run.task_notes | run.version_notes, _NOT_SHOWN.get(run.settings["strategy"], set())
    found = []
    for key, own in notes.items():
        is_by_device = len({(note.version, note.value) for note in own}) > len({note.version for note in own})
        found.append(Quantity(key, own, is_by_device, _LABELS.get(key, key), len({note.value for note in own}) == 1))
    return [quantity for quantity in found if quantity.key not in hidden]


def constants(runs: Sequence[History]) -> list[str]:
    """Say in words what would be a flat line. A fixed number of steps is no algorithm's state."""
    return [
        f"{run.title}: {quantity.label} was {quantity.notes[0].value:.4g} throughout."
        for run in runs
        for quantity in quantities(run)
        if quantity.is_constant and quantity.key != "steps"
    ]


def state_charts(runs: Sequence[History], speeds: Speeds, looks: Looks) -> Iterator[Chart]:
    for run in runs:
        seconds = speeds.of(run)
        for quantity in [one for one in quantities(run) if not one.is_constant][:_MOST_CHARTS]:
            name, tasks = run.title, quantity.notes if quantity.is_by_device else ()
            bins = by_speed((seconds[node], value) for *_, node, value in tasks if node is not None and node in seconds)
            figure, axes = canvas.new_axes(SPEED_LABEL if bins else canvas.time_label(run), quantity.label, _HEIGHT)
            colour, values = looks[name]["color"], [note.value for note in quantity.notes]
            if bins:
                x, medians = [own.seconds for own in bins], [statistics.median(own.values) for own in bins]
                axes.vlines(x, [min(b.values) for b in bins], [max(b.values) for b in bins], color=colour, alpha=0.4)
                axes.plot(x, medians, **looks[name])
                canvas.speed_axis(axes, x)
                caption = "By device: the median of its tasks, and their range."
            else:
                points = list({note.version: (note.time, note.value) for note in quantity.notes}.values())
                stride = -(-len(points) // _MOST_POINTS)
                axes.plot(*zip(*points[::stride], strict=True), drawstyle="steps-mid", color=colour)
                axes.set_xlim(0, run.seconds or 1)
                caption = "For each version." if stride == 1 else f"For one version in {stride}."
            canvas.linear(axes.yaxis, whole=all(isinstance(value, int) for value in values))
            if min(values) >= 0:
                axes.set_ylim(0, 1.08 * max(values))
            yield Chart(f"state-{run.label.strategy}-{quantity.key}", f"{name}: {quantity.label}", caption, figure)
