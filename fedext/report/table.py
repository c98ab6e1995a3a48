"""The table of strategies, for the terminal, the page, CSV and LaTeX alike."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fedext.report import answer
from fedext.runs.formats import format_bytes, format_count, format_metric, format_seconds, format_setting, printable
from fedext.runs.ranking import Range, Ranking, Standing, range_of

_PERSONAL_ACCURACY = "personal-accuracy"


class Cell(NamedTuple):
    """A median, and the range around it if the runs differed."""

    text: str
    range: tuple[str, str] | None = None


_BLANK = Cell("-")


def cells(ranking: Ranking) -> list[dict[str, Cell]]:
    """Return a line for each strategy, by heading. Columns that would say nothing are left out."""
    lines = [_line(standing, ranking) for standing in ranking.standings]
    spoken = [heading for heading in lines[0] if any(line[heading] != _BLANK for line in lines)]
    return [{heading: line[heading] for heading in spoken} for line in lines]


def explanation(ranking: Ranking) -> str:
    if not ranking.has_repeats:
        return ""
    counts = {len(standing.runs) for standing in ranking.standings}
    return f"Medians of {counts.pop() if len(counts) == 1 else 'the'} runs, with the least and the greatest."


def notes(ranking: Ranking) -> list[str]:
    return list(filter(None, (explanation(ranking), *answer.tuning_notes(ranking))))


def numbers(ranking: Ranking) -> list[dict[str, Any]]:
    """Return the same unrounded, with the same columns every time. What is missed or unknown is None."""
    lines = []
    for standing in ranking.standings:
        first, speedup = standing.runs[0], standing.speedup_over(ranking.baseline)
        line: dict[str, Any] = {
            "strategy": standing.name,
            "runs": len(standing.runs),
            "metric": first.metric,
            "target": first.label.target and first.label.target.level,
            "reached": standing.reached if first.label.target else None,
            "speedup_over_fedavg": speedup[0] if speedup and not speedup[1] else None,
        }
        for name, spread in _spreads(standing, first.metric).items():
            for suffix, value in zip(("median", "min", "max"), spread or (math.nan,) * 3, strict=True):
                line[f"{name}_{suffix}"] = value if math.isfinite(value) else None
        lines.append(line | {"chosen": format_setting(first.label.chosen), "tried": first.label.tried})
    return lines


def _spreads(standing: Standing, metric: str | None) -> dict[str, Range | None]:
    return {
        "time_to_target_s": range_of(standing.costs("seconds")),
        "updates_to_target": range_of(standing.costs("updates")),
        "bytes_to_target": range_of(standing.costs("bytes")),
        "final_metric": range_of(standing.finals(metric)),
        "personal_accuracy": standing.over_runs(lambda run: run.federated.get(_PERSONAL_ACCURACY)),
        "participation": standing.over_runs(lambda run: run.participation),
        "updates": standing.over_runs(lambda run: len(run.staleness)),
        "bytes": standing.over_runs(lambda run: run.bytes_down + run.bytes_up),
    }


def _line(standing: Standing, ranking: Ranking) -> dict[str, Cell]:
    metric, show_count = ranking.first.metric, standing.runs[0].label.target and ranking.has_repeats
    spreads, missed = _spreads(standing, metric), "missed" if standing.has_finished else "not yet"
    # What it took to reach the target says more than the totals, which grow with the time allowed.
    show_totals = not any(other.reached for other in ranking.standings)
    share = partial(format_metric, "accuracy")
    states = dict.fromkeys(run.stop_reason for run in standing.runs if not run.is_complete)
    return {
        "Strategy": Cell(standing.name),
        "Time to target": cell(spreads["time_to_target_s"], format_seconds, missed),
        "Reached": Cell(f"{standing.reached} of {len(standing.runs)}") if show_count else _BLANK,
        "Speed-up over FedAvg": _speedup(standing, ranking),
        f"Final {metric}": cell(spreads["final_metric"], partial(format_metric, metric), "diverged"),
        "Personal accuracy": cell(None if metric == _PERSONAL_ACCURACY else spreads["personal_accuracy"], share),
        "Updates to target": cell(None if show_totals else spreads["updates_to_target"], format_count, missed),
        "Bytes to target": cell(None if show_totals else spreads["bytes_to_target"], format_bytes, missed),
        "Updates": cell(spreads["updates"] if show_totals else None, format_count),
        "Bytes moved": cell(spreads["bytes"] if show_totals else None, format_bytes),
        "Participation": cell(spreads["participation"], lambda rate: f"{100 * rate:.3g}%"),
        "State": Cell(", ".join(states)) if states else _BLANK,
    }


def cell(spread: Range | None, show: Callable[[float], str], infinite: str = "-") -> Cell:
    if spread is None:
        return _BLANK
    median, low, high = (show(value) if math.isfinite(value) else infinite for value in spread)
    if low == high:
        return Cell(median)
    unit = re.search(r"( \w+|%)$", low)
    return Cell(median, (low.removesuffix(unit[0]) if unit and high.endswith(unit[0]) else low, high))


def _speedup(standing: Standing, ranking: Ranking) -> Cell:
    if (found := standing.speedup_over(ranking.baseline)) is None:
        return _BLANK
    ratio, is_bound = found
    return Cell(f"> {math.floor(100 * ratio) / 100:.2f}x" if is_bound else f"{ratio:.2f}x")


# Brackets and stars would be read as arguments of the `\\` before them, and a pair of dashes or quotes as a ligature.
_ESCAPES = (
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*`'"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
    }
)


def escape(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_ESCAPES)))


def latex(ranking: Ranking) -> str:
    """A `tabular` for booktabs. Each range has a line under its median, to keep the table narrow enough for a page."""
    lines = cells(ranking)
    columns = len(lines[0])
    rows = [_row([_heading(heading, "r" if index else "l") for index, heading in enumerate(lines[0])]), r"\midrule"]
    for line in lines:
        rows.append(_row([_median(heading, cell.text) for heading, cell in line.items()]))
        if any(cell.range for cell in line.values()):
            ranges = ("--".join(map(escape, cell.range or ())) for cell in line.values())
            rows.append(_row([text and rf"{{\scriptsize {text}}}" for text in ranges]) + "[2pt]")
    footer = (rf"\multicolumn{{{columns}}}{{@{{}}l@{{}}}}{{\scriptsize {escape(note)}}}" for note in notes(ranking))
    head = (r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{@{{}}l{'r' * (columns - 1)}@{{}}}}", r"\toprule")
    return "\n".join((*head, *rows, r"\bottomrule", *(_row([note]) for note in footer), "\\end{tabular}\n"))


def _row(texts: list[str]) -> str:
    return " & ".join(texts) + r" \\"


def _heading(heading: str, alignment: str) -> str:
    first, _, rest = escape(heading).partition(" ")
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{first}\\{rest}\end{{tabular}}" if rest else first


def _median(heading: str, text: str) -> str:
    if heading == "Strategy":
        return escape(text)
    return "--" if text == "-" else re.sub(r"(?<=\d)x$", r"$\\times$", escape(text))
