"""One seed of an experiment, and the one way in which its runs are launched."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedext.core import keys
from fedext.core.draws import derive_seed
from fedext.core.errors import Diverged, SettingError, cause_in
from fedext.core.machine import Machine
from fedext.core.target import Target
from fedext.experiment.options.names import FLEETS, NO_TARGET, YARDSTICKS, metric_name, metric_parts
from fedext.experiment.options.spec import Spec
from fedext.experiment.options.values import is_given, is_reference, privacy_of
from fedext.experiment.setup.candidates import Candidate, candidates
from fedext.experiment.setup.catalog import Setting, make_strategy
from fedext.experiment.setup.space import Axis, Space, final_round
from fedext.fleet import Fleet
from fedext.fleet.fleet_file import FleetFile
from fedext.runs import label
from fedext.runtime.result import TimedResult
from fedext.runtime.settings import EventCallback, RunSettings
from fedext.simulation import simulate
from fedext.store.folder import CHECKPOINT_FILE
from fedext.tasks.references import load, source_digest
from fedext.wire.flower import log

_FIRST_TUNING_SEED = 1000


@dataclass(frozen=True)
class Launch:
    """A run that lacks only its Grid."""

    strategy: Any
    settings: RunSettings
    client: ClientApp
    run_config: Mapping[str, Any]

    def start(self, grid: Grid) -> None:
        """Run on real nodes, which make the same client from their brief."""
        self.strategy.start(grid, **self.settings.keywords_for(self.strategy.start))


class Trial(ABC):
    """Every strategy gets the same data, first model, devices and time. A subclass says where those come from.

    `description` is what runs must share for their times to be compared, and `sites` names the nodes.
    """

    fleet: Fleet
    setting: Setting
    description: Mapping[str, Any]
    usual_evaluations: int

    def __init__(self, spec: Spec, seed: int) -> None:
        self.spec, self.seed, self.rounds, self.max_seconds = spec, seed, spec.rounds, spec.max_seconds
        if spec.other_targets and NO_TARGET in (spec.target, *spec.other_targets):
            self.spec = spec = dataclasses.replace(spec, other_targets=())  # the last one stands, as for any option
        self.candidates = {name: candidates(spec, name) for name in spec.strategies}
        self.compression = None if spec.compression == "none" else spec.compression
        self.target: Target | None = None
        self.encoding: Mapping[str, Any] = {}
        self.own_seconds: float | None = None  # where no length is given, the time that suits this seed's devices
        self.sites: Sequence[str] = ()
        self.with_former_defaults: Collection[str] = ()  # names of strategies

    @abstractmethod
    def ingredients(self, candidate: Candidate) -> tuple[ClientApp, Mapping[str, Any], dict[str, Any]]:
        """Return the client, its run config, and the settings that hold the model, the configs and the evaluation."""

    def run(
        self, candidate: Candidate, rounds: int | None, seconds: float | None, out: Path, on_event: EventCallback
    ) -> float:
        """Simulate, and return the run's seconds."""
        resume = self.spec.resume and (out / CHECKPOINT_FILE).exists()
        launch = self.launch(candidate, rounds, seconds, out, resume, on_event)
        try:
            seconds = self.simulate(launch, candidate).seconds
        except Diverged as error:
            if seconds is None or not self.may_diverge(rounds):
                raise
            log.warning("The run has diverged, and counts as a loss. %s", cause_in(error))
        self.conclude(candidate, out)
        return seconds

    def may_diverge(self, rounds: int | None = None) -> bool:
        """That one method diverges is an outcome of a comparison, unless its rounds set the time for the others."""
        return len(self.spec.strategies) > 1 and not rounds

    def simulate(self, launch: Launch, candidate: Candidate) -> TimedResult:
        faulty = set() if candidate.kind in YARDSTICKS else self._faulty_nodes()
        return simulate(
            launch.strategy,
            launch.client,
            fleet=self.fleet_for(candidate),
            seed=self.seed,
            workers=self.spec.workers,
            run_config=launch.run_config,
            node_config=lambda node: {keys.FAULT: self.spec.fault} if node in faulty else {},
            **vars(launch.settings),
        )

    def fleet_for(self, candidate: Candidate) -> Fleet:
        return self.fleet

    def setting_for(self, candidate: Candidate) -> Setting:
        return dataclasses.replace(
            self.setting, lr_schedule=candidate.training.get("lr_schedule"), privacy=self.spec.privacy
        )

    def space(self, name: str) -> Space:
        return Space.of(self.spec, name, self.setting.concurrency or self.setting.clients, self.client_axes(name))

    @abstractmethod
    def client_axes(self, name: str) -> Sequence[Axis]:
        """Return the settings of the clients that `--tune` searches for a strategy."""

    def host_seconds(self, done: Collection[str]) -> float | None:
        """Estimate how long the runs of all strategies but these will take, if that can be known."""
        return None

    def conclude(self, candidate: Candidate, out: Path) -> None:
        """Bring the label of a finished run up to date, whether it was made just now or is kept."""
        label.write(out, self.label(candidate))

    def hand_over(self, candidate: Candidate, out: Path) -> None:  # noqa: B027
        """Write a finished run's model for other programs. Unlike `conclude`, this is never done on a worker."""

    def launch(
        self,
        candidate: Candidate,
        rounds: int | None,
        seconds: float | None,
        out: Path | None,
        resume: bool,
        on_event: EventCallback,
    ) -> Launch:
        client, run_config, own = self.ingredients(candidate)
        settings = RunSettings(
            **{"timeout": self.spec.timeout, **self._cadence(rounds, seconds), "compression": self.compression, **own},
            num_rounds=rounds,
            max_seconds=seconds,
            out=out,
            resume=resume,
            on_event=label.writing(out, self.label(candidate), on_event) if out else on_event,
        )
        return Launch(self.strategy(candidate, seconds), settings, client, run_config)

    def strategy(self, candidate: Candidate, seconds: float | None) -> Any:
        setting = dataclasses.replace(self.setting_for(candidate), max_seconds=seconds)
        strategy = make_strategy(candidate.kind, setting, candidate.parameters)
        if candidate.name in self.with_former_defaults and isinstance(strategy, Machine):
            strategy.keep_former_defaults()
        return strategy

    def label(self, candidate: Candidate, **task: Any) -> label.Label:
        """The digest covers `task` too. A run's length is not part of it, since a run can be extended."""
        spec = candidate.applied_to(self.spec)
        metrics = (one.removeprefix(metric_parts(one)[0]) for one in spec.also_metrics)
        own = (candidate.kind, spec.model, spec.client, *metrics)
        code = [source_digest(str(name)) for name in own if is_reference(name)]
        facts = {
            "options": {option.name: value for option, value in spec.given().items() if option.in_digest},
            "strategy": [candidate.kind, candidate.parameters],
            "task": {name: value for name, value in {**self.description, **task}.items() if name != "fleet"},
            "code": code,
        }
        digest = derive_seed(self.seed, json.dumps(facts, sort_keys=True, default=str), *map(repr, self.fleet))
        return label.Label(
            strategy=candidate.name,
            target=self.target,
            task=self.description,
            metric=spec.metric,
            chosen=candidate.chosen,
            tried=candidate.tried,
            digest=f"{digest:016x}",
            code=[*task.get("code", ()), *code],
            sites=self.sites,
            better=spec.better,
            also=[name for name in map(metric_name, spec.also_metrics) if name != spec.metric],
            other_levels=spec.other_targets,
            condition=spec.condition,
            place=spec.place,
            is_reference=candidate.kind in YARDSTICKS,
        )

    def describe_devices(self) -> dict[str, Any]:
        traces = {name: path.name for name in ("availability", "bandwidth") if (path := getattr(self.spec, name))}
        compression = {"compression": self.compression} if self.compression else {}
        counted = {"step-time": "counted"} if self.spec.step_time == "counted" else {}
        faulty = {"faulty": f"{many}, by {self.spec.fault}"} if (many := len(self._faulty_nodes())) else {}
        privacy = {"privacy": self.spec.privacy} if privacy_of(self.spec.privacy) else {}
        devices = {"fleet": self.spec.fleet, **traces, **counted, "clients": len(self.fleet)}
        return devices | faulty | compression | privacy

    def _faulty_nodes(self) -> set[int]:
        """A larger share holds the nodes of a smaller one."""
        if not (share := self.spec.faulty):
            return set()
        if not (many := round(share * len(self.fleet))):
            raise SettingError(f"--faulty {share:g} of {len(self.fleet)} clients is none. Raise it, or --clients.")
        return set(sorted(range(len(self.fleet)), key=lambda node: derive_seed(self.seed, node, "faulty"))[:many])

    def _cadence(self, rounds: int | None, seconds: float | None) -> dict[str, Any]:
        every, gap, most = self.spec.evaluate_every, 0.0, self.spec.evaluations or self.usual_evaluations
        on_nodes = most if every is None else self.spec.evaluations
        # By time where possible: a strategy with many small versions then gets no more chances to pass the target.
        if every is None and seconds is not None and rounds is None:
            every, gap = 1, seconds / most
        elif every is None:  # an app's first run sets the target, so all of it is scored unless the user says otherwise
            every = max(1, (rounds or 0) // most) if self.spec.evaluations or not self.spec.app else 1
        cadence = {"evaluate_every": every, "evaluate_gap": gap, "max_federated_evaluations": on_nodes}
        return cadence | {"evaluate_last": True}


def tuning_seeds(spec: Spec) -> list[int]:
    """A search takes one seed, and further ones for its leaders. By default, none is a seed that is reported."""
    if not spec.tune:
        return list(spec.tuning_seeds or spec.seeds)
    fresh = (seed for seed in count(_FIRST_TUNING_SEED) if seed not in (*spec.seeds, *spec.tuning_seeds))
    return list(islice(chain(spec.tuning_seeds, fresh), 1 + final_round(spec.tune)[1]))


def is_tuned(trial: Trial) -> bool:
    spec = trial.spec
    if spec.tuning_keys and not (spec.tune and spec.app):
        raise SettingError("--tune-key names a setting of an app to search. Give --app and --tune too.")
    if spec.tune or any(len(own) > 1 for own in trial.candidates.values()):
        return True
    if spec.tuning_seeds:
        log.warning("No setting has a list of values, so nothing is tuned, and --tuning-seed has no effect.")
    return False


def make_fleet(spec: Spec, clients: int, seed: int) -> Fleet:
    """Make this many devices of a preset or a population. A file of one's own devices has its own number."""
    if spec.fleet in FLEETS:
        fleet: Fleet = Fleet.equal(clients) if spec.fleet == "equal" else getattr(Fleet, spec.fleet)(clients, seed)
    elif is_given(spec.fleet):
        fleet = load("--fleet", spec.fleet)
        if spec.clients not in (None, len(fleet)):
            raise SettingError(f"clients is {spec.clients}, but the fleet has {len(fleet)} devices. Leave it out.")
    elif not Path(spec.fleet).exists():
        raise SettingError(f"--fleet must be {', '.join(FLEETS)} or a CSV file, and there is no file {spec.fleet!r}.")
    elif FleetFile(spec.fleet).is_population:
        fleet = Fleet.from_csv(spec.fleet, clients, seed)
    else:
        fleet = Fleet.from_csv(spec.fleet, seed=seed)
        if spec.clients not in (None, len(fleet)):
            raise SettingError(f"--clients is {spec.clients}, but {spec.fleet} has {len(fleet)} devices. Leave it out.")
    if spec.bandwidth is not None:
        fleet = fleet.with_bandwidth(spec.bandwidth, seed)
    return fleet if spec.availability is None else fleet.with_availability(spec.availability, seed)


def has_absences(fleet: Fleet) -> bool:
    return any(device.availability is not None for device in fleet)
