"""What a server is to run: an experiment, or a Flower app of the user's own."""

import dataclasses
from pathlib import Path

from fedext.deploy.bundles import FILES, ServerBundle
from fedext.deploy.server.supervisor import Submission
from fedext.experiment.options.file import holds_experiment, write_experiment
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.flower_app import code_files, read_app
from fedext.runs.label import LABEL_FILE, read_file


def submission_of(spec: Spec, bundle: ServerBundle, out: Path) -> Submission:
    """Find every fault in the settings and the data before any server starts."""
    if spec.app is not None:
        components, declared = read_app(spec.app)
        folder = spec.app.parent if spec.app.is_file() else spec.app
        sources = [folder / "pyproject.toml", *code_files(folder, components)]
        return Submission(folder, {"out": str(out.resolve())} if "out" in declared else {}, out, sources=sources)
    from fedext.deploy.server_app import Deployment  # it loads PyTorch, which an app may not have

    # A device that is added later must not change the split.
    earlier = read_file(out).task.get("clients") if (out / LABEL_FILE).exists() else None
    brief = Deployment(dataclasses.replace(spec, clients=spec.clients or earlier), max(1, bundle.partitions)).brief
    spec, experiment = dataclasses.replace(spec, clients=brief.clients), bundle.state / "experiment.toml"
    with bundle.claimed():
        if not holds_experiment(experiment, spec):  # the digest that marks a run as completed is of its text
            write_experiment(spec, experiment)
    run_config = {"experiment": str(experiment), "out": str(out.resolve())}
    return Submission(FILES / "app", run_config, out, experiment.read_text(encoding="utf-8"), {"task": brief.to_json()})
