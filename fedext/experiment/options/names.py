"""Each name that `--strategy` takes stands for a class and, for some, a few arguments.

| Name | Runs |
|---|---|
| `fedavg`, `fedprox` | Flower's own `FedAvg`, and its `FedProx` with `proximal_mu=0.01` |
| `fedavgm` | `FedOpt` with `Momentum(beta=0.8)` |
| `over-selection` | The same, starting 30% more nodes than it waits for |
| `fedadagrad`, `fedadam`, `fedyogi` | `FedOpt` with `Adagrad()`, `Adam(lr=0.03)` or `Yogi(lr=0.03)` |
| `oort` | `FedOpt` with the selector `Oort()` |
| `fedasync`, `fedbuff`, `ca2fl`, `fadas`, `delayed-nesterov` | The class of that name, with its defaults |
| `timelyfl`, `scaffold`, `fednova`, `adaptive-fedprox` | The same |
| `compass` or `fedcompass` | `FedCompass` |
| `asypfl` | `AsyPFL`, with every client evaluating |
| `fedadm` | `FedADM`, with the run's time as its budget |
| `median`, `trimmed-mean` | `FedBuff` with the aggregator `Median()` or `TrimmedMean()` |
| `central`, `alone` | [Reference rows](docs/reference/studies.md#reference-rows), which do not federate |
| `module:Class` | [One of your own, or of Flower's](docs/reference/experiment-files.md#code-of-your-own) |

Flower's own loop cannot run under `fedext deploy` or `--privacy`, and would wait for nodes that are offline. In those
cases, `fedavg` runs the same arithmetic as `FedOpt()`, and `fedprox` as `AdaptiveFedProx` with a fixed mu.
"""

# The names of data sets, fleets and metrics are here too.

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from fedext.core.target import ON_CLIENTS
from fedext.experiment.options.values import is_reference, name_among, positive

# A class, and its arguments as a file would give them. Flower's own server optimisers would step batch-norm statistics.
STRATEGIES: dict[str, tuple[str, dict[str, Any]]] = {
    "fedavg": ("flwr.serverapp.strategy:FedAvg", {}),
    "fedprox": ("flwr.serverapp.strategy:FedProx", {"proximal_mu": 0.01}),
    "fedavgm": ("fedext.strategies:FedOpt", {"server_optimizer": {"type": "Momentum", "beta": 0.8}}),
    "fedadagrad": ("fedext.strategies:FedOpt", {"server_optimizer": {"type": "Adagrad"}}),
    "fedadam": ("fedext.strategies:FedOpt", {"server_optimizer": {"type": "Adam", "lr": 0.03}}),
    "fedyogi": ("fedext.strategies:FedOpt", {"server_optimizer": {"type": "Yogi", "lr": 0.03}}),
    "adaptive-fedprox": ("fedext.strategies:AdaptiveFedProx", {}),
    "fedadm": ("fedext.strategies:FedADM", {}),
    "asypfl": ("fedext.strategies:AsyPFL", {"fraction_evaluate": 1.0}),
    "fedasync": ("fedext.strategies:FedAsync", {}),
    "fedbuff": ("fedext.strategies:FedBuff", {}),
    "timelyfl": ("fedext.strategies:TimelyFL", {}),
    "compass": ("fedext.strategies:FedCompass", {}),
    "fedcompass": ("fedext.strategies:FedCompass", {}),
}
RESERVED = tuple(STRATEGIES)  # a file may use any later name as one of its own, since it could before
STRATEGIES |= {
    "over-selection": (STRATEGIES["fedavgm"][0], STRATEGIES["fedavgm"][1] | {"over_selection": 0.3}),
    "ca2fl": ("fedext.strategies:CA2FL", {}),
    "fadas": ("fedext.strategies:FADAS", {}),
    "delayed-nesterov": ("fedext.strategies:DelayedNesterov", {}),
    "scaffold": ("fedext.strategies:Scaffold", {}),
    "fednova": ("fedext.strategies:FedNova", {}),
    "oort": ("fedext.strategies:FedOpt", {"selector": {"type": "Oort"}}),
    "median": ("fedext.strategies:FedBuff", {"aggregator": {"type": "Median"}}),
    "trimmed-mean": ("fedext.strategies:FedBuff", {"aggregator": {"type": "TrimmedMean"}}),
    "central": ("fedext.experiment.setup.yardsticks:Centralised", {}),
    "alone": ("fedext.experiment.setup.yardsticks:TrainingAlone", {}),
}
CENTRAL, ALONE = YARDSTICKS = ("central", "alone")
DEMO_STRATEGIES = ("fedavg", "fedavgm", "fedadm", "asypfl", "fedasync", "fedbuff", "timelyfl", "compass")
APP_STRATEGIES = ("fedavg", "fedavgm", "fedasync", "fedbuff")  # these ask nothing of a client
FLEETS = ("phones", "silos", "equal")
OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}  # in torch.optim
STACKING = {"auto": None, "on": True, "off": False}
WORD_PERPLEXITY = "word-perplexity"
METRICS = ("accuracy", "loss", "perplexity", WORD_PERPLEXITY, "macro-f1", "auc")
_FUNCTIONS = {"macro-f1": "fedext.clients.metrics:macro_f1", "auc": "fedext.clients.metrics:auc"}
NO_TARGET: Final = "none"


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
    "leaf": Defaults(),
}


