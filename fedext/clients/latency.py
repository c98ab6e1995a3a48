"""Makes a real node as slow and as unreliable as a device of a `Fleet`, to rehearse stragglers on equal machines."""

import math
import secrets
import time
from collections.abc import Mapping, MutableMapping
from typing import Any

from flwr.app import Context, Message, MetricRecord
from flwr.client import NumPyClient

from fedext.clients.mods import CallNext, OuterMod
from fedext.core import checks, keys
from fedext.core.errors import SettingError
from fedext.fleet import Fleet
from fedext.grids.jobs import is_training, is_virtual
from fedext.runtime.clock import AWAY
from fedext.runtime.work import WorkMeter
from fedext.wire import flower, legacy, records

_STATE_KEY = "fedext-latency"
_DROPPED = "the node dropped out (injected)"
_NEVER = [math.inf, math.inf]


class LatencyMod(OuterMod):
    """A mod for any ClientApp, by which a real node plays the device of its `partition-id` in a fleet.

    After its real work, the node sleeps for what is left of the time that the device would have taken to download,
    compute and upload. If the reply has `compute-seconds`, that is raised to the device's. A dropout fails the task
    part way. Under a virtual clock the mod does nothing.

    Parameters
    ----------
    fleet
        The devices, with their speeds, links, variations, slow-downs, dropouts and absences.
    scale
        Real seconds for each of the fleet's. 0.1 rehearses ten times as fast.
    seed
        Fixes the variations. Dropouts are always drawn afresh.

    Examples
    --------
    >>> from flwr.clientapp import ClientApp
    >>> from fedext import Fleet
    >>> from fedext.clients import LatencyMod
    >>> app = ClientApp(mods=[LatencyMod(Fleet.phones(10).replace(dropout=0.05), scale=0.1)])

    Notes
    -----
    A task also fails when its device goes offline, or at once if it is offline already. The error says for how long,
    and fedext's strategies count the node as gone until then. So a real run learns of an absence only by losing a task
    to it.

    Flower's own strategies go on sending tasks to such a node. Their requests do not tell the run's time, so there the
    mod counts it from the node's first task.
    """

    def __init__(self, fleet: Fleet, scale: float = 1.0, seed: int = 0) -> None:
        if not isinstance(fleet, Fleet):
            raise SettingError("fleet must be a Fleet, such as Fleet.phones(10).")
        self.fleet = fleet
        self.scale = checks.number("scale", scale, above=0)
        self.seed = checks.whole("seed", seed, at_least=0)

    def __call__(self, message: Message, context: Context, call_next: CallNext) -> Message:
        config = records.config_of(message.content)
        if not is_training(message) or is_virtual(config):
            return call_next(message, context)
        task = _PacedTask(self, context, config, records.payload_bytes(message.content))
        if absence := task.absence():
            return flower.error_reply(message, flower.NODE_UNAVAILABLE, absence)
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        content: Mapping[str, Any] = reply.content
        if legacy.FIT_METRICS in content:
            metrics, examples = content[legacy.FIT_METRICS], content[legacy.FIT_EXAMPLES]["num_examples"]
        else:
            metrics = next(iter(records.metric_records(reply.content).values()), MetricRecord())
            examples = metrics.get(keys.NUM_EXAMPLES)
        failure = task.wait_out(metrics, examples, records.payload_bytes(reply.content))
        return flower.error_reply(message, flower.NODE_UNAVAILABLE, failure) if failure else reply


