"""The settings of one run, and those that every strategy shares with Flower's FedAvg."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from itertools import takewhile
from os import PathLike
from typing import Any, ClassVar, Self, TypeAlias

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy

from fedext.core import checks, keys
from fedext.core.buffer import Aggregator, Buffer
from fedext.core.errors import SettingError
from fedext.core.machine import Machine, Run, State
from fedext.core.privacy import Privacy
from fedext.core.selection import ByFunction, Selector
from fedext.core.target import Target
from fedext.wire.compression import parse as parse_compression
from fedext.wire.packing import FirstArrays

EvaluateFn: TypeAlias = Callable[[int, ArrayRecord], MetricRecord | None]
MetricsAggregator: TypeAlias = Callable[[list[RecordDict], str], MetricRecord]
EventCallback: TypeAlias = Callable[[Mapping[str, Any]], None]


# A run folder records the settings that are marked so. A resume may change those that are free.
_FIXED, _FREE = {"recorded": True}, {"recorded": True, "free": True}


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The arguments of `start`, which documents them."""

    initial_arrays: ArrayRecord
    num_rounds: int | None = field(metadata=_FREE)
    max_seconds: float | None = field(default=None, metadata=_FREE)
    timeout: float | None = field(metadata=_FIXED)
    target: Target | None = field(default=None, metadata=_FREE)
    train_config: ConfigRecord | None = field(default=None, metadata=_FIXED)
    evaluate_config: ConfigRecord | None = field(default=None, metadata=_FIXED)
    evaluate_fn: EvaluateFn | None = None
    evaluate_every: int = field(default=1, metadata=_FREE)
    evaluate_gap: float = field(default=0.0, metadata=_FREE)
    evaluate_last: bool = field(default=False, metadata=_FREE)
    max_federated_evaluations: int | None = None
    out: str | PathLike[str] | None = None
    resume: bool = False
    checkpoint_seconds: float | None = None
    on_event: EventCallback | None = None
    compression: str | None = field(default=None, metadata=_FIXED)
    log_train_metrics: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Take the settings from the `locals()` of a function that has them all as arguments."""
        return cls(**{one.name: arguments[one.name] for one in fields(cls)})

    def keywords_for(self, start: Callable[..., Any]) -> dict[str, Any]:
        """Leave out a setting that is at its default if `start` lacks it, as an override that is older than it does."""
        known = inspect.signature(start).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
        given = {one: getattr(self, one.name) for one in fields(self)}
        taken = {one.name: value for one, value in given.items() if takes_any or one.name in known}
        if lacking := [one.name for one, value in given.items() if one.name not in taken and value != one.default]:
            raise SettingError(
                f"{start.__qualname__} does not take {', '.join(lacking)}. Give it **keywords, and have it pass them "
                "to super().start(), which must do the training."
            )
        return taken

    def share_done(self, version: int, seconds: float) -> float:
        return max(version / (self.num_rounds or math.inf), seconds / (self.max_seconds or math.inf))

    def marked(self, mark: str) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self) if mark in one.metadata}

    def __post_init__(self) -> None:
        if not isinstance(self.initial_arrays, ArrayRecord) or not self.initial_arrays:
            raise SettingError(
                "initial_arrays must be an ArrayRecord that holds the model, such as ArrayRecord(model.state_dict())."
            )
        for name, config in (("train_config", self.train_config), ("evaluate_config", self.evaluate_config)):
            if config is not None and not isinstance(config, ConfigRecord):
                raise SettingError(f"{name} must be a ConfigRecord: write ConfigRecord({{...}}).")
        checks.optional_whole("num_rounds", self.num_rounds, at_least=0)
        checks.optional_positive("max_seconds", self.max_seconds)
        if self.timeout is not None:
            checks.number("timeout", self.timeout, above=0, finite=False)
        checks.whole("evaluate_every", self.evaluate_every, at_least=0)
        checks.number("evaluate_gap", self.evaluate_gap, at_least=0)
        checks.optional_whole("max_federated_evaluations", self.max_federated_evaluations)
        if self.num_rounds is None and self.max_seconds is None:
            raise SettingError("The run has no end: give num_rounds, max_seconds or both.")
        if self.target is not None and not isinstance(self.target, Target):
            raise SettingError("target must be a Target, such as Target('accuracy', at_least=0.9).")
        if self.target is not None and self.evaluate_fn is None:
            raise SettingError("A target is checked against the metrics of evaluate_fn: give one.")
        if self.resume and self.out is None:
            raise SettingError("resume continues the run in a folder: give that as out.")
        if self.checkpoint_seconds is not None:
            checks.number("checkpoint_seconds", self.checkpoint_seconds, at_least=0, finite=False)
        if self.compression is not None:
            parse_compression(self.compression)
        if isinstance(first := self.initial_arrays, FirstArrays):
            needed = dict(vars(first).get("config", {}))  # a copy may have lost it
            vars(self)["initial_arrays"] = ArrayRecord(dict(first))
            for name in ("train_config", "evaluate_config"):
                vars(self)[name] = ConfigRecord({**(getattr(self, name) or {}), **needed})


class Unsaid(float):
    """A default, told apart from the same number where a user has written it."""


@dataclass(eq=False, kw_only=True)
class SharedSettings:
    """The arguments that every strategy takes. `EventStrategy` documents them."""

    fraction_train: float = 1.0
    fraction_evaluate: float = Unsaid(0.0)
    min_train_nodes: int = 1
    min_evaluate_nodes: int = 1
    min_available_nodes: int = 1
    weighted_by_key: str = keys.NUM_EXAMPLES
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    train_metrics_aggr_fn: MetricsAggregator | None = None
    evaluate_metrics_aggr_fn: MetricsAggregator | None = None
    federated_evaluate_every: int | None = None
    statistics: Collection[str | int] = ()
    max_update_norm: float | None = None
    selector: Selector | Callable[[list[int], int, Run], Iterable[int]] | None = None
    aggregator: Aggregator | None = None
    privacy: Privacy | None = None

    takes_aggregator: ClassVar[bool] = False
    takes_privacy: ClassVar[bool] = False
    _selector, _aggregator = Selector(), Aggregator()

    def __post_init__(self) -> None:
        checks.number("fraction_train", self.fraction_train, above=0, at_most=1)
        checks.number("fraction_evaluate", self.fraction_evaluate, at_least=0, at_most=1)
        for name in ("min_train_nodes", "min_evaluate_nodes", "min_available_nodes"):
            checks.whole(name, getattr(self, name), at_least=0)
        checks.optional_whole("federated_evaluate_every", self.federated_evaluate_every)
        checks.optional_positive("max_update_norm", self.max_update_norm)
        if isinstance(self.statistics, str):
            raise SettingError(f"statistics must be a list of names: write [{self.statistics!r}].")
        # A strategy that is older than these three arguments may have fields of its own under their names.
        subclasses = takewhile(lambda kind: kind is not SharedSettings, type(self).__mro__)
        own = {name for kind in subclasses for name in (*vars(kind), *inspect.get_annotations(kind))}
        if isinstance(self.selector, Selector):
            self._selector = self.selector
        elif self.selector is not None and "selector" not in own:
            self._selector = ByFunction(self.selector)
        if isinstance(self.aggregator, Aggregator):
            self._aggregator = self.aggregator
            if not self.takes_aggregator:
                raise SettingError(
                    f"{type(self).__name__} weighs each update by a rule of its own, so it takes no aggregator. "
                    "FedBuff, FADAS, FedOpt, AdaptiveFedProx and TimelyFL do."
                )
        elif self.aggregator is not None and "aggregator" not in own:
            raise SettingError(f"aggregator must be an Aggregator, not {self.aggregator!r}.")
        if self.promised_privacy:
            self._refuse_what_voids_privacy()
            self.fraction_evaluate = 0.0  # said, so that `flwr run` does not switch it on
        elif self.privacy is not None and "privacy" not in own:
            raise SettingError(f"privacy must be a Privacy, not {self.privacy!r}.")

    def _refuse_what_voids_privacy(self) -> None:
        if not self.takes_privacy:
            raise SettingError(
                f"{type(self).__name__} uses more of an update than its share of a noisy sum, which would void "
                "privacy. FedBuff, FADAS and FedOpt take it."
            )
        reasons = {
            "selector": "who trains must not depend on what the nodes report",
            "aggregator": "its noise is made for a sum",
            "fraction_evaluate": "the nodes' scores get no noise",
            "train_metrics_aggr_fn": "the nodes' metrics get no noise, so they are withheld",
        }
        for name in (name for name in reasons if getattr(self, name)):
            raise SettingError(f"Privacy takes no {name}, since {reasons[name]}. Leave one of them out.")

    @property
    def promised_privacy(self) -> Privacy | None:
        return self.privacy if isinstance(self.privacy, Privacy) else None

    def new_selector(self) -> Selector:
        return self._selector

    def new_buffer(self) -> Buffer:
        return (self.promised_privacy or self._aggregator).new_buffer()

    @property
    def nodes_needed(self) -> int:
        return max(1, self.min_available_nodes, self.min_train_nodes, self._aggregator.nodes_needed)


class Steered(SharedSettings, Machine[State], Strategy):
    """A strategy as the loop knows it: its settings, its state machine, and Flower's hooks."""

    def concurrency_for(self, online: int) -> int:
        """Return how many nodes train at once when this many are online."""
        return self.concurrency or max(1, int(online * self.fraction_train), self.min_train_nodes)

    def _size(self, run: Run) -> int:
        """Return how many updates make a version: a `buffer_size` if the strategy has one, or else a round."""
        return getattr(self, "buffer_size", None) or max(1, min(run.seen, run.concurrency))
