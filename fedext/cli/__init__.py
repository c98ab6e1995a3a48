"""The `fedext` command. Heavy libraries load only once a command runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from fedext.cli import calibrate, compare, deploy, predict, report, supernode, timing
from fedext.cli.options import Parser
from fedext.cli.terminal import Unfailing, error_line
from fedext.core.errors import SettingError

_INTERRUPTED = 130


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, since that would slow the start of every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        print(f"fedext {metadata.version('fedext')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    with redirect_stdout(sys.stdout and Unfailing(sys.stdout)), redirect_stderr(sys.stderr and Unfailing(sys.stderr)):
        return _main(argv)


def make_parser() -> Parser:
    examples = {"Run the demo": "fedext compare", "See a command's options and examples": "fedext run --help"}
    parser = Parser("federated learning on slow, unequal devices, simulated or real", examples, prog="fedext")
    parser.add_argument("--version", action=_Version, nargs=0, help="show program's version number and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (compare, report, predict, timing, deploy, supernode, calibrate):
        command.register(commands)
    return parser


def _main(argv: Sequence[str] | None) -> int:
    parser = make_parser()
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments, unknown = parser.parse_known_args(argv)
        if hasattr(arguments, "passed_on"):
            arguments.passed_on, unknown = unknown, []
        if unknown and getattr(arguments, "experiment", "") is None and unknown[0].endswith(".toml"):
            arguments.experiment = Path(unknown.pop(0))  # argparse finds no optional positional after an option
        if unknown:
            hint = "" if unknown[0].startswith("-") else " To give several values, repeat the option."
            if unknown[0] == "--resume":
                hint = " Leave it out: a deployment always resumes its run, and the other commands cannot."
            arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}.{hint}")
        arguments.command(arguments)
    except Exception as error:
        if os.getenv("FEDEXT_TRACEBACK") or (line := error_line(error)) is None:
            raise
        print(f"fedext: error: {line}", file=sys.stderr)
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt as interruption:
        print(f"fedext: interrupted. {interruption}".rstrip(), file=sys.stderr)
        return _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    return 0
