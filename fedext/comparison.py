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

        study = compare(strategy=["fedavgm", FedBuff(buffer_size=3)], fleet=["phones", "silos"], seed=range(5), tune=24)
        pandas.DataFrame(study.table)

    Parameters
    ----------
    experiment
        An experiment file, which the keywords override.
    out, resume
        The study's folder, by default a new one under ./runs, and whether to go on with what that holds.
    quiet
        Print nothing, warnings included.
    **options
        The command's options with underscores, and a file's `parameters` and `conditions`. A list means what it does in
        a file. `strategy`, `model`, `dataset`, `fleet`, `client`, `metric`, `also_metric`, `privacy` and `on_event` may
        be objects too, and a dict in the place of a list gives them names.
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
    """What `compare` has found. Each table is a list of dicts, with numbers as numbers and None for a miss.

    Where there are several conditions, each line begins with the options in which they differ.
    """

    folder: Path
    _rankings: Mapping[Path, Ranking] = field(repr=False)

    @cached_property
    def table(self) -> list[dict[str, Any]]:
        """summary.csv: a line for each run."""
        return self._lines(summary.run_lines)

    @cached_property
    def methods(self) -> list[dict[str, Any]]:
        """report-table.csv: a line for each strategy, with its median, range, mean and deviation over the seeds."""
        return self._lines(table.numbers)

    @cached_property
    def curves(self) -> list[dict[str, Any]]:
        """curves.csv: a line for each value of a metric in each run."""
        return self._lines(summary.curve_lines)

    @property
    def winners(self) -> dict[str, str | None]:
        """By each condition's folder, the strategy that the seeds support as the best, or None."""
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
