"""Keeps a SuperLink and one run on it going until that run is complete."""

import json
import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from importlib import metadata
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import httpx
import tomli_w

from fedext.core.errors import RunError, SettingError
from fedext.deploy import credentials
from fedext.deploy.bundles import ServerBundle, address
from fedext.deploy.control import Control, flower_version, uses_grpc
from fedext.deploy.processes import Child, flower_environment, free_port
from fedext.deploy.server.gateway import gateway
from fedext.runtime.app_folder import OUT_VARIABLE
from fedext.store.files import is_locked
from fedext.store.folder import EVENTS_FILE

SETTING_ERROR = "Change a setting: "  # how a ServerApp's error says that trying again is no use
_COMPLETED_FILE = "completed"
_APP_RAISED = "ServerApp failed with exception: "
_START_SECONDS = 120.0
_ASSEMBLY_SECONDS = 60.0
_POLL_SECONDS = 2.0
_MAX_CRASHES, _CRASH_WINDOW_SECONDS = 3, 600.0
_LOG_BYTES = 10 * 2**20
_DECORATION = re.compile(r"\x1b\[[\d;]*m")


@dataclass(frozen=True)
class Submission:
    """A Flower app with its settings. `needs` tells a device's check what its data must look like.

    An app of the user's own has no `experiment`, but the `sources` that say what it does.
    """

    app: Path
    run_config: Mapping[str, Any]
    out: Path
    experiment: str = ""
    needs: Mapping[str, Any] = field(default_factory=dict)
    sources: Sequence[Path] = ()

    @property
    def digest(self) -> str:
        return _digest(self.experiment.encode(), *(_digest(file.read_bytes()).encode() for file in self.sources))

    def is_completed_by(self, digest: str, at: float) -> bool:
        """Release 0.1.0 took the digest of an app's path alone, so the times of its files must tell."""
        is_former = digest == _digest(str(self.app.resolve()).encode())
        return digest == self.digest or (is_former and all(file.stat().st_mtime <= at for file in self.sources))


def _digest(*parts: bytes) -> str:
    return sha256(b"".join(parts)).hexdigest()


class _Crash(Exception):
    """The SuperLink or the ServerApp has died, through no fault of the run."""


