"""`fedext deploy check` tells whether a device is ready to join. Run it there while the server is up.

It prints a line for each topic, graded `ok`, `warning` or `FAULT`, and exits with status 1 if there is a fault.

| Topic | What is checked |
|---|---|
| `server`, `certificate` | The server answers, and is the one that this bundle was made for |
| `key` | The server knows the device's key, and no other user can read it |
| `clock` | The clock is near the server's. Flower refuses one that is 5 s fast or 305 s slow |
| `versions` | Both sides have the same Flower and fedext. Flower 1.39 cannot talk to a later one |
| `settings` | fedext reads every key of `[node-config]`. One that looks mistyped is a fault |
| `CUDA` | A convolution runs on the GPU, if one is to be used |
| `data` | The data and the model load, and fit the server's experiment. A doubt, as of a column's unit, is a warning |

If the server runs an app of its own, the data is not checked, and a mistyped key is only a warning.
"""

import platform
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import chdir
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import httpx

from fedext.core.checks import suggestion
from fedext.core.errors import SettingError
from fedext.deploy import credentials
from fedext.deploy.bundles import INFO_PATH, OWN_PARTITION, DeviceBundle, address
from fedext.deploy.control import flower_version, uses_grpc
from fedext.deploy.node.accelerator import check_accelerator, device_of, is_gpu
from fedext.deploy.node.findings import Finding, Grade

# Flower refuses a signature dated 5 s ahead or 305 s behind. A clock that is near those limits will drift past them.
_AHEAD_LIMIT, _BEHIND_LIMIT = 5.0, 305.0
_NEAR_LIMIT = 0.4
_CONNECT_SECONDS = 10.0
_OTHER_SERVER = (
    "Use a bundle that 'fedext deploy init' made for this server. In its node.toml, host must be the name that init "
    "got as --host."
)
_NODE_KEYS = ("partition-id", "num-partitions", "device", "data", "data-dir", "code-dir", "model-dir", "state-dir")


@dataclass(frozen=True)
class Contact:
    is_reached: bool
    findings: list[Finding]
    needs: Mapping[str, Any] | None = None


def check_device(bundle: DeviceBundle) -> Iterator[Finding]:
    own = f"Python {platform.python_version()}, Flower {flower_version()}, fedext {metadata.version('fedext')}"
    yield Finding("software", Grade.OK, own)
    if bundle.key.stat().st_mode & 0o077:
        yield Finding("key", Grade.WARNING, f"Other users can read it. Run: chmod 600 {bundle.key}")
    contact = ask_server(bundle)
    yield from contact.findings
    yield from check_settings(bundle.node_config, contact.needs)
    wanted = device_of(bundle.node_config)
    try:
        if contact.needs != {} or is_gpu(wanted):
            yield check_accelerator(wanted)
        if contact.needs == {}:
            unchecked = "its data is" if is_gpu(wanted) else "data and CUDA are"
            yield Finding("data", Grade.WARNING, f"The server runs an app of its own, so {unchecked} not checked.")
            return
        # Not at the top, or a node's supervisor would keep Flower in its memory for good.
        from fedext.experiment.study.live import only_our_warnings

        doubts: list[str] = []
        with chdir(bundle.folder), only_our_warnings(doubts.append):
            data = _check_data(bundle.node_config, contact.needs)
        if doubts:
            grade = Grade.WARNING if data.grade is Grade.OK else data.grade
            data = Finding(data.topic, grade, " ".join([f"{data.text.removesuffix('.')}.", *dict.fromkeys(doubts)]))
        yield data
    except ImportError as error:
        yield Finding("PyTorch", Grade.FAULT, f"It cannot be loaded ({error}). Install a build for this device.")


def check_settings(node_config: Mapping[str, Any], needs: Mapping[str, Any] | None) -> Iterator[Finding]:
    """An app or a client of the user's own may read any key, so only one that looks mistyped can be a fault."""
    for key in sorted(node_config.keys() - set(_NODE_KEYS)):
        hint = suggestion(key.replace("_", "-"), _NODE_KEYS, closeness=0.8)
        if hint or needs != {}:
            grade = Grade.FAULT if hint and needs != {} else Grade.WARNING
            yield Finding("settings", grade, f"node.toml has {key}, which fedext does not read.{hint}")


