"""One seed of an experiment on a data set: its data split, its defaults filled in and all of it checked."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.clientapp import ClientApp

from fedext.clients.losses import perplexity_of
from fedext.clients.torch_client import pick_device
from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.core.target import PERSONAL
from fedext.experiment.options.names import STACKING, WORD_PERPLEXITY, is_table
from fedext.experiment.options.spec import MAX_DEFAULT_CONCURRENCY, Spec
from fedext.experiment.setup import inputs
from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.catalog import Setting
from fedext.experiment.setup.recipe import Recipe
from fedext.experiment.setup.trial import Trial, has_absences, make_fleet
from fedext.fleet import Fleet
from fedext.runs.label import Label
from fedext.runtime.settings import EvaluateFn
from fedext.store.folder import MODEL_FILE, writing_to
from fedext.strategies import AsyPFL, FedCompass
from fedext.tasks.data import Data
from fedext.tasks.sharing import share_out
from fedext.wire import records
from fedext.wire.flower import log


class DataTrial(Trial):
    def __init__(self, spec: Spec, data: Data, seed: int, is_deployed: bool = False) -> None:
        super().__init__(spec := inputs.completed(spec, data), seed)
        self._data, self._defaults = data, inputs.defaults_of(spec)
        self.target, self.encoding = inputs.target_of(spec), data.encoding
        self.usual_evaluations = self._defaults.evaluations
        # Before the fleet where possible: too many clients for the data are refused here, and take long to make.
        shares = spec.clients and share_out(data, str(spec.partition), spec.clients, seed)
        fleet = make_fleet(spec, spec.clients or inputs.usual_clients(spec, data), seed)
        has_one_each = inputs.natural_clients(spec, data) == len(fleet) and not is_deployed
        self.sites = (has_one_each and data.encoding.get("clients")) or ()
        self.fleet = fleet.in_order_of(self.sites) if self.sites else fleet
        self.setting = _setting_of(spec, self.fleet, is_deployed)
        self.description = {
            "dataset": Path(spec.dataset).name if is_table(spec.dataset) else spec.dataset,
            **({"data-digest": data.digest} if inputs.is_users_own(spec) else {}),
            "partition": spec.partition,
            "model": spec.model,
            **({"lora-rank": spec.lora_rank} if spec.lora_rank else {}),
            **self.describe_devices(),
        }
        everyone = [candidate for own in self.candidates.values() for candidate in own]
        for candidate in everyone:
            _refuse_unheeded_epochs(candidate, self.strategy(candidate, None))
        pick_device(spec.device)

        if spec.step_time == "counted":
            batch_size = spec.batch_size or self._defaults.batch_size
            self.fleet = self.fleet.with_step_cost(Recipe.of(spec, data).step_gflop(batch_size), batch_size)

        self._train, self._test = shares or share_out(data, str(spec.partition), len(fleet), seed)
        recipes = {repr(recipe): recipe for recipe in map(self.recipe, everyone)}
        clients = list(map(self._client, recipes.values()))
        judge = self.recipe(everyone[0]).judge(clients[0], spec.device)
        self._evaluate_fn, self._initial_arrays = judge.evaluate_fn(data.test), judge.initial_arrays(seed)
        if data.tokens_per_word:
            self._evaluate_fn = partial(_with_word_perplexity, self._evaluate_fn, data.tokens_per_word)
        if not (spec.max_seconds or spec.rounds):
            self.max_seconds = self._usual_seconds(everyone)

    def ingredients(self, candidate: Candidate) -> tuple[ClientApp, Mapping[str, Any], dict[str, Any]]:
        recipe = self.recipe(candidate)
        # A checkpoint compares the run config, and could not see these otherwise.
        task = {name: self.description.get(name) for name in ("dataset", "data-digest", "partition", "model")}
        task["lr-schedule"] = candidate.training.get("lr_schedule")
        settings = {
            "initial_arrays": self._initial_arrays,
            "train_config": ConfigRecord({**self._train_config(candidate)}),
            "evaluate_fn": self._evaluate_fn,
            "target": self.target if self.spec.stop_at_target else None,
        }
        return self._client(recipe), {name: value for name, value in task.items() if value} | recipe.training, settings

    def hand_over(self, candidate: Candidate, out: Path) -> None:
        if pretrained := self.recipe(candidate).pretrained:
            with np.load(out / MODEL_FILE) as arrays, writing_to(out):
                pretrained.save({name: torch.from_numpy(arrays[name]) for name in arrays}, out / pretrained.folder_name)

    def recipe(self, candidate: Candidate) -> Recipe:
        return Recipe.of(candidate.applied_to(self.spec), self._data)

    def label(self, candidate: Candidate, **task: Any) -> Label:
        recipe = {
            "dataset": self.description["dataset"],
            **vars(self.recipe(candidate)),
            "encoding": {name: value for name, value in self.encoding.items() if name != "clients"},
            "input_columns": self._data.input_columns,
        }
        return replace(super().label(candidate, **task), recipe=recipe)

    def _client(self, recipe: Recipe) -> ClientApp:
        return recipe.client_app(self._train, self._test, self.spec.device, STACKING[self.spec.stack])

    def _train_config(self, candidate: Candidate) -> dict[str, float]:
        defaults = inputs.defaults_of(spec := candidate.applied_to(self.spec))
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
            for usual in (device.usual_conditions() for device in self.fleet)
            for steps, batch in lengths
        )
        return float(f"{self._defaults.rounds * slowest:.2g}")


def trials_on(data: Data, spec: Spec) -> tuple[list[DataTrial], list[DataTrial]]:
    """Return one for each seed, and those that tune on validation data."""
    trials = [DataTrial(spec, data, seed) for seed in spec.seeds]
    first = trials[0]
    if all(len(own) == 1 for own in first.candidates.values()):
        if spec.tuning_seeds:
            log.warning("No setting has a list of values, so nothing is tuned, and --tuning-seed has no effect.")
        return trials, []
    if spec.rounds:
        raise SettingError("The settings of a sweep differ in how long a round takes: give max-seconds, not rounds.")
    tuning = replace(first.spec, stop_at_target=inputs.can_stop_at_target(first.spec), resume=False)
    validation = data.for_tuning()
    return trials, [DataTrial(tuning, validation, seed) for seed in spec.tuning_seeds or spec.seeds]


def _with_word_perplexity(evaluate: EvaluateFn, tokens_per_word: float, version: int, arrays: ArrayRecord) -> Any:
    """The same surprise in all, shared among the words and not among the tokens."""
    scores: Any = evaluate(version, arrays)
    scores[WORD_PERPLEXITY] = perplexity_of(math.log(scores["perplexity"]) * tokens_per_word)
    return scores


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
