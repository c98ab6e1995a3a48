"""What both benchmarks start."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedext.deploy import bundles
from fedext.deploy.processes import free_port

DEPLOY = (sys.executable, "-m", "fedext", "deploy")


def make_lab(out: Path, host: str, names: Sequence[str], plan: Mapping[str, object]) -> list[Path]:
    """Return the server's bundle, and then the devices'."""
    made = bundles.create(out / "lab", host, free_port(), names)
    (out / "plan.json").write_text(json.dumps(plan))
    return made


@contextmanager
def started(command: Sequence[object], log: Path, **environment: str) -> Iterator["subprocess.Popen[bytes]"]:
    with log.open("ab") as output:
        process = subprocess.Popen([*map(str, command)], stdout=output, stderr=output, env=os.environ | environment)
    with process:
        try:
            yield process
        finally:
            process.terminate()
