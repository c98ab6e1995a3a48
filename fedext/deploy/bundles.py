"""A bundle is the folder that one machine needs to take part. `fedext deploy init` makes them all:

    lab/server/              server.toml, ca.crt, server.crt, server.key, fedext-server.service
    lab/server/devices/      NAME.pub, the public key of each device that may join
    lab/devices/NAME/        node.toml, ca.crt, node.key, fedext-node.service

Each bundle holds a private key, of mode 600, so move it to its machine and keep no copy. There it gains a folder
`state`, and serves one command at a time.

The server's certificate is made for the name or address in `--host`, and lasts ten years. To change the name or renew
the certificate, make new bundles. The key of the authority that signed it is not kept, so that it cannot be stolen.
"""

import ipaddress
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fedext.core import checks
from fedext.core.errors import SettingError
from fedext.core.text import decode
from fedext.deploy import credentials
from fedext.store.files import lock, read_toml, replacing

FORMAT_VERSION = 1
DEFAULT_PORT = 9092
_PROMETHEUS = "127.0.0.1:9464"
FILES = Path(__file__).parent / "files"
OWN_PARTITION = "partition"
INFO_PATH = "/fedext"  # where a server answers the check of a device
DOORBELL_PATH, DOORBELL_SECONDS = "/fedext/doorbell", 20.0  # where a warm node waits for work, and for how long
_UNSAID = {"prometheus": _PROMETHEUS, "warm": True, "max-memory": 0}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

_SERVER_FILE = """\
format = {format}
host = "{host}"  # the name by which devices reach the server, which its certificate is made for
listen = "{listen}"
port = {port}
partitions = {partitions}  # how many have been handed out
# prometheus = "127.0.0.1:9464"  # where metrics are served, without TLS or a password; or "off"
"""
_DEVICE_FILE = """\
format = {format}
host = "{host}"
port = {port}
# warm = false  # Flower's own node, which starts a process for each task
# max-memory = 3000  # in MiB. A task that takes more fails

[node-config]
partition-id = {partition}
num-partitions = {partitions}
device = "auto"  # CUDA if there is one; or cpu, cuda, cuda:N
# This device's own data: a .csv or .npz file, a folder like the server's --data-dir, or "module:function".
# "partition" is for rehearsals: the device takes its share of the experiment's data set, as in the simulation.
data = "partition"
"""


@dataclass(frozen=True)
class _Bundle:
    folder: Path
    host: str
    port: int

    @property
    def authority(self) -> Path:
        return self.folder / "ca.crt"

    @property
    def state(self) -> Path:
        return self.folder / "state"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.state.mkdir(mode=0o700, exist_ok=True)
        with (self.state / "lock").open("a") as file:
            if not lock(file):
                raise SettingError(f"{self.folder} is in use by another fedext. Stop that one first.")
            yield


@dataclass(frozen=True)
class ServerBundle(_Bundle):
    """`fedext deploy init` fills this file in, and you will seldom need to edit it. Any other key is refused.

    | Key | Meaning |
    |---|---|
    | `format` | The version of the file's format, which is 1 |
    | `host` | The name that the certificate was made for. New devices get it in their `node.toml` |
    | `port` | The port for devices, 9092 unless `init` was given `--port` |
    | `listen` | The address to listen on. It starts as all interfaces, or as loopback if `host` is a loopback one |
    | `partitions` | How many devices have had a bundle. It is the next `partition-id`, and the default of `--clients` |
    | `prometheus` | Where [the metrics](docs/reference/monitoring.md#prometheus-metrics) are served, or `"off"` |
    """

    listen: str
    partitions: int
    prometheus: str = _PROMETHEUS

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / "server.toml").exists() and (folder / "server").is_dir():
            folder /= "server"
        own = {"listen": str, "partitions": int, "prometheus": str}
        bundle = cls(folder.resolve(), *_read(folder, "server.toml", own, "ca.crt", "server.crt", "server.key"))
        prometheus_address(bundle.prometheus, f"{folder / 'server.toml'}: prometheus")
        return bundle

    def exporting_to(self, prometheus: str | None) -> Self:
        """Put the command line's option, if it was given, over the file's."""
        if prometheus is None:
            return self
        prometheus_address(prometheus)
        return replace(self, prometheus=prometheus)

    @property
    def certificate(self) -> Path:
        return self.folder / "server.crt"

    @property
    def key(self) -> Path:
        return self.folder / "server.key"

    @property
    def database(self) -> Path:
        return self.state / "superlink.db"

    def key_files(self) -> dict[str, Path]:
        """Return the devices that may join, by name."""
        return {path.stem: path for path in sorted(self.folder.glob("devices/*.pub"))}

    def device_keys(self) -> dict[str, bytes]:
        return {name: credentials.public_key_in(path) for name, path in self.key_files().items()}


