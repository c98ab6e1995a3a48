"""The `recipe` in a run's label holds all that it takes to use the weights without the data.

It has the `dataset` and the `model` by name, the `input_shape`, the number of `classes` (1 for a quantity), the
clients' `training` options, the `input_columns` of a Hugging Face data set, and the `encoding`.

The encoding says how the data became inputs and targets. A study also has it in `encoding.json`, beside its report. It
holds statistics and category names of the training data, so share it with the same care as the model. Its keys depend
on the data:

- **A table** has its `columns`, in the order of the model's inputs. A number x becomes (x - `mean`) / `scale`. If
  `gaps` is true, a second input follows: a gap sets it to 1, and the first to 0. A text becomes one input for each of
  its `categories`. A column's declared codes for a gap are under `missing`. The `label` has its `classes`, or its
  `mean` and `scale`.
- **Images, speech, and the numbers of LEAF or Hugging Face** have the `classes`, and `means` and `sds` with an entry
  for each channel, band or column. A value x becomes (x - mean) / sd. The pixels of image files are first divided by
  255.
- **Text** has the `characters`, in the order of their tokens.
- **Text for a pretrained model** has `text`, with a table's `column`, `max_tokens`, the `padding` token and a checksum
  of the `vocabulary`. Any `label` is as a table's.

The standard image sets have an empty encoding, since their scaling is fixed: it is in
`fedext/tasks/loaders/published.py`. Synthetic data is not scaled.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from flwr.app import ArrayRecord

from fedext.clients.factories import WholeModels
from fedext.clients.models import to_tensors
from fedext.clients.torch_client import TorchClient
from fedext.core import keys
from fedext.core.errors import SettingError, cause_in
from fedext.experiment.options.names import is_pretrained, is_table
from fedext.experiment.setup.recipe import Recipe
from fedext.runs import label
from fedext.runs.history import SUPERSEDED
from fedext.store.files import read_json
from fedext.store.folder import FORMAT_VERSION, RUN_FILE
from fedext.tasks import references
from fedext.tasks.encoding import classes_of
from fedext.tasks.loaders import images, synthetic, text
from fedext.tasks.loaders.published import IMAGE_SETS
from fedext.tasks.models import MODELS
from fedext.tasks.table_columns import width_of
from fedext.wire.flower import log
from fedext.wire.packing import FirstArrays

RESUME = "Repeat the run's command with --resume, which adds that and trains no further."
_OWN_MODEL = "Load its weights into your own model, from load_run(...).arrays or 'fedext export'."
_MODEL_DIR = "Give a folder with the same model as --model-dir, or in Python as model_dir."
_OLDER_SPEECH_SHAPE = (1, 40, 98)


@dataclass(frozen=True)
class Blueprint:
    """`encoding` and `input_columns` are those of the run's `Data`. `code` holds checksums of the user's modules."""

    folder: Path
    dataset: str
    recipe: Recipe
    encoding: Mapping[str, Any]
    input_columns: Sequence[str]
    code: Sequence[int]

    @property
    def class_names(self) -> Sequence[Any]:
        named = self.encoding.get("label", self.encoding)
        names: Sequence[Any] = named.get("classes") or named.get("characters") or range(self.recipe.classes)
        return names

    @property
    def lacks_size(self) -> bool:
        """Release 0.1.0 kept only the channels of a user's images."""
        return self.dataset == "images" and len(self.recipe.input_shape) == 1

    def with_size(self, size: tuple[int, int]) -> Self:
        return replace(self, recipe=replace(self.recipe, input_shape=(self.recipe.input_shape[0], *size)))

    def with_any_size(self, arrays: ArrayRecord) -> Self:
        """Fill in a missing size. Our models are the same for all sizes that fit their weights."""
        if not self.lacks_size:
            return self
        sides = [images.COMMON_SIDE, *range(1, images.LARGEST_KEPT_SIDE + 1 if self.recipe.model in MODELS else 1)]
        return self.with_size_among([(side, side) for side in sides], arrays)

    def with_size_among(self, sizes: Sequence[tuple[int, int]], arrays: ArrayRecord) -> Self:
        self._import_model()
        for sized in map(self.with_size, sizes):
            try:
                with torch.device("meta" if self.recipe.model in MODELS else "cpu"):
                    built = sized.recipe.model_builder()().state_dict()
            except SettingError:  # too small for this model
                continue
            if {name: tuple(t.shape) for name, t in built.items()} == {n: tuple(a.shape) for n, a in arrays.items()}:
                return sized
        raise SettingError(
            f"{self.folder} is from a release that did not keep the size of its images. {RESUME} "
            "To predict, images of that size will also do."
        )

    def build(self, arrays: ArrayRecord) -> torch.nn.Module:
        if pretrained := self.recipe.pretrained:
            self.check_base()
            return pretrained.with_weights(to_tensors(arrays))
        self._import_model()
        with torch.random.fork_rng(devices=[]):  # the caller's draws stay as they were
            model = WholeModels(self.recipe.model_builder()).build()  # with the constants that the clients drew
        try:
            model.load_state_dict(to_tensors(arrays))
        except RuntimeError as error:
            raise SettingError(
                f"The weights in {self.folder} do not fit --model {self.recipe.model}. Put back the code and the "
                f"files that the run was made with. {cause_in(error, longest=300)}"
            ) from None
        return model.eval()

    def step_gflop(self, batch_size: int) -> float:
        if self.lacks_size:
            raise SettingError(f"{self.folder} is from a release that did not keep the size of its images.")
        if not self.recipe.pretrained:
            self._import_model()
        return self.recipe.step_gflop(batch_size)

    def check_base(self) -> None:
        """On other frozen weights, adapters would give wrong answers and no error."""
        trained_on = _train_config(self.folder).get(keys.FROZEN_DIGEST)
        if trained_on and not self.recipe.options.client:  # a user's client may freeze other weights
            client = TorchClient(self.recipe.model_builder(), [], exchange="trainable", device="cpu")
            if cast(FirstArrays, client.initial_arrays()).config[keys.FROZEN_DIGEST] != trained_on:
                raise SettingError(
                    f"{self.recipe.model} has other weights than those on which {self.folder} was trained. {_MODEL_DIR}"
                )

    def _import_model(self) -> None:
        module, is_reference, _ = self.recipe.model.partition(":")
        if not is_reference or module == "torchvision":
            return
        try:
            references.resolve(self.recipe.model)
        except (ImportError, AttributeError) as error:
            raise SettingError(
                f"{self.folder} needs its model's code, {self.recipe.model}: {cause_in(error)}. Work in the folder "
                f"that has {module}.py, or give that as --code-dir, or in Python on sys.path."
            ) from None
        if self.code and references.source_digest(self.recipe.model) not in self.code:
            log.warning("%s has changed since the run, so the model may not be the one that was trained.", module)


