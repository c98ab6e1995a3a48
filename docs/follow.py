"""Follows a page block by block, as its reader would. The tests use it, and so does `make tutorials`.

A block is saved under the name that the text before it gives ("Save this as `NAME`"), applied if it is a diff ("Change
`NAME`"), or else run if it is `python` or `sh`. A text block holds the last lines that the step before it printed. A
picture's title is the path of the figure that it shows. `make tutorials` renews those lines and pictures.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from docs.links import DOCS

TUTORIALS = DOCS / "tutorials"
_BLOCK = re.compile(r"(.*?)^```(\w+)\n(.*?)^```", re.S | re.M)
_STEP_SECONDS = 900


def _run(kind: str, text: str, folder: Path) -> list[str]:
    command = [sys.executable, "-c", text] if kind == "python" else ["bash", "-ec", text]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=output, start_new_session=True) as process:
            try:
                status = process.wait(_STEP_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
        output.seek(0)
        printed = output.read().replace(f"{folder.resolve()}{os.sep}", "")
    if status:
        raise RuntimeError(f"This step failed with {status}:\n{command[-1]}\n{printed}")
    return [line.rstrip() for line in printed.splitlines() if line.strip()]


def _apply(diff: str, path: Path) -> None:
    text = path.read_text(encoding="utf-8")
    for old, new in re.findall(r"^-(.*)\n\+(.*)", diff, re.M):
        if old not in text:
            raise ValueError(f"{path.name} has no line {old!r}.")
        text = text.replace(old, new)
    path.write_text(text, encoding="utf-8")


def follow(page: str, folder: Path, run: Callable[[str, str, Path], list[str]] = _run) -> str:
    """Take a page's steps in `folder`, and return the page with what they printed."""
    printed: list[str] = []

    def step(block: re.Match[str]) -> str:
        before, kind, text = block.groups()
        if kind == "text":
            text = "".join(f"{line}\n" for line in printed[-text.count("\n") :])
        elif saved := re.search(r"Save\s+this\s+as\s+`(.*?)`", before):
            (folder / saved[1]).parent.mkdir(exist_ok=True)
            (folder / saved[1]).write_text(text, encoding="utf-8")
        elif kind == "diff" and (changed := re.search(r"Change\s+`(.*?)`", before)):
            _apply(text, folder / changed[1])
        elif kind in ("python", "sh"):
            printed[:] = run(kind, text, folder)
        return f"{before}```{kind}\n{text}```"

    return _BLOCK.sub(step, page)


def pictures(page: str) -> dict[Path, str]:
    """Return, for each picture of a page, the path of its figure in the reader's folder."""
    return {TUTORIALS / picture: figure for picture, figure in re.findall(r'!\[[^\]]*\]\((\S+) "(.+?)"\)', page)}


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or sorted(TUTORIALS.glob("*.md")):
        with tempfile.TemporaryDirectory() as scratch:
            renewed = follow(path.read_text(encoding="utf-8"), Path(scratch))
            for picture, figure in pictures(renewed).items():
                shutil.copy(Path(scratch, figure), picture)
        path.write_text(renewed, encoding="utf-8")
