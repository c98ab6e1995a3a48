"""Each algorithm's own state, from the notes in its log."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedext.report.charts import canvas
from fedext.report.charts.canvas import Chart, Looks
from fedext.report.charts.devices import SPEED_LABEL
from fedext.runs.history import History, Noted
from fedext.runs.nodes import Speeds, by_speed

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


class Quantity(NamedTuple):
    """One that differs between the tasks of a version is a choice for each device."""

    key: str
    notes: Sequence[Noted]
    is_by_device: bool

    @property
    def label(self) -> str:
        return _LABELS.get(self.key, self.key)

    @property
    def is_constant(self) -> bool:
        return len({note.value for note in self.notes}) == 1


def quantities(run: History) -> list[Quantity]:
    notes, hidden = run.task_notes | run.version_notes, _NOT_SHOWN.get(run.settings["strategy"], set())
    return [
        Quantity(key, own, len({(note.version, note.value) for note in own}) > len({note.version for note in own}))
        for key, own in notes.items()
        if key not in hidden
    ]


def constants(runs: Sequence[History]) -> list[str]:
    """Say in words what would be a flat line. A fixed number of steps is no algorithm's state."""
    return [
        f"{run.label.strategy}: {quantity.label} was {quantity.notes[0].value:.4g} throughout."
        for run in runs
        for quantity in quantities(run)
        if quantity.is_constant and quantity.key != "steps"
    ]


def charts(runs: Sequence[History], speeds: Speeds, looks: Looks) -> Iterator[Chart]:
    for run in runs:
        seconds = speeds.of(run)
        for quantity in [one for one in quantities(run) if not one.is_constant][:_MOST_CHARTS]:
            name = run.label.strategy
            tasks = quantity.notes if quantity.is_by_device else ()
            bins = by_speed(
                (seconds[task.node], task.value) for task in tasks if task.node is not None and task.node in seconds
            )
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
            yield Chart(f"state-{name}-{quantity.key}", f"{name}: {quantity.label}", caption, figure)
