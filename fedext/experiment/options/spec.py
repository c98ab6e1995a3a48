"""The options of an experiment, each declared once.

The command line, experiment files, sweeps, a run's digest, what a device is told and the reference (`make docs`) all
follow from these declarations. A new option's default must give the old behaviour, since no stored run mentions it.
"""

# ruff: noqa: RUF009  (the calls among Spec's defaults return dataclass fields)

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fedext.core.checks import MAX_DEVICES
from fedext.experiment.options import names
from fedext.experiment.options.values import (
    PRIVACY,
    SCHEDULES,
    compression_method,
    name_among,
    number,
    positive,
    privacy,
    reference,
    schedule,
    switch,
    whole,
)

MAX_DEFAULT_CONCURRENCY, LOCAL_NODES = 20, 3


@dataclass(frozen=True)
class Option:
    """One with a tuple as its default can be repeated, and one that `switch` parses takes no value.

    Attributes
    ----------
    help, usual
        What it means, and what happens without it, in Markdown.
    name, flag
        Its field of `Spec`, and its name for users if that is not the field's with hyphens.
    lists
        A file may give a list of values, which is "tuned" for each strategy, or makes a "condition" of each.
    in_digest
        Whether it tells runs apart. One that does not changes no result, or counts by what it names.
    others
        The field that takes all but the last of several values.
    with_app, deployed
        Whether it has any effect on an `--app`, and on real devices.
    on_client
        The clients' `Recipe` reads it, on a device too, unless it has its default or the value `neutral`.
    """

    group: str
    parse: Callable[[str], Any]
    metavar: str
    help: str
    usual: str = ""
    _: KW_ONLY
    default: Any = None
    name: str = ""
    flag: str = ""
    lists: Literal["tuned", "condition"] | None = None
    others: str = ""
    in_digest: bool = True
    with_app: bool = True
    deployed: bool = True
    on_client: bool = False
    neutral: Any = None

    @property
    def is_repeatable(self) -> bool:
        return isinstance(self.default, tuple)


def _declare(*arguments: Any, **keywords: Any) -> Any:
    option = Option(*arguments, **keywords)
    return field(default=option.default, metadata={"option": option})


def _listed(choices: Any) -> str:
    return ", ".join(f"`{choice}`" for choice in choices)


_task = partial(_declare, "data and model", with_app=False)
_lora = partial(_task, lists="condition", on_client=True)
_fleet = partial(_declare, "simulated devices", lists="condition")
_trace = partial(_fleet, Path, "FILE", in_digest=False, deployed=False)
_training = partial(_declare, "training", lists="tuned", with_app=False)
_length = partial(_declare, "length and evaluation")
_tuning = partial(_declare, "tuning", in_digest=False, deployed=False)
_live = partial(_declare, "live metrics", in_digest=False)
_host = partial(_declare, "seeds and hardware", deployed=False)
_seed = partial(_host, whole(0, 2**63 - 1), "N", in_digest=False)
_BY_DATA = "suits the data"


