"""`--tune 24` against the lists of the files in studies/: how good its settings are, and what they cost to find.

    python -m benchmarks.tuning --data-dir FOLDER

The search gets each file without its lists. Both winners then run on five test seeds. Host time is the processor time
of the tuning alone. Two tunings run at a time, each on one thread.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from fedext.experiment.options.file import read_experiment
from fedext.experiment.options.spec import Spec
from fedext.experiment.study import live, runner
from fedext.experiment.study.scores import Scores
from fedext.runs.formats import format_setting
from fedext.runs.reading import read_history
from fedext.runtime.settings import EventCallback

STUDIES = Path(__file__).parents[1] / "studies"


class Stopwatch:
    """The tuning is over when the first reported run begins."""

    def __init__(self) -> None:
        self.began, self.seconds = time.process_time(), 0.0

    @contextmanager
    def watch(self, name: str, rounds: int | None, seconds: float | None) -> Iterator[EventCallback]:
        self.seconds = self.seconds or time.process_time() - self.began
        yield lambda _: None

    def tuned(self, name: str, done: int, total: int, best: str) -> None:
        pass


def without_lists(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return {key: without_lists(value) for key, value in table.items() if not isinstance(value, list)}


def measure(data_dir: Path, runs: int, way: str, study: str) -> None:
    fields: dict[str, Any] = {"data_dir": data_dir, "code_dir": STUDIES, "stop_at_target": True, "seeds": (*range(5),)}
    lists = Spec(**read_experiment(STUDIES / f"{study}.toml") | fields)
    spec = replace(lists, tune=runs, lists={}, parameters=without_lists(lists.parameters)) if way == "search" else lists
    with tempfile.TemporaryDirectory() as out, live.only_our_warnings(lambda _: None):
        (comparison,) = runner.prepare(spec).values()
        stopwatch = Stopwatch()
        done = list(map(read_history, comparison.run(Path(out), stopwatch)))
        made = len(Scores(Path(out)).by_key)
    print(f"{study}, {way}: tuning took {stopwatch.seconds:.0f} s for {made} runs")
    for name, chosen in comparison.chosen.items():
        times = [run.time_to_target or float("inf") for run in done if run.label.strategy == name]
        print(f"  {name:<16}{statistics.median(times):8.4g} s  {format_setting(chosen.chosen)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=24)
    parser.add_argument("studies", nargs="*", default=["phones", "silos", "crowd"])
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        ways, studies = zip(*product(("lists", "search"), arguments.studies), strict=True)
        list(pool.map(partial(measure, arguments.data_dir, arguments.runs), ways, studies))
