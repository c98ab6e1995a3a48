"""Checks a device before it joins."""

import platform
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir
from dataclasses import dataclass
from enum import Enum
from importlib import metadata
from pathlib import Path
from typing import Any

import httpx

from fedext.core.checks import suggestion
from fedext.core.errors import RunError, SettingError, cause_in
from fedext.deploy import credentials
from fedext.deploy.bundles import INFO_PATH, OWN_PARTITION, DeviceBundle, address
from fedext.deploy.control import flower_version, uses_grpc

# Flower refuses a signature dated 5 s ahead or 305 s behind. A clock that is near those limits will drift past them.
_AHEAD_LIMIT, _BEHIND_LIMIT = 5.0, 305.0
_NEAR_LIMIT = 0.4
_CONNECT_SECONDS = 10.0
_OTHER_SERVER = "Use the bundle that was made with that server's, and the host name that it was made for."
_NODE_KEYS = ("partition-id", "num-partitions", "device", "data", "data-dir", "code-dir", "model-dir", "state-dir")
_NVIDIA_FILES = ("/dev/nvidiactl", "/dev/nvmap", "/proc/driver/nvidia", "/etc/nv_tegra_release")
_GPU_SECONDS = 300.0  # a board that has just booted may load PyTorch and CUDA from an SD card


class Grade(Enum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "FAULT"


@dataclass(frozen=True)
class Finding:
    topic: str
    grade: Grade
    text: str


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
    wanted = _device_of(bundle.node_config)
    try:
        if contact.needs != {} or _is_gpu(wanted):
            yield _check_accelerator(wanted)
        if contact.needs == {}:
            unchecked = "its data is" if _is_gpu(wanted) else "data and CUDA are"
            yield Finding("data", Grade.WARNING, f"The server runs an app of its own, so {unchecked} not checked.")
            return
        with chdir(bundle.folder):
            yield _check_data(bundle.node_config, contact.needs)
    except ImportError as error:
        yield Finding("PyTorch", Grade.FAULT, f"It cannot be loaded ({error}). Install a build for this device.")


def require_device(
    node_config: Mapping[str, Any], needs: Mapping[str, Any] | None, say: Callable[[str], object]
) -> None:
    """Refuse to join without the GPU that is asked for, and warn of one that `auto` would leave idle.

    An app of the user's own may give `device` another meaning, so for it only cuda and cuda:N are binding.
    """
    wanted = _device_of(node_config)
    if wanted == "cpu" or (wanted == "auto" and not _nvidia_files()) or (needs == {} and not _is_gpu(wanted)):
        return
    finding = _check_accelerator_apart(wanted)
    if finding.grade is Grade.FAULT and (needs or _is_gpu(wanted)):
        raise RunError(f'node.toml has device = "{wanted}", which cannot be used. {finding.text}')
    say(f"CUDA: {finding.text}" if finding.grade is Grade.OK else f"WARNING: {finding.text}")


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
            text = f"The server at {where} does not answer ({error or type(error).__name__})."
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


def _device_of(node_config: Mapping[str, Any]) -> str:
    return str(node_config.get("device", "auto"))


def _is_gpu(wanted: str) -> bool:
    return wanted.startswith("cuda")


def _nvidia_files() -> list[Path]:
    return [path for path in map(Path, _NVIDIA_FILES) if path.exists()]


def _check_accelerator_apart(wanted: str) -> Finding:
    """Ask a process of its own, or PyTorch and a context on the GPU would stay in this one's memory for good."""
    command = [sys.executable, "-P", "-m", __name__, wanted]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_GPU_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding("CUDA", Grade.FAULT, f"PyTorch did not answer in {_GPU_SECONDS:g} s. Check the GPU's driver.")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        return Finding("CUDA", Grade.FAULT, f"PyTorch failed ({cause}). Install a build for this device.")
    grade, _, text = done.stdout.splitlines()[-1].partition(" ")
    return Finding("CUDA", Grade(grade), text)


def _check_accelerator(wanted: str) -> Finding:
    import torch

    from fedext.clients.torch_client import pick_device

    try:
        if (device := pick_device(wanted)).type == "cuda":
            torch.nn.Conv2d(1, 1, 1).to(device)(torch.ones(1, 1, 2, 2, device=device)).sum().backward()
            memory = torch.cuda.get_device_properties(device).total_memory / 2**30
            return Finding("CUDA", Grade.OK, f"{torch.cuda.get_device_name(device)}, {memory:.1f} GiB")
    except (SettingError, RuntimeError) as error:
        is_hidden = _is_gpu(wanted) and not torch.cuda.is_available()
        return Finding("CUDA", Grade.FAULT, (is_hidden and _why_hidden(torch.__version__)) or cause_in(error))
    if wanted == "auto" and (reason := _why_hidden(torch.__version__)):
        return Finding("CUDA", Grade.WARNING, f"{reason} Until then, this device trains on its CPU.")
    return Finding("CUDA", Grade.OK, f"none; PyTorch {torch.__version__} will train on the {device.type.upper()}")


def _why_hidden(torch_version: str) -> str | None:
    """Say why PyTorch finds no GPU, if the machine has signs of one."""
    cure = "Install a build for this GPU and its driver, and put the user into the groups video and render."
    return f"There is an NVIDIA GPU, but PyTorch {torch_version} cannot use it. {cure}" if _nvidia_files() else None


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


if __name__ == "__main__":
    found = _check_accelerator(sys.argv[1])
    print(f"\n{found.grade.value} {found.text}")