def read_blueprint(folder: Path, model_dir: Path | None) -> Blueprint:
    if not (path := folder / label.LABEL_FILE).exists():
        raise SettingError(
            f"{folder} has no {label.LABEL_FILE} to name its model, as when a run was started from Python. {_OWN_MODEL}"
        )
    try:
        own = label.read_file(folder)
        if "dataset" not in own.task:
            raise SettingError(f"{folder} is a run of an app, whose own code builds the model. {_OWN_MODEL}")
        stored = own.recipe or _brief(folder) or _worked_out(folder, own.task["dataset"], own.task["model"])
        model = _located(stored["model"], model_dir)
        recipe = Recipe(model, tuple(stored["input_shape"]), stored["classes"], stored.get("training", {}))
        _ = recipe.pretrained
        encoding = stored.get("encoding", {})
        if (known := IMAGE_SETS.get(stored["dataset"])) is not None:
            encoding = vars(known)
        return Blueprint(folder, stored["dataset"], recipe, encoding, stored.get("input_columns", ()), own.code)
    except (KeyError, TypeError) as error:
        raise SettingError(
            f"{path}, or the {label.ENCODING_FILE} of its run, is damaged or from a newer fedext: {error!r}."
        ) from None


def _located(model: str, model_dir: Path | None) -> str:
    if model_dir and not is_pretrained(model):
        raise SettingError(f"--model-dir is for a pretrained model, and this run has {model}. Leave it out.")
    source = model_dir.expanduser().resolve() if model_dir else Path(model.removeprefix("hf:"))
    if is_pretrained(model) and source.is_absolute() and not source.is_dir():
        raise SettingError(f"The pretrained model should be in {source}, which is no folder. {_MODEL_DIR}")
    return f"hf:{source}" if model_dir else model


def _train_config(folder: Path) -> dict[str, Any]:
    return dict(read_json(folder / RUN_FILE, FORMAT_VERSION)["settings"].get("train_config") or {})


def _brief(folder: Path) -> dict[str, Any]:
    """Return what the devices of a deployment were told, which has the keys of a label's recipe."""
    return dict(json.loads(_train_config(folder).get("task", "{}")))


def _worked_out(folder: Path, dataset: str, model: str) -> dict[str, Any]:
    """A simulation of release 0.1.0 has only these two names, and its study's encoding."""
    stored: dict[str, Any] = {"dataset": dataset, "model": model}
    if known := IMAGE_SETS.get(dataset):
        return stored | {"input_shape": known.shape, "classes": len(known.classes)}
    if dataset.partition(":")[0] == "synthetic":
        return stored | {"input_shape": [synthetic.FEATURES], "classes": synthetic.CLASSES}
    if not (is_table(dataset) or dataset in ("text", "speech-commands", "images")):
        raise SettingError(f"{folder} is from a release that did not keep the shape of {dataset}'s inputs. {RESUME}")
    stored["encoding"] = encoding = _encoding_of_study(folder)
    if is_table(dataset):
        classes = classes_of(encoding["label"])
        return stored | {"input_shape": [sum(map(width_of, encoding["columns"]))], "classes": classes}
    if dataset == "text":
        tokens = {"training": {"takes_tokens": True}, "classes": len(encoding["characters"])}
        return stored | tokens | {"input_shape": [text.LENGTH]}
    shape = [len(encoding["means"])] if dataset == "images" else _OLDER_SPEECH_SHAPE
    return stored | {"input_shape": shape, "classes": len(encoding["classes"])}


def _encoding_of_study(folder: Path) -> dict[str, Any]:
    study = folder.resolve().parent
    for place in (folder, study.parent if study.name == SUPERSEDED else study):
        if (place / label.ENCODING_FILE).exists():
            return read_json(place / label.ENCODING_FILE, label.FORMAT_VERSION)
    raise SettingError(
        f"{folder} needs {label.ENCODING_FILE}, which says how its data became inputs and classes. That was written "
        "into the folder above, beside the report. Copy it into the run's folder."
    )
