"""A whole deployment on this machine, which leaves nothing behind but its run folder."""

import dataclasses
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fedext.core.errors import SettingError
from fedext.deploy import bundles, credentials
from fedext.deploy.bundles import DeviceBundle, ServerBundle
from fedext.deploy.node.supervisor import supernode
from fedext.deploy.processes import free_port
from fedext.deploy.server.submission import submission_of
from fedext.deploy.server.supervisor import Server
from fedext.experiment.options.file import table_path
from fedext.experiment.options.names import is_table
from fedext.experiment.options.spec import LOCAL_NODES, Spec
from fedext.experiment.setup.trial import make_fleet
from fedext.runs.history import read_history
from fedext.runs.label import LABEL_FILE
from fedext.store.folder import RUN_FILE

_MAX_NODES = 1000


def holds_deployed_app(out: Path) -> bool:
    """Say whether all the runs there were made by an app on real nodes. Its length is in its config, so it goes on."""
    runs = [read_history(file.parent) for file in (*out.glob(RUN_FILE), *out.glob(f"*/{RUN_FILE}"))]
    return bool(runs) and not any(run.is_simulated or (run.folder / LABEL_FILE).exists() for run in runs)


def run_locally(spec: Spec, out: Path, say: Callable[[str], object]) -> None:
    """Start a SuperNode for each client, with TLS and authentication as on many machines."""
    count = spec.clients or len(make_fleet(spec, LOCAL_NODES, 0))
    if count > _MAX_NODES:
        raise SettingError(f"One machine runs at most {_MAX_NODES:,} SuperNodes, not {count:,}. Lower --clients.")
    if spec.app is None:
        from fedext.deploy.server_app import Deployment  # it loads PyTorch, which an app may not have

        count = Deployment(spec, devices=count).brief.clients
    data_dir = table_path(spec.dataset, spec.data_dir).parent if is_table(spec.dataset) else spec.data_dir
    folders = {"data-dir": data_dir, "code-dir": spec.code_dir}
    own = {name: str(folder.resolve()) for name, folder in folders.items() if folder is not None}
    with tempfile.TemporaryDirectory(prefix="fedext-") as scratch, ExitStack() as nodes:
        names = [f"node-{index}" for index in range(count)]
        first, *others = bundles.create(Path(scratch), credentials.LOOPBACK, free_port(), names)
        bundle = ServerBundle.read(first)
        server = Server(bundle, submission_of(spec, bundle, out), say)

        def start_nodes() -> None:
            nodes.close()
            for device in map(DeviceBundle.read, others):
                device = dataclasses.replace(device, node_config={**device.node_config, **own})
                nodes.enter_context(supernode(device, say=lambda _: None, folder=Path.cwd()))

        server.run(on_ready=start_nodes)
