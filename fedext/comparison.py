"""`compare`: the command `fedext compare`, from Python."""

import html
import os
from collections.abc import Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any

from fedext.cli.conduct import conduct
from fedext.cli.options import spec_of
from fedext.experiment.options.file import fields_of, read_experiment
from fedext.experiment.options.names import DEMO_STRATEGIES
from fedext.experiment.setup.objects import Objects
from fedext.report import answer, study, summary, table
from fedext.report.publish import PAGE_FILE
from fedext.runs.ranking import Ranking
from fedext.runs.verdict import verdict
from fedext.tasks import references


def compare(
    experiment: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    quiet: bool = False,
    **options: Any,
) -> "Study":
    """Train several strategies on the same data and devices, write the report, and return the results.

    It does all that the command `fedext compare` does, in a script or a notebook.

    Parameters
    ----------
    experiment
        An [experiment file](docs/reference/experiment-files.md), which the keywords override.
    out
        The study's folder. By default, it is a new one under ./runs.
    resume
        Whether to go on with the study in `out`, and keep the runs that are done.
    quiet
        Print nothing, warnings included.
    **options
        The command's [options](docs/reference/options.md) with underscores, and a file's `parameters` and `conditions`
        as dicts. A list means what it does in a file.

    Returns
    -------
    Study
        The tables, the winners and the folder.

    Examples
    --------
    Each of FedBuff's versions takes two updates here, and each of FedAvg's takes one from all four clients.

    >>> from fedext import compare
    >>> from fedext.strategies import FedBuff
    >>> task = {"dataset": "digits", "model": "linear", "clients": 4, "fleet": "equal", "rounds": 2}
    >>> study = compare(strategy=["fedavg", FedBuff(buffer_size=2)], **task, quiet=True)
    >>> [(run["strategy"], run["updates"] / run["versions"]) for run in study.table]
    [('fedavg', 4.0), ('fedbuff', 2.0)]

    Notes
    -----
    Some keywords take objects as well as names.

    - `strategy` takes a class or an object, ours or Flower's. Each run gets a new object, made with the arguments that
      yours has as attributes.
    - `model` takes a function that builds one, with no arguments or with `(input_shape, classes)`. It also takes an
      `nn.Module`, whose weights are then the first model of every seed.
    - `dataset` takes a PyTorch data set, a pair of arrays `(inputs, targets)`, a pair `(train, test)` of either, a
      [`Data`](docs/reference/data.md), or a function that returns one.
    - `fleet` takes a [`Fleet`](docs/reference/fleets.md), which is then the same for every seed.
    - `metric` and `also_metric` take [a function](docs/reference/metrics.md#a-function-of-your-own).
    - `privacy` takes a `Privacy`, `client` a class, and `on_event` a function.

    A dict in the place of a list names its objects: `strategy={"Small": FedBuff(2), "Large": FedBuff(10)}`.

    A resumed study repeats the runs of a function or a class whose code, defaults or globals have changed. An
    `nn.Module` counts with its weights, so build it under a seed. No file can hold an object. So `best.toml` and
    `load_run(...).model()` need either the same process, or code that lies in a module.
    """
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    path, objects = None if experiment is None else Path(experiment), Objects()
    document = objects.document(options)
    references.provide(objects.provided)
    own_names = read_experiment(path).get("parameters", ()) if path else ()
    given = fields_of(document, "compare", Path(), None, own_names) | {"resume": resume, "objects": objects.provided}
    with ExitStack() as stack:
        for redirect in (redirect_stdout, redirect_stderr) if quiet else ():
            stack.enter_context(redirect(StringIO()))
        folder = None if out is None else Path(out)
        return Study(*conduct(spec_of(path, given, DEMO_STRATEGIES, folder), folder))


@dataclass(frozen=True)
class Study:
    """What `compare` has found. Printing it gives the answer, and a notebook shows it as its report.

    Each table is a list of dicts, which `pandas.DataFrame` takes as it is. It has the
    [columns](docs/reference/report.md#measures) of its CSV file, with numbers as numbers and None for a miss. Where
    there are several conditions, each line begins with the options in which they differ.

    Attributes
    ----------
    folder
        Where the runs and the report are.
    """

    folder: Path
    _rankings: Mapping[Path, Ranking] = field(repr=False)

    @cached_property
    def table(self) -> list[dict[str, Any]]:
        """A line for each run, as in summary.csv."""
        return self._lines(summary.run_lines)

    @cached_property
    def methods(self) -> list[dict[str, Any]]:
        """A line for each strategy, with its median, range, mean and deviation, as in report-table.csv."""
        return self._lines(table.numbers)

    @cached_property
    def curves(self) -> list[dict[str, Any]]:
        """A line for each value of a metric in each run, as in curves.csv."""
        return self._lines(summary.curve_lines)

    @property
    def winners(self) -> dict[str, str | None]:
        """The strategy that the seeds support, or None, by each condition's folder (by "" if there are none)."""
        found = {folder.name: verdict(ranking).winner for folder, ranking in self._rankings.items()}
        return {name: winner.name if winner else None for name, winner in found.items()}

    def __str__(self) -> str:
        return "\n".join(
            f"{folder.name}{': ' * bool(folder.name)}{answer.headline(ranking)} {answer.caveat(ranking)}".rstrip()
            for folder, ranking in self._rankings.items()
        )

    def _repr_html_(self) -> str:
        """A notebook shows the report, in a frame that keeps its styles to itself."""
        page = html.escape((self.folder / PAGE_FILE).read_text(encoding="utf-8"))
        style = "width: 100%; height: 50rem; border: 0"
        return f'<iframe srcdoc="{page}" sandbox title="fedext report" style="{style}"></iframe>'

    def _lines(self, of: Any) -> list[dict[str, Any]]:
        alone = self._rankings.get(Path())
        lines = list(of(alone)) if alone else study.lines_of(study.conditions_of(self._rankings), of)
        columns = dict.fromkeys(name for line in lines for name in line)
        return [columns | {name: None if value == "" else value for name, value in line.items()} for line in lines]
