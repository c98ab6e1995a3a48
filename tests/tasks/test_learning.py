"""Each kind of data trains its model under TimelyFL, with a device that is too slow for all the layers."""

import pytest
from flwr.app import ConfigRecord

from fedext import Fleet, simulate
from fedext.clients import TorchClient
from fedext.fleet import Device
from fedext.strategies import TimelyFL
from fedext.tasks.datasets import load, share_out
from fedext.tasks.models import model_builder
from tests.tasks.files import write_images, write_speech


def write_text(folder):
    for number in range(3):
        (folder / f"{number}.txt").write_text("abc" * 270)
    return folder


@pytest.mark.parametrize(
    ("dataset", "write", "partition", "model", "lr", "batch_size", "rounds"),
    [
        ("text", write_text, "natural", "lstm", 1.0, 2, 8),
        ("speech-commands", write_speech, "natural", "keyword", 0.1, 2, 8),
        ("images", lambda folder: write_images(folder, each=10), "iid", "cnn", 0.05, 2, 8),
        # Batch norm's running statistics take this long to settle, in plain PyTorch too.
        pytest.param(
            "images",
            lambda folder: write_images(folder, each=30),
            "iid",
            "resnet20",
            0.01,
            8,
            40,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_easy_task_is_learnt(tmp_path, dataset, write, partition, model, lr, batch_size, rounds):
    data, events = load(dataset, write(tmp_path)), []
    build = model_builder(model, data.input_shape, data.classes, data.example.dtype)
    client = TorchClient(build, share_out(data, partition, 3, 0)[0], device="cpu")
    result = simulate(
        TimelyFL(max_epochs=1),
        client,
        client.initial_arrays(),
        Fleet([Device(seconds_per_step=seconds) for seconds in (1, 2, 3)]),
        num_rounds=rounds,
        train_config=ConfigRecord({"lr": lr, "batch-size": batch_size}),
        evaluate_fn=client.evaluate_fn(data.test),
        on_event=events.append,
    )
    assert len({event["bytes"] for event in events if event["kind"] == "arrival" and event["bytes"] > 1000}) > 1
    assert result.evaluate_metrics_serverapp[rounds]["accuracy"] > 0.9
