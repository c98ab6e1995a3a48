"""`fedext deploy server` keeps a SuperLink going, with one run on it, until that run is complete.

It waits up to a minute for all devices, and then starts with those that are there. The others can join later.

The run folder is `run` in the server's bundle, unless `--out` names another. The same command
[resumes](docs/reference/checkpoints.md) the run after any stop, and extends it if it is given more `--rounds` or
`--max-seconds`. Once the run is complete, the command trains no more, so it is safe to run at each boot. A new
experiment needs a new `--out`.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import metadata
from logging.handlers import RotatingFileHandler
from typing import Any

import httpx

from fedext.core.errors import RunError, SettingError
from fedext.deploy import credentials
from fedext.deploy.bundles import ServerBundle, address
from fedext.deploy.control import Control, flower_version, uses_grpc
from fedext.deploy.processes import Child, flower_environment, free_port
from fedext.deploy.server.admission import Admission
from fedext.deploy.server.gateway import gateway
from fedext.deploy.server.metrics import Metrics, exporting
from fedext.deploy.server.relay import DECORATION, Crash, LogStream, judge, relaying
from fedext.deploy.server.status import write_note
from fedext.deploy.server.submission import Submission
from fedext.deploy.server.teardown import tearing_down
from fedext.runs.formats import listed
from fedext.runtime.app_folder import OUT_VARIABLE
from fedext.runtime.orders import HOLD_VARIABLE, RATES_VARIABLE, STOP_VARIABLE
from fedext.store.files import is_locked
from fedext.store.folder import EVENTS_FILE
from fedext.wire.peephole import DATABASE_VARIABLE

_COMPLETED_FILE = "completed"
_START_SECONDS, _ASSEMBLY_SECONDS = 120.0, 60.0
_STOP_SECONDS = 20.0  # Docker and systemd allow 30 and 90
_POLL_SECONDS, _GLANCE_SECONDS = 1.0, 0.1
_PAUSING_PER_ASKING = 20  # to list hundreds of nodes is work for the SuperLink
_MAX_CRASHES, _CRASH_WINDOW_SECONDS = 3, 600.0
_LOG_BYTES = 10 * 2**20


class Server:
    """The database keeps the nodes' ids, and the app's checkpoint all else. So any crash is met by starting again."""

    def __init__(
        self,
        bundle: ServerBundle,
        submission: Submission,
        say: Callable[[str], object],
        change_rates: bool = False,
        node_ids: Mapping[str, int] | None = None,
    ) -> None:
        self._bundle, self._submission, self._say = bundle, submission, say
        self._version = flower_version()
        self._admission = Admission(bundle, node_ids or {}, say)
        self._metrics = Metrics(submission.out, lambda: len(self._admission.keys))
        self._port = free_port()
        self._address = address(credentials.LOOPBACK, self._port)
        self._stop_file, self._hold_file = bundle.state / "stop", bundle.state / "hold"
        orders = {STOP_VARIABLE: str(self._stop_file), HOLD_VARIABLE: str(self._hold_file)}
        self._environment = flower_environment(bundle.state / "flwr") | orders
        self._environment[DATABASE_VARIABLE] = str(bundle.database)
        if change_rates:
            self._environment[RATES_VARIABLE] = "1"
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
        with (
            self._bundle.claimed(),
            gateway(self._bundle, self._address, self.describe),
            exporting(self._metrics, self._bundle.prometheus, self._say) as self._metrics_url,
        ):
            self._stop_file.unlink(missing_ok=True)
            crashes: list[float] = []
            while True:
                try:
                    return self._attempt(on_ready)
                except (Crash, httpx.HTTPError) as crash:
                    now = time.monotonic()
                    crashes = [at for at in (*crashes, now) if now - at < _CRASH_WINDOW_SECONDS]
                    if len(crashes) == _MAX_CRASHES:
                        raise RunError(f"Flower keeps failing: {crash} Its log is in {self._bundle.state}.") from None
                    self._say(f"Flower has failed: {crash} Starting it again.")

    def _attempt(self, on_ready: Callable[[], object]) -> None:
        write_note(self._bundle, self._submission.out, self._metrics_url, connected=[])
        with (
            self._superlink() as superlink,
            closing(Control(self._address, self._bundle.authority, self._bundle.database)) as control,
        ):
            self._wait_until_answering(superlink, control)
            control.stop_runs()
            self._admission.open(control)
            self._say(f"Listening on {address(self._bundle.listen, self._bundle.port)}, with TLS.")
            on_ready()
            submit = partial(control.submit, self._submission.app.resolve(), self._submission.run_config)
            # Our ServerApp loads PyTorch and its data while the devices connect. Another might begin without them.
            self._hold_file.touch()
            early = submit() if self._submission.experiment else None
            self._assemble(superlink, control)
            self._hold_file.unlink()
            outcome = self._follow(superlink, control, early or submit())
        judge(*outcome)

    def _assemble(self, superlink: Child, control: Control) -> None:
        self._say(f"Waiting up to {_ASSEMBLY_SECONDS:g} s for all {len(self._admission.keys)} devices.")
        give_up, before = time.monotonic() + _ASSEMBLY_SECONDS, None
        while True:
            asked = time.monotonic()
            absent = self._admission.absent(control)
            pause = min(max(_GLANCE_SECONDS, _PAUSING_PER_ASKING * (time.monotonic() - asked)), _POLL_SECONDS)
            if absent != before:
                connected, before = self._admission.keys.keys() - absent, absent
                write_note(self._bundle, self._submission.out, self._metrics_url, connected)
            # A dead SuperLink's ServerApp takes some seconds to follow it.
            if not (absent or self._is_training()) or time.monotonic() > give_up:
                break
            self._watch(superlink, control, pause)
        if absent:
            self._say(f"Starting without {listed(absent)}, which can join later.")

    def _follow(self, superlink: Child, control: Control, run_id: int) -> tuple[str, str]:
        with relaying(self._say) as relay:
            log = LogStream(control, run_id, relay)
            try:
                while True:
                    has_ended = log.has_ended(_POLL_SECONDS)
                    if has_ended and (outcome := control.outcome(run_id)):
                        return outcome
                    self._watch(superlink, control, _POLL_SECONDS if has_ended else 0)
            except KeyboardInterrupt:
                log.on_line = lambda _: None  # to Flower, an interrupted ServerApp is a traceback
                self._stop(control)
                raise

    def _stop(self, control: Control) -> None:
        """To stop a run, press Ctrl-C or send SIGTERM, as `systemctl stop` and `docker compose stop` do.

        The run finishes the event that it is handling, writes a checkpoint and an `end` event, and the command exits
        with status 130. Tasks in flight are not awaited: they are sent again when the same command resumes the run.
        Devices keep trying to connect in the meantime.

        A run that has not stopped after 20 s is killed, and so is one that is interrupted a second time. It then keeps
        its previous checkpoint. An app with one of Flower's own strategies has no checkpoint, and is ended at once.
        """
        self._say("Stopping.")
        with suppress(OSError, httpx.HTTPError):
            self._stop_file.touch()
            give_up = time.monotonic() + _STOP_SECONDS
            while self._is_training() and time.monotonic() < give_up:
                time.sleep(_GLANCE_SECONDS)
            if self._is_training():
                self._say(f"The run has not stopped in {_STOP_SECONDS:g} s. It keeps its previous checkpoint.")
            control.stop_runs()

    def _is_training(self) -> bool:
        return any(map(is_locked, self._submission.out.rglob(EVENTS_FILE)))

    def _watch(self, superlink: Child, control: Control, seconds: float) -> None:
        if superlink.wait(seconds) is not None:
            raise Crash("the SuperLink has ended.")
        self._admission.refresh(control)
        self._metrics.catch_up()

    @contextmanager
    def _superlink(self) -> Iterator[Child]:
        bundle = self._bundle
        command = [
            *("flower-superlink", "--host", credentials.LOOPBACK, "--port", self._port, "--enable-supernode-auth"),
            *("--ssl-ca-certfile", bundle.authority, "--ssl-certfile", bundle.certificate, "--ssl-keyfile", bundle.key),
            *("--database", bundle.database, "--disable-runtime-dependency-installation"),
        ]
        if uses_grpc(self._version):
            command += ["--fleet-api-address", address(bundle.listen, bundle.port + 1)]
        log = RotatingFileHandler(bundle.state / "superlink.log", maxBytes=_LOG_BYTES, backupCount=1, encoding="utf-8")

        def keep(line: str) -> None:
            if not line.endswith(("200", "200 OK")):  # several polls a second
                log.handle(logging.makeLogRecord({"msg": DECORATION.sub("", line)}))

        with closing(log), Child(command, self._environment, keep) as superlink, tearing_down(superlink):
            yield superlink

    def _wait_until_answering(self, superlink: Child, control: Control) -> None:
        give_up = time.monotonic() + _START_SECONDS
        while superlink.wait(_GLANCE_SECONDS) is None and time.monotonic() < give_up:
            try:
                control.online()
            except httpx.TransportError:
                continue
            return
        raise Crash(f"the SuperLink did not start ({DECORATION.sub('', superlink.last_line)}).")

    def describe(self, fingerprint: str) -> dict[str, Any]:
        """Answer the check of a device. One whose key is unknown is told no more than that."""
        is_known = fingerprint in self._admission.fingerprints
        known = {"flwr": self._version, "fedext": metadata.version("fedext"), "needs": self._submission.needs}
        return {"is_known": is_known} | (known if is_known else {})