@dataclass(frozen=True)
class DeviceBundle(_Bundle):
    """The keys at the top of the file say how the device joins. Any other key there is refused.

    | Key | Meaning |
    |---|---|
    | `format` | The version of the file's format, which is 1 |
    | `host`, `port` | Where the server is. `host` must be the name that its certificate was made for |
    | `warm` | `false` runs Flower's own node in place of [the warm one](docs/reference/warm-node.md) |
    | `max-memory` | A task whose process takes more MiB fails. The default, 0, is no limit. It needs a warm node |

    The table `[node-config]` says how it trains. An app of your own gets it as `context.node_config`, and may add keys.
    Relative paths start from the bundle.

    | Key | Meaning |
    |---|---|
    | `data` | [What it trains on](docs/reference/deployment.md#a-devices-data). A new bundle has `"partition"` |
    | `device` | [Where it trains](docs/reference/deployment.md#cpu-or-gpu): `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"` |
    | `partition-id` | Its number, from 0, which picks its share under `data = "partition"` |
    | `num-partitions` | How many devices there were when the bundle was made. It is for apps of your own |
    | `data-dir` | Its copy of the experiment's data set, under `data = "partition"` |
    | `code-dir` | A further folder in which to look for your modules, such as that of a `--model` |
    | `model-dir` | Its copy of the experiment's pretrained model, which is otherwise downloaded |
    | `state-dir` | Where it keeps what must outlast a reboot, such as a personal model. The default is `state` |
    """

    node_config: Mapping[str, Any]
    is_warm: bool = True
    max_memory: int = 0  # in MiB, where 0 is no limit

    @classmethod
    def read(cls, folder: Path) -> Self:
        own = {"node-config": dict, "warm": bool, "max-memory": int}
        bundle = cls(folder.resolve(), *_read(folder, "node.toml", own, "ca.crt", "node.key"))
        checks.number(f"{folder / 'node.toml'}: max-memory", bundle.max_memory, at_least=0)
        if bundle.max_memory and not bundle.is_warm:
            raise SettingError(f"{folder / 'node.toml'}: only a warm node follows max-memory. Remove one of the two.")
        return bundle

    @property
    def key(self) -> Path:
        return self.folder / "node.key"


def create(folder: Path, host: str | None, port: int | None, names: Sequence[str]) -> list[Path]:
    """Make the server's bundle unless it exists, and add one for each device. Return the new ones."""
    is_bundle = (folder / "server.toml").exists()  # as it is once it has moved to the server
    server, devices = (folder, folder / "new-devices") if is_bundle else (folder / "server", folder / "devices")
    made = []
    _refuse_names(
        names, taken=[*(path.name for path in devices.glob("*")), *(p.stem for p in server.glob("devices/*"))]
    )
    if not server.exists():
        _create_server(server, host, port or DEFAULT_PORT)
        made.append(server)
    bundle = ServerBundle.read(server)
    if host not in (None, bundle.host) or port not in (None, bundle.port):
        raise SettingError(f"{server} was made for {bundle.host}, port {bundle.port}. Leave out --host and --port.")
    total = bundle.partitions + len(names)
    with replacing(path := server / "server.toml") as scratch:
        settings = re.sub(r"(?m)^(\s*partitions\s*=\s*)\d+", rf"\g<1>{total}", decode(path.read_bytes(), path))
        scratch.write_bytes(settings.encode())
    for partition, name in enumerate(names, start=bundle.partitions):
        made.append(device := devices / name)
        device.mkdir(mode=0o700, parents=True)
        fields = {"host": bundle.host, "port": bundle.port, "partition": partition, "partitions": total}
        (device / "node.toml").write_text(_DEVICE_FILE.format(format=FORMAT_VERSION, **fields))
        shutil.copy(bundle.authority, device)
        _add_unit("node", device)
        credentials.write_node_key(device / "node.key", server / "devices" / f"{name}.pub")
    return made


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def prometheus_address(setting: str, source: str = "--prometheus") -> tuple[str, int] | None:
    """Only a host that is named opens the metrics to other machines."""
    if setting == "off":
        return None
    found = re.fullmatch(r"(?:(?:\[([0-9A-Fa-f:]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*)):)?(\d{1,5})", setting, re.ASCII)
    if not found or int(found[3]) > 65535:
        raise SettingError(f"{source} must be a port, HOST:PORT or off, not {setting!r}.")
    return found[1] or found[2] or credentials.LOOPBACK, int(found[3])


