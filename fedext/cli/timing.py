"""`fedext timing`."""

import argparse

from fedext.cli.options import Commands, add_command, add_option, parser_for
from fedext.core import keys
from fedext.experiment.options.names import DEFAULTS, strategy_name
from fedext.experiment.options.spec import OPTIONS, Spec
from fedext.experiment.options.values import positive

_STRATEGIES = ("fedavg", "fedasync", "fedbuff", "timelyfl", "compass")
_CLIENTS, _CONCURRENCY, _ROUNDS = 10_000, 100, 100
_TASK = DEFAULTS["fashion-mnist"]


def register(commands: Commands) -> None:
    summary = "run strategies' scheduling without training: how long, how stale, how much traffic"
    examples = {"Time a model of 20 MB on 100,000 phones": "fedext timing --model-mb 20 --clients 100000"}
    parser = add_command(commands, "timing", summary, examples, timing)
    megabytes = parser_for(positive)
    parser.add_argument(
        "--model-mb", type=megabytes, required=True, metavar="MB", help="the model's size, in 10^6 bytes"
    )
    add_option(parser, OPTIONS["strategies"], ", ".join(_STRATEGIES), type=parser_for(strategy_name))
    parser.add_argument("--seed", type=parser_for(OPTIONS["seeds"].parse), default=0, metavar="N", help="default: 0")
    for name, default, usual in (
        ("fleet", "phones", ""),
        ("clients", None, _CLIENTS),
        ("concurrency", None, f"all, up to {_CONCURRENCY}"),
        ("local_steps", _TASK.local_steps, _TASK.local_steps),
        ("batch_size", _TASK.batch_size, _TASK.batch_size),
        ("rounds", None, _ROUNDS),
        ("max_seconds", None, "that of --rounds"),
        ("timeout", None, "none"),
    ):
        add_option(parser, OPTIONS[name], str(usual), default=default)
    for option, unit in (("message", "message that it sends or receives"), ("aggregation", "version")):
        text = f"the server's time for each {unit} (default: 0)"
        parser.add_argument(f"--{option}-seconds", type=float, default=0.0, metavar="S", help=text)


def timing(arguments: argparse.Namespace) -> None:
    from fedext.cli import output
    from fedext.experiment.setup.catalog import Setting, make_strategy
    from fedext.experiment.setup.trial import make_fleet
    from fedext.runs.formats import format_bytes, format_seconds
    from fedext.strategies import EventStrategy
    from fedext.timing import simulate_timing

    fleet = make_fleet(
        Spec(fleet=arguments.fleet, clients=arguments.clients), arguments.clients or _CLIENTS, arguments.seed
    )
    setting = Setting(len(fleet), arguments.concurrency or min(len(fleet), _CONCURRENCY), 0.0, on_our_loop=True)
    rounds, seconds, lines = arguments.rounds or (None if arguments.max_seconds else _ROUNDS), arguments.max_seconds, []
    has_costs = arguments.message_seconds or arguments.aggregation_seconds
    for name in dict.fromkeys(arguments.strategies or _STRATEGIES):
        strategy = make_strategy(name, setting, {})
        assert isinstance(strategy, EventStrategy)
        result = simulate_timing(
            strategy,
            max(1, round(arguments.model_mb * 1e6)),
            fleet,
            arguments.seed,
            train_config={keys.LOCAL_STEPS: arguments.local_steps, keys.BATCH_SIZE: arguments.batch_size},
            num_rounds=rounds,
            max_seconds=seconds,
            timeout=arguments.timeout,
            message_seconds=arguments.message_seconds,
            aggregation_seconds=arguments.aggregation_seconds,
        )
        rounds, seconds = None, seconds if rounds is None else result.seconds
        staleness = "-" if result.mean_staleness is None else f"{result.mean_staleness:.1f}, {result.max_staleness}"
        lines.append(
            {
                "Strategy": name,
                "Versions": f"{result.versions:,}",
                "Updates": f"{result.updates:,}",
                "Wasted": f"{result.lost + result.dropped:,}",
                "Mean, max staleness": staleness,
                "Heard": f"{len(result.contributors) / len(fleet):.0%}",
                "Traffic": format_bytes(result.bytes_down + result.bytes_up),
            }
            | ({"Server": f"{result.server_seconds / result.seconds:.0%}"} if has_costs else {})
        )
    print(f"In {format_seconds(seconds)} of simulated time, on {len(fleet):,} devices:")
    output.print_table(lines)
