"""`fedext supernode`."""

import argparse

from fedext.cli.options import Commands, add_command, parser_for
from fedext.experiment.options.values import positive


def register(commands: Commands) -> None:
    summary = "run a SuperNode that keeps its ClientApp loaded, in place of flower-supernode"
    examples = {
        "Join a SuperLink": "fedext supernode --superlink server.example.org:8000 --root-certificates ca.crt "
        "--node-config partition-id=0"
    }
    parser = add_command(commands, "supernode", summary, examples, run, add_help=False)
    parser.set_defaults(passed_on=[])
    parser.add_argument("-h", "--help", action="store_true", help="show this help, with Flower's flags")
    number = parser_for(positive)
    parser.add_argument("--task-timeout", type=number, metavar="SECONDS", help="fail a task that takes longer")
    parser.add_argument("--max-memory", type=number, metavar="MIB", help="fail a task whose process takes more")


def run(arguments: argparse.Namespace) -> None:
    from fedext.deploy.warm.command import flowers_help, run_node

    if arguments.help:
        print(arguments.parser.format_help(), "as for flower-supernode:", flowers_help(), sep="\n", end="")
    else:
        run_node(arguments.passed_on, arguments.task_timeout, arguments.max_memory)
