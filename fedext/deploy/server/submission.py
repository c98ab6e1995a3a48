"""What a server is to run: an experiment, or a Flower app of the user's own."""

import dataclasses
from pathlib import Path

from fedext.deploy.bundles import FILES, ServerBundle
from fedext.deploy.server.supervisor import Job
from fedext.experiment.options.file import write_experiment
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.flower_app import read_app
from fedext.runs.label import LABEL_FILE, read_file


def make_job(spec: Spec, bundle: ServerBundle, out: Path) -> Job:
    """Find every fault in the settings and the data before any server starts."""
    if spec.app is not None:
        declared = read_app(spec.app)[1]
        return Job(spec.app, {"out": str(out.resolve())} if "out" in declared else {}, out)
    from fedext.deploy.server_app import Deployment  # it loads PyTorch, which an app may not have

    if spec.clients is None and (out / LABEL_FILE).exists():  # a device that is added later must not change the split
        spec = dataclasses.replace(spec, clients=read_file(out).task.get("clients"))
    task = Deployment(spec, devices=max(1, bundle.partitions)).task
    spec = dataclasses.replace(spec, clients=task.clients)
    with bundle.claimed():
        write_experiment(spec, experiment := bundle.state / "experiment.toml")
    run_config = {"experiment": str(experiment), "out": str(out.resolve())}
    return Job(FILES / "app", run_config, out, experiment.read_text(encoding="utf-8"), {"task": task.to_json()})
