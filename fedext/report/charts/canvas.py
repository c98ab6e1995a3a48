"""A figure is 3.4 inches wide, which is one column of a paper. A PNG has 300 dpi, and a PDF embeds TrueType fonts.

The colours are Okabe and Ito's, which stay apart under colour blindness. Each strategy also has a marker, and dashes
once the colours repeat. FedAvg is grey, with a cross. Long names are shortened in the middle. In the PDF and PNG files,
a letter that DejaVu Sans lacks, such as a Chinese one, is a box unless a font such as Noto Sans CJK is installed.

So that nothing is left in your home folder, each command has Matplotlib list the fonts anew. To keep that list between
commands, set `MPLCONFIGDIR` to a folder.
"""

# Margins are worked out from the labels, since Matplotlib's layout engines would draw every figure twice.

import atexit
import io
import math
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from fontTools import subset  # type: ignore[import-untyped]
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontEntry, FontProperties, findfont, fontManager
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN, TICKLEFT
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator, MaxNLocator

from fedext.core.target import is_accuracy
from fedext.runs.formats import printable
from fedext.runs.history import History
from fedext.runs.ranking import Ranking

GREY, GRID = "#555c66", "#e8eaee"
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _LEGEND_LINE = 3.4, 0.5, 0.2, 0.08, 0.37, 0.135  # inches
_FONT_SIZE, _TICK, _MOST_LETTERS, _DPI = 7.0, 2.5, 60, 300
# Okabe and Ito's colours, which stay apart under colour blindness. Markers and dashes tell them apart in grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS, _DASHES = "osD^v<>pd", ("-", "--", "-.", ":")
_BASELINE_COLOUR = "#7d848e"
_FULL, _LEAN = "DejaVu Sans", "fedext Latin"
_FALLBACKS = (_FULL, "Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei")
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # IEEE and ACM refuse the default, Type 3
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "font.size": _FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a8",
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.titley": 1.0,  # or each drawing would measure the axes to place a title that is not there
    "lines.linewidth": 1.0,
    "lines.markersize": 4.2,
    "lines.markeredgewidth": 0.4,
    "lines.markeredgecolor": "white",
}

Looks = Mapping[str, Mapping[str, Any]]  # the keywords of `plot`, by strategy


class Chart(NamedTuple):
    """`name` is that of its files."""

    name: str
    title: str
    caption: str
    figure: Figure


