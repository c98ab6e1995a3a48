"""A pool of Ray actors."""

import gc
import math
import sys
from contextlib import ExitStack
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from fedext.core.errors import RunError, SettingError
from fedext.grids.threads import limited_threads
from fedext.wire import flower

_START_SECONDS = 600
_RERUNS = 3


class Actor:
    """Holds one object, such as a ClientApp with its data, for as long as it lives."""

    def __init__(self, held: bytes, path: list[str], threads: int) -> None:
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        self._for_life = ExitStack()
        self._for_life.enter_context(flower.server_identity())
        self._for_life.enter_context(limited_threads(threads))
        self.held = cloudpickle.loads(held)
        gc.freeze()  # or each full collection would walk through PyTorch

    def ready(self) -> None:
        pass


class Actors:
    """Ray replaces an actor that dies, and runs its calls again. `load` counts each one's unfinished calls."""

    def __init__(self, kind: type[Actor], held: object, count: int, threads: int) -> None:
        try:
            self._shipped = ray.put(cloudpickle.dumps(held))  # a replacement needs it too
        except Exception as error:
            raise SettingError(
                f"The ClientApp cannot be sent to workers ({error}). Create such objects inside its handlers, "
                "or use workers=0."
            ) from error
        gpus = ray.cluster_resources().get("GPU", 0)
        remote: Any = ray.remote(
            num_cpus=0,  # the caller has chosen the count, and a Ray with fewer CPUs would wait for ever
            memory=1,  # Ray ignores SPREAD, and picks a machine at random, for an actor that asks for nothing
            num_gpus=1 / math.ceil(count / gpus) if gpus else 0,
            scheduling_strategy="SPREAD",
            max_restarts=-1,
            max_task_retries=_RERUNS,
        )(kind)
        self.load = {remote.remote(self._shipped, sys.path, threads): 0 for _ in range(count)}
        self._running: dict[Any, Any] = {}  # Ray's future -> its actor

    def wait_until_ready(self) -> None:
        try:
            ray.get([actor.ready.remote() for actor in self.load], timeout=_START_SECONDS)
        except RayError as error:
            raise RunError(f"The workers did not start: {error}") from None

    def call(self, method: str, *arguments: Any) -> Any:
        """Start a call on the least busy actor, and return its future."""
        actor = min(self.load, key=self.load.__getitem__)
        future = getattr(actor, method).remote(*arguments)
        self.load[actor] += 1
        self._running[future] = actor
        return future

    def finished(self, block: bool) -> list[Any]:
        count, timeout = (1, None) if block else (len(self._running), 0)
        futures = ray.wait(list(self._running), num_returns=count, timeout=timeout)[0] if self._running else []
        for future in futures:
            self.load[self._running.pop(future)] -= 1
        return list(futures)

    def close(self) -> None:
        for actor in self.load:
            ray.kill(actor)


def result_of(future: Any, what: str) -> Any:
    try:
        return ray.get(future)
    except RayTaskError as error:
        raise RunError(f"A worker failed on {what}: {error.cause!r}\n{error.traceback_str}") from None
    except RayError as error:
        raise RunError(f"Workers keep dying on {what}. Use workers=0 to see why. {error}") from None
