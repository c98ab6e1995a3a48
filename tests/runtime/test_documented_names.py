"""The reference defines each event kind and message key, in bold, and none that the code lacks."""

import ast
import re
from pathlib import Path

from fedext.core import keys
from fedext.deploy.brief import CONFIG_KEY

ROOT = Path(__file__).parents[2]


def defined_on(page, heading):
    text = (ROOT / "docs" / "reference" / page).read_text(encoding="utf-8")
    section = re.search(rf"^{heading}\n(.*?)(?=^{heading.split()[0]} |\Z)", text, re.S | re.M)[1]
    return sorted(re.findall(r"\*\*`([^`]+)`\*\*", section))


def kinds_logged_in(path):
    for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ("log", "_log", "recording"):
            yield from (node.value for node in ast.walk(call.args[0]) if isinstance(node, ast.Constant))


def test_the_documented_events_are_those_that_are_logged():
    paths = [*(ROOT / "fedext/runtime").rglob("*.py"), *(ROOT / "fedext/grids").rglob("*.py")]
    assert defined_on("run-folder.md", "## Events") == sorted(
        {kind for path in paths for kind in kinds_logged_in(path)}
    )


def test_the_documented_message_keys_are_those_of_the_code():
    names = {value for name, value in vars(keys).items() if name.isupper() and isinstance(value, str)}
    no_keys = {keys.ATTACHMENTS, keys.GRADIENT, keys.CORRECTION, keys.FAULT}  # of a record, arrays and a node's config
    assert defined_on("message-keys.md", "# Message keys") == sorted(names - no_keys | {CONFIG_KEY})
