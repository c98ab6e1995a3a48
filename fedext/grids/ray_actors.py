"""Each worker is a Ray actor, and the actors are spread over the cluster's machines.

- Every machine needs fedext installed. Python modules of your own that a machine lacks are sent to it, if they have
  been imported by the time that the actors start. Other files are not.
- The ClientApp and its data go to each actor once, and each version of the model goes to Ray's object store once. A
  slice of a tensor travels without the rest of that tensor.
- Actors share the cluster's GPUs evenly, and each sees its own as `cuda:0`. A `TorchClient` whose device is `cpu`, or
  `cuda:1` and above, asks for none.
- An actor that dies is replaced, and its task runs again with the same result. That also holds if a machine other than
  the head is lost. A task that kills four actors in a row ends the run. Ray's notice that a restart may lose its
  arguments does not apply, since fedext keeps them.
- If a study is tuned, or has at least as many runs as workers, `fedext compare` gives each worker whole runs, and each
  appears once it has finished. With `--app` it always shares out single tasks.
"""

import gc
import io
import sys
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import ActorUnavailableError, ObjectLostError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fedext.core.errors import RunError, SettingError
from fedext.grids.shipping import Sources
from fedext.grids.threads import limited_threads
from fedext.wire import flower

_START_SECONDS = 600
_RERUNS = 3


_Pickler: Any = cloudpickle.CloudPickler


class _Packer(_Pickler):  # type: ignore[misc]
    """Pickle sends each tensor with all the storage behind it, so a hundred slices would send a data set as often."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._first: dict[tuple[Any, ...], Any] = {}

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if not (torch and type(value) is torch.Tensor and value.layout == torch.strided and not value.requires_grad):
            return super().reducer_override(value)
        view = value.data_ptr(), value.device, value.dtype, value.shape, value.stride()
        if (first := self._first.setdefault(view, value)) is not value and value.numel():
            return torch.detach, (first,)
        is_slice = value.nbytes < value.untyped_storage().nbytes()
        return value.clone().__reduce_ex__(self.proto) if is_slice else NotImplemented


def packed(held: object) -> bytes:
    _Packer(file := io.BytesIO()).dump(held)
    return file.getvalue()


class Actor:
    """Holds one object, such as a ClientApp with its data, for as long as it lives."""

    def __init__(self, shipped: list[Any], path: list[str], threads: int) -> None:
        held, sources = ray.get(shipped)
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        sys.meta_path.append(cloudpickle.loads(sources))
        self._for_life = ExitStack()
        self._for_life.enter_context(flower.server_identity())
        self._for_life.enter_context(limited_threads(threads))
        self.held = cloudpickle.loads(held)
        gc.freeze()  # or each full collection would walk through PyTorch

    def ready(self) -> None:
        pass


class Actors:
    """Ray replaces an actor that dies, and runs its calls again. `load` counts each one's unfinished calls."""

    def __init__(self, kind: type[Actor], held: object, count: int, threads: int, shares_gpus: bool = True) -> None:
        try:
            self._shipped = ray.put(packed(held))  # kept, as the sources are, for a replacement
        except Exception as error:
            raise SettingError(
                f"The ClientApp cannot be sent to workers ({error}). Create such objects inside its handlers, "
                "or use workers=0."
            ) from error
        self._sources = ray.put(cloudpickle.dumps(Sources.imported()))
        gpus = min(count, int(ray.cluster_resources().get("GPU", 0))) if shares_gpus else 0
        # Left to itself, Ray fills one GPU with fractions before it takes the next.
        self._gpus = ray.util.placement_group([{"GPU": 1}] * gpus, "SPREAD") if gpus else None
        # The caller has chosen the count, and a Ray with fewer CPUs would wait for ever.
        remote: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=_RERUNS)(kind)
        arguments = [self._shipped, self._sources], sys.path, threads
        self.load = {remote.options(**self._place(index, count, gpus)).remote(*arguments): 0 for index in range(count)}
        self._running: dict[Any, Any] = {}  # Ray's future -> its actor
        self._calls: dict[Any, tuple[Any, str, tuple[Any, ...]]] = {}  # until the result is taken

    def wait_until_ready(self) -> None:
        try:
            ray.get([actor.ready.options(max_task_retries=-1).remote() for actor in self.load], timeout=_START_SECONDS)
        except RayError as error:
            raise RunError(f"The workers did not start: {error}") from None

    def call(self, method: str, *arguments: Any) -> Any:
        """Start a call on the least busy actor, and return its future."""
        actor = min(self.load, key=self.load.__getitem__)
        future = getattr(actor, method).remote(*arguments)
        self.load[actor] += 1
        self._running[future], self._calls[future] = actor, (actor, method, arguments)
        return future

    def finished(self, block: bool) -> list[Any]:
        count, timeout = (1, None) if block else (len(self._running), 0)
        futures = ray.wait(list(self._running), num_returns=count, timeout=timeout)[0] if self._running else []
        for future in futures:
            self.load[self._running.pop(future)] -= 1
        return list(futures)

    def result(self, future: Any, what: str) -> Any:
        actor, method, arguments = self._calls.pop(future)
        try:
            for _ in range(_RERUNS):
                # Ray uses up a call's retries sooner than it notices that a machine is gone, and moves the actor.
                with suppress(ActorUnavailableError, ObjectLostError):
                    return ray.get(future)
                self.wait_until_ready()
                future = getattr(actor, method).remote(*arguments)
            return ray.get(future)
        except RayTaskError as error:
            raise RunError(f"A worker failed on {what}: {error.cause!r}\n{error.traceback_str}") from None
        except RayError as error:
            raise RunError(f"Workers keep dying on {what}. Use workers=0 to see why. {error}") from None

    def forget(self, future: Any) -> None:
        """Do without its result."""
        self._calls.pop(future, None)

    def close(self) -> None:
        for actor in self.load:
            ray.kill(actor)
        if self._gpus:
            ray.util.remove_placement_group(self._gpus)

    def _place(self, index: int, count: int, gpus: int) -> dict[str, Any]:
        if self._gpus is None:
            # Ray ignores SPREAD, and picks a machine at random, for an actor that asks for nothing.
            return {"scheduling_strategy": "SPREAD", "memory": 1}
        own = PlacementGroupSchedulingStrategy(self._gpus, placement_group_bundle_index=index % gpus)
        return {"scheduling_strategy": own, "num_gpus": 1 / count}


def takes_any_gpu(device: str) -> bool:
    """An actor that is given a GPU sees it alone, as cuda:0. So a higher number can only mean the machine's own."""
    return device in ("auto", "cuda", "cuda:0")
