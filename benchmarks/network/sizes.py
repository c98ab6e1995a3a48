"""Predicts a run from one with another size of model, on slow links.

As root: STEP_SECONDS=0.05 python -m benchmarks.network.sizes
"""

import logging
import tempfile
from pathlib import Path

from benchmarks.network.hosts import bad_network
from benchmarks.network.runs import NODES, RealRun, write_data

KBPS, SIZES, SECONDS = 4000, (500_000, 2_000_000), 50


def main(folder: Path) -> None:
    runs = [RealRun(folder / str(size), "fedbuff", 1.0, 10, SECONDS, size) for size in SIZES]
    with bad_network(NODES, folder, delay_ms=20, kbps=KBPS) as hosts:
        for run in runs:
            run.deploy(hosts, write_data(folder, 0))
    print("| Calibrated with | Mbit/s down, up | Overhead | Error for the other size |")
    for source, other in (runs, runs[::-1]):
        fleet = source.calibrated()
        link = f"{fleet[0].down_mbps:.2f}, {fleet[0].up_mbps:.2f} | {2 * fleet[0].latency:.2f} s"
        print(f"| {source.ballast / 1e6:g} MB | {link} | {other.prediction(fleet)} |")


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    kept = Path(tempfile.mkdtemp(prefix="fedext-network-"))
    print(f"The runs are kept in {kept}.", flush=True)
    main(kept)