def ask_server(bundle: DeviceBundle) -> Contact:
    where, key = address(bundle.host, bundle.port), credentials.fingerprint(credentials.public_key_in(bundle.key))
    try:
        trust = ssl.create_default_context(cafile=bundle.authority)
    except ssl.SSLError:
        raise SettingError(f"{bundle.authority} is not a certificate. Copy it again.") from None
    try:
        with httpx.Client(base_url=f"https://{where}", verify=trust, timeout=_CONNECT_SECONDS) as client:
            client.get(INFO_PATH)  # so that the handshake is not timed
            asked = time.time()
            info = client.get(INFO_PATH, params={"key": key}).raise_for_status().json()
            ahead = (asked + time.time()) / 2 - info["time"]
    except (httpx.HTTPError, ValueError, KeyError) as error:
        if "CERTIFICATE_VERIFY_FAILED" not in str(error):
            text = (
                f"The server at {where} does not answer ({str(error) or type(error).__name__}). Check that it is "
                f"running, that its firewall lets port {bundle.port} in, and that host in node.toml is right."
            )
            return Contact(False, [Finding("server", Grade.FAULT, text)])
        reason = str(error).partition("failed: ")[2].partition(" (_ssl")[0].rstrip(".")
        cure = "Set this device's clock." if "valid" in reason and "mismatch" not in reason else _OTHER_SERVER
        return Contact(True, [Finding("certificate", Grade.FAULT, f"{where} is not trusted: {reason}. {cure}")])
    findings = [Finding("certificate", Grade.OK, f"{where} is the server of this bundle"), judge_clock(ahead)]
    if not info["is_known"]:
        text = "The server does not know this device's key. Put its .pub file into the server's devices folder."
        return Contact(True, [*findings, Finding("key", Grade.FAULT, text)])
    findings += [Finding("key", Grade.OK, "the server knows it"), *_compare_versions(bundle, info)]
    return Contact(True, findings, info["needs"])


def judge_clock(ahead: float) -> Finding:
    limit, side = (_AHEAD_LIMIT, "ahead of") if ahead > 0 else (_BEHIND_LIMIT, "behind")
    text = f"{abs(ahead):.1f} s {side} the server's"
    if abs(ahead) < _NEAR_LIMIT * limit:
        return Finding("clock", Grade.OK, text)
    advice = f"This device's clock is {text}, and Flower refuses it from {limit:g} s. Run: timedatectl set-ntp true"
    return Finding("clock", Grade.WARNING if abs(ahead) < limit else Grade.FAULT, advice)


def _compare_versions(bundle: DeviceBundle, info: Mapping[str, Any]) -> Iterator[Finding]:
    for name in ("flwr", "fedext"):
        if (own := metadata.version(name)) != info[name]:
            grade = Grade.FAULT if name == "flwr" and uses_grpc(own) != uses_grpc(info[name]) else Grade.WARNING
            yield Finding("versions", grade, f"The server has {name} {info[name]}, and this device {own}. Match it.")
    if uses_grpc(info["flwr"]):
        try:
            socket.create_connection((bundle.host, bundle.port + 1), _CONNECT_SECONDS).close()
        except OSError:
            yield Finding("server", Grade.WARNING, f"Flower 1.39 also needs port {bundle.port + 1}, which is closed.")


def _check_data(node_config: Mapping[str, Any], needs: Mapping[str, Any] | None) -> Finding:
    from fedext.deploy.brief import Brief
    from fedext.deploy.node.data import load_node_data

    if needs is None:
        return Finding("data", Grade.WARNING, "It is checked against the server's experiment, once that is reached.")
    try:
        brief = Brief.from_json(needs["task"]).on_device(node_config)
        recipe = brief.recipe()
        recipe.model_builder()  # before the data, which may take long
        train, test = load_node_data(brief, node_config)
        client = recipe.client_app([train], [test], "cpu")
        if recipe.pretrained:  # which is downloaded now, and not in the time of a task
            recipe.judge(client, "cpu").initial_arrays()
    except SettingError as error:
        return Finding("data", Grade.FAULT, str(error))
    source = node_config["data"]
    origin = f"its share of {brief.dataset}, not data of its own" if source == OWN_PARTITION else source
    return Finding("data", Grade.OK, f"{len(train):,} training and {len(test):,} test examples: {origin}")
