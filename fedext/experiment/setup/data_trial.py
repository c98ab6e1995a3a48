"""One seed of an experiment on a data set: its data split, its defaults filled in and all of it checked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.clientapp import ClientApp

from fedext.clients.losses import perplexity_of
from fedext.clients.torch_client import NodeData, pick_device
from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.core.target import ON_CLIENTS
from fedext.experiment.options.names import ALONE, CENTRAL, STACKING, WORD_PERPLEXITY, is_table
from fedext.experiment.options.spec import MAX_DEFAULT_CONCURRENCY, Spec
from fedext.experiment.setup import inputs
from fedext.experiment.setup.candidates import Candidate
from fedext.experiment.setup.catalog import Setting
from fedext.experiment.setup.recipe import Recipe
from fedext.experiment.setup.space import Axis, client_axes
from fedext.experiment.setup.trial import Trial, has_absences, is_tuned, make_fleet, tuning_seeds
from fedext.experiment.setup.yardsticks import one_machine
from fedext.fleet import Fleet
from fedext.runs.label import Label
from fedext.runtime.settings import EvaluateFn
from fedext.store.folder import MODEL_FILE, writing_to
from fedext.strategies import AsyPFL, FedCompass
from fedext.tasks.data import Data
from fedext.tasks.sharing import share_out
from fedext.wire import records

_SCORES_ALONE, _SCORED_ALONE = 10, 20  # each of these nodes goes through the whole test set, each of these times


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
        clients = [self._client(recipe, self._train, self._test) for recipe in recipes.values()]
        judge = self.recipe(everyone[0]).judge(clients[0], spec.device)
        self._evaluate_fn, self._initial_arrays = judge.evaluate_fn(data.test), judge.initial_arrays(seed)
        if data.tokens_per_word:
            self._evaluate_fn = partial(_with_word_perplexity, self._evaluate_fn, data.tokens_per_word)
        if not (spec.max_seconds or spec.rounds):
            self.max_seconds = self.own_seconds = self._usual_seconds(everyone)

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
        train, test = self._train, self._test
        if candidate.kind == CENTRAL:
            train, test = [self._data.train], [self._data.test]
            settings |= {"train_config": self._pooled_config(candidate), "compression": None}
        elif candidate.kind == ALONE:
            test = test if _is_on_clients(self.spec.metric) else [self._data.test] * len(train)
            settings |= {"evaluate_fn": None, "target": None, "max_federated_evaluations": _SCORES_ALONE}
            settings |= {"evaluate_config": ConfigRecord({keys.EVALUATE_PERSONAL: 1}), "compression": None}
        client = self._client(recipe, train, test)
        return client, {name: value for name, value in task.items() if value} | recipe.training, settings

    def fleet_for(self, candidate: Candidate) -> Fleet:
        if candidate.kind != CENTRAL:
            return self.fleet
        return one_machine(self.fleet, self._task_seconds(candidate, list(map(len, self._train))))

    def setting_for(self, candidate: Candidate) -> Setting:
        setting = super().setting_for(candidate)
        if candidate.kind == CENTRAL:
            return replace(setting, clients=1, concurrency=1, privacy=None)
        if candidate.kind == ALONE:
            share = setting.fraction_evaluate if _is_on_clients(self.spec.metric) else _SCORED_ALONE / setting.clients
            return replace(setting, fraction_evaluate=min(1.0, share or 1.0), privacy=None)
        return setting

    def client_axes(self, name: str) -> Sequence[Axis]:
        defaults = inputs.defaults_of(self.candidates[name][0].applied_to(self.spec))
        return client_axes(defaults.lr, defaults.local_steps)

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

    def _client(self, recipe: Recipe, train: NodeData, test: NodeData) -> ClientApp:
        return recipe.client_app(train, test, self.spec.device, STACKING[self.spec.stack])

    def _train_config(self, candidate: Candidate) -> dict[str, float]:
        defaults = inputs.defaults_of(spec := candidate.applied_to(self.spec))
        by_steps = {keys.LOCAL_STEPS: spec.local_steps or defaults.local_steps}
        return {
            **({keys.LOCAL_EPOCHS: spec.local_epochs} if spec.local_epochs else by_steps),
            keys.BATCH_SIZE: spec.batch_size or defaults.batch_size,
            keys.LEARNING_RATE: spec.lr or defaults.lr,
        }

    def _pooled_config(self, candidate: Candidate) -> ConfigRecord:
        """Do in one task what the clients that train at once do in theirs."""
        config, at_once = self._train_config(candidate), self.setting.concurrency or len(self.fleet)
        factors = {keys.LOCAL_STEPS: at_once, keys.LOCAL_EPOCHS: at_once / len(self.fleet)}
        return ConfigRecord({key: value * factors.get(key, 1) for key, value in config.items()})

    def _task_seconds(self, candidate: Candidate, examples: Sequence[int]) -> Iterator[float]:
        """Yield the usual time of a task on each device, if those hold so many examples."""
        size = records.payload_bytes(RecordDict({"arrays": self._initial_arrays}))
        config = self._train_config(candidate)
        batch = int(config[keys.BATCH_SIZE])
        for device, held in zip(self.fleet, examples, strict=True):
            steps, usual = config.get(keys.LOCAL_STEPS), device.usual_conditions()
            computing = usual.compute_seconds(steps or math.ceil(config[keys.LOCAL_EPOCHS] * held / batch), batch)
            yield usual.download_seconds(size) + computing + usual.upload_seconds(size)

    def _usual_seconds(self, everyone: list[Candidate]) -> float:
        """Return the time of some of the longest tasks on the slowest device."""
        most = [max(map(len, self._train))] * len(self.fleet)
        by_length = {repr({**self._train_config(one), keys.LEARNING_RATE: 0}): one for one in everyone}
        slowest = max(max(self._task_seconds(one, most)) for one in by_length.values())
        return float(f"{self._defaults.rounds * slowest:.2g}")


def trials_on(data: Data, spec: Spec) -> tuple[list[DataTrial], list[DataTrial]]:
    """Return one for each seed, and those that tune on validation data."""
    trials, tuning_trials = [DataTrial(spec, data, seed) for seed in spec.seeds], []
    if is_tuned(first := trials[0]):
        if spec.rounds:
            raise SettingError(
                "The settings of a sweep differ in how long a round takes: give max-seconds, not rounds."
            )
        tuning = replace(
            first.spec, stop_at_target=inputs.can_stop_at_target(first.spec), resume=False, other_targets=()
        )
        validation = data.for_tuning()
        tuning_trials = [DataTrial(tuning, validation, seed) for seed in tuning_seeds(spec)]
    if first.own_seconds:  # it is that of seed 0, so that neither a seed nor the choice of seeds changes it
        seconds = (next((one for one in trials if one.seed == 0), None) or DataTrial(spec, data, 0)).own_seconds
        for trial in (*trials, *tuning_trials):
            trial.max_seconds = seconds
    return trials, tuning_trials


def _is_on_clients(metric: str | None) -> bool:
    return str(metric).startswith(ON_CLIENTS)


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
    for metric in filter(_is_on_clients, (spec.metric, *spec.also_metrics)):
        if share == 0:
            raise SettingError(f"The clients measure {metric}, so --fraction-evaluate must be above 0.")
        share = share or 1.0
    return Setting(clients, concurrency, share, on_our_loop=is_deployed, has_absences=has_absences(fleet))


def _refuse_unheeded_epochs(candidate: Candidate, strategy: object) -> None:
    for kind, own in ((FedCompass, "max_steps"), (AsyPFL, "base_steps")):
        if candidate.training.get("local_epochs") and isinstance(strategy, kind) and getattr(strategy, own) is None:
            raise SettingError(f"{candidate.name} counts in steps, not local-epochs. Give it local-steps or {own}.")
