"""A request to the SuperLink that fails is repeated until its message expires.

So an upload goes on with the piece at which the link dropped. A request fails only after 30 s without a single byte,
however long it takes in all. The task is lost if the node is silent for a minute, or if one piece takes three minutes.
"""

# A node's calls are signed, and a heartbeat keeps its session alive.

import math
import random
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx

from fedext.core.errors import RunError
from fedext.deploy.bundles import DOORBELL_PATH, DOORBELL_SECONDS
from fedext.wire import fleet_api
from fedext.wire.fleet_api import fleet_pb2
from fedext.wire.flower import log
from fedext.wire.freight import PARCEL_HEARTBEAT_SECONDS, Lost

_SILENCE_SECONDS = 30.0  # without a byte either way, however long the whole request takes
_SLICE_BYTES = 2**16
_KEEP_ALIVE_SECONDS = 60.0
# A SuperLink gives a node up after a minute. With a task it must outlast a drop of its link, and without it can spare
# the server, for which a heartbeat is as much work as a message.
_BEAT_SECONDS, _IDLE_BEAT_SECONDS, _BEAT_TICK_SECONDS = 20.0, 46.0, 2.0
_BELL_RETRY_SECONDS = 300.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 5.0
_TRIES_ON_A_FAULT = 10  # a busy database passes, but a call that the SuperLink cannot handle does not
_STILL_ONLINE_SECONDS = 2 * PARCEL_HEARTBEAT_SECONDS + 5  # as long as a SuperLink believes in a node that was killed


