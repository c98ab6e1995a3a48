"""Writes the table of options into cli.md, from their declarations. `make docs` runs it."""

import re
from pathlib import Path

from fedext.experiment.options.spec import OPTIONS

PAGE = Path(__file__).with_name("cli.md")
_HEAD = "| Option | Meaning | Default | A list in a file |\n|---|---|---|---|\n"
_LISTS = {"tuned": "is tuned", "condition": "makes conditions", None: ""}


def with_table(page: str) -> str:
    rows = []
    for option in OPTIONS.values():
        flag = f"`--{option.flag} {option.metavar}".rstrip() + "`" + ", repeatable" * option.is_repeatable
        usual = option.usual or (f"`{option.default}`" if option.default else "")
        meaning = re.sub(r"^\[?[a-z]", lambda start: start[0].upper(), option.help).replace("(cli.md#", "(#")
        rows.append(f"| {flag} | {meaning} | {usual} | {_LISTS[option.lists]} |\n")
    return re.sub(r"(?m)^\| Option \| Meaning.*\n(\|.*\n)*", lambda _: _HEAD + "".join(rows), page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
