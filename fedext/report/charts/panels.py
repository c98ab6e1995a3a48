"""A study's figure: the metric against time, with a panel for each condition."""

import math
from collections.abc import Mapping

from matplotlib.figure import Figure

from fedext.report.charts import canvas, progress
from fedext.report.charts.canvas import Chart
from fedext.runs.ranking import Ranking

_MOST_PANELS, _MOST_COLUMNS = 24, 3
_WIDTH, _LEFT, _GAP, _HEIGHT, _ABOVE, _BELOW = 7.0, 0.52, 0.1, 1.55, 0.22, 0.42  # inches: two columns of a paper


def chart(rankings: Mapping[str, Ranking]) -> Chart | None:
    """`rankings` is by heading."""
    scored = [(heading, one) for heading, one in rankings.items() if any(r.scores_of(r.metric) for r in one.runs)]
    if not (shown := scored[:_MOST_PANELS]):
        return None
    looks = canvas.assign_looks(*(ranking for _, ranking in shown))
    rows = math.ceil(len(shown) / _MOST_COLUMNS)
    columns, row_height = math.ceil(len(shown) / rows), _ABOVE + _HEIGHT + _BELOW
    total = rows * row_height + canvas.legend_height(looks, _WIDTH)
    figure, width = Figure(figsize=(_WIDTH, total)), _WIDTH / columns - _LEFT - _GAP
    for index, (heading, ranking) in enumerate(shown):
        row, column = divmod(index, columns)
        left, bottom = column * _WIDTH / columns + _LEFT, total - (row + 1) * row_height + _BELOW
        axes = figure.add_axes((left / _WIDTH, bottom / total, width / _WIDTH, _HEIGHT / total))
        axes.set_title(canvas.fitted(heading, width), fontsize=8, pad=4)
        axes.set_xlabel(canvas.time_label(ranking.first))
        axes.xaxis.set_label_coords(0.5, -0.21 / _HEIGHT)
        axes.set_ylabel(canvas.fitted(canvas.capitalized(str(ranking.first.metric)), _HEIGHT), va="top")
        axes.yaxis.set_label_coords((0.04 - _LEFT) / width, 0.5)
        axes.grid(axis="y")
        progress.draw_curves(axes, ranking, str(ranking.first.metric), "seconds", looks)
    canvas.add_legend(figure, looks)
    bands = ", and bands run from the worst run to the best" * any(axes.collections for axes in figure.axes)
    caption = f"Lines are medians of the runs{bands}. "
    caption += "A dotted line is a target, and a marker on it shows when it was reached."
    caption += f" The first {len(shown)} of {len(scored)} conditions are shown." * (len(shown) < len(scored))
    return Chart("conditions", "Progress under each condition", caption, figure)
