"""Tunes and then runs every strategy of a comparison, each into a folder of its own."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from fedext.core.errors import SettingError
from fedext.core.target import lower_is_better
from fedext.experiment.options.file import holds_experiment, write_experiment
from fedext.experiment.options.spec import OPTIONS, TRAINING, Spec
from fedext.experiment.setup.app_trial import AppTrial, trials_of
from fedext.experiment.setup.candidates import Candidate, folder_names
from fedext.experiment.setup.conditions import conditions
from fedext.experiment.setup.flower_app import FlowerApp
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study import earlier, live, pilot
from fedext.experiment.study.plans import Chain, Plan, Race
from fedext.experiment.study.scores import SCORES_FILE, Scores
from fedext.experiment.study.search import Search
from fedext.experiment.study.spread import Spread
from fedext.experiment.study.tuning import Tuning
from fedext.grids.local_ray import cluster_cpus, local_ray
from fedext.report.summary import write_csv
from fedext.runs import label
from fedext.runs.formats import format_setting
from fedext.runtime.settings import EventCallback
from fedext.tasks import references

TUNING_FILE, BEST_FILE = "tuning.csv", "best.toml"


class Audience(Protocol):
    def watch(self, name: str, rounds: int | None, seconds: float | None) -> AbstractContextManager[EventCallback]:
        """Follow a run."""

    def tuned(self, name: str, done: int, total: int, best: str) -> None:
        """Hear that a strategy has tried another setting."""


def prepare(spec: Spec) -> dict[str, "Comparison"]:
    """Return each comparison by its subfolder. Every fault in the settings and the data is found here."""
    if spec.code_dir:
        references.search_in(spec.code_dir)
    references.provide(spec.objects)
    for one in (specs := conditions(spec)).values():
        live.check(one)
    if spec.app is not None:
        app = FlowerApp(spec.app)
        return {name: Comparison(one, *trials_of(app, one)) for name, one in specs.items()}
    from fedext.experiment.setup import data_trial, inputs  # they load PyTorch, which an app may not have

    by_source = {inputs.source_of(one): one for one in specs.values()}
    data = {source: inputs.load_data(one) for source, one in by_source.items()}
    comparisons = {
        name: Comparison(one, *data_trial.trials_on(data[inputs.source_of(one)], one)) for name, one in specs.items()
    }
    for source, one in by_source.items():
        inputs.warn_of_few_tests(one, data[source])
    return comparisons


class Comparison:
    """Strategies on one task and one kind of fleet. `tuning_trials` hold validation data in the test set's place."""

    def __init__(self, spec: Spec, trials: Sequence[Trial], tuning_trials: Sequence[Trial] = ()) -> None:
        self.first, self._spec = trials[0], spec
        self._trials, self._tuning_trials = trials, tuning_trials
        self.is_tuned = bool(tuning_trials)
        self._spaces = {name: self.first.space(name) for name in spec.strategies if spec.tune}
        self.chosen: dict[str, Candidate] = {}
        self._stems = dict(zip(self._spec.strategies, folder_names(self._spec.strategies), strict=True))

    def examine(self, out: Path) -> None:
        """Find whatever in `out` stands in the way, and write nothing."""
        for name, trial in product(self._spec.strategies, self._trials):
            earlier.refuse_run_folder(self._folder(out, name, trial.seed), self._spec.resume)
        if self._spec.resume:
            earlier.refuse_other_task(self.first, out)
            earlier.keep_outages(trials := [*self._trials, *self._tuning_trials], out)
            earlier.keep_lengths(trials, out)
            earlier.keep_defaults(trials, self._stems, out, self.is_tuned and Scores(out).has_former_defaults)
        earlier.refuse_other_encoding(out, self.first.encoding)
        if self.is_tuned and not (out / SCORES_FILE).exists():  # a sweep of ours writes that first
            for path in filter(Path.exists, (out / TUNING_FILE, out / BEST_FILE)):
                raise SettingError(f"{path} is not from a sweep in this folder. Move it, or choose another --out.")
        elif self.is_tuned:
            Scores(out)

    def host_seconds(self, out: Path) -> float | None:
        """Estimate how long the runs will take that `out` does not hold yet."""
        if self.is_tuned:
            return None
        total = 0.0
        for trial in self._trials:
            folders = {name: self._folder(out, name, trial.seed) for name in self._spec.strategies}
            if (seconds := trial.host_seconds(earlier.likely_kept(trial, folders))) is None:
                return None
            total += seconds
        return total

    def run(self, out: Path, audience: Audience) -> list[Path]:
        """Return the folders of the runs."""
        spec, trials = self._spec, [*self._trials, *self._tuning_trials]
        with local_ray(spec.workers, spec.ray_address) if spec.workers or spec.ray_address else nullcontext():
            workers = spec.workers or (cluster_cpus() if spec.ray_address else 0)
            runs = len(self._trials) * len(spec.strategies)
            is_spread = spec.app is None and workers > 1 and (workers <= runs or bool(self._tuning_trials))
            for trial in trials:
                trial.spec = dataclasses.replace(trial.spec, workers=0 if is_spread else workers)
            crew = None
            if is_spread:
                from fedext.experiment.study.ray_crew import RayCrew

                crew = RayCrew(trials, workers)
            # Those who follow a run live would hear nothing until it ends.
            is_followed = spec.tensorboard or spec.on_event
            may_fork = not (workers or is_followed) and spec.app is None and spec.device == "cpu"
            with closing(Spread(trials, partial(self._watch, audience), crew, may_fork)) as spread:
                self._tune_and_run(out, audience, spread.drive)
        return [self._folder(out, name, trial.seed) for trial in self._trials for name in spec.strategies]

    def _tune_and_run(self, out: Path, audience: Audience, drive: Callable[[Iterable[Chain]], None]) -> None:
        def tell(done: int, total: int, best: Candidate) -> None:
            audience.tuned(best.name, done, total, format_setting(best.chosen))

        scores = Scores(out)
        label.write_encoding(out, self.first.encoding)
        sweeps = self._sweeps(scores) if self.is_tuned else {}
        drive([sweep.chain(scores, tell) for sweep in sweeps.values()])
        chosen = [sweeps[name].best if name in sweeps else own[0] for name, own in self.first.candidates.items()]
        self.chosen = {candidate.name: candidate for candidate in chosen}
        if sweeps:
            with earlier.keeping_the_old(out / TUNING_FILE) as path:
                write_csv([line for sweep in sweeps.values() for line in sweep.lines()], path)
            if not holds_experiment(out / BEST_FILE, best := self._settled(chosen)):
                with earlier.keeping_the_old(out / BEST_FILE) as path:
                    write_experiment(best, path)
        # Seeds that have begun go first: if a checkpoint refuses the settings, nothing new has been written yet.
        is_new = [not self._folder(out, chosen[0].name, trial.seed).exists() for trial in self._trials]
        drive([self._chain(position, chosen, out) for position in sorted(range(len(is_new)), key=is_new.__getitem__)])

    def _sweeps(self, scores: Scores) -> dict[str, Tuning | Search]:
        positions, first = dict(enumerate(self._tuning_trials, start=len(self._trials))), self._tuning_trials[0]
        if isinstance(first, AppTrial):
            pilot.set_goal(self._tuning_trials, scores)
        metric, seconds = str(first.spec.metric), first.max_seconds or 0.0
        race = Race(metric, "lower" if lower_is_better(metric, first.spec.better) else "higher", first.target, seconds)
        if runs := self._spec.tune:
            return {name: Search(one, positions, runs, race) for name, one in self._spaces.items() if one.axes}
        return {name: Tuning(own, positions, race) for name, own in self.first.candidates.items() if len(own) > 1}

    def _chain(self, position: int, chosen: Sequence[Candidate], out: Path) -> Chain:
        """Give each strategy the same simulated time: with a number of rounds, the time that the first one took."""
        trial = self._trials[position]
        rounds, seconds = trial.rounds, trial.max_seconds
        for group in (chosen[:1], chosen[1:]) if rounds else (chosen,):
            folders = [(one, self._folder(out, one.name, trial.seed)) for one in group]
            plans = [Plan(position, earlier.as_begun(one, folder), rounds, seconds, folder) for one, folder in folders]
            done = [earlier.seconds_if_done(trial, plan) if trial.spec.resume else None for plan in plans]
            made = yield [plan for plan, length in zip(plans, done, strict=True) if length is None]
            for one, folder in folders:
                trial.hand_over(one, folder)
            if rounds and (length := next(iter(made or done), None)):
                rounds, seconds = None, length

    def _settled(self, chosen: Sequence[Candidate]) -> Spec:
        """Return the experiment with each strategy at its best setting."""
        tables = {candidate.name: candidate.as_table() for candidate in chosen}
        unset: dict[str, Any] = {name: OPTIONS[name].default for name in TRAINING}
        return dataclasses.replace(
            self._spec, **unset, tune=None, tuning_keys=(), tuning_seeds=(), lists={}, parameters=tables
        )

    def _folder(self, out: Path, strategy: str, seed: int) -> Path:
        return out / f"{self._stems[strategy]}-seed{seed}"

    @contextmanager
    def _watch(self, audience: Audience, plan: Plan) -> Iterator[EventCallback]:
        assert plan.folder is not None
        seed = f", seed {self._trials[plan.trial].seed}" if len(self._trials) > 1 else ""
        with (
            audience.watch(plan.candidate.name + seed, plan.rounds, plan.seconds) as shown,
            live.following(self._spec, plan.folder, shown) as on_event,
        ):
            yield on_event
