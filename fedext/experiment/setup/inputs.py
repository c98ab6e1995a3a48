"""Loads an experiment's data, and fills in the settings that follow from it."""

import dataclasses
from pathlib import Path

import numpy as np
import torch

from fedext.core import checks
from fedext.core.errors import SettingError
from fedext.core.target import PERSONAL, Target, is_accuracy, lower_is_better
from fedext.experiment.options.names import DEFAULTS, METRICS, NO_TARGET, defaults_for, is_table
from fedext.experiment.options.spec import OPTIONS, Spec
from fedext.tasks import datasets
from fedext.tasks.data import REGRESSION, Data
from fedext.tasks.table import read_table_data
from fedext.wire.flower import log

_CLIENTS, _FEW_TESTS = 10, 100
COLUMNS = ("label", "client_column", "ignored_columns", "missing_values")


def load_data(spec: Spec) -> Data:
    if not is_table(spec.dataset):
        for field in (field for field in COLUMNS if getattr(spec, field)):
            raise SettingError(f"--{OPTIONS[field].flag} is for a table: add --dataset FILE.csv.")
        return datasets.load(spec.dataset, spec.data_dir)
    return read_table_data((spec.data_dir or Path()) / spec.dataset, *(getattr(spec, field) for field in COLUMNS))


def is_users_own(spec: Spec) -> bool:
    """Say whether the data may change between runs, under the same name."""
    kind = spec.dataset.partition(":")[0]
    return kind not in DEFAULTS or kind in ("text", "speech-commands", "images")


def warn_of_few_tests(spec: Spec, data: Data) -> None:
    if is_users_own(spec) and len(data.test) < _FEW_TESTS:
        log.warning("The test set has only %d examples, so its scores are rough.", len(data.test))


def completed(spec: Spec, data: Data) -> Spec:
    """Return the spec with a model, a partition and a metric."""
    by_shape = "lstm" if _is_sequence(data) else "cnn" if len(data.input_shape) == 3 else "mlp"
    partition = "natural" if data.owners is not None else "iid" if data.labels is None else "dirichlet:0.5"
    offered = [
        metric
        for metric in METRICS
        if not (data.classes == REGRESSION and is_accuracy(metric)) and (metric != "perplexity" or _is_sequence(data))
    ]
    usual = "perplexity" if _is_sequence(data) else offered[0]
    return dataclasses.replace(
        spec,
        model=spec.model or defaults_for(spec.dataset).model or by_shape,
        partition=spec.partition or partition,
        metric=checks.one_of("--metric, for this data,", spec.metric or usual, offered),
    )


def natural_clients(spec: Spec, data: Data) -> int | None:
    """Return the number of owners, if the data is to be split by them."""
    return None if data.owners is None or spec.partition not in (None, "natural") else len(np.unique(data.owners))


def usual_clients(spec: Spec, data: Data) -> int:
    known = [count for count in (natural_clients(spec, data), defaults_for(spec.dataset).clients) if count]
    return min(known, default=_CLIENTS)


def target_of(spec: Spec) -> Target | None:
    assert spec.metric is not None
    if spec.better and spec.better != (usual := "lower" if lower_is_better(spec.metric) else "higher"):
        raise SettingError(f"--better is for an app's own metric. For {spec.metric}, {usual} is better.")
    is_personal = spec.metric.startswith(PERSONAL)
    level = getattr(defaults_for(spec.dataset), spec.metric, None) if spec.target is None else spec.target
    if spec.stop_at_target and is_personal:
        raise SettingError(f"--stop-at-target needs a metric that the server measures, and {spec.metric} is not one.")
    if level in (None, NO_TARGET):
        if spec.stop_at_target:
            raise SettingError(f"--stop-at-target needs a --target: a level of {spec.metric}.")
        return None
    most = 1 if is_accuracy(spec.metric) else None
    return Target.best_of(spec.metric, [checks.number(f"--target, as {spec.metric},", level, above=0, at_most=most)])


def can_stop_at_target(spec: Spec) -> bool:
    return target_of(spec) is not None and not str(spec.metric).startswith(PERSONAL)


def _is_sequence(data: Data) -> bool:
    return data.classes != REGRESSION and torch.as_tensor(data.train[0][1]).ndim == 1
