"""`load_run`. PyTorch loads only once a model is needed."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ArrayRecord

from fedext.core.errors import SettingError
from fedext.experiment.options.names import is_pretrained
from fedext.runs.finding import find_run
from fedext.runs.label import LABEL_FILE, read_file
from fedext.store.files import read_json
from fedext.store.folder import CHECKPOINT_FILE, EVENTS_FILE, FORMAT_VERSION, MODEL_FILE, RUN_FILE, read_events
from fedext.wire import records

if TYPE_CHECKING:
    from torch import nn

    from fedext.prediction.blueprint import Blueprint


def load_run(folder: str | os.PathLike[str], *, model_dir: str | os.PathLike[str] | None = None) -> "Run":
    """Open a run's folder, to read its log, get its model or make predictions.

    The run may be simulated or deployed, and need not have finished. Its training data need not be there.

    Parameters
    ----------
    folder
        The run's own folder, or an `--out` that holds only one run.
    model_dir
        A copy of the pretrained model that the run began from, if that has moved or the Hub is out of reach. A LoRA run
        holds only its adapters, so it needs that model again. One with other frozen weights or another vocabulary is
        refused. On the command line this is `--model-dir`.

    Examples
    --------
    One client adds 1 to the model in each of three rounds.

    >>> import numpy as np
    >>> from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    >>> from flwr.clientapp import ClientApp
    >>> from fedext import Fleet, load_run, simulate
    >>> from fedext.strategies import FedOpt
    >>> app = ClientApp()
    >>> @app.train()
    ... def train(message, context):
    ...     (weights,) = message.content["arrays"].to_numpy_ndarrays()
    ...     metrics = MetricRecord({"num-examples": 1, "local-steps": 1})
    ...     return Message(RecordDict({"arrays": ArrayRecord([weights + 1]), "metrics": metrics}), reply_to=message)
    >>> _ = simulate(FedOpt(), app, ArrayRecord([np.zeros(1)]), Fleet.equal(1), num_rounds=3, out="run")
    >>> run = load_run("run")
    >>> run.arrays.to_numpy_ndarrays(), run.events[-1]["kind"]
    ([array([3.])], 'end')
    """
    if not (path := Path(folder)).is_dir():
        fault = "is a file" if path.exists() else "does not exist"
        raise SettingError(f"{path} {fault}. Name a run's folder, which holds {RUN_FILE}.")
    found = find_run(path)
    read_json(found / RUN_FILE, FORMAT_VERSION)
    return Run(found, None if model_dir is None else Path(model_dir))


@dataclass(frozen=True)
class Run:
    """A run's log and model, as `load_run` returns them.

    `events`, `arrays` and `export` serve every run. `model` and `predict` need one that was given its data and model by
    name, as on the command line. For an app, or a run of `simulate` or `start`, load `run.arrays.to_torch_state_dict()`
    into your own model.

    Each file is read when it is first needed. To see what a run has done since, load it again.
    """

    folder: Path
    model_dir: Path | None = None

    @cached_property
    def events(self) -> list[dict[str, Any]]:
        """The log, as a list of dicts. docs/reference/run-folder.md describes them."""
        if not (self.folder / EVENTS_FILE).is_file():
            raise SettingError(f"{self.folder} lacks {EVENTS_FILE}, the run's log. Put it back.")
        return list(read_events(self.folder))

    @cached_property
    def arrays(self) -> ArrayRecord:
        """The shared model at the run's end, or at its latest checkpoint. It is never a node's personal model."""
        if not (path := self.folder / MODEL_FILE).is_file():
            if (self.folder / CHECKPOINT_FILE).exists():
                raise SettingError(
                    f"{self.folder} lacks {MODEL_FILE}. Put it back, or resume the run, which writes it."
                )
            raise SettingError(f"{self.folder} has no {MODEL_FILE}: it is lost, or the run has made no checkpoint yet.")
        try:
            with np.load(path, allow_pickle=False) as file:
                return records.encode(file)
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # damage shows as an error of zipfile, zlib, NumPy or Python's own parser
            raise SettingError(f"{path} is damaged ({type(error).__name__}). Put back a copy of it.") from error

    def model(self) -> "nn.Module":
        """Build the run's model with its weights, on the CPU and in evaluation mode.

        For `--model module:function` this imports the module and calls the function, as `predict` does too. So use such
        a run only if you would use its experiment file. The module must be installed, in the working folder or on
        `sys.path` (`--code-dir` on the command line), and a warning tells you if it has changed. A `--client` is not
        used.
        """
        return self._blueprint().with_any_size(self.arrays).build(self.arrays)

    def predict(
        self, source: str | os.PathLike[str], *, fill_unknown: bool = False, device: str = "cpu"
    ) -> dict[str, list[Any]]:
        """Apply the model to new examples, as `fedext predict` does.

        Parameters
        ----------
        source
            A file or a folder with [the examples](docs/reference/predictions.md#what-goes-in).
        fill_unknown
            Predict even where an example has something that training never had.
        device
            Where the model runs: "cpu", "cuda", "cuda:N" or "auto".

        Returns
        -------
        dict
            A list for each of [the columns](docs/reference/predictions.md#what-comes-out), as `pandas.DataFrame` takes
            them.
        """
        from fedext.prediction.answers import predict

        return predict(self._blueprint(), self.arrays, Path(source), fill_unknown, device)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Write the weights to [a new .safetensors file or folder](docs/reference/predictions.md#exporting)."""
        from fedext.prediction.export import write_pretrained, write_weights

        if Path(out).suffix == ".safetensors":
            write_weights(self.arrays, Path(out))
        elif (self.folder / LABEL_FILE).exists() and is_pretrained(read_file(self.folder).task.get("model")):
            write_pretrained(self._blueprint(), self.arrays, Path(out))
        else:
            raise SettingError(f"Name a file that ends in .safetensors, not {out}. A folder is for a pretrained model.")

    def _blueprint(self) -> "Blueprint":
        from fedext.prediction.blueprint import read_blueprint

        return read_blueprint(self.folder, self.model_dir)
