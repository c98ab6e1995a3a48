r"""A study with several conditions ends with a table of methods by conditions.

A cell has the median and the range over the seeds. Under them are the mean and the sample's standard deviation, unless
a run missed the target. Each condition's subfolder has [a report of its own](docs/reference/report.md), and `--out`
itself gets these files:

| File | Holds |
|---|---|
| `report.html` | The table, the figure, and each condition's answer with a link to its report |
| `report-table.tex` | The table, with a `tabular` for every six conditions. It needs `\usepackage{booktabs}` |
| `report-figures/conditions.pdf`, `.png` | The metric against time, in up to 24 panels. It is 7 inches wide |
| `report-table.csv` | A row for each method and condition |
| `summary.csv` | A row for each run |
| `curves.csv` | A row for each score |

The CSV files begin with a column for each option in which the conditions differ, such as `fleet`, or with `condition`
for a name. A `report.html` of your own there stops the command before it trains. Under any of the other names, your
file stays, and a line says so.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedext.report import answer, table
from fedext.report.table import BLANK, Cell
from fedext.runs.formats import format_metric, format_seconds, listed, printable
from fedext.runs.label import NAMED
from fedext.runs.ranking import Ranking, Standing
from fedext.runs.verdict import verdict

METHOD = "Method"
# What the notes call the mark of a winner, and that of the first where there is none.
IN_TERMINAL, IN_PRINT = ("marked *", "marked ~"), ("bold", "underlined")


class Condition(NamedTuple):
    """`folder` is relative to the study's, and `options` are what tells it from the others."""

    folder: Path
    heading: str
    options: Mapping[str, Any]
    ranking: Ranking


def conditions_of(rankings: Mapping[Path, Ranking]) -> list[Condition]:
    """Return them in the order of the experiment."""
    options = {folder: ranking.first.label.condition or _options_in(folder) for folder, ranking in rankings.items()}
    headings = {
        folder: ", ".join(_worded(key, value, len(own)) for key, value in own.items())
        for folder, own in options.items()
    }
    if len({METHOD, *headings.values()}) <= len(headings):
        headings = {folder: f"{folder.as_posix()}/" for folder in rankings}
    found = (Condition(folder, headings[folder], options[folder], ranking) for folder, ranking in rankings.items())
    return sorted(found, key=lambda one: one.ranking.first.label.place)


def lines_of(
    conditions: Sequence[Condition], lines: Callable[[Ranking], Iterable[dict[str, Any]]]
) -> list[dict[str, Any]]:
    """Join the conditions' lines of a CSV file, each after a column for every option in which they differ."""
    columns = dict.fromkeys(key for one in conditions for key in one.options)
    return [{**columns, **one.options, **line} for one in conditions for line in lines(one.ranking)]


def blocks(conditions: Sequence[Condition]) -> list[list[dict[str, Cell]]]:
    """Return what is measured, the methods, the references and the verdicts, each as lines by heading."""

    def line(name: str, cell_of: Callable[[Ranking], Cell]) -> dict[str, Cell]:
        return {METHOD: Cell(name)} | {one.heading: cell_of(one.ranking) for one in conditions}

    def lines(kind: str) -> list[dict[str, Cell]]:
        found = (standing for one in conditions for standing in getattr(one.ranking, kind))
        names = {one.name: one.title for one in sorted(found, key=_begun_at)}
        return [
            {METHOD: Cell(title)} | {heading: own.get(name, BLANK) for heading, own in cells.items()}
            for name, title in names.items()
        ]

    cells = {one.heading: _cells(one.ranking) for one in conditions}
    verdicts = [line("Winner", _winner), line("Lead over the second", _lead)]
    return [[line("Measure", _measure)], lines("standings"), lines("references"), verdicts]


def notes(conditions: Sequence[Condition], marks: tuple[str, str] = IN_TERMINAL) -> list[str]:
    counts = {len(standing.runs) for one in conditions for standing in one.ranking.standings}
    if counts == {1}:
        return ["Each method ran once in a condition, which cannot name a winner. Give three seeds or more."]
    return [
        f"A cell has the median of {counts.pop() if len(counts) == 1 else 'the'} seeds, their range, and their mean ± "
        "standard deviation.",
        f"A winner is {marks[0]}, and beats every other method, seed by seed, by a paired 95% interval. Where there is "
        f"none, the first and the methods that the seeds do not tell from it are {marks[1]}.",
        *_unbeaten(conditions),
    ]


def _unbeaten(conditions: Sequence[Condition]) -> list[str]:
    """Say why there is no winner, where the marks or a sure lead over the second would suggest one."""
    names = []
    for one in conditions:
        found = verdict(one.ranking)
        is_clear = found.nearest and found.nearest.is_sure
        names += [f"{rival.title} in {one.heading}" for rival in found.close if is_clear or math.isinf(rival.badness)]
    text = "A lead over the second is not enough to win, and these runs do not prove the first better than"
    return [f"{text} {printable(listed(names))}."] if names else []


def _begun_at(standing: Standing) -> tuple[int, int]:
    return standing.runs[0].label.place, standing.position


def _cells(ranking: Ranking) -> dict[str, Cell]:
    found = verdict(ranking)
    firsts = (ranking.standings[0], *found.close) if found.close and ranking.has_repeats else ()
    front = {one.name for one in firsts if math.isfinite(one.badness)}

    def cell(standing: Standing) -> Cell:
        mark = "winner" if standing is found.winner else "front" if standing.name in front else ""
        return table.outcome_cell(standing)._replace(below=table.mean_of(standing), mark=mark)

    return {standing.name: cell(standing) for standing in ranking.everyone}


def _measure(ranking: Ranking) -> Cell:
    first = ranking.first
    if (target := first.label.target) is None:
        return Cell(f"final {first.metric}", below=f"after {format_seconds(first.seconds)}")
    return Cell(f"time to {format_metric(target.metric, target.level)}", below=target.metric)


def _winner(ranking: Ranking) -> Cell:
    winner = verdict(ranking).winner
    return Cell(winner.title if winner else "not ranked" if ranking.obstacle else "none")


def _lead(ranking: Ranking) -> Cell:
    if (lead := verdict(ranking).nearest) is None:
        return BLANK
    size, interval = answer.lead_in_words(lead, ranking)
    return Cell(size, below=interval)


def _options_in(folder: Path) -> dict[str, Any]:
    """Runs from before labels held their condition have it in their folder's name."""
    if re.fullmatch(r"\w+=[^/]*", name := folder.as_posix()):
        return dict(part.split("=", 1) for part in re.split(r",(?=\w+=)", name))
    return {NAMED: name}


def _worded(key: str, value: object, options: int) -> str:
    if key == NAMED:
        return str(value)
    text = Path(str(value)).name
    is_word = isinstance(value, str) and not re.fullmatch(r"[\d.]+", text)  # a folder's name has numbers as text
    return text if options == 1 and is_word else f"{key.replace('_', '-')} {text}"
