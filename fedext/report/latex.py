"""A table as a `tabular` for booktabs."""

import re
import textwrap
from collections.abc import Mapping, Sequence

from fedext.report.table import Cell
from fedext.runs.formats import printable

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
        "±": r"$\pm$",
    }
)
_NOTE_LETTERS = 130  # fit a page's width in small print


def escape(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_ESCAPES)))


def tabular(blocks: Sequence[Sequence[Mapping[str, Cell]]], notes: Sequence[str]) -> str:
    """A rule parts the blocks. Ranges and means have lines under their medians, to keep the table narrow."""
    headings = list(blocks[0][0])
    rows = [_row([_heading(heading, "r" if index else "l") for index, heading in enumerate(headings)])]
    for lines in filter(None, blocks):
        rows.append(r"\midrule")
        for line in lines:
            rows.append(_row([_median(cell, is_name=not index) for index, cell in enumerate(line.values())]))
            ranges = ["--".join(map(escape, cell.range or ())) for cell in line.values()]
            below = [texts for texts in (ranges, [escape(cell.below) for cell in line.values()]) if any(texts)]
            for texts in below:
                rows[-1] += "[-2pt]"  # small print needs less than a line, and fifteen methods must fit a page
                rows.append(_row([text and rf"{{\scriptsize {text}}}" for text in texts]))
            rows[-1] += "[2pt]" * bool(below)
    parts = (part for note in notes for part in textwrap.wrap(note, _NOTE_LETTERS, break_on_hyphens=False))
    footer = (rf"\multicolumn{{{len(headings)}}}{{@{{}}l@{{}}}}{{\scriptsize {escape(part)}}}" for part in parts)
    columns = f"l{'r' * (len(headings) - 1)}"
    head = (r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}", r"\toprule")
    return "\n".join((*head, *rows, r"\bottomrule", *(_row([note]) for note in footer), "\\end{tabular}\n"))


def _row(texts: list[str]) -> str:
    return " & ".join(texts) + r" \\"


def _heading(heading: str, alignment: str) -> str:
    first, _, rest = map(escape, heading.partition(" "))
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{first}\\{rest}\end{{tabular}}" if rest else first


def _median(cell: Cell, is_name: bool) -> str:
    if is_name:
        return escape(cell.text)
    text = "--" if cell.text == "-" else re.sub(r"(?<=\d)x$", r"$\\times$", escape(cell.text))
    return {"winner": rf"\textbf{{{text}}}", "front": rf"\underline{{{text}}}"}.get(cell.mark, text)
