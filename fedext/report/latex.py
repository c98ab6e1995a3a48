"""A table as a `tabular` for booktabs."""

# ruff: noqa: RUF001  (the signs are meant)

import re
import unicodedata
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
    }
)
# pdflatex refuses most of these, and takes the others from another font.
_SIGNS = {
    **{"±": r"\pm", "×": r"\times", "≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx", "∼": r"\sim", "−": "-"},
    **{"→": r"\rightarrow", "←": r"\leftarrow", "↑": r"\uparrow", "↓": r"\downarrow", "∞": r"\infty", "∈": r"\in"},
    **{"√": r"\surd", "∇": r"\nabla", "∆": r"\Delta", "ℓ": r"\ell", "ϵ": r"\epsilon", "ϕ": r"\phi"},
}
# By Unicode's names. TeX spells a few otherwise, and has no command for a letter that looks like a Latin one.
_SMALL = {"epsilon": r"\varepsilon", "lamda": r"\lambda", "omicron": "o", "final sigma": r"\varsigma"}
_CAPITALS = {"lamda": r"\Lambda"} | {
    name: rf"\mathrm{{{latin}}}"
    for name, latin in zip(
        ("alpha", "beta", "epsilon", "zeta", "eta", "iota", "kappa", "mu", "nu", "omicron", "rho", "tau", "chi"),
        "ABEZHIKMNOPTX",
        strict=True,
    )
}


def escape(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_escaped, printable(text))))


def _escaped(character: str) -> str:
    return f"${maths}$" if (maths := _as_maths(character)) else _ESCAPES.get(character, character)


def _as_maths(character: str) -> str | None:
    if character in _SIGNS:
        return _SIGNS[character]
    if len(unicodedata.normalize("NFKC", character)) > 1:
        return None
    plain = unicodedata.normalize("NFKD", character)[0]  # a micro sign becomes a mu, and an index its digit
    if "\N{GREEK CAPITAL LETTER ALPHA}" <= plain <= "\N{GREEK SMALL LETTER OMEGA}":
        name = unicodedata.name(plain).partition(" LETTER ")[2].lower()
        return _SMALL.get(name, f"\\{name}") if plain.islower() else _CAPITALS.get(name, f"\\{name.title()}")
    place = {"<sub>": "_", "<super>": "^"}.get(unicodedata.decomposition(character).partition(" ")[0])
    return f"{{}}{place}{{{_SIGNS.get(plain, plain)}}}" if place and plain in "0123456789+−" else None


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
    columns = f"l{'r' * (len(headings) - 1)}"
    body = [rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}", r"\toprule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join((r"% Needs \usepackage{booktabs}.", *(_above(body, notes) if notes else body), ""))


def _above(body: Sequence[str], notes: Sequence[str]) -> list[str]:
    """The table is set into a box first, so that the notes can wrap to its width."""
    return [
        r"\mbox{\sbox0{%",
        *body[:-1],
        body[-1] + "}%",
        r"\begin{minipage}{\wd0}\usebox0\par\smallskip\scriptsize\raggedright",
        *(rf"{escape(note)}\par" for note in notes),
        r"\end{minipage}}",
    ]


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