@dataclass(frozen=True, kw_only=True)
class Spec:
    """An experiment. None leaves the choice to the data set's defaults."""

    # fmt: off
    app: Path | None = _task(
        Path, "FOLDER", "an [existing Flower app](docs/reference/comparing-an-app.md), which brings its own data, "
        "model and training", with_app=True, in_digest=False)
    dataset: str = _task(
        names.dataset_name, "NAME", f"the [data set](docs/reference/data.md#data-sets): {_listed(names.DEFAULTS)}, "
        "`FILE.csv`, `hf:NAME` or `module:function`", default="digits", lists="condition", in_digest=False)
    data_dir: Path | None = _task(
        Path, "FOLDER", "the folder with the data set's files", "download into `./data`", in_digest=False)
    label: str | None = _task(str, "COLUMN", "the column of a [table](docs/reference/tables.md) to predict")
    client_column: str | None = _task(str, "COLUMN", "the column of a table that names each row's client")
    ignored_columns: tuple[str, ...] = _task(
        str, "COLUMN", "a column of a table to leave out", default=(), flag="ignore-column")
    missing_values: tuple[str, ...] = _task(
        str, "CODE", "a code for a missing value in a table, alone or as `COLUMN=CODE`", default=(),
        flag="missing-value")
    text_column: str | None = _task(
        str, "COLUMN", "the column of a table with the [text](docs/reference/pretrained.md) to predict `--label` "
        "from. Without a label, its next words are predicted")
    max_tokens: int | None = _task(whole(4, 2**20), "N", "how much of a text a pretrained model reads at once", "128")
    partition: str | None = _task(
        str, "SPLIT", "how the data is [split among the clients](docs/reference/data.md#splits): `iid`, "
        "`dirichlet:ALPHA`, `shards:K`, `unequal:SIGMA`, `natural` or `flwr:Name(...)`",
        "`natural` where the data has owners; else `dirichlet:0.5`, or without classes `iid`", lists="condition")
    model: str | None = _task(
        str, "NAME", "the [model](docs/reference/data.md#models): `linear`, `svm`, `mlp`, `cnn`, `fedavg-cnn`, "
        "`fedopt-cnn`, `resnet20`, `resnet18-gn`, `vgg11`, `lstm`, `keyword`, `torchvision:NAME`, "
        "[`hf:NAME`](docs/how-to/fine-tune.md) or `module:function`", _BY_DATA, lists="condition")
    lora_rank: int | None = _lora(
        whole(1, 4096), "R", "train and send only [LoRA adapters](docs/reference/pretrained.md) of this rank, and a "
        "new head", "all weights train")
    lora_alpha: float | None = _lora(positive, "A", "scale the adapters by A / R", "twice the rank")
    lora_targets: tuple[str, ...] = _lora(
        str, "LAYER", "the name of the layers that get adapters", "PEFT's choice, or else all linear layers",
        default=(), flag="lora-target", lists=None)
    client: str | None = _task(
        reference, "CLASS", "a [client of your own](docs/reference/experiment-files.md#code-of-your-own) in the place "
        "of TorchClient, as `module:Class`", on_client=True)
    code_dir: Path | None = _task(
        Path, "FOLDER", "a further folder in which to look for your modules", "beside the experiment file",
        with_app=True, in_digest=False)

    fleet: str = _fleet(
        str, "NAME", f"the simulated devices: {_listed(names.FLEETS)} or a [CSV file](docs/how-to/describe-devices.md)",
        default="phones", in_digest=False, deployed=False)
    availability: Path | None = _trace(
        "a [trace](docs/reference/fleets.md#availability-traces) of when devices are online")
    bandwidth: Path | None = _trace("a [table of link speeds](docs/reference/fleets.md#links)")
    step_time: str = _fleet(
        name_among(("given", "counted")), "HOW", "whether a step's time is `given` by the fleet for any model, or "
        "scaled to the model's [`counted` operations](docs/reference/fleets.md#steps-that-follow-the-model)",
        default="given", with_app=False, deployed=False)
    clients: int | None = _fleet(
        whole(1, MAX_DEVICES), "N", "the number of clients, up to ten million", f"the fleet file's rows, or {_BY_DATA}")
    concurrency: int | None = _fleet(
        whole(1), "N", "how many clients train at once", f"all; simulated, up to {MAX_DEFAULT_CONCURRENCY}")
    faulty: float | None = _fleet(
        number("a share of at least 0 and below 1", lambda value: 0 <= value < 1), "SHARE",
        "the share of the clients that send [bad updates](docs/how-to/protect.md#survive-faulty-nodes)", "0",
        deployed=False)
    fault: str = _fleet(
        name_among(("flip", "noise")), "HOW", "`flip` reverses a faulty client's update, and `noise` gives it a random "
        "direction. Both make it ten times as long", default="flip", deployed=False)

    strategies: tuple[str, ...] = _training(
        names.strategy_name, "NAME", "a [strategy](docs/reference/options.md#strategy-names): "
        f"{_listed(names.STRATEGIES)} or `module:Class`", "depends on the command", default=names.DEMO_STRATEGIES,
        flag="strategy", lists=None, with_app=True, in_digest=False)
    local_steps: int | None = _training(whole(1), "N", "how many steps a client takes in one task", _BY_DATA)
    local_epochs: float | None = _training(
        positive, "N", "how many passes over its data a client makes in one task, in the place of `--local-steps`")
    batch_size: int | None = _training(whole(1), "N", "how many examples a step uses", _BY_DATA)
    optimizer: str | None = _training(
        name_among(names.OPTIMIZERS), "NAME", f"the clients' optimiser: {_listed(names.OPTIMIZERS)}. It starts afresh "
        "in each task", "`sgd`; for a pretrained model, `adamw`", on_client=True)
    lr: float | None = _training(positive, "RATE", "the clients' learning rate", "suits the data and the optimiser")
    lr_schedule: str | None = _training(
        schedule, "FORM", f"how that rate [changes by version](docs/reference/options.md#rate-schedules): {SCHEDULES}")
    momentum: float | None = _training(
        number("a number of at least 0 and below 1", lambda value: 0 <= value < 1), "M",
        "the momentum of the clients' SGD. It starts afresh in each task", "0", on_client=True, neutral=0)
    weight_decay: float | None = _training(
        number("a number of at least 0", lambda value: value >= 0), "D", "the weight decay of the clients' optimiser",
        "0", on_client=True, neutral=0)
    clip_norm: float | None = _training(
        positive, "NORM", "shorten the gradient of a client's step to this length", "no limit", on_client=True)
    mixed_precision: str | None = _training(
        name_among(("none", "bfloat16", "float16")), "TYPE", "have the clients compute in `bfloat16` or `float16`. "
        "The weights keep their own type", "`none`", on_client=True, neutral="none")
    augment: str | None = _training(
        name_among(("none", "crop", "flip", "crop-flip")), "HOW", "`crop` shifts an image by up to an eighth of its "
        "side, `flip` mirrors it, and `crop-flip` does both", "`none`", on_client=True,
        neutral="none")
    compression: str | None = _training(
        compression_method, "HOW", "[compress the uploads](docs/how-to/send-less.md) to `float16` or `int8`, or with "
        "`topk:SHARE` to the largest changes alone", "`none`", lists="condition", with_app=True)
    privacy: str | None = _training(
        privacy, "BUDGET", f"[central differential privacy](docs/how-to/protect.md), such as `{PRIVACY}`", "`none`",
        lists="condition", with_app=True)

    tune: int | None = _tuning(
        whole(0, 1000), "N", "[search](docs/reference/tuning.md) for each strategy's best setting with this many runs",
        "0: only a file's lists")
    tuning_keys: tuple[str, ...] = _tuning(
        str, "KEY", "a number in an app's config to search too, alone or as `KEY=LOW:HIGH`",
        default=(), flag="tune-key")
    ablations: tuple[str, ...] = _tuning(
        str, "NAME", "a setting whose list is [not tuned, but reported](docs/how-to/run-a-study.md#ablations) value by "
        "value", default=(), flag="ablate")

    max_seconds: float | None = _length(
        positive, "S", "how long each run lasts, in simulated or real seconds",
        "30 of the longest tasks on the slowest device; 25 on digits", in_digest=False)
    rounds: int | None = _length(
        whole(1), "N", "how many versions of the model the first strategy makes. Any others get the time that it took",
        in_digest=False)
    timeout: float | None = _length(
        positive, "S", "the seconds after which a task counts as failed", "none; on real devices, 3600")
    metric: str | None = _length(
        str, "NAME", f"the [metric](docs/reference/metrics.md) to rank by: {_listed(names.METRICS)}, "
        "`module:function`, or any that an app reports. After `personal-` or `worst-tenth-`, the clients measure it",
        "the first that fits; for text, `perplexity` or `word-perplexity`")
    also_metrics: tuple[str, ...] = _length(
        str, "NAME", "a further metric to report", default=(), flag="also-metric", on_client=True)
    better: str | None = _length(
        name_among(("lower", "higher")), "WAY", "whether `lower` or `higher` values of your own metric are better",
        "what its name tells, if it does", in_digest=False)
    target: float | Literal["none"] | None = _length(
        names.target_level, "LEVEL", "rank the runs by their time to this level of the metric, or with `none` by its "
        "final value. Of several levels, all are reported and the last ranks",
        "accuracy 0.9 or loss 0.35 on digits, 0.8 or 0.55 on Fashion-MNIST, otherwise none", others="other_targets")
    stop_at_target: bool = _length(switch, "", "end each run once it meets the target", default=False, with_app=False)
    evaluate_every: int | None = _length(
        whole(0), "N", "how many versions lie between the server's evaluations; with 0, it evaluates only at the end",
        "`--evaluations` of them, spread over the run")
    evaluations: int | None = _length(
        whole(1), "N", "the most evaluations in a run, spread evenly, on the server and on the clients alike",
        "50; 400 on digits")
    fraction_evaluate: float | None = _length(
        number("a share from 0 to 1", lambda value: 0 <= value <= 1), "SHARE",
        "the share of the clients that also evaluate on their own test data",
        "1 for `asypfl` or a personal metric, else 0")

    tensorboard: Path | None = _live(Path, "FOLDER", "write [live metrics](docs/how-to/log-metrics.md) there")
    on_event: str | None = _live(
        reference, "FUNCTION", "a `module:function` that takes a run's name and returns a callback for its events. "
        "Runs made side by side on workers send theirs as they end")

    seeds: tuple[int, ...] = _seed(
        "a seed, which fixes the split, the model, the fleet and the run", "0", default=(0,), flag="seed",
        deployed=True)
    tuning_seeds: tuple[int, ...] = _seed(
        "a seed for the runs that tune", "as `--seed`; with `--tune`, others from 1000 on", default=(),
        flag="tuning-seed")
    device: str = _host(
        str, "NAME", "where to train: `cpu`, `cuda`, `cuda:N` or `auto`", default="cpu", with_app=False)
    workers: int = _host(
        whole(0, 10_000), "N", "train on this many Ray actors. They take seconds to start, and never change a result "
        "on the CPU", "0, which [needs no Ray](docs/how-to/simulate.md#use-more-hardware)", default=0, in_digest=False)
    ray_address: str | None = _host(
        str, "HOST:PORT", "join this [Ray cluster](docs/reference/simulation.md#ray) from one of its machines, by "
        "default with a worker for each of its CPUs", in_digest=False)
    stack: str = _host(
        name_among(names.STACKING), "WHEN", "whether to [train many clients as one batch]"
        f"(docs/reference/simulation.md#stacked-training): {_listed(names.STACKING)}", default="auto", with_app=False)
    # fmt: on

    resume: bool = False
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by strategy, from a file
    lists: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # by field
    other_targets: tuple[float, ...] = ()
    conditions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by name, the fields that each sets
    condition: Mapping[str, Any] = field(default_factory=dict, compare=False)  # what tells it from the study's others
    place: int = field(default=0, compare=False)
    objects: Mapping[str, tuple[Any, int]] = field(default_factory=dict, compare=False)  # from Python, by reference

    def given(self) -> dict[Option, Any]:
        """Return the options that do not have their defaults."""
        values = {option: self.lists.get(name, getattr(self, name)) for name, option in OPTIONS.items()}
        return {option: value for option, value in values.items() if value != option.default}


OPTIONS: dict[str, Option] = {
    one.name: replace(option, name=one.name, flag=option.flag or one.name.replace("_", "-"))
    for one in fields(Spec)
    if (option := one.metadata.get("option"))
}


def several(option: Option, values: Sequence[Any]) -> dict[str, Any]:
    """Return the fields that these values of an option with `others` set."""
    return {option.name: values[-1], option.others: tuple(one for one in dict.fromkeys(values) if one != values[-1])}


TRAINING = tuple(name for name, option in OPTIONS.items() if option.lists == "tuned")
CONDITIONS = tuple(name for name, option in OPTIONS.items() if option.lists == "condition")
