"""The fleet behind `--fleet`, `--bandwidth` and `--availability`."""

from pathlib import Path

from fedext.core.errors import SettingError
from fedext.experiment.options.spec import FLEETS, Spec
from fedext.fleet import Fleet
from fedext.fleet.fleet_file import FleetFile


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
