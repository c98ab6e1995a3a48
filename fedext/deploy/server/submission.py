"""With `--app PATH`, a server runs a Flower app of your own in place of an experiment.

If the app uses a fedext strategy, that gets the run folder, and goes on from its checkpoint when the app's config has
more rounds. If the app's run config has a key `out`, that is set to the run folder too.
"""

# A Submission is either kind: what a server is to run.

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from fedext.deploy.bundles import FILES, ServerBundle
from fedext.experiment.options.file import holds_experiment, write_experiment
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.flower_app import code_files, read_app
from fedext.runs.label import LABEL_FILE, read_file


@dataclass(frozen=True)
class Submission:
    """A Flower app with its settings. `needs` tells a device's check what its data must look like.

    An app of the user's own has no `experiment`, but the `sources` that say what it does.
    """

    app: Path
    run_config: Mapping[str, Any]
    out: Path
    experiment: str = ""
    needs: Mapping[str, Any] = field(default_factory=dict)
    sources: Sequence[Path] = ()
    clients: int | None = None
    nodes_needed: int = 1

    @property
    def digest(self) -> str:
        return _digest(self.experiment.encode(), *(_digest(file.read_bytes()).encode() for file in self.sources))

    def is_completed_by(self, digest: str, at: float) -> bool:
        """Release 0.1.0 took the digest of an app's path alone, so the times of its files must tell."""
        is_former = digest == _digest(str(self.app.resolve()).encode())
        return digest == self.digest or (is_former and all(file.stat().st_mtime <= at for file in self.sources))


def _digest(*parts: bytes) -> str:
    return sha256(b"".join(parts)).hexdigest()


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
    deployment = Deployment(dataclasses.replace(spec, clients=spec.clients or earlier), max(1, bundle.partitions))
    brief, needed = deployment.brief, deployment.nodes_needed
    spec, experiment = dataclasses.replace(spec, clients=brief.clients), bundle.state / "experiment.toml"
    with bundle.claimed():
        if not holds_experiment(experiment, spec):  # the digest that marks a run as completed is of its text
            write_experiment(spec, experiment)
    run_config = {"experiment": str(experiment), "out": str(out.resolve())}
    text = experiment.read_text(encoding="utf-8")
    return Submission(FILES / "app", run_config, out, text, {"task": brief.to_json()}, (), brief.clients, needed)
