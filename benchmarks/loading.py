"""Loading and splitting at one size and at ten times that: python -m benchmarks.loading [CASE ...]

Each measurement is made in a process of its own, on one thread, after a small run that pays for the imports. Time is
CPU time, and memory is the rise of the resident peak. Linux only.
"""

import argparse
import ctypes
import multiprocessing
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from scipy.io import wavfile
from torch.utils.data import TensorDataset

from fedext.tasks.datasets import Data, load, share_out
from fedext.tasks.loaders.synthetic import synthetic
from fedext.tasks.references import import_extra
from fedext.tasks.table import read_table_data

Prepare: TypeAlias = Callable[[Path, int], Callable[[], object]]  # writes data of a size, and returns what to measure

RNG = np.random.default_rng(0)
EXAMPLES_PER_CLIENT = 60


def idx(folder: Path, size: int) -> Callable[[], object]:
    for split, count in (("train", size * 6 // 7), ("t10k", size // 7)):
        for name, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))):
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            (folder / f"{split}-{name}-ubyte").write_bytes(header + RNG.integers(10, size=shape, dtype="u1").tobytes())
    return partial(load, "mnist", folder)


def cifar(folder: Path, size: int) -> Callable[[], object]:
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        pixels = RNG.integers(256, size=(size // 6, 3072), dtype="u1")
        (folder / name).write_bytes(pickle.dumps({"labels": (pixels[:, 0] % 10).tolist(), "data": pixels}, 4))
    return partial(load, "cifar10", folder)


def text(folder: Path, size: int) -> Callable[[], object]:
    for number in range(size // 4000):
        (folder / f"{number}.txt").write_bytes(RNG.integers(32, 127, 4000, dtype="u1").tobytes())
    return partial(load, "text", folder)


def speech(folder: Path, size: int) -> Callable[[], object]:
    for number in range(size):
        (word := folder / f"word{number % 5}").mkdir(exist_ok=True)
        wavfile.write(word / f"{number // 10}_nohash_{number}.wav", 16_000, RNG.integers(999, size=16_000, dtype="i2"))
    return partial(load, "speech-commands", folder)


def images(folder: Path, size: int) -> Callable[[], object]:
    for number in range(size):
        (kind := folder / f"class{number % 10}").mkdir(exist_ok=True)
        Image.fromarray(RNG.integers(256, size=(32, 32, 3), dtype="u1")).save(kind / f"{number}.jpg")
    return partial(load, "images", folder)


def table(folder: Path, size: int) -> Callable[[], object]:
    rows = np.c_[RNG.normal(size=(size, 10)), RNG.integers(2, size=size), np.arange(size) // 500]
    header = ",".join([*"abcdefghij", "outcome", "site"])
    np.savetxt(folder / "table.csv", rows, ["%.4f"] * 10 + ["%d", "site%d"], ",", header=header, comments="")
    return partial(read_table_data, folder / "table.csv", "outcome", "site")


def hugging_face(folder: Path, size: int) -> Callable[[], object]:
    datasets = import_extra("datasets", "This case")
    datasets.disable_progress_bars()
    columns = {"x": RNG.normal(size=(size, 20)), "label": RNG.integers(10, size=size)}
    datasets.Dataset.from_dict(columns).save_to_disk(folder)
    return partial(load, f"hf:{folder}", None)


def generated(folder: Path, size: int) -> Callable[[], object]:
    return partial(synthetic, "1,1", owners=size)


def split(partition: str, per_client: int, folder: Path, size: int) -> Callable[[], object]:
    examples = TensorDataset(torch.zeros(size * 5 // 4, 1), torch.from_numpy(RNG.integers(10, size=size * 5 // 4)))
    data = Data.holding_out(examples, 10, np.arange(len(examples)) // 25)
    return partial(share_out, data, partition, max(1, size // per_client), 0)


CASES: dict[str, tuple[Prepare, int, str]] = {
    "mnist": (idx, 70_000, "images"),
    "cifar10": (cifar, 6000, "images"),
    "text": (text, 4_000_000, "characters"),
    "speech-commands": (speech, 500, "clips"),
    "images": (images, 2000, "files"),
    "csv": (table, 50_000, "rows"),
    "synthetic": (generated, 100, "owners"),
    **{
        name: (partial(split, name, EXAMPLES_PER_CLIENT), 60_000, "examples, 1,000 clients")
        for name in ("iid", "dirichlet:0.5", "dirichlet:0.01", "shards:2", "unequal", "natural")
    },
}
if find_spec("flwr_datasets"):
    CASES["hf"] = (hugging_face, 50_000, "rows")
    CASES["flwr"] = (partial(split, "flwr:DirichletPartitioner(alpha=1.0)", 600), 12_000, "examples, 20 clients")


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(case: str, factor: int) -> tuple[float, float]:
    """Return seconds and megabytes."""
    prepare, size, _ = CASES[case]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
        prepare(Path(small), size // 20)()
        work = prepare(Path(folder), size * factor)
        ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse, unseen, what writing the files has freed
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        resident, start = kilobytes("VmRSS"), time.process_time()
        work()
        return time.process_time() - start, (kilobytes("VmHWM") - resident) / 1000


def in_new_process(*arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    cases = parser.parse_args().cases
    if unknown := set(cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    print("| Case | Size | Seconds | At ten times | Ratio | MB | At ten times | Ratio |\n" + "|---" * 8 + "|")
    for case in cases:
        (seconds, memory), (more_seconds, more_memory) = (in_new_process(case, factor) for factor in (1, 10))
        print(
            f"| `{case}` | {CASES[case][1]:,} {CASES[case][2]} "
            f"| {seconds:.3f} | {more_seconds:.2f} | {more_seconds / seconds:.1f} "
            f"| {memory:.0f} | {more_memory:.0f} | {more_memory / memory:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
