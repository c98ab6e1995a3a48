"""Loads an experiment's data, and fills in the settings that follow from it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fedext.core import checks
from fedext.core.errors import SettingError
from fedext.core.target import ON_CLIENTS, Target, is_accuracy, lower_is_better
from fedext.experiment.options.names import (
    DEFAULTS,
    METRICS,
    NO_TARGET,
    WORD_PERPLEXITY,
    Defaults,
    defaults_for,
    is_pretrained,
    is_table,
    located,
    metric_name,
    metric_parts,
    optimizer_of,
)
from fedext.experiment.options.spec import Spec
from fedext.experiment.options.values import is_reference
from fedext.tasks import datasets, references
from fedext.tasks.data import REGRESSION, Data
from fedext.tasks.table import read_table_data
from fedext.tasks.text_table import read_text_table
from fedext.tasks.tokens import Tokenizer
from fedext.wire.flower import log

_ON_THE_SERVER = ("auc", WORD_PERPLEXITY)
_CLIENTS, _FEW_TESTS = 10, 100
COLUMNS = ("label", "client_column", "ignored_columns", "missing_values", "text_column")
# A task and an evaluation take the host a thousand times as long as with a small model, so there are fewer.
_PRETRAINED = Defaults(batch_size=8, rounds=5, evaluations=10)
_ADAM_RATE, _FINE_TUNING_RATE = 1e-3, 5e-5


def load_data(spec: Spec) -> Data:
    _refuse_idle_options(spec)
    path = (spec.data_dir or Path()) / spec.dataset
    if is_pretrained(spec.model):
        tokenizer = Tokenizer(located(spec.model, Path()), spec.max_tokens)
        if spec.text_column is not None:
            return read_text_table(path, spec.text_column, spec.label, spec.client_column, tokenizer)
        return datasets.TEXTS[spec.dataset](spec.data_dir, tokenizer)
    if is_table(spec.dataset):
        return read_table_data(path, spec.label, spec.client_column, spec.ignored_columns, spec.missing_values)
    return datasets.load(spec.dataset, spec.data_dir)


def source_of(spec: Spec) -> tuple[object, ...]:
    """Conditions with the same source share their data. A pretrained model has tokens of its own."""
    reading = (getattr(spec, name) for name in ("dataset", "data_dir", "max_tokens", *COLUMNS))
    return *reading, spec.model if is_pretrained(spec.model) else None


def _refuse_idle_options(spec: Spec) -> None:
    given = {option.name: option.flag for option in spec.given()}

    def refuse(fields: Sequence[str], reason: str) -> None:
        for field in filter(given.__contains__, fields):
            raise SettingError(f"--{given[field]} {reason}.")

    if not is_table(spec.dataset):
        refuse(COLUMNS, "is for a table: add --dataset FILE.csv")
    if not is_pretrained(spec.model):
        needs = "needs a pretrained model, such as --model hf:distilbert/distilgpt2"
        refuse(("text_column", "max_tokens", "lora_rank", "lora_alpha", "lora_targets"), needs)
    elif spec.text_column is None and spec.dataset not in datasets.TEXTS:
        raise SettingError(
            f"--model {spec.model} reads text: give --dataset FILE.csv with --text-column, leaf or text."
        )
    if not spec.lora_rank:
        refuse(("lora_alpha", "lora_targets"), "is for LoRA: add --lora-rank, such as 8")
    if spec.text_column is not None:
        refuse(("ignored_columns", "missing_values"), "has no use beside --text-column, the one input. Leave it out")


def defaults_of(spec: Spec) -> Defaults:
    """Return what suits the data, the model and the optimiser."""
    is_shakespeare = (spec.dataset, spec.model) == ("leaf", "lstm")
    usual = _PRETRAINED if is_pretrained(spec.model) else defaults_for("text" if is_shakespeare else spec.dataset)
    if optimizer_of(spec.model, spec.optimizer) == "sgd":
        return usual
    trains_pretrained_weights = is_pretrained(spec.model) and not spec.lora_rank
    return dataclasses.replace(usual, lr=_FINE_TUNING_RATE if trains_pretrained_weights else _ADAM_RATE)


def is_users_own(spec: Spec) -> bool:
    """Say whether the data may change between runs, under the same name."""
    kind = spec.dataset.partition(":")[0]
    return kind not in DEFAULTS or kind in ("text", "speech-commands", "images", "leaf")


def warn_of_few_tests(spec: Spec, data: Data) -> None:
    if is_users_own(spec) and len(data.test) < _FEW_TESTS:
        log.warning("The test set has only %d examples, so its scores are rough.", len(data.test))


def completed(spec: Spec, data: Data) -> Spec:
    """Return the spec with a model, a partition and a metric."""
    by_shape = "lstm" if _is_sequence(data) else "cnn" if len(data.input_shape) == 3 else "mlp"
    partition = "natural" if data.owners is not None else "iid" if data.labels is None else "dirichlet:0.5"
    fits = {"perplexity": _is_sequence(data), WORD_PERPLEXITY: data.tokens_per_word is not None}
    of_classes = {"accuracy": data.classes != REGRESSION} | dict.fromkeys(("macro-f1", "auc"), data.labels is not None)
    offered = [name for name in METRICS if (fits | of_classes).get(name, True)]
    metric = spec.metric or next((name for name in reversed(fits) if fits[name]), offered[0])
    also = tuple(dict.fromkeys([*spec.also_metrics, *([metric] if metric_parts(metric)[2] else [])]))
    for one in (metric, *also):
        prefix, name, function = metric_parts(one)
        if is_reference(one.removeprefix(prefix)):
            check_metric_function(name, str(function), offered)
        elif prefix and name in _ON_THE_SERVER:
            raise SettingError(f"{name} is measured on the server's test set, so there is no {one}.")
        elif name not in (metric_parts(other)[1] for other in also if ":" in other):
            on_clients = [start + other for start in ON_CLIENTS for other in offered if other not in _ON_THE_SERVER]
            checks.one_of(f"--{'also-' * (one != metric)}metric, for this data,", one, [*offered, *on_clients])
    return dataclasses.replace(
        spec,
        model=located(spec.model, Path()) or defaults_for(spec.dataset).model or by_shape,
        partition=spec.partition or partition,
        metric=metric_name(metric),
        also_metrics=also,
    )


def check_metric_function(name: str, reference: str, taken: Sequence[str]) -> None:
    """A metric of your own is a function of `(outputs, targets)` that returns a number.

    It gets the model's outputs and the targets of a whole test set, as tensors on the CPU. All outputs are held at
    once, up to 2^28 numbers. The function's name is the metric's, and must not be one of fedext's. Give `better`,
    unless [the name tells](docs/reference/report.md#the-answer) which values are better.
    """
    if name in taken:
        raise SettingError(f"fedext has a metric named {name} already. Give your function another name.")
    if not callable(references.load("--metric", reference)):
        raise SettingError(f"--metric {reference} must be a function of (outputs, targets) that returns a number.")


def natural_clients(spec: Spec, data: Data) -> int | None:
    """Return the number of owners, if the data is to be split by them."""
    return None if data.owners is None or spec.partition not in (None, "natural") else len(np.unique(data.owners))


def usual_clients(spec: Spec, data: Data) -> int:
    known = [count for count in (natural_clients(spec, data), defaults_for(spec.dataset).clients) if count]
    return min(known, default=_CLIENTS)


def target_of(spec: Spec) -> Target | None:
    assert spec.metric is not None
    is_ours = metric_parts(spec.metric)[1] in METRICS
    if is_ours and spec.better and spec.better != (usual := "lower" if lower_is_better(spec.metric) else "higher"):
        raise SettingError(f"--better is for a metric of your own. For {spec.metric}, {usual} is better.")
    Target.best_of(spec.metric, [0], spec.better)
    defaults = defaults_for(spec.dataset)
    level = (
        {"accuracy": defaults.accuracy, "loss": defaults.loss}.get(spec.metric) if spec.target is None else spec.target
    )
    if spec.stop_at_target and spec.metric.startswith(ON_CLIENTS):
        raise SettingError(f"--stop-at-target needs a metric that the server measures, and {spec.metric} is not one.")
    if level in (None, NO_TARGET):
        if spec.stop_at_target:
            raise SettingError(f"--stop-at-target needs a --target: a level of {spec.metric}.")
        return None
    most = 1 if is_accuracy(spec.metric) or metric_parts(spec.metric)[1] in ("macro-f1", "auc") else None
    levels = [
        checks.number(f"--target, as {spec.metric},", one, above=0, at_most=most)
        for one in (*spec.other_targets, level)
    ]
    target = Target.best_of(spec.metric, levels[-1:], spec.better)
    if spec.stop_at_target and target != Target.best_of(spec.metric, levels, spec.better):
        raise SettingError("With --stop-at-target, a run ends at the last --target. Give the hardest one last.")
    return target


def can_stop_at_target(spec: Spec) -> bool:
    return target_of(spec) is not None and not str(spec.metric).startswith(ON_CLIENTS)


def _is_sequence(data: Data) -> bool:
    return data.classes != REGRESSION and torch.as_tensor(data.train[0][1]).ndim == 1
