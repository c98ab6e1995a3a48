"""The options of an experiment, which several commands share."""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from fedext.core.errors import SettingError
from fedext.experiment.options import schedules, spec
from fedext.experiment.options.spec import Spec
from fedext.experiment.options.values import PARSERS, REPEATABLE, field_of, option_of, strategy_name

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

_NOT_WITH_APP = (
    *("dataset", "data_dir", "label", "client_column", "ignored_columns", "partition", "model", "client"),
    *(*spec.TRAINING, "device", "stack", "stop_at_target", "tuning_seeds"),
)
_DATASETS = ", ".join(name.replace("synthetic", "synthetic:A,B") for name in spec.DEFAULTS)
_MODELS = (
    "linear, svm, mlp, cnn, fedavg-cnn, fedopt-cnn, resnet20, resnet18-gn, vgg11, lstm, keyword, torchvision:NAME or "
    "module:function"
)


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line. It takes no abbreviations, since a new option would break them."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(allow_abbrev=False, **arguments)

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See '{self.prog} --help'.")


def add_command(
    commands: Commands, name: str, summary: str, command: Callable[[argparse.Namespace], None] | None = None
) -> Parser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(command=command, parser=parser)
    return parser


def add_experiment_options(
    parser: Parser, strategy_help: str, clients_help: str = "", default_out: str = "a new folder under ./runs"
) -> None:
    parser.add_argument("experiment", nargs="?", type=Path, metavar="EXPERIMENT.toml", help="options override it")
    groups = {
        "task": [
            ("app", "FOLDER", "a Flower app, which brings its own data, model and training"),
            ("dataset", "NAME", f"{_DATASETS}, FILE.csv, hf:NAME or module:function (default: digits)"),
            ("data-dir", "FOLDER", "the data set's files (default: download into ./data)"),
            ("label", "COLUMN", "of a CSV file: the column to predict"),
            ("client-column", "COLUMN", "of a CSV file: the column that names each row's client"),
            ("ignore-column", "COLUMN", "of a CSV file; repeat it for several"),
            (
                "partition",
                "SPLIT",
                "iid, dirichlet:ALPHA, shards:K, unequal:SIGMA, natural or flwr:Name(...) "
                "(default: natural where the data has clients, otherwise dirichlet:0.5)",
            ),
            ("model", "NAME", f"{_MODELS} (default: suits the data)"),
            ("client", "CLASS", "module:Class, in the place of TorchClient"),
            ("code-dir", "FOLDER", "where modules are also looked for (default: beside the experiment file)"),
        ],
        "fleet": [
            ("fleet", "NAME", "phones (default), silos, equal or a CSV file"),
            ("availability", "FILE", "a trace of when devices are online"),
            ("bandwidth", "FILE", "a table of link speeds to draw from"),
            ("clients", "N", clients_help or "default: suits the data"),
            ("concurrency", "N", f"clients at once (default: all; simulated, up to {spec.MAX_DEFAULT_CONCURRENCY})"),
        ],
        "training": [
            ("strategy", "NAME", f"{', '.join(spec.STRATEGIES)} or module:Class; {strategy_help}"),
            ("local-steps", "N", f"steps per task {_default('local_steps')}"),
            ("local-epochs", "N", "in the place of --local-steps"),
            ("batch-size", "N", _default("batch_size")),
            ("lr", "RATE", f"the clients' SGD rate {_default('lr')}"),
            ("lr-schedule", "FORM", f"by version: {schedules.FORMS}"),
            ("momentum", "M", "of the clients' SGD (default: 0)"),
            ("weight-decay", "D", "of the clients' SGD (default: 0)"),
            ("augment", "HOW", "of images: none (default), crop, flip or crop-flip"),
        ],
        "length and evaluation": [
            ("max-seconds", "S", "the run's time, simulated or real (default: suits the fleet)"),
            ("rounds", "N", "versions of the first strategy; any others get as much time"),
            ("timeout", "S", "after which a task counts as failed (default: none; on real devices, 3600)"),
            ("metric", "NAME", f"{', '.join(spec.METRICS)}; with --app, any that it reports"),
            ("target", "LEVEL", f"of the metric, or none to rank by its final value {_default('accuracy')}"),
            ("stop-at-target", "", "end each run as soon as it meets the target"),
            ("evaluate-every", "N", "versions between evaluations; 0: only at the end (default: evenly in time)"),
            ("evaluations", "N", f"at most, evenly in time {_default('evaluations')}"),
            ("fraction-evaluate", "SHARE", "of the clients, which also evaluate (default: 1 for asypfl, otherwise 0)"),
        ],
        "live metrics": [
            ("tensorboard", "FOLDER", "write them there, for TensorBoard"),
            ("on-event", "FUNCTION", "module:function, which takes a run's name and returns a callback for its events"),
        ],
        "host": [
            ("seed", "N", "repeat it for several (default: 0)"),
            ("tuning-seed", "N", "for the runs that choose among a file's lists; repeatable (default: as --seed)"),
            ("device", "NAME", "cpu (default), cuda, cuda:N or auto"),
            ("workers", "N", "Ray actors (default: 0, train in this process)"),
            ("ray-address", "HOST:PORT", "join this Ray cluster, by default with a worker for each of its CPUs"),
            ("stack", "WHEN", "train the tasks in flight as one batch: auto (default), on or off"),
        ],
    }
    for title, options in groups.items():
        group = parser.add_argument_group(title)
        for option, metavar, text in options:
            how: dict[str, Any] = {"action": "store_const", "const": True}
            if metavar:
                action = "append" if option in REPEATABLE else "store"
                parse = str if option == "strategy" else PARSERS[option]  # the file may have names of its own
                how = {"action": action, "type": parser_for(parse), "metavar": metavar}
            group.add_argument(f"--{option}", dest=field_of(option), help=text, **how)
    group.add_argument("--out", type=Path, metavar="FOLDER", help=f"default: {default_out}")


