"""How much arithmetic two cores can do, and how much an update needs."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.work import BATCH, WORKS

_CORES = 2


def convolution() -> Callable[[], object]:
    x, kernel = (
        torch.randn(n, 128, side, side).to(memory_format=torch.channels_last) for n, side in ((8, 32), (128, 3))
    )
    return lambda: torch.conv2d(x, kernel)


def large_product() -> Callable[[], object]:
    matrix = torch.randn(1024, 1024)
    return lambda: matrix @ matrix


def thin_products() -> Callable[[], object]:
    """A step of the MLP's first layer, for a stack of ten."""
    weights, x = torch.randn(10, 200, 784), torch.randn(10, BATCH, 784)
    return lambda: weights.baddbmm_(x.bmm(weights.mT).mT, x, alpha=-1e-6)


def calls_in_a_second(call: Callable[[], object]) -> float:
    calls, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < 1:
        call()
        calls += 1
    return calls / seconds


if __name__ == "__main__":
    torch.set_num_threads(1)
    with ThreadPoolExecutor(_CORES) as pool:
        for make, operations in (
            (convolution, 2 * 8 * 30**2 * 128**2 * 9),
            (large_product, 2 * 1024**3),
            (thin_products, 4 * 10 * BATCH * 200 * 784),
        ):
            rate = statistics.median(
                sum(pool.map(calls_in_a_second, [make() for _ in range(_CORES)])) for _ in range(3)
            )
            print(f"{make.__name__}: {rate * operations / 1e9:.0f} GFLOPS")
    for name, work in WORKS.items():
        # The counter does not see into oneDNN's LSTM.
        with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:
            work.train(work.first_model(), 0)
        print(f"{name}: {counter.get_total_flops() / 1e9:.3g} GFLOP an update")
