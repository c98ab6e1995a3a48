"""`fedext compare`, and `fedext run`, which is a comparison of one."""

import argparse
from functools import partial

from fedext.cli.options import Commands, add_command, add_experiment_options, spec_from
from fedext.core.errors import SettingError
from fedext.experiment.options.names import DEMO_STRATEGIES


def register(commands: Commands) -> None:
    summary = "train several strategies on the same data and devices; with no options, the demo"
    examples = {
        "Compare two strategies on three seeds": "fedext compare --strategy fedavg --strategy fedbuff "
        "--seed 0 --seed 1 --seed 2",
        "Find the strategy that suits your Flower app": "fedext compare --app my-app --fleet sites.csv",
        "Run the study in a file": "fedext compare study.toml --out runs/study",
    }
    parser = add_command(commands, "compare", summary, examples, compare)
    add_experiment_options(parser, strategies=", ".join(DEMO_STRATEGIES))
    parser.add_argument("--resume", action="store_true", help="go on with the study in --out, keeping what is done")

    examples = {"Train FedBuff on ten simulated phones": "fedext run --rounds 30 --out runs/digits"}
    parser = add_command(commands, "run", "train one strategy in a simulation", examples, partial(compare, is_run=True))
    add_experiment_options(parser, strategies="fedbuff")
    parser.add_argument("--resume", action="store_true", help="continue or extend the run in --out")


def compare(arguments: argparse.Namespace, is_run: bool = False) -> None:
    spec = spec_from(arguments, ("fedbuff",) if is_run else DEMO_STRATEGIES)
    if is_run and len(spec.strategies) > 1:
        raise SettingError("'fedext run' takes one --strategy. For several, use 'fedext compare'.")
    from fedext.cli.conduct import conduct

    conduct(spec, arguments.out)
