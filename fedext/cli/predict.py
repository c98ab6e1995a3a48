"""`fedext predict` and `fedext export`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fedext.cli.options import Commands, Parser, add_command
from fedext.runs.formats import printable

if TYPE_CHECKING:
    from fedext.prediction.run import Run


def register(commands: Commands) -> None:
    summary = "apply a run's model to new rows, images, sounds or texts"
    examples = {"Answer for each row of a table": "fedext predict runs/digits new.csv --out answers.csv"}
    parser = add_command(commands, "predict", summary, examples, predict)
    _add_run(parser)
    parser.add_argument("input", type=Path, metavar="INPUT", help="a file or a folder with the kind of data of the run")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", required=True, help="a new file for the predictions")
    parser.add_argument(
        "--fill-unknown",
        action="store_true",
        help="predict in spite of a category, a gap or a character that training never had, and note it in the row",
    )
    parser.add_argument("--code-dir", type=Path, metavar="FOLDER", help="where the module of your own model is")
    parser.add_argument("--device", default="cpu", metavar="NAME", help="cpu, cuda, cuda:N or auto (default: cpu)")

    examples = {"Save the weights for another program": "fedext export runs/digits --out model.safetensors"}
    parser = add_command(commands, "export", "write a run's weights in the safetensors format", examples, export)
    _add_run(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="PATH",
        required=True,
        help="a new .safetensors file, or for a pretrained model a new folder",
    )


def _add_run(parser: Parser) -> None:
    parser.add_argument(
        "run", type=Path, metavar="RUN", help="a run's folder, finished or not, or an --out with one run"
    )
    parser.add_argument("--model-dir", type=Path, metavar="FOLDER", help="the run's pretrained model, if it has moved")


def predict(arguments: argparse.Namespace) -> None:
    from fedext.experiment.study.live import only_our_warnings
    from fedext.prediction.export import write_predictions
    from fedext.tasks.references import search_in

    if arguments.code_dir:
        search_in(arguments.code_dir)
    run = _open(arguments)
    with only_our_warnings(lambda text: print(printable(text), file=sys.stderr)):
        columns = run.predict(arguments.input, fill_unknown=arguments.fill_unknown, device=arguments.device)
    write_predictions(columns, arguments.out)
    count = len(columns["prediction"])
    print(f"{count:,} prediction{'s' * (count > 1)}: {arguments.out}")


def export(arguments: argparse.Namespace) -> None:
    _open(arguments).export(arguments.out)
    print(f"Weights: {arguments.out}")


def _open(arguments: argparse.Namespace) -> "Run":
    from fedext.prediction.run import load_run
    from fedext.runs.reading import read_history
    from fedext.store.files import refuse_existing
    from fedext.store.folder import EVENTS_FILE

    run = load_run(arguments.run, model_dir=arguments.model_dir)
    refuse_existing(arguments.out)
    if run.arrays and (run.folder / EVENTS_FILE).exists() and not read_history(run.folder).is_complete:
        print(f"{run.folder} has not finished, so this is the latest model that it saved.", file=sys.stderr)
    return run
