"""What a run's result depends on, so that a study knows which runs it has done."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedext.core.draws import derive_seed
from fedext.core.errors import SettingError
from fedext.experiment.options.spec import FLEETS, Spec
from fedext.experiment.options.values import is_reference
from fedext.experiment.setup.candidates import Candidate
from fedext.fleet import Fleet
from fedext.fleet.fleet_file import FleetFile
from fedext.tasks.references import source_digest

# All other fields count. These are in the description, the candidate or the fleet, or change no result.
_LEFT_OUT = {
    *("strategies", "seeds", "tuning_seeds", "parameters", "lists", "rounds", "max_seconds"),
    *("app", "dataset", "data_dir", "code_dir", "fleet", "availability", "bandwidth"),
    *("tensorboard", "on_event", "workers", "ray_address", "resume"),
}


def devices_of(spec: Spec, clients: int) -> dict[str, Any]:
    """Return the fleet's part of a task's description."""
    traces = {name: path.name for name in ("availability", "bandwidth") if (path := getattr(spec, name))}
    return {"fleet": spec.fleet, **traces, "clients": clients}


def code_of(spec: Spec, candidate: Candidate) -> list[int]:
    """Return a checksum of each module that the user has named."""
    return [source_digest(str(name)) for name in (candidate.kind, spec.model, spec.client) if is_reference(name)]


def digest_of(spec: Spec, candidate: Candidate, seed: int, fleet: Fleet, description: Mapping[str, Any]) -> str:
    """A run's length is not part of it, since a run can be extended."""
    settled = candidate.applied_to(spec)
    fields = {name: value for name, value in vars(settled).items() if name not in _LEFT_OUT}
    defaults = {field.name: field.default for field in dataclasses.fields(Spec)}
    facts = {
        # A later release's new option then changes no digest.
        "options": {name: value for name, value in fields.items() if value != defaults[name]},
        "strategy": [candidate.kind, candidate.parameters],
        "task": {name: value for name, value in description.items() if name != "fleet"},
        "code": code_of(spec, candidate),
    }
    return f"{derive_seed(seed, json.dumps(facts, sort_keys=True, default=str), *map(repr, fleet)):016x}"


def make_fleet(spec: Spec, clients: int, seed: int) -> Fleet:
    """Make this many devices of a preset or a population. A file of one's own devices has its own number."""
    fleet = _devices(spec, clients, seed)
    if spec.bandwidth is not None:
        fleet = fleet.with_bandwidth(spec.bandwidth, seed)
    if spec.availability is not None:
        fleet = fleet.with_availability(spec.availability, seed)
    return fleet


def has_absences(fleet: Fleet) -> bool:
    return any(device.availability is not None for device in fleet)


def _devices(spec: Spec, clients: int, seed: int) -> Fleet:
    if spec.fleet == "equal":
        return Fleet.equal(clients)
    if spec.fleet in FLEETS:
        return Fleet.phones(clients, seed) if spec.fleet == "phones" else Fleet.silos(clients, seed)
    if not Path(spec.fleet).exists():
        raise SettingError(f"--fleet must be {', '.join(FLEETS)} or a CSV file, and there is no file {spec.fleet!r}.")
    if FleetFile(spec.fleet).is_population:
        return Fleet.from_csv(spec.fleet, clients, seed)
    fleet = Fleet.from_csv(spec.fleet)
    if spec.clients not in (None, len(fleet)):
        raise SettingError(f"--clients is {spec.clients}, but {spec.fleet} has {len(fleet)} devices. Leave it out.")
    return fleet
