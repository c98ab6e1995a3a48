"""The table as a LaTeX `tabular`, in the style of booktabs."""

import re

from fedext.report import answer, table
from fedext.runs.formats import printable
from fedext.runs.ranking import Ranking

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


def tabular(ranking: Ranking) -> str:
    """Each range has a line of its own under the median, which keeps the table narrow enough for a page."""
    lines = table.cells(ranking)
    columns = len(lines[0])
    rows = [_row([_heading(heading, "r" if index else "l") for index, heading in enumerate(lines[0])]), r"\midrule"]
    for line in lines:
        rows.append(_row([_median(heading, cell.text) for heading, cell in line.items()]))
        if any(cell.range for cell in line.values()):
            ranges = ("--".join(map(escape, cell.range or ())) for cell in line.values())
            rows.append(_row([text and rf"{{\scriptsize {text}}}" for text in ranges]) + "[2pt]")
    notes = filter(None, (table.explanation(ranking), *answer.tuning_notes(ranking)))
    return "\n".join(
        (
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{@{{}}l{'r' * (columns - 1)}@{{}}}}",
            r"\toprule",
            *rows,
            r"\bottomrule",
            *(_row([rf"\multicolumn{{{columns}}}{{@{{}}l@{{}}}}{{\scriptsize {escape(note)}}}"]) for note in notes),
            "\\end{tabular}\n",
        )
    )


def _row(texts: list[str]) -> str:
    return " & ".join(texts) + r" \\"


def _heading(heading: str, alignment: str) -> str:
    first, _, rest = escape(heading).partition(" ")
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{first}\\{rest}\end{{tabular}}" if rest else first


def _median(heading: str, text: str) -> str:
    if heading == "Strategy":
        return escape(text)
    return "--" if text == "-" else re.sub(r"(?<=\d)x$", r"$\\times$", escape(text))