def _refuse_names(names: Sequence[str], taken: Sequence[str]) -> None:
    seen = {name.lower() for name in taken}
    for name in names:
        if not _NAME.fullmatch(name):
            raise SettingError(f"{name!r} cannot name a device. Use letters, digits, dots and hyphens.")
        if name.lower() in seen:
            raise SettingError(f"There is a device named {name} already. Choose another name.")
        seen.add(name.lower())


def _create_server(folder: Path, host: str | None, port: int) -> None:
    if host is None:
        raise SettingError("Give --host: the name or address by which the devices will reach the server.")
    try:
        given = ipaddress.ip_address(host)
        listen = host if given.is_loopback else "::" if given.version == 6 else "0.0.0.0"
        is_usable = not given.is_unspecified
    except ValueError:
        listen = credentials.LOOPBACK if host == "localhost" else "0.0.0.0"
        is_usable = all(re.fullmatch(r"[A-Za-z0-9_-]{1,63}", part) for part in host.split("."))
    if not is_usable:
        raise SettingError(f"--host must be a name or address that devices can reach, without a port, not {host!r}.")
    folder.mkdir(mode=0o700, parents=True)
    (folder / "devices").mkdir()
    credentials.write_certificates([host], folder / "ca.crt", folder / "server.crt", folder / "server.key")
    _add_unit("server", folder)
    fields = {"host": host, "listen": listen, "port": port, "partitions": 0}
    (folder / "server.toml").write_text(_SERVER_FILE.format(format=FORMAT_VERSION, **fields))


def _add_unit(role: str, folder: Path) -> None:
    """Each bundle has a systemd unit, which runs as the user `fedext` and expects fedext in `/opt/fedext`.

    - `fedext-server.service` expects the bundle as `/var/lib/fedext/server`, with an `experiment.toml` in it. It starts
      again 30 s after a failure, unless that was a mistake in the settings.
    - `fedext-node.service` expects the bundle as `/var/lib/fedext/node`, and starts again 30 s after any end. So a
      board that boots with the wrong time, or before its GPU is ready, joins once that has passed.

    A Jetson opens its GPU only to the groups `video` and `render`, so put the user into both. On a PC, NVIDIA's driver
    makes its files in `/dev` with a setuid program, which the unit's `NoNewPrivileges` forbids. The unit therefore runs
    `nvidia-modprobe` as root before it starts the node.

    For Docker, `deploy/compose.yaml` has the services `server`, `node` and `cuda-node`. The last adds the group
    `video`, and takes the host's number for `render` from the variable `RENDER_GROUP`.
    """
    shutil.copy(FILES / "systemd" / f"fedext-{role}.service", folder)


def _read(folder: Path, name: str, own_keys: Mapping[str, type], *other_files: str) -> list[Any]:
    for file in (name, *other_files):
        if not (folder / file).exists():
            whose = "the server's" if name == "server.toml" else "a device's"
            raise SettingError(f"{folder} lacks {file}. Give {whose} folder from 'fedext deploy init', whole.")
    path, kinds = folder / name, {"host": str, "port": int, **own_keys}
    settings = {key: _UNSAID[key] for key in kinds if key in _UNSAID} | read_toml(path, FORMAT_VERSION)
    if type(settings.get("prometheus")) is int:  # a port alone
        settings["prometheus"] = str(settings["prometheus"])
    for key in settings.keys() - kinds.keys():
        raise SettingError(f"{path}: {key} is no setting here.{checks.suggestion(key, kinds)}")
    for key, kind in kinds.items():
        if type(settings.get(key)) is not kind:
            wanted = {str: "text in quotes", int: "a whole number", bool: "true or false", dict: "a table"}[kind]
            raise SettingError(f"{path}: {key} must be {wanted}, not {settings.get(key, 'left out')}.")
    checks.number(f"{path}: port", settings["port"], at_least=1, at_most=65534)
    return [settings[key] for key in kinds]
