"""FedAvg runs first, for the app's own number of rounds, and its best score becomes the target.

With several seeds, the target is the best score that it reached with every one. FedAvgM, FedAsync and FedBuff then get
the same simulated time, with as many nodes training at once as the app's `fraction_train` gives. `--strategy`,
`--concurrency`, `--metric`, `--target` and `--rounds` override these choices. Options for the data, the model and the
clients' training are refused, since the app has its own.

The metric is an accuracy if the app reports one, and otherwise a loss. If its
[name does not tell](docs/reference/report.md#the-answer) which values are better, add `--better`. It is taken from the
first of these that gives it:

1. The server's `evaluate_fn`.
2. The clients' evaluation.
3. The clients' training replies. A version's score is then the mean, by examples, over the latest update of as many
   different nodes as train at once. For FedAvg, that is the round's mean. It does not show overfitting.

The last line of the output says what to write in your ServerApp, and a tie goes to FedAvg. There is no such advice if
the runs cannot be ranked, if the target is missing or too easy, or if some node fails every task.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp

from fedext.core import keys
from fedext.core.errors import RunError, SettingError
from fedext.core.target import WORST, Target, is_accuracy, main_metric
from fedext.experiment.options.names import NO_TARGET, YARDSTICKS
from fedext.experiment.options.spec import Spec
from fedext.experiment.options.values import is_reference
from fedext.experiment.setup.candidates import APP_CONFIG, Candidate
from fedext.experiment.setup.catalog import Setting
from fedext.experiment.setup.flower_app import FlowerApp
from fedext.experiment.setup.pacing import Pace
from fedext.experiment.setup.rehearsal import Rehearsal
from fedext.experiment.setup.space import Axis, app_axes
from fedext.experiment.setup.trial import Launch, Trial, has_absences, is_tuned, make_fleet, tuning_seeds
from fedext.migration import ServerSetup
from fedext.runs import label
from fedext.runs.history import History
from fedext.runs.reading import read_history
from fedext.strategies import EventStrategy, FedOpt
from fedext.timing import simulate_timing
from fedext.wire import flower
from fedext.wire.flower import log

_CLIENTS, _ROUNDS = 10, 10
_SAMPLING = ("fraction_train", "min_train_nodes", "min_available_nodes")  # the catalogue sets these


@dataclass
class _Shared:
    """What the seeds of one comparison have in common."""

    rehearsal: Rehearsal | None = None
    metric: str | None = None  # that ranks, where there is no target and the user has named none
    bests: dict[int, Target] = field(default_factory=dict)  # by seed, of the first strategy
    labels: dict[Path, label.Label] = field(default_factory=dict)  # of the runs that are done

    @property
    def target(self) -> Target | None:
        """Return the best score that the first strategy has reached with every seed."""
        return min(self.bests.values(), key=lambda one: one.level * (-1 if one.at_least is None else 1), default=None)


def trials_of(app: FlowerApp, spec: Spec) -> tuple[list["AppTrial"], list["AppTrial"]]:
    """Return one for each seed, and those that tune. An app has no validation data, so they use its own scores."""
    shared = _Shared()
    trials = [AppTrial(spec, app, seed, shared) for seed in spec.seeds]
    tuning, seeds = dataclasses.replace(spec, resume=False), tuning_seeds(spec) if is_tuned(trials[0]) else ()
    return trials, [AppTrial(tuning, app, seed, _Shared(shared.rehearsal)) for seed in seeds]


class AppTrial(Trial):
    """The first strategy runs for the app's own rounds. Unless a target is given, its best score is the target."""

    usual_evaluations = 100

    def __init__(self, spec: Spec, app: FlowerApp, seed: int, seeds_share: _Shared) -> None:
        super().__init__(spec, seed)
        if spec.metric and not spec.resume:  # a stored run has the direction in its target
            Target.best_of(spec.metric, [0], spec.better)
        self._app, self._shared, self.fleet = app, seeds_share, make_fleet(spec, spec.clients or _CLIENTS, seed)
        setup = app.setup(self.fleet, seed)
        clients, shared = len(self.fleet), setup.shared
        own = max(1, int(clients * (shared["fraction_train"] or 1)), shared["min_train_nodes"] or 1)
        self.setting = Setting(clients, spec.concurrency or own, None, has_absences=has_absences(self.fleet))
        for one in (candidate for own in self.candidates.values() for candidate in own):
            if one.training or one.kind in YARDSTICKS:
                raise SettingError(
                    f"{one.name} cannot set the training or take the data of an --app, which has its own. To change "
                    f"the app's config for it, give it {APP_CONFIG} = {{ KEY = VALUE }}."
                )
            for key in one.config.keys() - app.run_config.keys():
                raise SettingError(f"{APP_CONFIG} of {one.name} has {key}, which [tool.flwr.app.config] lacks.")
            self.strategy(one, None)
        for metric in filter(is_reference, (spec.metric, *spec.also_metrics)):
            raise SettingError(f"An app measures its own metrics. Have it report {metric}, and give that one's name.")
        if (needed := max(spec.concurrency or own, shared["min_available_nodes"] or 1)) > clients:
            raise SettingError(f"The run needs {needed} clients, and has {clients}. Raise --clients.")
        if not isinstance(setup.start["initial_arrays"], ArrayRecord) or not setup.start["initial_arrays"]:
            raise SettingError("The app starts its strategy without a model. Give initial_arrays an ArrayRecord of it.")
        averages = not all(is_reference(first.kind) for first, *_ in self.candidates.values())
        self._rehearsal = seeds_share.rehearsal = seeds_share.rehearsal or Rehearsal(app, setup, clients, averages)
        self._share, self._logs_training = self._choose_scoring(setup)
        if setup.left_out:
            log.warning("The app's own %s is not among those compared, and none of its logic runs.", setup.left_out)
        self._setup = self._with_our_sampling(setup)
        self._latest: tuple[Mapping[str, Any], ServerSetup] = {}, self._setup
        self.rounds = spec.rounds or (None if spec.max_seconds else setup.start["num_rounds"] or _ROUNDS)
        self.description = {"app": app.name, **self.describe_devices()}

    def ingredients(self, candidate: Candidate) -> tuple[ClientApp, Mapping[str, Any], dict[str, Any]]:
        start = self._setup_for(candidate).start
        settings = {name: value for name, value in start.items() if name not in ("num_rounds", "timeout")}
        return self._app.client_app, self._config_of(candidate), settings | {"log_train_metrics": self._logs_training}

    def launch(self, candidate: Candidate, *arguments: Any) -> Launch:
        launch = super().launch(candidate, *arguments)
        own_rounds = self._setup.start["num_rounds"] or self.rounds or _ROUNDS
        pace = Pace(min(own_rounds, self.rounds or own_rounds), launch.settings)
        pace.apply_to(launch.strategy)
        self._setup_for(candidate).equip(launch.strategy, pace.of_training)
        return launch

    def client_axes(self, name: str) -> Sequence[Axis]:
        return list(app_axes(self.spec.tuning_keys, self._app.run_config))

    def _config_of(self, candidate: Candidate) -> dict[str, Any]:
        return {**self._app.run_config, **candidate.config}

    def _setup_for(self, candidate: Candidate) -> ServerSetup:
        """The ServerApp makes its train config from the run config, so it must run again where that differs."""
        if not candidate.config:
            return self._setup
        if self._latest[0] != candidate.config:
            setup = self._app.setup(self.fleet, self.seed, candidate.config)
            self._latest = candidate.config, self._with_our_sampling(setup)
        return self._latest[1]

    def _with_our_sampling(self, setup: ServerSetup) -> ServerSetup:
        kept = {name: value for name, value in setup.shared.items() if name not in _SAMPLING}
        return dataclasses.replace(setup, shared=kept | {"fraction_evaluate": self._share})

    def label(self, candidate: Candidate, **task: Any) -> label.Label:
        own = super().label(candidate, run_config=self._config_of(candidate), code=self._app.code, **task)
        target = self._shared.target if self.seed in self._shared.bests else self.target
        return dataclasses.replace(own, target=target, metric=own.metric or self._shared.metric)

    def conclude(self, candidate: Candidate, out: Path) -> None:
        shared = self._shared
        if self.spec.target == NO_TARGET:
            shared.metric = shared.metric or read_history(out).metric
        elif self.seed not in shared.bests:
            shared.bests[self.seed] = self.choose_target(read_history(out))
            for folder, earlier in shared.labels.items():
                label.write(folder, dataclasses.replace(earlier, target=shared.target))
        shared.labels[out] = self.label(candidate)
        super().conclude(candidate, out)

    def host_seconds(self, done: Collection[str]) -> float | None:
        """The rehearsal gives the cost of a task, and each strategy's schedule, without training, their number."""
        tried, start = self._rehearsal, self._setup.start
        config = {**self._app.run_config, **(start.get("train_config") or {}), keys.LOCAL_STEPS: round(tried.steps)}
        rounds, seconds, total = self.rounds, self.max_seconds, 0.0
        for candidate, *_ in self.candidates.values() if tried.training.times else ():
            with flower.silenced():
                if not isinstance(strategy := self.strategy(candidate, seconds), EventStrategy):
                    strategy = FedOpt(concurrency=self.setting.concurrency)
                limits: dict[str, Any] = {"num_rounds": rounds, "max_seconds": seconds, "timeout": self.spec.timeout}
                try:
                    run = simulate_timing(
                        strategy, start["initial_arrays"], self.fleet, self.seed, train_config=config, **limits
                    )
                except Exception:  # it needs what the clients learn. A fault in it shows in the run itself
                    return None
            most = self.spec.evaluations or self.usual_evaluations
            on_server = 1 + (run.versions if rounds and not self.spec.evaluations else min(run.versions, most))
            on_nodes = min(run.versions, most, math.ceil(run.updates / (self.setting.concurrency or 1)))
            tasks = (run.updates + run.dropped) * tried.training.seconds
            tasks += on_nodes * math.ceil(self._share * len(self.fleet)) * tried.on_nodes.seconds
            if candidate.name not in done:
                total += tasks / max(1, self.spec.workers) + on_server * tried.on_server.seconds
            if rounds:
                rounds, seconds = None, run.seconds
        return total if tried.training.times else None

    def _choose_scoring(self, setup: ServerSetup) -> tuple[float, bool]:
        """Return the share of the clients that evaluate, and whether the metrics of training must stand in."""
        tried, metric, asked = self._rehearsal, self.spec.metric, self.spec.fraction_evaluate
        by_node = any(name.startswith(WORST) for name in (metric or "", *self.spec.also_metrics))
        metric = metric and metric.removeprefix(WORST)
        usual = 0.0 if tried.on_server.gives(metric) and not by_node else setup.shared["fraction_evaluate"] or 1.0
        if (share := usual if asked is None else asked) and tried.clients_can_evaluate:
            tried.evaluate_on_nodes()
        share *= tried.clients_can_evaluate
        if tried.on_server.gives(metric) or (share and tried.on_nodes.gives(metric)):
            return share, False
        if tried.training.gives(metric):
            name = metric or main_metric(sorted(tried.training.metrics))
            log.warning(
                "Where no evaluation scores a run, %s does. It comes from training, so it misses overfitting.", name
            )
        elif not (setup.start["evaluate_fn"] or share) and tried.training.times:
            remedy = "raise --fraction-evaluate" if asked == 0 else "have them return one, or give start an evaluate_fn"
            raise SettingError(f"The app has no evaluate_fn, and its clients give no {metric or 'metric'}: {remedy}.")
        return share, True

    def choose_target(self, run: History) -> Target:
        sources = [run.scores, run.client_scores, run.train_scores]
        metric = self.spec.metric or main_metric(next(filter(None, sources), {}))
        values = [one.value for one in run.scores_of(metric) if one.version and math.isfinite(one.value)]
        if metric is None or not values:
            names = [name for scores in sources for name in scores]
            raise RunError(f"The app's evaluation gave no {metric or 'metric'} to compare by. It reports {names}.")
        if is_accuracy(metric) and max(values) <= 1 < float(self.spec.target or 0):
            raise SettingError(f"The app gives {metric} as a fraction. Write --target as one, such as 0.85.")
        stored = ("lower" if run.lower_is_better else "higher") if run.label.target else None
        levels = values if self.spec.target is None else [float(self.spec.target)]
        return Target.best_of(metric, levels, self.spec.better or stored)
