"""On a CPU, a seed gives the same model and the same event log, bit for bit, for any number of workers or cores.

That holds on one machine, with the same library versions and the same `threads`, which changes the order of sums.
[Stacking](docs/reference/simulation.md#stacked-training) changes each update by rounding error, and so does a faster
product with frozen weights on AMD's processors. Whether either is used never depends on a timing.

- The global generators of Python, NumPy and PyTorch are seeded around each task, from the seed, the node and the task's
  number. They are put back afterwards.
- A client must keep what it remembers in `context.state`, and not in globals.
- Evaluation has random numbers of its own, so turning it on changes nothing else.
- A device's n-th task meets the same variations under every strategy, which makes comparisons fair.

On a GPU, a seed gives the same schedule, batches and dropout masks, and updates that are equal but for rounding. cuDNN
convolves with 10 bits (TF32) and adds in no fixed order, and [a deep model magnifies that](docs/performance.md). For
runs that repeat exactly, set `torch.backends.cudnn.deterministic = True` and `torch.backends.cudnn.allow_tf32 = False`.
"""

import importlib.util
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch for a block, and put them back afterwards."""
    with ExitStack() as restore:
        restore.enter_context(_preserving_python_and_numpy())
        random.seed(seed)
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
        if torch := sys.modules.get("torch"):
            _seed_torch(torch, seed, restore)
        else:
            watcher = _TorchImportWatcher(lambda torch: _seed_torch(torch, seed, restore))
            sys.meta_path.insert(0, watcher)
            restore.callback(sys.meta_path.remove, watcher)
        yield


@contextmanager
def _preserving_python_and_numpy() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _seed_torch(torch: Any, seed: int, restore: ExitStack) -> None:
    # torch.manual_seed would also queue a call for each kind of device, which takes far longer than a small task.
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    elif torch.cuda.is_available():
        # A seed waits for CUDA to start, and only the latest seed counts. So a block must put back the one around it.
        restore.callback(torch.cuda.manual_seed_all, torch.initial_seed())
        torch.cuda.manual_seed_all(seed)
    for generator in generators:
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)


class _TorchImportWatcher(MetaPathFinder):
    """Calls back as soon as torch has been imported, for a client that imports it inside its handler."""

    def __init__(self, on_import: Callable[[ModuleType], None]) -> None:
        self._on_import = on_import
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                with _preserving_python_and_numpy():  # the import must not use up the task's draws
                    execute(module)
                self._on_import(module)

            spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec
