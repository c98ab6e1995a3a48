"""`fedext compare`."""

import argparse

from fedext.cli.options import Commands, add_command, add_experiment_options, spec_from
from fedext.experiment.spec import DEMO_STRATEGIES


def register(commands: Commands) -> None:
    summary = "train several strategies on the same data and devices; with no options, the demo"
    parser = add_command(commands, "compare", summary, compare)
    add_experiment_options(parser, f"repeat it for several (default: {', '.join(DEMO_STRATEGIES)})")
    parser.add_argument("--resume", action="store_true", help="go on with the study in --out, keeping what is done")


def compare(arguments: argparse.Namespace) -> None:
    spec = spec_from(arguments, DEMO_STRATEGIES)
    from fedext.cli.conduct import conduct

    conduct(spec, arguments.out)
