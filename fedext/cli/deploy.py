"""`fedext deploy`, and its commands."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedext.cli.options import Commands, Parser, add_command, add_experiment_options, parser_for, spec_from
from fedext.core.errors import RunError
from fedext.experiment.options.spec import LOCAL_NODES
from fedext.experiment.options.values import whole

_say = partial(print, flush=True)
_COLD = "use Flower's own node, which starts a process for each task"
_INIT = {"Make a folder for each machine": "fedext deploy init lab east north --host server.example.org"}
_SERVER = {"Train, on the server": "fedext deploy server lab/server experiment.toml"}
_NODE = {"Join, on a device": "fedext deploy node lab/devices/east"}


def register(commands: Commands) -> None:
    summary = "train on real devices, through a SuperLink with TLS and authentication"
    parser = add_command(commands, "deploy", summary, _INIT | _SERVER | _NODE)
    own = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=Parser)

    summary = "start a SuperLink and SuperNodes on this machine, train and report"
    examples = {"Rehearse with three nodes": "fedext deploy local --clients 3 --rounds 10 --out runs/real"}
    parser = add_command(own, "local", summary, examples, local)
    add_experiment_options(parser, strategies="fedbuff", clients=f"{LOCAL_NODES} SuperNodes", device="auto")
    _add_server_options(parser).add_argument("--cold", action="store_true", help=_COLD)

    summary = "make certificates, keys and a bundle for each device, or add devices"
    examples = _INIT | {"Add a device later, on the server": "fedext deploy init lab/server west"}
    parser = add_command(own, "init", summary, examples, init)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder, or a server's bundle to add to")
    parser.add_argument("devices", nargs="+", metavar="DEVICE", help="a name for each device")
    parser.add_argument("--host", help="the name or address by which devices reach the server")
    parser.add_argument("--port", type=parser_for(whole(1, 65534)), help="the server's port (default: 9092)")

    parser = add_command(own, "server", "run an experiment on the devices, resuming it after any stop", _SERVER, server)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the server's bundle")
    add_experiment_options(parser, "FOLDER/run", strategies="fedbuff", clients="a partition for each device")
    _add_server_options(parser)

    summary = "show the run's version and metric, and how each node is doing"
    parser = add_command(own, "status", summary, {"Ask on the server": "fedext deploy status lab/server"}, status)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the server's bundle, or a run's folder")
    parser.add_argument("--json", action="store_true", help="print it as JSON")

    summary = "check this device's software, CUDA, data and clock, and the server's certificate"
    examples = {"Check a device before it joins": "fedext deploy check lab/devices/east"}
    parser = add_command(own, "check", summary, examples, check)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the device's bundle")

    parser = add_command(own, "node", "join the server as a device, and stay joined", _NODE, node)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the device's bundle")
    parser.add_argument("--cold", action="store_true", help=_COLD)


def _add_server_options(parser: Parser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("operating")
    group.add_argument("--change-rates", action="store_true", help="resume although a learning rate has changed")
    group.add_argument(
        "--prometheus", metavar="[HOST:]PORT", help="where metrics are served, or off (default: 127.0.0.1:9464)"
    )
    return group


def local(arguments: argparse.Namespace) -> None:
    spec = spec_from(arguments, ("fedbuff",), is_deployed=True, device="auto")
    from fedext.cli import output
    from fedext.deploy.local import holds_local_run, run_locally
    from fedext.report.publish import refuse_foreign

    if not (arguments.out and holds_local_run(arguments.out, is_app=spec.app is not None)):
        output.refuse_taken(arguments.out)
    is_new = arguments.out is None or not arguments.out.exists()
    refuse_foreign(out := output.make_folder(arguments.out))
    try:
        run_locally(spec, out, _say, arguments.change_rates, arguments.prometheus, is_warm=not arguments.cold)
    except KeyboardInterrupt:
        where = "" if arguments.out else f", with --out {out},"
        raise KeyboardInterrupt(f"The same command{where} resumes the run." * any(out.iterdir())) from None
    finally:
        if is_new and not any(out.iterdir()):  # a refused command leaves nothing
            out.rmdir()
    _report(out)


def init(arguments: argparse.Namespace) -> None:
    from fedext.deploy import bundles

    for folder in bundles.create(arguments.folder, arguments.host, arguments.port, arguments.devices):
        print(f"Made {folder}")
    print("Each folder holds a private key. Move it to its machine, and keep no copy.")
    print("On the server: fedext deploy server FOLDER EXPERIMENT.toml")
    print("On a device:   fedext deploy check FOLDER, and then fedext deploy node FOLDER")


def server(arguments: argparse.Namespace) -> None:
    spec = spec_from(arguments, ("fedbuff",), is_deployed=True)
    from fedext.deploy.bundles import ServerBundle
    from fedext.deploy.server.submission import submission_of
    from fedext.deploy.server.supervisor import Server
    from fedext.report.publish import refuse_foreign

    bundle = ServerBundle.read(arguments.folder).exporting_to(arguments.prometheus)
    out = arguments.out or bundle.folder / "run"
    if spec.app is None:  # an app may write what it likes there
        refuse_foreign(out)
    try:
        Server(bundle, submission_of(spec, bundle, out), _say, arguments.change_rates).run()
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command resumes the run.") from None
    _report(out)


def status(arguments: argparse.Namespace) -> None:
    from fedext.cli.status import as_json, as_text
    from fedext.deploy.server.status import read_status

    print((as_json if arguments.json else as_text)(read_status(arguments.folder)))


def check(arguments: argparse.Namespace) -> None:
    from fedext.deploy.bundles import DeviceBundle
    from fedext.deploy.node.checkup import check_device
    from fedext.deploy.node.findings import Grade

    faults = []
    for finding in check_device(DeviceBundle.read(arguments.folder)):
        _say(f"{finding.grade.value:<8} {finding.topic:<12} {finding.text}")
        faults += [finding.topic] * (finding.grade is Grade.FAULT)
    if faults:
        raise RunError(f"This device is not ready. See above: {', '.join(faults)}.")


def node(arguments: argparse.Namespace) -> None:
    from fedext.deploy.bundles import DeviceBundle
    from fedext.deploy.node.supervisor import keep_running

    bundle = DeviceBundle.read(arguments.folder)
    keep_running(replace(bundle, is_warm=False, max_memory=0) if arguments.cold else bundle, _say)


def _report(out: Path) -> None:
    from fedext.cli import output
    from fedext.runs.reading import read_history
    from fedext.store.folder import RUN_FILE

    if (out / RUN_FILE).exists():
        output.publish([read_history(out)], out)
    else:
        print("The app has finished.")
