"""The options of an experiment, which several commands share."""

import argparse
import re
import sys
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from fedext.core.errors import SettingError
from fedext.experiment.options.names import APP_STRATEGIES, is_same, strategy_name
from fedext.experiment.options.spec import OPTIONS, Option, Spec, several

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line. It takes no abbreviations, since a new option would break them.

    `examples` holds command lines by what they do. They open the help, where a long list of options cannot bury them.
    """

    def __init__(self, summary: str, examples: Mapping[str, str], **arguments: Any) -> None:
        self.summary, self.examples = f"{summary[0].upper()}{summary[1:]}.", examples
        shown = "\n".join(f"  # {purpose}\n  {line}" for purpose, line in examples.items())
        description = f"{textwrap.fill(self.summary, 78)}\n\nexample{'s' * (len(examples) > 1)}:\n{shown}"
        super().__init__(
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **arguments,
        )

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See '{self.prog} --help'.")


def add_command(
    commands: Commands,
    name: str,
    summary: str,
    examples: Mapping[str, str],
    command: Callable[[argparse.Namespace], None] | None = None,
    **how: Any,
) -> Parser:
    parser = commands.add_parser(name, help=summary, summary=summary, examples=examples, **how)
    parser.set_defaults(command=command, parser=parser)
    return parser


def add_experiment_options(parser: Parser, out: str = "a new folder under ./runs", **usual: str) -> None:
    """`usual` holds, by field, the defaults that are this command's own."""
    before = "".join(f" {action.metavar}" for action in parser._actions if not action.option_strings)
    parser.usage = f"%(prog)s{before} [EXPERIMENT.toml] [OPTIONS]"
    text = "a file of options, which those on the command line override"
    parser.add_argument("experiment", nargs="?", type=Path, metavar="EXPERIMENT.toml", help=text)
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(o.group for o in OPTIONS.values())}
    for option in OPTIONS.values():
        add_option(groups[option.group], option, usual.get(option.name, ""))
    parser.add_argument("--out", type=Path, metavar="FOLDER", help=f"where to write (default: {out})")


def add_option(parser: "argparse._ActionsContainer", option: Option, usual: str = "", **how: Any) -> None:
    usual = usual or option.usual or option.default
    text = option.help + "; repeatable" * option.is_repeatable + (f" (default: {usual})" if usual else "")
    if option.metavar:
        parse = str if option.parse is strategy_name else option.parse  # a file may have names of its own
        action = "append" if option.is_repeatable or option.others else "store"
        how = {"action": action, "type": parser_for(parse), "metavar": option.metavar} | how
    else:
        how = {"action": "store_const", "const": True}
    without_markdown = re.sub(r"`|\[(.*?)\]\(.*?\)", r"\1", text).replace("%", "%%")
    parser.add_argument(f"--{option.flag}", dest=option.name, help=without_markdown, **how)


def parser_for(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Keep a parser's own message, which argparse would replace."""

    def keeping_message(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return keeping_message


def spec_from(
    arguments: argparse.Namespace, default_strategies: tuple[str, ...], is_deployed: bool = False, **own: Any
) -> Spec:
    """`own` holds the defaults of options that this command heeds, although real devices do not."""
    given = {name: value for name in (*OPTIONS, "resume") if (value := getattr(arguments, name, None)) is not None}
    for option in (option for option in OPTIONS.values() if option.others and option.name in given):
        given |= several(option, given[option.name])
    return spec_of(
        arguments.experiment, given, default_strategies, arguments.out, is_deployed, arguments.parser.error, **own
    )


def _refuse(message: str) -> NoReturn:
    raise SettingError(f"{message.rstrip('.')}.")


def spec_of(
    path: Path | None,
    given: dict[str, Any],
    default_strategies: tuple[str, ...],
    out: Path | None,
    is_deployed: bool = False,
    refuse: Callable[[str], NoReturn] = _refuse,
    **own: Any,
) -> Spec:
    """Put the fields that are `given` over those of the file at `path`, and check what they cannot have together."""
    has_chosen = "strategies" in given
    if path is not None:
        given = _over_file(path, given, refuse)
    if "app" in given:
        sets = (given, *given.get("conditions", {}).values())
        named = [
            name for one in sets for name in (*one, *one.get("lists", ())) if name in OPTIONS and one.get(name, True)
        ]
        for name in named:
            if not (name in ("app", "clients") if is_deployed else OPTIONS[name].with_app):
                raise SettingError(f"--{OPTIONS[name].flag} does not apply to --app: the app's own settings do.")
        if is_deployed and given.get("parameters"):
            raise SettingError("[parameters] do not apply to --app: the app's own settings do.")
        default_strategies = APP_STRATEGIES if len(default_strategies) > 1 else default_strategies
    if given.get("resume") and out is None:
        raise SettingError("--resume continues the run in a folder: give that as --out.")
    try:
        names = given.get("strategies", default_strategies)
        given["strategies"] = [strategy_name(name, given.get("parameters", ())) for name in names]
    except ValueError as error:
        refuse(f"argument --strategy: {error}")
    given |= {name: tuple(dict.fromkeys(value)) for name, value in given.items() if isinstance(value, list)}
    spec = Spec(**own | given)
    if not (has_chosen and path):  # which may well pick one of a file's several
        used = [*spec.strategies, *(name for one in spec.conditions.values() for name in one.get("strategies", ()))]
        for name in (name for name in spec.parameters if not any(is_same(name, one) for one in used)):
            print(
                f"fedext: {path or 'compare'} has [parameters.{name}], but not {name} in its strategy list.",
                file=sys.stderr,
            )
    unused = [f"--{option.flag}" for option in spec.given() if not (option.deployed or option.name in own)]
    if is_deployed and (unused := unused + ["each --seed but the first"] * (len(spec.seeds) > 1)):
        print(f"fedext: real devices make no use of {', '.join(unused)}.", file=sys.stderr)
    return spec


def _over_file(path: Path, given: dict[str, Any], refuse: Callable[[str], NoReturn]) -> dict[str, Any]:
    from fedext.experiment.options.file import read_experiment
    from fedext.experiment.setup.candidates import overridden
    from fedext.tasks.references import search_in

    if path.is_dir():
        refuse(f"{path} is a folder, not an experiment file. For a Flower app, write --app {path}")
    if not path.exists() and path.suffix != ".toml":
        refuse(f"there is no file {str(path)!r}. To give several values, repeat the option")
    fields = read_experiment(path, given.get("data_dir"))
    if "app" not in fields | given:
        fields.setdefault("code_dir", path.parent)
    search_in(given.get("code_dir", fields.get("code_dir", path.parent)))
    return overridden(fields, given)