def defaults_for(dataset: str) -> Defaults:
    return DEFAULTS.get(dataset.partition(":")[0], Defaults())


def is_table(dataset: str) -> bool:
    return dataset.lower().endswith((".csv", ".tsv", ".txt"))


def is_pretrained(model: object) -> bool:
    return isinstance(model, str) and model.startswith("hf:")


def optimizer_of(model: object, given: str | None) -> str:
    return given or ("adamw" if is_pretrained(model) else "sgd")


def located(model: Any, folder: Path) -> Any:
    """Make the path absolute if a pretrained model is a folder in this one. Leave any other model as it is."""
    if is_pretrained(model) and (path := folder / Path(model.removeprefix("hf:")).expanduser()).is_dir():
        return f"hf:{path.resolve()}"
    return model


def metric_parts(metric: str) -> tuple[str, str, str | None]:
    """Return its prefix, its name without that, and the function that measures it, if it needs one."""
    prefix = next(filter(metric.startswith, ON_CLIENTS), "")
    name = metric.removeprefix(prefix)
    return (prefix, name.partition(":")[2], name) if is_reference(name) else (prefix, name, _FUNCTIONS.get(name))


def metric_name(metric: str) -> str:
    """These are the names that `--metric` and `--also-metric` take.

    | Name | Better | Meaning |
    |---|---|---|
    | `accuracy` | higher | The share of right answers. It is the default, where there are classes |
    | `loss` | lower | The mean loss. It is the default, where a quantity is predicted |
    | `perplexity`, `word-perplexity` | lower | For each token, or each word, of a text. The default there |
    | `macro-f1` | higher | The mean F1 of the classes that occur or are predicted |
    | `auc` | higher | The area under the ROC curve, as a mean of each class against the rest |

    The server measures them on its test set. With one of two prefixes, each client does so on its own test data, and
    with its own model if it has one. That takes a simulation longer.

    - `personal-NAME` is the mean over the clients, weighted by their examples.
    - `worst-tenth-NAME` is the plain mean of the worst tenth of the clients that were scored, rounded up.

    Neither goes with `word-perplexity`, nor with `auc`, as a client may have only one class. With `--app`, a name is
    one that the app reports, and `worst-tenth-` goes before one that its clients report.
    """
    return "".join(metric_parts(metric)[:2])


def is_same(one: str, other: str) -> bool:
    return one == other or (one in STRATEGIES and STRATEGIES[one] == STRATEGIES.get(other))


def strategy_name(text: str, own_names: Collection[str] = ()) -> str:
    """`own_names` are those that an experiment file gives to strategies."""
    if text in own_names or is_reference(text):
        return text
    return name_among([*STRATEGIES, *own_names], " or module:Class")(text)


def dataset_name(text: str) -> str:
    if ":" in text or is_table(text):
        return text
    if text.lower().endswith(".json"):
        raise ValueError(f"LEAF's JSON is read with --dataset leaf --data-dir {text}.")
    return name_among(DEFAULTS, ", FILE.csv, hf:NAME or module:function")(text)


def target_level(text: str) -> float | str:
    return NO_TARGET if text.lower() == NO_TARGET else positive(text)
