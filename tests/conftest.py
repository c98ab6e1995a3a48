import ipaddress
import os
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Flower reads these as it is imported.
_flower_home = tempfile.TemporaryDirectory(prefix="fedext-flwr-")
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    FLWR_HOME=_flower_home.name,
    RAY_USAGE_STATS_ENABLED="0",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=1000)
settings.load_profile("seeded")


@pytest.fixture
def assemble_at_once(monkeypatch):
    monkeypatch.setattr("fedext.runtime.realtime.roster._ASSEMBLY_QUIET_SECONDS", 0)


def _is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _forbid_outside_connections(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple) and not _is_loopback(arguments[1][0]):
        raise RuntimeError(f"A test tried to reach {arguments[1]}.")


sys.addaudithook(_forbid_outside_connections)