@contextmanager
def styled() -> Iterator[None]:
    """Draw alike whatever the user's matplotlibrc says."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        style: Any = _STYLE | {"font.family": list(_families())}
        matplotlib.rcParams.update(style)
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@cache
def _families() -> tuple[str, ...]:
    """Matplotlib cuts down the whole font anew for each PDF, which takes as long as all the drawing.

    So it gets a copy that is cut to Latin-1 once, and turns to the others only for letters beyond that.
    """
    folder = Path(tempfile.mkdtemp(prefix="fedext-font-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    options = subset.Options(layout_features=[], hinting=False, legacy_kern=True, glyph_names=True)
    options.drop_tables += ["GSUB", "GPOS", "GDEF", "MATH", "FFTM"]
    with subset.load_font(findfont(_FULL), options) as font:
        cutter = subset.Subsetter(options)
        cutter.populate(unicodes=[*range(0x20, 0x100), ord("…")])
        cutter.subset(font)
        font.save(folder / "latin.ttf")
    installed = {entry.name for entry in fontManager.ttflist}
    fontManager.ttflist.append(FontEntry(fname=str(folder / "latin.ttf"), name=_LEAN, size="scalable"))
    return (_LEAN, *(name for name in _FALLBACKS if name in installed))


def assign_looks(*rankings: Ranking) -> Looks:
    """Go by name, so that a strategy looks the same on every page of a study."""
    baseline = next((ranking.baseline.title for ranking in rankings if ranking.baseline), None)
    references = sorted({standing.title for ranking in rankings for standing in ranking.references})
    titles = {one.name: one.title for ranking in rankings for one in ranking.standings if one.title != baseline}
    names = [titles[name] for name in sorted(titles)]
    looks = {
        name: {
            "color": _COLOURS[index % len(_COLOURS)],
            "marker": _MARKERS[index % len(_MARKERS)],
            "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)],
        }
        for index, name in enumerate(names)
    }
    looks |= {baseline: {"color": _BASELINE_COLOUR, "marker": "X", "linestyle": "-"}} if baseline else {}
    dotted = {"color": "#1c2026", "linestyle": ":"}
    return looks | {name: dotted | {"marker": "*Ph"[index % 3]} for index, name in enumerate(references)}


def new_axes(
    x_label: str, y_label: str = "", height: float = 0, rows: Sequence[str] = (), legend: Looks | None = None
) -> tuple[Figure, Axes]:
    """`rows` names the lines of a figure that has one for each strategy or node, from the top."""
    height = max(0.5, height or 0.22 * len(rows) or 1.75)
    rows, legend = [fitted(row, 1.5) for row in rows], legend or {}
    left = _widest(rows) + 0.12 if rows else _LEFT
    bottom = _BOTTOM + legend_height(legend, _WIDTH)
    total = bottom + height + _TOP
    figure = Figure(figsize=(_WIDTH, total))
    axes = figure.add_axes((left / _WIDTH, bottom / total, (_WIDTH - left - _RIGHT) / _WIDTH, height / total))
    # Placed by hand for the same reason as the margins.
    axes.set_xlabel(fitted(x_label, _WIDTH - left))
    axes.xaxis.set_label_coords(0.5, -0.21 / height)
    axes.set_ylabel(fitted(y_label, height + 2 * _TOP), va="top")
    axes.yaxis.set_label_coords(0.02 / _WIDTH, (bottom + height / 2) / total, transform=figure.transFigure)
    linear(axes.xaxis)
    if rows:
        name_ticks(axes.yaxis, range(len(rows)), rows)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
    else:
        linear(axes.yaxis)
        axes.grid(axis="y")
    add_legend(figure, legend)
    return figure, axes


def legend_height(legend: Looks, width: float) -> float:
    return 0.06 + _LEGEND_LINE * math.ceil(len(legend) / _legend_columns(legend, width)) if legend else 0


def add_legend(figure: Figure, legend: Looks) -> None:
    """Labels are given apart from the lines, or Matplotlib would hide those that start with an underscore."""
    if legend:
        handles, labels = [Line2D([], [], **look) for look in legend.values()], [fitted(name, 2.8) for name in legend]
        spacing: dict[str, Any] = {"handlelength": 2, "handletextpad": 0.5, "columnspacing": 1, "labelspacing": 0.3}
        columns = _legend_columns(legend, figure.get_figwidth())
        figure.legend(handles, labels, loc="lower center", ncols=columns, frameon=False, borderaxespad=0, **spacing)


def _legend_columns(legend: Looks, width: float) -> int:
    widest = _widest([fitted(name, 2.8) for name in legend])
    return max(1, min(round(4 * width / _WIDTH), int((width - 0.1) / (widest + 0.36))))


def name_ticks(axis: Axis, ticks: Sequence[float], names: Sequence[str]) -> None:
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_major_formatter(lambda value, _: names[ticks.index(value)])


def compact(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def metric_ticks(metric: str | None, values: Sequence[float]) -> Callable[[float], str]:
    is_share = is_accuracy(metric) and all(0 <= value <= 1 for value in values)
    return (lambda share: f"{100 * share:.4g}%") if is_share else compact


def linear(axis: Axis, show: Callable[[float], str] = compact, whole: bool = False) -> None:
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=whole, min_n_ticks=1 if whole else 2))
    axis.set_major_formatter(lambda value, _: show(round(value, 12) + 0.0))


def logarithmic(axis: Axis, low: float, high: float, show: Callable[[float], str] = compact) -> None:
    """Span these values, with plain numbers as ticks."""
    axes, name = axis.axes, axis.axis_name  # type: ignore[attr-defined]
    first, last = math.log10(low), math.log10(high)
    axes.set(**{f"{name}scale": "log", f"{name}lim": (low, high)})
    has_room = last - first < (2.2 if len(show(10.0 ** math.floor(last))) < 5 else 1.6)
    factors = (1, 2, 5) if has_room else (1, 3) if last - first < 3 else (1,)
    powers = range(math.floor(first), math.floor(last) + 1, 1 + int(last - first) // 6)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    name_ticks(axis, ticks, list(map(show, ticks)))


def speed_axis(axes: Axes, seconds: Sequence[float]) -> None:
    if min(seconds) > 0 and max(seconds) > 5 * min(seconds):
        logarithmic(axes.xaxis, min(seconds) / 1.2, max(seconds) * 1.2)


def time_label(run: History) -> str:
    return "Simulated time (s)" if run.is_simulated else "Time (s)"


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def fitted(name: str, inches: float) -> str:
    """Shorten a name in the middle, as names tend to differ at their ends."""
    text = name = printable(name)
    for keep in range(min(len(name) // 2, _MOST_LETTERS // 2), 0, -1):
        if len(text) <= _MOST_LETTERS and _widest([text]) <= inches:
            break
        text = f"{name[:keep]}…{name[-keep:]}"
    return text


def _widest(texts: Sequence[str]) -> float:
    font = FontProperties()
    return max((text_to_path.get_text_width_height_descent(text, font, False)[0] for text in texts), default=0) / 72


def _freeze(axis: Axis, axes: Axes) -> None:
    """Put plain lines and texts in its place. An axis works out and measures five artists a tick, for each format."""
    is_x, look = axis is axes.xaxis, axis.get_tick_params()
    low, high = sorted(axis.get_view_interval())
    ticks = [at for at in axis.get_majorticklocs() if low - 1e-10 * (high - low) <= at <= high + 1e-10 * (high - low)]
    along, order = (axes.get_xaxis_transform(), 1) if is_x else (axes.get_yaxis_transform(), -1)
    lines: dict[str, Any] = {"transform": along, "zorder": axis.zorder}
    if look["gridOn"]:
        grid = ([at for at in ticks for _ in range(3)], [0, 1, math.nan] * len(ticks))[::order]
        axes.add_artist(Line2D(*grid, color=GRID, linewidth=0.5, **lines))
    if length := look.get("length", _TICK):
        marks = (ticks, [0] * len(ticks))[::order]
        mark: Any = TICKDOWN if is_x else TICKLEFT
        axes.add_artist(Line2D(*marks, ls="", marker=mark, ms=length, mew=0.6, mec=GREY, clip_on=False, **lines))
    beside, va, ha = (axes.get_xaxis_text1_transform if is_x else axes.get_yaxis_text1_transform)(length + _TICK)
    for at, text in zip(ticks, axis.get_major_formatter().format_ticks(ticks), strict=True):
        x, y = (at, 0)[::order]
        axes.text(x, y, text, transform=beside, va=va, ha=ha, color=GREY if length else "black")
    axis.set_visible(False)
    axes.figure.add_artist(axis.label)


def save(figure: Figure, stem: Path) -> str:
    """Write the PDF and the PNG, and return the SVG. None holds a date, so equal runs give equal files."""
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            _freeze(axis, axes)
    figure.savefig(f"{stem}.pdf", metadata={"CreationDate": None})
    figure.savefig(f"{stem}.png", dpi=_DPI, pil_kwargs={"compress_level": 3})
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": stem.name}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
