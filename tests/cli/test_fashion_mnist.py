import os
from pathlib import Path

import pytest

from fedext.cli import main
from tests.report.runs import read_csv

FOLDER = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))


@pytest.mark.slow
@pytest.mark.skipif(not FOLDER.is_dir(), reason="set FASHION_MNIST_DIR to the folder of the idx files")
def test_a_cnn_on_100_phones_reaches_80_percent_in_process_and_on_ray(tmp_path):
    for workers in "02":
        options = ["--dataset", "fashion-mnist", "--data-dir", str(FOLDER), "--stop-at-target", "--workers", workers]
        assert main(["run", *options, "--out", str(tmp_path / workers)]) == 0
        assert float(read_csv(tmp_path / workers / "summary.csv")[0]["final_accuracy"]) >= 0.8
    in_process, on_ray = ((tmp_path / workers / "fedbuff-seed0" / "model.npz").read_bytes() for workers in "02")
    assert in_process == on_ray
