"""`fedext deploy node` joins the server, and stays joined until it is interrupted.

If the server is away, it waits, and if the SuperNode ends, it starts another after 5 s. It refuses to join where the
check would find a fault in the certificate, the key, the clock, the versions, the settings or the GPU, where the
data's file is missing, and where `data = "partition"` names no share of the experiment's data. While the server is
away, a missing file gets only a warning, since an app of your own may not need it. The node does not load the data
before the first task, so run the check too.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedext.core.errors import RunError, SettingError
from fedext.deploy import credentials
from fedext.deploy.bundles import OWN_PARTITION, DeviceBundle, address
from fedext.deploy.control import flower_version, uses_grpc
from fedext.deploy.node.accelerator import require_device
from fedext.deploy.node.checkup import ask_server, check_settings
from fedext.deploy.node.findings import Grade
from fedext.deploy.node.share import share_of
from fedext.deploy.processes import Child, flower_environment, free_port

_RETRY_SECONDS = 5.0
# Flower's own node gives each piece of an upload 30 s, in which its usual 5 MiB do not cross a slow link.
_PIECE_VARIABLE, _PIECE_BYTES = "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", 2**18


def keep_running(bundle: DeviceBundle, say: Callable[[str], object]) -> None:
    """Run until interrupted, or until the server turns the device away for a reason that waiting cannot mend.

    A SuperNode ends by itself in several cases that pass: after a power cut, for one, it is refused for up to a
    minute, while the SuperLink takes it to be online still.
    """
    with bundle.claimed():
        while True:
            contact = ask_server(bundle)
            settings = list(check_settings(bundle.node_config, contact.needs))
            for finding in settings:
                say(finding.text)
            if contact.is_reached and (faults := [f for f in contact.findings + settings if f.grade is Grade.FAULT]):
                raise RunError(faults[0].text)
            require_device(bundle.node_config, contact.needs, say)
            if contact.needs:
                _refuse_absent_data(bundle)
                _refuse_absent_share(bundle.node_config, contact.needs)
            if not contact.is_reached:
                try:
                    _refuse_absent_data(bundle)
                except SettingError as error:  # only the server can tell whether it is needed
                    say(f"WARNING: {error} Otherwise every task of an experiment will fail.")
                say(f"{contact.findings[0].text} Waiting for it.")
            with supernode(bundle, say) as child:
                child.wait(None)
            say(f"The SuperNode has ended. Starting it again in {_RETRY_SECONDS:g} s.")
            time.sleep(_RETRY_SECONDS)


def _refuse_absent_data(bundle: DeviceBundle) -> None:
    """Only `fedext deploy check` loads the data: PyTorch would stay in this process's memory for good."""
    if not isinstance(source := bundle.node_config.get("data"), str):
        raise SettingError(f'node.toml must say where the data is: data = "PATH", or "{OWN_PARTITION}".')
    path = bundle.folder / Path(source).expanduser()
    if source != OWN_PARTITION and ":" not in source and not path.exists():
        raise SettingError(f"This device's data, {path}, does not exist. Correct data in node.toml.")


def _refuse_absent_share(node_config: Mapping[str, Any], needs: Mapping[str, Any]) -> None:
    if node_config["data"] == OWN_PARTITION:
        brief = json.loads(needs["task"])  # a Brief would load PyTorch
        share_of(node_config, brief["dataset"], brief["clients"])


def supernode(bundle: DeviceBundle, say: Callable[[str], object], folder: Path | None = None) -> Child:
    """Start a SuperNode in `folder`, or else in the bundle's. Paths and modules are looked for from there."""
    bundle.state.mkdir(mode=0o700, exist_ok=True)
    settings = bundle.state / "node-config.toml"
    settings.write_text(tomli_w.dumps({"state-dir": str(bundle.state), **bundle.node_config}), encoding="utf-8")
    command = [
        *([sys.executable, "-P", "-m", "fedext", "supernode"] if bundle.is_warm else ["flower-supernode"]),
        *(["--max-memory", bundle.max_memory] if bundle.max_memory else []),
        *("--superlink", address(bundle.host, bundle.port + uses_grpc(flower_version()))),
        *("--root-certificates", bundle.authority, "--auth-supernode-private-key", bundle.key),
        *("--host", credentials.LOOPBACK, "--port", free_port(), "--node-config", settings),
    ]
    environment = {_PIECE_VARIABLE: str(_PIECE_BYTES)} | flower_environment(bundle.state / "flwr")
    return Child(command, environment, say, folder or bundle.folder)