class Connection:
    """`flags` are flower-supernode's. A call raises `Lost` if it is no use, or a RunError if the node must end."""

    def __init__(self, flags: Any) -> None:
        if flags.insecure and flags.authentication_keys:
            raise RunError("Authentication needs TLS. Give --root-certificates in place of --insecure.")
        self._flags, self._address = flags, f"{'http' if flags.insecure else 'https'}://{flags.server_address}"
        own = flags.root_certificates
        trust = ssl.create_default_context(cadata=own.decode()) if own else not flags.insecure
        limits = httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS)
        self._http = httpx.Client(verify=trust, limits=limits, follow_redirects=True)
        self._api, self._key = fleet_api.fleet_client(self._address, self._http, flags.authentication_keys, _Patient())
        self.node = fleet_api.Node()
        self._round_trips: deque[float] = deque(maxlen=16)
        self._has_no_bell_until, self._beat_seconds = 0.0, _IDLE_BEAT_SECONDS
        self._leaving = threading.Event()
        self._dismissal: RunError | None = None

    @property
    def round_trip(self) -> float:
        """The fixed cost of a request, in seconds."""
        return min(self._round_trips, default=0.0)

    @contextmanager
    def joined(self) -> Iterator[None]:
        is_anonymous = self._flags.authentication_keys is None
        with self._http:
            if is_anonymous:
                self._register()
            self.node = fleet_api.Node(node_id=self._activate())
            threading.Thread(target=self._beat, name="fedext-heartbeat", daemon=True).start()
            try:
                yield
            finally:
                self._leaving.set()
                self._dismissal = RunError("The node is leaving.")  # for calls that other threads still repeat
                with suppress(httpx.HTTPError):
                    self._api.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self.node.node_id))
                    if is_anonymous:
                        self._api.UnregisterNode(fleet_pb2.UnregisterNodeFleetRequest(node_id=self.node.node_id))

    def call(self, name: str, request: Any, until: float = math.inf) -> Any:
        """Try until the monotonic clock shows `until`, or as long as the flags allow."""
        first, failures, faults = time.monotonic(), 0, 0
        while True:
            if self._dismissal:
                raise self._dismissal
            started = time.monotonic()
            try:
                answer = getattr(self._api, name)(request)
            except httpx.HTTPError as error:
                faults += _status_of(error) == httpx.codes.INTERNAL_SERVER_ERROR
                self._bear(error, failures, faults, started - first, until)
                failures += 1
                continue
            if not name.endswith("Object"):
                self._round_trips.append(time.monotonic() - started)
            if failures:
                log.info("The SuperLink answers again.")
            return answer

    @contextmanager
    def working(self) -> Iterator[None]:
        self._beat_seconds = _BEAT_SECONDS
        try:
            yield
        finally:
            self._beat_seconds = _IDLE_BEAT_SECONDS

    def caller(self, name: str, until: float) -> Callable[[Any], Any]:
        return partial(self.call, name, until=until)

    def is_over(self, run_id: int) -> bool:
        """Ask once. While the SuperLink is away, the run may yet go on."""
        try:
            self._api.GetRun(fleet_api.run_pb2.GetRunRequest(node=self.node, run_id=run_id))
        except httpx.HTTPError as error:
            return _status_of(error) == httpx.codes.FORBIDDEN
        return False

    def wait_for_bell(self) -> bool | None:
        """Say whether there is work, after some seconds at most. None means that only asking the SuperLink tells."""
        if self._dismissal:
            raise self._dismissal
        if time.monotonic() < self._has_no_bell_until:
            return None
        try:
            url = f"{self._address}{DOORBELL_PATH}/{self.node.node_id}"
            answer = self._http.get(url, timeout=1.5 * DOORBELL_SECONDS)
        except httpx.HTTPError:
            return None
        if answer.is_client_error:  # a SuperLink without our gateway, or an older gateway
            self._has_no_bell_until = time.monotonic() + _BELL_RETRY_SECONDS
        return {200: True, 204: False}.get(answer.status_code)

    def _register(self) -> None:
        try:
            self.call("RegisterNode", fleet_pb2.RegisterNodeFleetRequest(public_key=self._key))
        except Lost as problem:
            advice = "Check --superlink, and give --auth-supernode-private-key if it admits only known nodes."
            raise RunError(f"This node cannot register, as {problem}. {advice}") from None

    def _activate(self) -> int:
        request = fleet_pb2.ActivateNodeRequest(public_key=self._key, heartbeat_interval=PARCEL_HEARTBEAT_SECONDS)
        give_up = None
        while True:
            try:
                return int(self.call("ActivateNode", request).node_id)
            except _Refused:
                if give_up is None:
                    give_up = time.monotonic() + _STILL_ONLINE_SECONDS
                    log.warning("The SuperLink lacks this node's key, or takes the node to be online still. Waiting.")
                if time.monotonic() > give_up:
                    raise RunError(
                        "The SuperLink refuses this node. Register its key, or stop the other node that uses it."
                    ) from None
            time.sleep(_LONGEST_RETRY_SECONDS / 2)

    def _bear(self, error: httpx.HTTPError, failures: int, faults: int, waited: float, until: float) -> None:
        """Pause before the next try, or raise."""
        status = _status_of(error)
        if status == httpx.codes.FORBIDDEN:
            raise Lost("its run is over")
        if status == httpx.codes.UNAUTHORIZED:
            raise RunError("The SuperLink does not know this node, or the clocks differ by more than Flower allows.")
        is_passing = status in (502, 503, 504) or (status == 500 and faults < _TRIES_ON_A_FAULT)
        if isinstance(error, httpx.HTTPStatusError) and not is_passing:
            raise _Refused(f"the SuperLink has refused a call with status {status}: {error.response.text[:300]}")
        if "CERTIFICATE_VERIFY_FAILED" in str(error) or "WRONG_VERSION_NUMBER" in str(error):
            raise RunError(f"TLS with {self._address} has failed ({error}). Check --root-certificates and --insecure.")
        reason = f"status {status}" if status else str(error) or type(error).__name__
        tries, seconds = self._flags.max_retries, self._flags.max_wait_time
        if (tries is not None and failures >= tries) or (seconds is not None and waited >= seconds):
            raise RunError(f"The SuperLink at {self._address} does not answer ({reason}).")
        if time.monotonic() >= until:
            raise Lost(f"the SuperLink did not answer in time ({reason})")
        if not failures:
            log.warning("The SuperLink does not answer (%s). Trying again.", reason)
        time.sleep(min(_FIRST_RETRY_SECONDS * 2 ** min(failures, 10), _LONGEST_RETRY_SECONDS) * random.uniform(0.5, 1))

    def _beat(self) -> None:
        request = fleet_api.heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=PARCEL_HEARTBEAT_SECONDS
        )
        # The first comes early, so that a fleet that has joined together does not beat together.
        heard_at = time.monotonic() - random.uniform(0, _IDLE_BEAT_SECONDS)
        while not self._leaving.wait(_BEAT_TICK_SECONDS):
            if (now := time.monotonic()) < heard_at + self._beat_seconds:
                continue
            try:
                is_known, heard_at = self._api.SendNodeHeartbeat(request).success, now
            except httpx.HTTPError as error:
                is_known = _status_of(error) != httpx.codes.UNAUTHORIZED
            except RuntimeError:  # the client was closed under it
                return
            if not is_known:
                self._dismissal = RunError("The SuperLink no longer knows this node.")
                return


def _status_of(error: httpx.HTTPError) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None


class _Refused(Lost):
    pass


class _Patient:
    """httpx gives a whole write one timeout, which a slow link cannot meet. So a body goes out in slices."""

    def intercept(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        request = context.request
        is_farewell = context.rpc_method.endswith(("DeactivateNode", "UnregisterNode"))
        request.extensions["timeout"] = httpx.Timeout(2.0 if is_farewell else _SILENCE_SECONDS).as_dict()
        request.stream = _Slices(request.content)
        return call_next(context)


class _Slices(httpx.SyncByteStream):
    def __init__(self, body: bytes) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        return (self._body[start : start + _SLICE_BYTES] for start in range(0, len(self._body), _SLICE_BYTES))
