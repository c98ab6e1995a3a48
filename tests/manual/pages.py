import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("[de]*/README.md"), *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def blocks(page, kind):
    return [code for _, code in re.findall(rf"^( *)```{kind}\n(.*?)^\1```", page.read_text(), re.S | re.M)]


def commands_in(block):
    return [line.strip() for line in block.replace("\\\n", "").splitlines() if line.strip().startswith("fedext ")]
