"""Turns the code's references to the manual into links.

A docstring writes a page's path from the repository's root, as in docs/concepts.md#staleness, since that is of use in
an editor and in `help()` too. The link is named after the heading.
"""

import os
import re
from pathlib import Path

DOCS = Path(__file__).parent
_REFERENCE = re.compile(r"(?:\[([^\]]*)\]\()?\bdocs/([\w/-]+\.md)(#[\w-]+)?(?(1)\))")


def headings(page: Path) -> dict[str, str]:
    """Return a page's headings by their anchors, with its title under the empty one too."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {"": titles[0]} | {"#" + re.sub(r"[^\w -]", "", title).lower().replace(" ", "-"): title for title in titles}


def with_links(text: str, page: Path) -> str:
    """Link the references in a text that is to stand on `page`."""

    def link(found: re.Match[str]) -> str:
        words, target, anchor = found[1], DOCS / found[2], found[3] or ""
        title = headings(target).get(anchor, found[0]) if target.exists() else found[0]
        return f"[{words or title}]({os.path.relpath(target, page.parent)}{anchor})"

    return _REFERENCE.sub(link, text)
