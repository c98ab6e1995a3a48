import gc
import ipaddress
import math
import os
import sys
import tempfile
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings

# Libraries read these as they are imported. Each worker of pytest-xdist has a folder of its own.
_home = tempfile.TemporaryDirectory(prefix="fedext-")
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    FLWR_HOME=_home.name,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_TMPDIR=_home.name,  # or Flower's Ray would join the cluster of a test that runs beside it
    RAY_worker_niceness="0",  # at Ray's 15, its workers would starve beside other tests
    OMP_WAIT_POLICY="PASSIVE",  # PyTorch's idle threads would spin on cores that other tests need
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=1000)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # spares each later garbage collection a walk through all that PyTorch and Flower have imported


@pytest.fixture(autouse=True)
def _no_forks(monkeypatch):
    """They start after some seconds, so a test that counts calls would depend on the machine's speed."""
    for module in ("fedext.grids.fork_host", "fedext.experiment.study.spread"):
        monkeypatch.setattr(f"{module}.WARM_UP_SECONDS", math.inf)


@pytest.fixture
def no_page(monkeypatch):
    """Leave out report.html and its figures, which take longer to draw than a small run takes. The tables stay."""
    monkeypatch.setattr("fedext.report.page.write_page", lambda *_: None)


@pytest.fixture
def assemble_at_once(monkeypatch):
    monkeypatch.setattr("fedext.runtime.realtime.roster._ASSEMBLY_QUIET_SECONDS", 0)


@pytest.fixture
def gpu():
    """A real one where there is one."""
    import torch

    from tests.pretend_cuda import pretend_cuda

    if torch.cuda.is_available():
        torch.cuda.init()  # before a test hides it from the processes that it starts
    with nullcontext() if torch.cuda.is_available() else pretend_cuda():
        yield "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


def _is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _forbid_outside_connections(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple) and not _is_loopback(arguments[1][0]):
        raise RuntimeError(f"A test tried to reach {arguments[1]}.")


sys.addaudithook(_forbid_outside_connections)