class LatencyClient(NumPyClient):
    """Wraps a `NumPyClient` as `LatencyMod` does a ClientApp. A dropout or an absence raises `ConnectionError`.

    Flower may forget the state of a client that raises, and the time with it. So absences are played only under
    fedext's strategies, whose requests tell the time.

    Parameters
    ----------
    client
        The client that does the real work.
    context
        What your `client_fn` was given. Have it return `LatencyClient(...).to_client()`.
    fleet
        The devices. It, `scale` and `seed` are as for `LatencyMod`.

    Examples
    --------
    Four steps of 2.5 seconds, played a hundred times as fast:

    >>> from flwr.app import Context, RecordDict
    >>> from flwr.client import NumPyClient
    >>> from fedext import Fleet
    >>> from fedext.clients import LatencyClient
    >>> class Instant(NumPyClient):
    ...     def fit(self, parameters, config):
    ...         return parameters, 10, {"compute-seconds": 0.0}
    >>> context = Context(run_id=1, node_id=0, node_config={"partition-id": 0}, state=RecordDict(), run_config={})
    >>> LatencyClient(Instant(), context, Fleet.scripted([2.5]), scale=0.01).fit([], {"local-steps": 4})
    ([], 10, {'compute-seconds': 0.1})
    """

    def __init__(self, client: NumPyClient, context: Context, fleet: Fleet, scale: float = 1.0, seed: int = 0) -> None:
        self._client, self._context, self._latency = client, context, LatencyMod(fleet, scale, seed)

    def fit(self, parameters: list[Any], config: dict[str, Any]) -> tuple[list[Any], int, dict[str, Any]]:
        if is_virtual(config):
            return self._client.fit(parameters, config)
        task = _PacedTask(self._latency, self._context, config, _bytes_of(parameters, config))
        if keys.RUN_SECONDS not in config:
            task.offline = _NEVER
        if absence := task.absence():
            raise ConnectionError(absence)
        arrays, examples, metrics = self._client.fit(parameters, config)
        if failure := task.wait_out(metrics, examples, _bytes_of(arrays, metrics)):
            raise ConnectionError(failure)
        return arrays, examples, metrics

    def evaluate(self, parameters: list[Any], config: dict[str, Any]) -> tuple[float, int, dict[str, Any]]:
        if type(self._client).evaluate is NumPyClient.evaluate:  # its stand-in would report a loss of 0
            raise NotImplementedError(f"{type(self._client).__name__} does not implement evaluate")
        return self._client.evaluate(parameters, config)

    def get_parameters(self, config: dict[str, Any]) -> list[Any]:
        return self._client.get_parameters(config)

    def get_properties(self, config: dict[str, Any]) -> dict[str, Any]:
        return self._client.get_properties(config)


def _bytes_of(arrays: list[Any], values: Mapping[str, Any]) -> int:
    return records.bulk_bytes(values) + sum(int(array.nbytes) for array in arrays)


class _PacedTask:
    def __init__(self, latency: LatencyMod, context: Context, config: Mapping[str, Any], size: int) -> None:
        self._started, self._scale = time.monotonic(), latency.scale
        self._config, self._meter = keys.with_hyphens(config), WorkMeter(context.run_config)
        index = context.node_config.get("partition-id")
        if not isinstance(index, int) or not 0 <= index < len(latency.fleet):
            raise SettingError(f"The fleet has {len(latency.fleet)} devices, but this node's partition-id is {index}.")
        # Flower's own node starts a new process for each message, so only the state can count tasks.
        is_first, device = _STATE_KEY not in context.state, latency.fleet[index]
        past: Any = context.state.setdefault(_STATE_KEY, MetricRecord({"tasks": 0, "since": time.time()}))
        now = config.get(keys.RUN_SECONDS, time.time() - past["since"]) / self._scale
        # The next absence, in the fleet's seconds from now.
        self.offline = [at - now for at in device.availability.next_absence(now)] if device.availability else _NEVER
        # Flower's simulation forgets the state of a client that raises, so a seeded dropout would repeat for ever.
        self._conditions = device.conditions(latency.seed, index, past["tasks"], now, 1 + secrets.randbits(62))
        past["tasks"] += not config.get(keys.PROBE) and not self.absence()
        self._download = self._conditions.download_seconds(size) + is_first * device.startup_seconds

    def absence(self, seconds: float = 0.0) -> str | None:
        """Return the error, if the device has gone offline within so many of its seconds."""
        if self.offline[0] > seconds:
            return None
        return AWAY.format(max(0.0, self._started + self.offline[1] * self._scale - time.monotonic()))

    def wait_out(self, metrics: MutableMapping[str, Any], examples: float | None, size: int) -> str | None:
        """Sleep for what the real work has left of the device's time. Return the error, if the reply is lost."""
        conditions, reported = self._conditions, {**metrics, keys.NUM_EXAMPLES: examples}
        if keys.LOCAL_STEPS in metrics:  # the task is over, so the steps that were done are known
            self._config[keys.LOCAL_STEPS] = metrics[keys.LOCAL_STEPS]
        work = self._meter.measure(0, self._config, reported, conditions.batch_size is not None)
        compute = conditions.compute_seconds(work.steps, work.batch_size)
        if keys.COMPUTE_SECONDS in metrics:
            metrics[keys.COMPUTE_SECONDS] = max(float(metrics[keys.COMPUTE_SECONDS]), compute * self._scale)
        lost, seconds = conditions.drops_after, self._download + compute
        seconds = seconds + conditions.upload_seconds(size) if lost is None else lost * seconds
        time.sleep(max(0.0, self._started + min(seconds, self.offline[0]) * self._scale - time.monotonic()))
        if self.offline[0] < seconds:
            return self.absence(seconds)
        return None if lost is None else _DROPPED
