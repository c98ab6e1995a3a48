"""Fixes the number of threads for numerical work. It changes the order of sums, and so the last bits."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from fedext.core.errors import SettingError

_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
CORES_VARIABLE = "FEDEXT_CORES"
_MAX_CORES = 8  # threads share one interpreter between PyTorch's calls


def free_cores() -> int:
    """Count the cores that stacks and forks may use. A worker has one, as the other workers have the rest."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        return 1
    if given := os.getenv(CORES_VARIABLE, "").strip():
        if not (given.isdecimal() and int(given)):
            raise SettingError(f"{CORES_VARIABLE} must be a whole number of at least 1, not {given!r}.")
        return int(given)
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MAX_CORES)


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    with ExitStack() as restore:
        # The variables reach libraries that are loaded later, the calls those that are loaded already.
        restore.enter_context(environment(dict.fromkeys(_VARIABLES, str(count))))
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.enter_context(threadpool_limits(count))
        if torch:
            torch.set_num_threads(count)
        yield


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
