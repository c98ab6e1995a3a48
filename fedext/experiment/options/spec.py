"""The settings of an experiment. This module imports nothing heavy, so that `--help` is quick."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal

STRATEGIES = (
    *("fedavg", "fedprox", "fedavgm", "fedadagrad", "fedadam", "fedyogi", "adaptive-fedprox"),
    *("fedadm", "asypfl", "fedasync", "fedbuff", "timelyfl", "compass", "fedcompass"),
)
DEMO_STRATEGIES = ("fedavg", "fedavgm", "fedadm", "asypfl", "fedasync", "fedbuff", "timelyfl", "compass")
APP_STRATEGIES = ("fedavg", "fedavgm", "fedasync", "fedbuff")  # these ask nothing of a client
APP_CLIENTS, APP_ROUNDS = 10, 10
LOCAL_NODES = 3
FLEETS = ("phones", "silos", "equal")
STACKING = {"auto": None, "on": True, "off": False}
METRICS = ("accuracy", "loss", "perplexity", "personal-accuracy", "personal-loss")
AUGMENTATIONS = ("none", "crop", "flip", "crop-flip")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
NO_TARGET: Final = "none"
MAX_DEFAULT_CONCURRENCY = 20

# A file may give lists of these. Training is tuned for each strategy, and each condition is a comparison of its own.
TRAINING = ("local_steps", "local_epochs", "batch_size", "lr", "lr_schedule", "momentum", "weight_decay", "augment")
CONDITIONS = ("dataset", "partition", "model", "fleet", "availability", "bandwidth", "clients", "concurrency")


@dataclass(frozen=True)
class Defaults:
    """What suits a data set. The default time is that of about `rounds` tasks on the slowest device.

    Without a model or a number of clients, the data decides. Without a level for the metric, there is no target.
    """

    model: str | None = None
    clients: int | None = None
    local_steps: int = 10
    batch_size: int = 16
    lr: float = 0.05
    accuracy: float | None = None
    loss: float | None = None
    rounds: int = 30
    evaluations: int = 50


DEFAULTS = {
    "digits": Defaults("mlp", 10, 10, 16, lr=0.5, accuracy=0.9, loss=0.35, rounds=25, evaluations=400),
    "fashion-mnist": Defaults("cnn", 100, 20, accuracy=0.8, loss=0.55),
    "mnist": Defaults("cnn", 100, 20),
    "cifar10": Defaults("resnet20", 100, 20),
    "cifar100": Defaults("resnet20", 100, 20),
    "synthetic": Defaults("linear", local_steps=20, batch_size=10, lr=0.01),
    "text": Defaults("lstm", lr=1.0),
    "speech-commands": Defaults("keyword", 100, 20),
    "images": Defaults(),
}


def defaults_for(dataset: str) -> Defaults:
    return DEFAULTS.get(dataset.partition(":")[0], Defaults())


def is_table(dataset: str) -> bool:
    return dataset.lower().endswith(TABLE_SUFFIXES)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """One field for each option of the command line. None leaves the choice to the data set's defaults."""

    strategies: tuple[str, ...] = DEMO_STRATEGIES
    seeds: tuple[int, ...] = (0,)
    tuning_seeds: tuple[int, ...] = ()
    app: Path | None = None
    dataset: str = "digits"
    data_dir: Path | None = None
    label: str | None = None
    client_column: str | None = None
    ignored_columns: tuple[str, ...] = ()
    partition: str | None = None
    model: str | None = None
    client: str | None = None
    code_dir: Path | None = None
    fleet: str = "phones"
    availability: Path | None = None
    bandwidth: Path | None = None
    clients: int | None = None
    concurrency: int | None = None
    local_steps: int | None = None
    local_epochs: float | None = None
    batch_size: int | None = None
    lr: float | None = None
    lr_schedule: str | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    augment: str | None = None
    rounds: int | None = None
    max_seconds: float | None = None
    timeout: float | None = None
    metric: str | None = None
    target: float | Literal["none"] | None = None
    stop_at_target: bool = False
    evaluate_every: int | None = None
    evaluations: int | None = None
    fraction_evaluate: float | None = None
    tensorboard: Path | None = None
    on_event: str | None = None
    device: str = "cpu"
    workers: int = 0
    ray_address: str | None = None
    stack: str = "auto"
    resume: bool = False
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by strategy, from a file
    lists: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # by field, of TRAINING and CONDITIONS
