"""One seed of an experiment, made ready to run: its data split, its defaults filled in and all of it checked."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, RecordDict
from flwr.clientapp import ClientApp

from fedext.clients.torch_client import pick_device
from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.core.target import PERSONAL
from fedext.experiment.options.spec import MAX_DEFAULT_CONCURRENCY, STACKING, Spec, defaults_for, is_table
from fedext.experiment.setup import inputs
from fedext.experiment.setup.candidates import Candidate, candidates
from fedext.experiment.setup.catalog import Setting, make_strategy
from fedext.experiment.setup.recipe import Recipe
from fedext.experiment.setup.trial import code_of, devices_of, digest_of, has_absences, make_fleet
from fedext.fleet import Fleet
from fedext.runs import label
from fedext.runtime.result import TimedResult
from fedext.runtime.settings import EventCallback
from fedext.simulation import simulate
from fedext.strategies import AsyPFL, FedCompass
from fedext.tasks.data import Data
from fedext.tasks.sharing import share_out
from fedext.wire import records


class Trial:
    """Every strategy gets the same split, first model, devices and time.

    `description` is what runs must share for their times to be compared.
    """

    def __init__(self, spec: Spec, data: Data, seed: int, is_deployed: bool = False) -> None:
        self.spec = spec = inputs.completed(spec, data)
        self.seed, self.rounds, self.target = seed, spec.rounds, inputs.target_of(spec)
        self.encoding = data.encoding
        self._data, self._defaults = data, defaults_for(spec.dataset)
        fleet = make_fleet(spec, spec.clients or inputs.usual_clients(spec, data), seed)
        has_one_each = inputs.natural_clients(spec, data) == len(fleet) and not is_deployed
        self._sites: Sequence[str] = (has_one_each and data.encoding.get("clients")) or ()
        self._fleet = fleet.in_order_of(self._sites) if self._sites else fleet
        self.setting = _setting_of(spec, self._fleet, is_deployed)
        self.description: Mapping[str, Any] = {
            "dataset": Path(spec.dataset).name if is_table(spec.dataset) else spec.dataset,
            **({"data-digest": data.digest} if inputs.is_users_own(spec) else {}),
            "partition": spec.partition,
            "model": spec.model,
            **devices_of(spec, len(self._fleet)),
        }
        self.candidates = {name: candidates(spec, name) for name in spec.strategies}
        everyone = [candidate for own in self.candidates.values() for candidate in own]
        for candidate in everyone:
            _refuse_unheeded_epochs(candidate, self.strategy(candidate, None))
        pick_device(spec.device)
        self._train, self._test = share_out(data, str(spec.partition), len(self._fleet), seed)
        clients = [self._client(recipe) for recipe in dict.fromkeys(map(self.recipe, everyone))]
        judge = self.recipe(everyone[0]).judge(clients[0], spec.device)
        self._evaluate_fn, self._initial_arrays = judge.evaluate_fn(data.test), judge.initial_arrays(seed)
        self.max_seconds = spec.max_seconds if spec.max_seconds or spec.rounds else self._usual_seconds(everyone)

    def run(
        self,
        candidate: Candidate,
        rounds: int | None,
        max_seconds: float | None,
        out: Path,
        on_event: EventCallback | None = None,
    ) -> TimedResult:
        recipe, schedule = self.recipe(candidate), candidate.training.get("lr_schedule")
        # A checkpoint compares the run config, and could not see these otherwise.
        task = {name: self.description.get(name) for name in ("dataset", "data-digest", "partition", "model")}
        run_config = task | recipe.extras | {"lr-schedule": schedule}
        return simulate(
            self.strategy(candidate, max_seconds),
            self._client(recipe),
            fleet=self._fleet,
            seed=self.seed,
            workers=self.spec.workers,
            run_config={name: value for name, value in run_config.items() if value},
            **self.start_arguments(candidate, rounds, max_seconds),
            out=out,
            resume=self.spec.resume and any(out.glob("*")),
            on_event=label.writing(out, self.label(candidate), on_event),
        )

    def label(self, candidate: Candidate) -> label.Label:
        return label.Label(
            *(candidate.name, self.target, self.description, self.spec.metric, candidate.chosen, candidate.tried),
            digest=digest_of(self.spec, candidate, self.seed, self._fleet, self.description),
            code=code_of(self.spec, candidate),
            sites=self._sites,
        )

    def strategy(self, candidate: Candidate, max_seconds: float | None) -> Any:
        schedule = candidate.training.get("lr_schedule")
        setting = dataclasses.replace(self.setting, max_seconds=max_seconds, lr_schedule=schedule)
        return make_strategy(candidate.kind, setting, candidate.parameters)

    def recipe(self, candidate: Candidate) -> Recipe:
        spec, data = candidate.applied_to(self.spec), self._data
        return Recipe(
            str(spec.model),
            data.input_shape,
            data.classes,
            client=spec.client,
            momentum=spec.momentum,
            weight_decay=spec.weight_decay,
            augment=spec.augment,
            takes_tokens=not data.example.is_floating_point(),
        )

    def start_arguments(self, candidate: Candidate, rounds: int | None, max_seconds: float | None) -> dict[str, Any]:
        """Return the keywords of a strategy's `start` that are the same in simulation and on real devices."""
        every, gap, evaluations = self.spec.evaluate_every, 0.0, self.spec.evaluations or self._defaults.evaluations
        # By time where possible: a strategy with many small versions then gets no more chances to pass the target.
        if every is None and max_seconds is not None and rounds is None:
            every, gap = 1, max_seconds / evaluations
        elif every is None:
            every = max(1, (rounds or 0) // evaluations)
        return {
            "initial_arrays": self._initial_arrays,
            "num_rounds": rounds,
            "max_seconds": max_seconds,
            "timeout": self.spec.timeout,
            "train_config": ConfigRecord({**self._train_config(candidate)}),
            "evaluate_fn": self._evaluate_fn,
            "evaluate_every": every,
            "evaluate_gap": gap,
            "evaluate_last": True,
            "target": self.target if self.spec.stop_at_target else None,
        }

    def _client(self, recipe: Recipe) -> ClientApp:
        return recipe.client_app(self._train, self._test, self.spec.device, STACKING[self.spec.stack])

    def _train_config(self, candidate: Candidate) -> dict[str, float]:
        spec, defaults = candidate.applied_to(self.spec), self._defaults
        by_steps = {keys.LOCAL_STEPS: spec.local_steps or defaults.local_steps}
        return {
            **({keys.LOCAL_EPOCHS: spec.local_epochs} if spec.local_epochs else by_steps),
            keys.BATCH_SIZE: spec.batch_size or defaults.batch_size,
            keys.LEARNING_RATE: spec.lr or defaults.lr,
        }

    def _usual_seconds(self, everyone: list[Candidate]) -> float:
        """Return the time of some of the longest tasks on the slowest device."""
        size, examples = records.payload_bytes(RecordDict({"arrays": self._initial_arrays})), max(map(len, self._train))
        lengths = {
            (config.get(keys.LOCAL_STEPS) or math.ceil(config[keys.LOCAL_EPOCHS] * examples / batch), batch)
            for config in map(self._train_config, everyone)
            for batch in [int(config[keys.BATCH_SIZE])]
        }
        slowest = max(
            usual.download_seconds(size) + usual.compute_seconds(steps, batch) + usual.upload_seconds(size)
            for usual in (device.usual_conditions() for device in self._fleet)
            for steps, batch in lengths
        )
        return float(f"{self._defaults.rounds * slowest:.2g}")


def _setting_of(spec: Spec, fleet: Fleet, is_deployed: bool) -> Setting:
    clients = len(fleet)
    if (spec.concurrency or 0) > clients and not is_deployed:
        raise SettingError(f"--concurrency is {spec.concurrency}, but there are only {clients} clients.")
    concurrency = spec.concurrency or (None if is_deployed else min(clients, MAX_DEFAULT_CONCURRENCY))
    share = spec.fraction_evaluate
    if str(spec.metric).startswith(PERSONAL):
        if share == 0:
            raise SettingError(f"The clients measure {spec.metric}, so --fraction-evaluate must be above 0.")
        share = share or 1.0
    return Setting(clients, concurrency, share, on_our_loop=is_deployed, has_absences=has_absences(fleet))


def _refuse_unheeded_epochs(candidate: Candidate, strategy: object) -> None:
    for kind, own in ((FedCompass, "max_steps"), (AsyPFL, "base_steps")):
        if candidate.training.get("local_epochs") and isinstance(strategy, kind) and getattr(strategy, own) is None:
            raise SettingError(f"{candidate.name} counts in steps, not local-epochs. Give it local-steps or {own}.")