class Server:
    """The database keeps the nodes' ids, and the app's checkpoint all else. So any crash is met by starting again."""

    def __init__(self, bundle: ServerBundle, submission: Submission, say: Callable[[str], object]) -> None:
        self._bundle, self._submission, self._say = bundle, submission, say
        self._version = flower_version()
        self._keys = bundle.device_keys()
        if not self._keys:
            raise SettingError(f"{bundle.folder} knows no device. Add some with 'fedext deploy init'.")
        self._port = free_port()
        self._address = address(credentials.LOOPBACK, self._port)
        self._home = bundle.state / "flwr"
        self._environment = flower_environment(self._home)
        if not submission.experiment:
            self._environment[OUT_VARIABLE] = str(submission.out.resolve())

    def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """`on_ready` is called whenever a SuperLink has begun to admit devices."""
        marker = self._submission.out / _COMPLETED_FILE
        earlier = marker.read_bytes().strip() if marker.exists() else b""
        if not re.fullmatch(rb"([0-9a-f]{64})?", earlier):
            raise SettingError(f"{marker} is not a file that fedext wrote. Move it, or choose another --out.")
        digest = self._submission.digest  # of the app as it is now: it may be edited while it runs
        if earlier and self._submission.is_completed_by(earlier.decode(), marker.stat().st_mtime):  # as at each boot
            self._say(f"The run in {self._submission.out} is complete. Extend it, or start another with --out.")
            return
        marker.unlink(missing_ok=True)
        try:
            self._serve(on_ready)
        except SettingError:  # the run is as it was, and the command that completed it must not need the devices again
            if earlier:
                marker.write_bytes(earlier + b"\n")
            raise
        self._submission.out.mkdir(parents=True, exist_ok=True)
        marker.write_text(digest + "\n")

    def _serve(self, on_ready: Callable[[], object]) -> None:
        with self._bundle.claimed(), gateway(self._bundle, self._address, self.describe):
            self._home.mkdir(exist_ok=True)
            own = {"address": self._address, "root-certificates": str(self._bundle.authority)}
            (self._home / "config.toml").write_text(tomli_w.dumps({"superlink": {"default": "own", "own": own}}))
            crashes: list[float] = []
            while True:
                try:
                    return self._attempt(on_ready)
                except (_Crash, httpx.HTTPError) as crash:
                    now = time.monotonic()
                    crashes = [at for at in (*crashes, now) if now - at < _CRASH_WINDOW_SECONDS]
                    if len(crashes) == _MAX_CRASHES:
                        raise RunError(f"Flower keeps failing: {crash} Its log is in {self._bundle.state}.") from None
                    self._say(f"Flower has failed: {crash} Starting it again.")

    def _attempt(self, on_ready: Callable[[], object]) -> None:
        with self._superlink() as superlink, closing(Control(self._address, self._bundle.authority)) as control:
            self._wait_until_answering(superlink, control)
            control.stop_runs()
            control.admit_only(self._keys)
            self._say(f"Listening on {address(self._bundle.listen, self._bundle.port)}, with TLS.")
            on_ready()
            self._say(f"Waiting up to {_ASSEMBLY_SECONDS:g} s for all {len(self._keys)} devices.")
            give_up = time.monotonic() + _ASSEMBLY_SECONDS
            while (absent := self._keys.keys() - control.online()) and time.monotonic() < give_up:
                self._watch(superlink, control)
            # A dead SuperLink's ServerApp takes some seconds to follow it.
            while any(map(is_locked, self._submission.out.rglob(EVENTS_FILE))) and time.monotonic() < give_up:
                self._watch(superlink, control)
            if absent:
                self._say(f"Starting without {', '.join(sorted(absent))}, which can join later.")
            run_id = self._submit()
            command = ["flwr", "log", run_id, "--stream"]
            with relaying(self._say) as relay, Child(command, self._environment, relay) as log:
                while (outcome := control.outcome(run_id)) is None:
                    self._watch(superlink, control)
                log.wait(5)
        _judge(*outcome)

    def _watch(self, superlink: Child, control: Control) -> None:
        if superlink.wait(_POLL_SECONDS) is not None:
            raise _Crash("the SuperLink has ended.")
        try:
            keys = self._bundle.device_keys()
        except SettingError:  # one is still being copied, or else is named at the next start
            return
        if keys != self._keys:
            control.admit_only(keys)
            self._keys = keys
            self._say(f"The devices are now {', '.join(keys)}.")

    @contextmanager
    def _superlink(self) -> Iterator[Child]:
        bundle = self._bundle
        command = [
            *("flower-superlink", "--host", credentials.LOOPBACK, "--port", self._port, "--enable-supernode-auth"),
            *("--ssl-ca-certfile", bundle.authority, "--ssl-certfile", bundle.certificate, "--ssl-keyfile", bundle.key),
            *("--database", bundle.state / "superlink.db", "--disable-runtime-dependency-installation"),
        ]
        if uses_grpc(self._version):
            command += ["--fleet-api-address", address(bundle.listen, bundle.port + 1)]
        log = RotatingFileHandler(bundle.state / "superlink.log", maxBytes=_LOG_BYTES, backupCount=1, encoding="utf-8")

        def keep(line: str) -> None:
            if not line.endswith(("200", "200 OK")):  # several polls a second
                log.handle(logging.makeLogRecord({"msg": _DECORATION.sub("", line)}))

        with closing(log), Child(command, self._environment, keep) as superlink:
            yield superlink

    def _wait_until_answering(self, superlink: Child, control: Control) -> None:
        give_up = time.monotonic() + _START_SECONDS
        while superlink.wait(0.3) is None and time.monotonic() < give_up:
            try:
                control.online()
            except httpx.TransportError:
                continue
            return
        raise _Crash(f"the SuperLink did not start ({_DECORATION.sub('', superlink.last_line)}).")

    def _submit(self) -> int:
        overrides = self._bundle.state / "run-config.toml"
        overrides.write_text(tomli_w.dumps(self._submission.run_config), encoding="utf-8")
        app = self._submission.app.resolve()
        command = ["flwr", "run", str(app), "--format", "json", "--run-config", str(overrides)]
        try:
            done = subprocess.run(command, env=self._environment, capture_output=True, timeout=_START_SECONDS)
            answer = json.loads(done.stdout)
        except (subprocess.TimeoutExpired, ValueError) as error:
            raise _Crash(f"'flwr run' gave no answer ({type(error).__name__}).") from None
        if not answer["success"]:
            raise SettingError(f"Flower refused the app: {' '.join(str(answer['error-message']).split())}")
        return int(answer["run-id"])

    def describe(self, fingerprint: str) -> dict[str, Any]:
        """Answer the check of a device. One whose key is unknown is told no more than that."""
        is_known = fingerprint in map(credentials.fingerprint, self._keys.values())
        known = {"flwr": self._version, "fedext": metadata.version("fedext"), "needs": self._submission.needs}
        return {"is_known": is_known} | (known if is_known else {})


@contextmanager
def relaying(say: Callable[[str], object]) -> Iterator[Callable[[str], None]]:
    """Pass on a ServerApp's log, but for the traceback of a refusal of ours, whose one line the command ends with."""
    failure: list[str] = []

    def relay(line: str) -> None:
        line = re.sub(r"^INFO *: +", "", _DECORATION.sub("", line))
        (failure.append if failure or line.endswith("ServerApp raised an exception") else say)(line)

    try:
        yield relay
    finally:
        if os.getenv("FEDEXT_TRACEBACK") or not any(line.startswith(RunError.__module__) for line in failure):
            for line in failure:
                say(line)


def _judge(outcome: str, details: str) -> None:
    if details.startswith(_APP_RAISED + SETTING_ERROR):
        raise SettingError(details.removeprefix(_APP_RAISED + SETTING_ERROR))
    if details.startswith(_APP_RAISED):
        raise RunError(details.removeprefix(_APP_RAISED))
    if outcome == "stopped":
        raise RunError("The run was stopped from outside. The same command resumes it.")
    if outcome != "completed":
        raise _Crash(f"the ServerApp has ended ({details}).")
