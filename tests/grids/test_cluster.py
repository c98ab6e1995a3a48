"""A study on a Ray cluster whose machines are network namespaces. It needs root, and Debian's iproute2."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import pytest

from benchmarks.network.hosts import ip, namespaces
from fedext.cli import main
from tests.helpers import assert_same_study
from tests.processes import descendants, wait_until

HEAD, OTHER, PORT = "10.78.0.1", "10.78.0.2", 6379
NODE = f"""
import sys
from unittest.mock import patch
from ray._private.node import Node
from ray.scripts.scripts import start

# Ray's API server would ask cloud metadata addresses where it is.
with patch.object(Node, "start_api_server", lambda node, **_: setattr(node, "_webui_url", "")):
    own = ["--head", "--port={PORT}", "--temp-dir", sys.argv[2]] if sys.argv[2:] else ["--address={HEAD}:{PORT}"]
    start([*own, "--node-ip-address", sys.argv[1], "--num-cpus=1", "--object-store-memory=200000000", "--block"])
"""
SIZES = "PIXELS = 64"
# On the other machine it says so, and once it has trained a little, it waits there to be killed.
MODEL = """
import os, pathlib, sys, time
from torch import nn
from sizes import PIXELS

built = 0

def build():
    global built
    if marks := os.getenv("OTHER_MACHINES_MARKS"):
        assert not pathlib.Path(__file__).exists()
        if (built := built + 1) == 40:
            pathlib.Path(marks, "under-way").touch()
            time.sleep(600)
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(PIXELS, 10))
"""
STUDY = """
strategy = ["fedavg", "fedbuff", "compass"]
model = "nets:build"
lr = [0.1, 0.5]
seed = [0, 1]
clients = 6
max-seconds = 100
evaluations = 10
"""


def kill_with_descendants(process):
    if process.poll() is None:
        for pid in (process.pid, *descendants(process.pid)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


@contextmanager
def two_hosts():
    """A cable joins them, and neither has a route out."""
    hosts = [f"fedext-ray-{os.getpid()}-{index}" for index in range(2)]
    with namespaces(*hosts):
        ip(hosts[0], f"link add cable type veth peer name cable netns {hosts[1]}")
        for host, address in zip(hosts, (HEAD, OTHER), strict=True):
            ip(host, f"addr add {address}/24 dev cable", "link set cable up")
        yield hosts


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("ip") and os.geteuid() == 0), reason="It needs root and iproute2.")
@pytest.mark.usefixtures("no_page")
def test_a_study_that_loses_a_machine_gives_the_results_of_one(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    for name, text in {"sizes.py": SIZES, "nets.py": MODEL, "study.toml": STUDY}.items():
        (project / name).write_text(text)
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["compare", "study.toml", "--out", str(tmp_path / "here")]) == 0

    def start(host, line, log, **more):
        command, environment = ["ip", "netns", "exec", host, "sh", "-c", line], os.environ | more
        environment |= {"PYTHONUNBUFFERED": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        with (tmp_path / log).open("w") as file:
            process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, cwd=tmp_path)
        stack.callback(kill_with_descendants, process)
        return process

    def assert_soon(condition, log):
        assert wait_until(condition, 300), (tmp_path / log).read_text()

    node = shlex.join([sys.executable, "-c", NODE])
    with tempfile.TemporaryDirectory() as short, two_hosts() as (head, other), ExitStack() as stack:
        start(head, f"exec {node} {HEAD} {short}", "head.log")
        assert_soon(lambda: "runtime started" in (tmp_path / "head.log").read_text(), "head.log")
        without_project = f"mount -t tmpfs none {shlex.quote(str(project))}"
        line = f"{without_project} && exec {node} {OTHER}"
        doomed = start(other, line, "other.log", OTHER_MACHINES_MARKS=str(tmp_path))
        assert_soon(lambda: "runtime started" in (tmp_path / "other.log").read_text(), "other.log")
        command = [sys.executable, "-m", "fedext", "compare", "project/study.toml", "--out", "there"]
        study = start(head, f"exec {shlex.join(command)} --ray-address {HEAD}:{PORT}", "study.log")
        assert_soon(lambda: (tmp_path / "under-way").exists() or study.poll() is not None, "study.log")
        assert study.poll() is None, (tmp_path / "study.log").read_text()
        kill_with_descendants(doomed)
        assert study.wait(600) == 0, (tmp_path / "study.log").read_text()

    assert_same_study(tmp_path / "here", tmp_path / "there", files=14)
