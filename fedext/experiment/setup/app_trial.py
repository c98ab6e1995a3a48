"""One seed of an experiment on an existing Flower app."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.clientapp import ClientApp

from fedext.core.errors import RunError, SettingError
from fedext.core.target import Target, is_accuracy, main_metric
from fedext.experiment.options.names import NO_TARGET
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.catalog import Setting
from fedext.experiment.setup.flower_app import FlowerApp
from fedext.experiment.setup.trial import Trial, has_absences, make_fleet
from fedext.runs import label
from fedext.runs.history import History, read_history

_CLIENTS, _ROUNDS = 10, 10
_SAMPLING = ("fraction_train", "min_train_nodes", "min_available_nodes")  # the catalogue sets these


class AppTrial(Trial):
    """The first strategy runs for the app's own rounds. Unless a target is given, its best score is the target."""

    usual_evaluations = 100

    def __init__(self, spec: Spec, app: FlowerApp, seed: int) -> None:
        super().__init__(spec, seed)
        if spec.metric and not spec.resume:  # a stored run has the direction in its target
            Target.best_of(spec.metric, [0], spec.better)
        self._app, self.fleet = app, make_fleet(spec, spec.clients or _CLIENTS, seed)
        setup = app.setup(self.fleet, seed)
        clients, shared = len(self.fleet), setup.shared
        own = max(1, int(clients * (shared["fraction_train"] or 1)), shared["min_train_nodes"] or 1)
        self.setting = Setting(clients, spec.concurrency or own, None, has_absences=has_absences(self.fleet))
        for first, *others in self.candidates.values():
            if others or first.training:
                raise SettingError(
                    f"[parameters.{first.name}] cannot sweep or set the training of an --app, which has its own "
                    "settings and no validation data. Give each parameter one value."
                )
            super().strategy(first, None)
        if (needed := max(spec.concurrency or own, shared["min_available_nodes"] or 1)) > clients:
            raise SettingError(f"The run needs {needed} clients, and has {clients}. Raise --clients.")
        # Where the server evaluates, the clients need not.
        usual = 0.0 if setup.start["evaluate_fn"] else shared["fraction_evaluate"] or 1.0
        share = usual if spec.fraction_evaluate is None else spec.fraction_evaluate
        if not (setup.start["evaluate_fn"] or share):
            raise SettingError("The app has no evaluate_fn, so its clients must evaluate: raise --fraction-evaluate.")
        kept = {name: value for name, value in shared.items() if name not in _SAMPLING}
        self._setup = dataclasses.replace(setup, shared=kept | {"fraction_evaluate": share})
        self.rounds = spec.rounds or (None if spec.max_seconds else setup.start["num_rounds"] or _ROUNDS)
        self.description = {"app": app.name, **self.describe_devices()}

    def ingredients(self, candidate: Candidate) -> tuple[ClientApp, Mapping[str, Any], dict[str, Any]]:
        settings = {name: value for name, value in self._setup.start.items() if name not in ("num_rounds", "timeout")}
        return self._app.client_app, self._app.run_config, settings

    def strategy(self, candidate: Candidate, seconds: float | None) -> Any:
        return self._setup.equip(super().strategy(candidate, seconds))

    def label(self, candidate: Candidate, **task: Any) -> label.Label:
        return super().label(candidate, run_config=self._app.run_config, code=self._app.code, **task)

    def conclude(self, candidate: Candidate, out: Path) -> None:
        if self.target is None and self.spec.target != NO_TARGET:
            run = read_history(out)
            self.target = (not self.spec.better and run.label.target) or self._choose_target(run)
        super().conclude(candidate, out)

    def _choose_target(self, run: History) -> Target:
        scores = run.scores or run.client_scores
        names, metric = list(scores), self.spec.metric or main_metric(scores)
        values = [one.value for one in scores.get(metric or "", ()) if one.version and math.isfinite(one.value)]
        if metric is None or not values:
            raise RunError(f"The app's evaluation gave no {metric or 'metric'} to compare by. It reports {names}.")
        if is_accuracy(metric) and max(values) <= 1 < float(self.spec.target or 0):
            raise SettingError(f"The app gives {metric} as a fraction. Write --target as one, such as 0.85.")
        return Target.best_of(
            metric, values if self.spec.target is None else [float(self.spec.target)], self.spec.better
        )
