"""`fedext calibrate`."""

import argparse
import shlex
from pathlib import Path

from fedext.cli.options import Commands, add_command
from fedext.core.errors import SettingError


def register(commands: Commands) -> None:
    summary = "turn a run's log into a fleet file, to simulate those devices"
    examples = {"Measure the devices of a real run": "fedext calibrate runs/real --out measured.csv"}
    parser = add_command(commands, "calibrate", summary, examples, calibrate)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, finished or not")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: RUN/fleet.csv")


def calibrate(arguments: argparse.Namespace) -> None:
    from fedext.cli import output
    from fedext.fleet.fleet_file import write_fleet
    from fedext.report.publish import writing_to
    from fedext.runs.calibration import measure_fleet
    from fedext.runs.finding import find_run
    from fedext.store.files import refuse_existing, remove_scratch, replacing

    folder = find_run(arguments.run)
    measured = measure_fleet(folder)
    refuse_existing(out := arguments.out or folder / "fleet.csv")
    counted = _counted(folder, measured.rows[0].get("batch_size"), measured.remarks)
    remove_scratch(out)
    with writing_to(out.parent), replacing(out) as scratch:
        write_fleet(scratch, [row | counted for row in measured.rows])
    output.print_table(measured.table())
    for remark in measured.remarks:
        print(remark)
    what = "--app FOLDER" if measured.is_of_app else "EXPERIMENT.toml"
    print(f"Fleet: {out}\nTo compare strategies on it: fedext compare {what} --fleet {shlex.quote(str(out))}")


def _counted(folder: Path, batch_size: int | None, remarks: list[str]) -> dict[str, float]:
    """Return the column that scales the fleet to another model, if the folder names its own."""
    from fedext.runs import label

    if not (batch_size and (folder / label.LABEL_FILE).exists() and "dataset" in label.read_file(folder).task):
        return {}
    from fedext.prediction.blueprint import read_blueprint

    try:
        return {"step_gflop": read_blueprint(folder, None).step_gflop(batch_size)}
    except SettingError as error:
        remarks.append(f"The fleet has no step_gflop, so it suits this model alone. {error}")
        return {}
