"""`fedext deploy local` rehearses a deployment on one machine, with TLS and authentication as on many.

It starts a server and `--clients` nodes (3 by default, and at most 1,000), trains, writes the report, and removes all
but the run folder. The nodes take a GPU if there is one, unless `--device` says otherwise. With `--cold` they are
Flower's own nodes, and not warm ones.

Given the same `--out`, the command resumes the run. The nodes' state, such as personal models, is kept in `node-state`
there.
"""

import dataclasses
import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fedext.core.errors import SettingError
from fedext.deploy import bundles, credentials
from fedext.deploy.bundles import DeviceBundle, ServerBundle
from fedext.deploy.node.supervisor import supernode
from fedext.deploy.processes import Child, free_port
from fedext.deploy.server.submission import submission_of
from fedext.deploy.server.supervisor import Server
from fedext.experiment.options.file import table_path
from fedext.experiment.options.names import is_table
from fedext.experiment.options.spec import LOCAL_NODES, Spec
from fedext.experiment.setup.trial import make_fleet
from fedext.runs.label import LABEL_FILE
from fedext.runs.reading import read_history
from fedext.store.folder import RUN_FILE

_MAX_NODES = 1000
_FIRST_NODE_ID = 1000  # a run knows its nodes by their ids, so each start must give them the same
_STATE_FOLDER = "node-state"


def holds_local_run(out: Path, is_app: bool) -> bool:
    """Say whether all the runs there are of the kind that this command makes, and so can go on."""
    runs = [read_history(file.parent) for file in (*out.glob(RUN_FILE), *out.glob(f"*/{RUN_FILE}"))]
    return bool(runs) and all(
        not run.is_simulated
        and (run.folder / LABEL_FILE).exists() != is_app
        and (is_app or (run.folder == out and all(re.fullmatch(r"node-\d+", name) for name in run.names.values())))
        for run in runs
    )


def run_locally(
    spec: Spec,
    out: Path,
    say: Callable[[str], object],
    change_rates: bool = False,
    prometheus: str | None = None,
    is_warm: bool = True,
) -> None:
    """Start a SuperNode for each client, with TLS and authentication as on many machines."""
    count = spec.clients or len(make_fleet(spec, LOCAL_NODES, 0))
    if count > _MAX_NODES:
        raise SettingError(f"One machine runs at most {_MAX_NODES:,} SuperNodes, not {count:,}. Lower --clients.")
    own = _node_config(spec, out)
    with tempfile.TemporaryDirectory(prefix="fedext-") as scratch, ExitStack() as nodes:
        (folder,) = bundles.create(Path(scratch), credentials.LOOPBACK, free_port(), [])
        bundle = dataclasses.replace(ServerBundle.read(folder), partitions=count).exporting_to(prometheus)
        submission = submission_of(dataclasses.replace(spec, device=Spec.device), bundle, out)
        node_ids = {f"node-{index}": _FIRST_NODE_ID + index for index in range(submission.clients or count)}
        if submission.nodes_needed > len(node_ids):
            raise SettingError(
                f"The strategy needs {submission.nodes_needed} nodes, and only {len(node_ids)} would start. "
                "Raise --clients, or lower min_available_nodes and min_train_nodes, or an aggregator's buckets."
            )
        devices = list(map(DeviceBundle.read, bundles.create(Path(scratch), None, None, list(node_ids))))
        running: list[Child] = []

        def start_nodes() -> None:
            nodes.close()  # each signs off, or the SuperLink would refuse its successor for a minute
            running.clear()
            for device in devices:
                device = dataclasses.replace(device, node_config={**device.node_config, **own}, is_warm=is_warm)
                running.append(nodes.enter_context(supernode(device, say=lambda _: None, folder=Path.cwd())))

        try:
            Server(bundle, submission, say, change_rates, node_ids).run(on_ready=start_nodes)
        finally:
            for node in running:  # there is no SuperLink left to sign off from, and their state is on the disk
                node.kill()


def _node_config(spec: Spec, out: Path) -> dict[str, str]:
    data_dir = table_path(spec.dataset, spec.data_dir).parent if is_table(spec.dataset) else spec.data_dir
    folders = {"data-dir": data_dir, "code-dir": spec.code_dir, "state-dir": out / _STATE_FOLDER}
    if spec.device != "auto":
        from fedext.clients.torch_client import pick_device  # it loads PyTorch, which an app may not have

        pick_device(spec.device)
    return {name: str(folder.resolve()) for name, folder in folders.items() if folder} | {"device": spec.device}
