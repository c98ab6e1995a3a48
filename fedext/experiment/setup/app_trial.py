"""One seed of an experiment on an existing Flower app."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedext.core.errors import RunError, SettingError
from fedext.core.target import Target, is_accuracy, main_metric
from fedext.experiment.options.spec import APP_CLIENTS, APP_ROUNDS, NO_TARGET, Spec
from fedext.experiment.setup.candidates import Candidate, candidates
from fedext.experiment.setup.catalog import Setting, make_strategy
from fedext.experiment.setup.flower_app import FlowerApp
from fedext.experiment.setup.trial import code_of, devices_of, digest_of, has_absences, make_fleet
from fedext.runs import label
from fedext.runtime.result import TimedResult
from fedext.runtime.settings import EventCallback
from fedext.simulation import simulate

_EVALUATIONS = 100


class AppTrial:
    """The first strategy runs for the app's own rounds. Unless a target is given, its best score is the target."""

    def __init__(self, spec: Spec, app: FlowerApp, seed: int) -> None:
        self.spec, self.seed, self._app = spec, seed, app
        self._fleet = make_fleet(spec, spec.clients or APP_CLIENTS, seed)
        self._setup = setup = app.setup(self._fleet, seed)
        clients, shared = len(self._fleet), setup.shared
        own = max(1, int(clients * (shared["fraction_train"] or 1)), shared["min_train_nodes"] or 1)
        self._setting = Setting(clients, spec.concurrency or own, None, has_absences=has_absences(self._fleet))
        self.candidates = {name: candidates(spec, name) for name in spec.strategies}
        for first, *others in self.candidates.values():
            if others or first.training:
                raise SettingError(
                    f"[parameters.{first.name}] cannot sweep or set the training of an --app, which has its own "
                    "settings and no validation data. Give each parameter one value."
                )
            make_strategy(first.kind, self._setting, first.parameters)
        if (needed := max(spec.concurrency or own, shared["min_available_nodes"] or 1)) > clients:
            raise SettingError(f"The run needs {needed} clients, and has {clients}. Raise --clients.")
        # Where the server evaluates, the clients need not.
        usual = 0.0 if setup.start["evaluate_fn"] else shared["fraction_evaluate"] or 1.0
        self._fraction_evaluate = usual if spec.fraction_evaluate is None else spec.fraction_evaluate
        if not (setup.start["evaluate_fn"] or self._fraction_evaluate):
            raise SettingError("The app has no evaluate_fn, so its clients must evaluate: raise --fraction-evaluate.")
        self.max_seconds = spec.max_seconds
        self.rounds = spec.rounds or (None if spec.max_seconds else setup.start["num_rounds"] or APP_ROUNDS)
        self.target: Target | None = None
        self.encoding: Mapping[str, Any] = {}
        self.description: Mapping[str, Any] = {"app": app.name, **devices_of(spec, clients)}

    def label(self, candidate: Candidate) -> label.Label:
        task = {**self.description, "run_config": self._app.run_config, "code": self._app.code}
        code = [*self._app.code, *code_of(self.spec, candidate)]
        digest = digest_of(self.spec, candidate, self.seed, self._fleet, task)
        return label.Label(candidate.name, self.target, self.description, self.spec.metric, digest=digest, code=code)

    def run(
        self,
        candidate: Candidate,
        rounds: int | None,
        max_seconds: float | None,
        out: Path,
        on_event: EventCallback | None,
    ) -> TimedResult:
        spec, setting = self.spec, dataclasses.replace(self._setting, max_seconds=max_seconds)
        sampling = ("fraction_train", "min_train_nodes", "min_available_nodes")  # the catalogue has set these
        shared = {name: value for name, value in self._setup.shared.items() if name not in sampling}
        setup = dataclasses.replace(self._setup, shared=shared | {"fraction_evaluate": self._fraction_evaluate})
        by_time = spec.evaluate_every is None and rounds is None and max_seconds
        result = simulate(
            setup.equip(make_strategy(candidate.kind, setting, candidate.parameters)),
            self._app.client_app,
            fleet=self._fleet,
            seed=self.seed,
            workers=spec.workers,
            run_config=self._app.run_config,
            **{name: value for name, value in setup.start.items() if name not in ("num_rounds", "timeout")},
            num_rounds=rounds,
            max_seconds=max_seconds,
            timeout=spec.timeout,
            evaluate_every=1 if spec.evaluate_every is None else spec.evaluate_every,
            evaluate_gap=max_seconds / (spec.evaluations or _EVALUATIONS) if by_time and max_seconds else 0.0,
            evaluate_last=True,
            out=out,
            resume=spec.resume and any(out.glob("*")),
            on_event=label.writing(out, self.label(candidate), on_event),
        )
        if self.target is None and spec.target != NO_TARGET:
            self.target = self._choose_target(result)
            label.write(out, self.label(candidate))
        return result

    def _choose_target(self, result: TimedResult) -> Target:
        scores = result.evaluate_metrics_serverapp or result.evaluate_metrics_clientapp
        names = list(dict.fromkeys(name for metrics in scores.values() for name in metrics))
        metric = self.spec.metric or main_metric(names)
        found = [metrics.get(metric or "") for version, metrics in scores.items() if version]
        values = [value for value in found if isinstance(value, int | float) and math.isfinite(value)]
        if metric is None or not values:
            raise RunError(f"The app's evaluation gave no {metric or 'metric'} to compare by. It reports {names}.")
        if is_accuracy(metric) and max(values) <= 1 < float(self.spec.target or 0):
            raise SettingError(f"The app gives {metric} as a fraction. Write --target as one, such as 0.85.")
        return Target.best_of(metric, values if self.spec.target is None else [float(self.spec.target)])
