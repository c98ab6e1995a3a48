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
    """Open a run, finished or not, by its own folder or by an `--out` that holds no other.

    `model_dir` holds the pretrained model that the run began from, if that is no longer where it was.
    """
    if not (path := Path(folder)).is_dir():
        fault = "is a file" if path.exists() else "does not exist"
        raise SettingError(f"{path} {fault}. Name a run's folder, which holds {RUN_FILE}.")
    found = find_run(path)
    read_json(found / RUN_FILE, FORMAT_VERSION)
    return Run(found, None if model_dir is None else Path(model_dir))


@dataclass(frozen=True)
class Run:
    """Each file is read when it is first needed. To see what a run has done since, load it again."""

    folder: Path
    model_dir: Path | None = None

    @cached_property
    def events(self) -> list[dict[str, Any]]:
        """The log, as docs/run-folder.md describes it."""
        if not (self.folder / EVENTS_FILE).is_file():
            raise SettingError(f"{self.folder} lacks {EVENTS_FILE}, the run's log. Put it back.")
        return list(read_events(self.folder))

    @cached_property
    def arrays(self) -> ArrayRecord:
        """The model at the run's end, or at its latest checkpoint."""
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
        """Build the model of a run of the command line with its weights, on the CPU and in evaluation mode."""
        return self._blueprint().with_any_size(self.arrays).build(self.arrays)

    def predict(
        self, source: str | os.PathLike[str], *, fill_unknown: bool = False, device: str = "cpu"
    ) -> dict[str, list[Any]]:
        """Return the columns of `fedext predict` for the examples in a file or a folder."""
        from fedext.prediction.answers import predict

        return predict(self._blueprint(), self.arrays, Path(source), fill_unknown, device)

    def export(self, out: str | os.PathLike[str]) -> None:
        """Write the weights to a new .safetensors file, or those of a pretrained model to a new folder."""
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
