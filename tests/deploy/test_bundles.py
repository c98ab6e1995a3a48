import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from fedext.cli import main
from fedext.core.errors import SettingError
from fedext.deploy import credentials
from fedext.deploy.bundles import FILES, DeviceBundle, ServerBundle, create


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_private_key_is_in_one_bundle_and_its_owners_alone(tmp_path):
    create(tmp_path, "lab.example.org", None, ["jetson-1", "pi"])
    private = [path for path, data in contents(tmp_path).items() if b"PRIVATE KEY" in data]
    names = ["devices/jetson-1/node.key", "devices/pi/node.key", "server/server.key"]
    assert sorted(private) == [tmp_path / name for name in names]
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    keys = ServerBundle.read(tmp_path).device_keys()
    assert keys["pi"] == credentials.public_key_in(tmp_path / "devices/pi/node.key") != keys["jetson-1"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize(
    ("host", "flag"), [("lab.example.org", "hostname"), ("192.0.2.7", "ip"), ("2001:db8::7", "ip")]
)
def test_openssl_accepts_the_certificate_for_its_host(tmp_path, host, flag):
    server, device = create(tmp_path, host, None, ["pi"])
    command = ["openssl", "verify", "-x509_strict", "-purpose", "sslserver", f"-verify_{flag}", host]
    assert subprocess.run([*command, "-CAfile", device / "ca.crt", server / "server.crt"]).returncode == 0


def test_a_device_added_later_gets_the_next_partition_and_changes_no_key(tmp_path):
    create(tmp_path, "lab.example.org", 4000, ["a", "b"])
    shutil.rmtree(tmp_path / "devices")  # they have gone to their devices
    before = contents(tmp_path)
    (added,) = create(tmp_path, None, None, ["c"])
    bundle = DeviceBundle.read(added)
    assert (bundle.host, bundle.port, bundle.node_config["partition-id"]) == ("lab.example.org", 4000, 2)
    assert [path.name for path, data in before.items() if path.read_bytes() != data] == ["server.toml"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("pi", "Give --host"),
        ("pi --host lab:9092", "without a port"),
        ("pi --host 0.0.0.0", "that devices can reach"),
        ("../pi --host lab", "cannot name a device"),
        ("pi PI --host lab", "named PI already"),
        ("pi --host lab --port 99999", "at most 65534"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(tmp_path, capsys, arguments, words):
    assert main(["deploy", "init", str(tmp_path), *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("port = 9092", 'port = "9092"', "port must be a whole number"),
        ("host =", "hots =", "Did you mean host"),
        ("# warm = false", 'warm = "no"', "warm must be true or false"),
        ("# max-memory = 3000", "max-memory = -1", "max-memory"),
        ("# max-memory", "warm = false\nmax-memory", "only a warm node"),
        ("format = 1", "format = 2", "newer fedext"),
        ("[node-config]", "[node-config", "not valid TOML"),
    ],
)
def test_a_wrong_edit_is_named(tmp_path, old, new, words):
    _, device = create(tmp_path, "lab", None, ["pi"])
    (device / "node.toml").write_text((device / "node.toml").read_text().replace(old, new))
    with pytest.raises(SettingError, match=words):
        DeviceBundle.read(device)


def test_one_bundle_serves_one_process(tmp_path):
    bundle = DeviceBundle.read(create(tmp_path, "lab", None, ["pi"])[1])
    with bundle.claimed(), pytest.raises(SettingError, match="in use"), bundle.claimed():
        pass


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("unit", sorted((FILES / "systemd").iterdir()), ids=lambda path: path.name)
def test_systemd_accepts_the_units(tmp_path, unit):
    (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/fedext/bin/fedext", shutil.which("true")))
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / unit.name], capture_output=True, text=True)
    assert done.returncode == 0
    assert unit.name not in done.stderr


def test_the_bundle_files_of_format_1_are_read(tmp_path):
    server, device = create(tmp_path, "other", None, ["pi"])
    for folder, name in ((server, "server.toml"), (device, "node.toml")):
        shutil.copy(Path(__file__).parents[1] / "data" / "format-1" / name, folder)
    assert (ServerBundle.read(server).host, ServerBundle.read(server).partitions) == ("lab.example.org", 2)
    assert DeviceBundle.read(device).node_config.items() >= {"partition-id": 1, "data": "partition"}.items()


def test_a_device_can_be_added_to_a_server_bundle_that_has_moved(tmp_path):
    moved = create(tmp_path / "lab", "lab.example.org", None, ["a"])[0].rename(tmp_path / "on-the-server")
    (added,) = create(moved, "lab.example.org", None, ["b"])
    assert list(ServerBundle.read(moved).device_keys()) == ["a", "b"]
    assert (added / "ca.crt").read_bytes() == (moved / "ca.crt").read_bytes()