def parser_for(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Keep a parser's own message, which argparse would replace."""

    def keeping_message(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return keeping_message


def spec_from(arguments: argparse.Namespace, default_strategies: tuple[str, ...], is_deployed: bool = False) -> Spec:
    given = {f.name: value for f in dataclasses.fields(Spec) if (value := getattr(arguments, f.name, None)) is not None}
    if arguments.experiment is not None:
        given = _over_file(arguments, given)
    if "app" in given:
        named = [*(name for name, value in given.items() if value), *given.get("lists", ())]
        is_refused = (lambda name: name not in ("app", "clients")) if is_deployed else _NOT_WITH_APP.__contains__
        for name in filter(is_refused, named):
            raise SettingError(f"--{option_of(name)} does not apply to --app: the app's own settings do.")
        default_strategies = spec.APP_STRATEGIES if len(default_strategies) > 1 else default_strategies
    if given.get("resume") and arguments.out is None:
        raise SettingError("--resume continues the run in a folder: give that as --out.")
    try:
        names = given.get("strategies", default_strategies)
        given["strategies"] = [strategy_name(name, given.get("parameters", ())) for name in names]
    except ValueError as error:
        arguments.parser.error(f"argument --strategy: {error}")
    given |= {name: tuple(dict.fromkeys(given[name])) for name in REPEATABLE.values() if name in given}
    return Spec(**given)


def _over_file(arguments: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    from fedext.experiment.options.file import read_experiment
    from fedext.experiment.setup.candidates import overridden
    from fedext.experiment.setup.catalog import is_same
    from fedext.tasks.references import search_in

    if (path := arguments.experiment).is_dir():
        arguments.parser.error(f"{path} is a folder, not an experiment file. For a Flower app, write --app {path}")
    if not path.exists() and path.suffix != ".toml":
        arguments.parser.error(f"there is no file {str(path)!r}. To give several values, repeat the option")
    fields = read_experiment(path)
    if "app" not in fields | given:
        fields.setdefault("code_dir", path.parent)
    search_in(given.get("code_dir", fields.get("code_dir", path.parent)))
    listed = () if "strategies" in given else fields.get("strategies", ())
    for name in fields.get("parameters", ()):
        if listed and not any(is_same(name, other) for other in listed):
            print(f"fedext: {path} has [parameters.{name}], but not {name} in its strategy list.", file=sys.stderr)
    return overridden(fields, given)


def _default(field: str) -> str:
    values = (getattr(spec.DEFAULTS[name], field) for name in ("digits", "fashion-mnist"))
    return "(default: {} for digits, {} for fashion-mnist)".format(*values)
