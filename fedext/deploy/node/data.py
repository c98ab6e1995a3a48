"""`data` in a device's `node.toml` says what the device trains on. Paths are taken from the device's bundle.

The data must be of the same kind as the experiment's `dataset`, on whose test set the server evaluates. That data set
fixes the shape of an input and the number of classes, and examples that do not fit them are refused.

- **`data = "own.csv"`** is the device's own rows of [a table](docs/reference/tables.md#on-a-device).
- **`data = "FOLDER"`** holds files that are laid out as [the experiment's `data-dir`](docs/reference/data.md). They
  get the server's scaling, and its numbers for classes or characters. A class or character that the server's data
  lacks is refused. A folder of images or speech needs at least two classes, and images must come out in the server's
  size and number of channels. For `leaf` and `text`, one file will do.
- **`data = "own.npz"`** holds the arrays `x`, of floats that are scaled as the server's data, and `y`, of integers.
  `x_test` and `y_test` are optional, and serve federated evaluation.
- **`data = "module:function"`** calls a function without arguments, from a module that is in the bundle or installed.
  It returns a PyTorch data set of pairs (tensor, label), or a tuple of two for training and testing.
- **`data = "partition"`** is the device's share of the experiment's data set, exactly as in a simulation.
  `partition-id` says which share, and `data-dir` names the local copy. New bundles have this value, for rehearsals.

A fifth of a table is held out for federated evaluation, and so is a fifth of a folder that brings no test set. Nothing
is held out of a `.npz` file, or of what a function returns.
"""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedext.core.errors import SettingError
from fedext.deploy.brief import Brief
from fedext.deploy.bundles import OWN_PARTITION
from fedext.deploy.node.share import share_of
from fedext.experiment.options.names import is_table
from fedext.experiment.options.spec import Spec
from fedext.experiment.setup.inputs import load_data
from fedext.tasks import datasets
from fedext.tasks.data import REGRESSION, is_pair, refuse_too_large
from fedext.tasks.encoding import is_same_shape, means_and_sds, numbered
from fedext.tasks.loaders.leaf import leaf
from fedext.tasks.references import resolve, search_in
from fedext.tasks.table import read_device_table
from fedext.tasks.text_table import read_device_texts
from fedext.tasks.tokens import Tokenizer
from fedext.wire.flower import log

TrainAndTest: TypeAlias = tuple[Any, Any]

_SINGLE_FILES = {"leaf": ".json", "text": ".txt"}  # where one file may stand for the folder


def load_node_data(brief: Brief, node_config: Mapping[str, Any]) -> TrainAndTest:
    if not isinstance(source := node_config.get("data"), str):
        raise SettingError(f'The node config must say where the data is: data = "PATH", or "{OWN_PARTITION}".')
    if "code-dir" in node_config:
        search_in(Path(str(node_config["code-dir"])))
    if source == OWN_PARTITION:
        return _own_partition(brief, node_config)
    if (path := Path(source).expanduser()).exists() and path.suffix != ".npz" and "text" in brief.encoding:
        loaded = _read_texts(path, brief)
    elif path.is_dir() or (path.is_file() and path.suffix.lower() == _SINGLE_FILES.get(brief.dataset)):
        loaded = _read_folder(path, brief)
    elif path.is_file() and is_table(source):
        loaded = read_device_table(path, brief.encoding)
    elif path.is_file():
        loaded = _read_npz(path, brief)
    elif ":" in source:
        loaded = _call(source)
    else:
        raise SettingError(f"This device's data, {path.resolve()}, does not exist. Correct data in node.toml.")
    if not len(loaded[0]):
        raise SettingError(f"{source} holds no training examples.")
    for dataset in filter(len, loaded):
        _refuse_misfit(dataset, brief, source)
    return loaded


def _own_partition(brief: Brief, node_config: Mapping[str, Any]) -> TrainAndTest:
    index, folder = share_of(node_config, brief.dataset, brief.clients), node_config.get("data-dir")
    spec = Spec(dataset=brief.dataset, data_dir=None if folder is None else Path(folder), **brief.columns)
    if text := brief.encoding.get("text"):
        spec = replace(spec, model=brief.model, max_tokens=text["max_tokens"])
    if (data := load_data(spec)).encoding.get("text") != text:
        raise SettingError(f"This device's {brief.model} has another tokenizer than the server's. Use the same model.")
    train, test = datasets.share_out(data, brief.partition, brief.clients, brief.seed)
    return train[index], test[index]


def _read_texts(path: Path, brief: Brief) -> TrainAndTest:
    tokenizer = Tokenizer.of(brief.model, brief.encoding)
    if brief.dataset == "leaf":
        data = leaf(path, tokenizer, brief.encoding.get("label", {}).get("classes", ()))
        if ("label" in data.encoding) != ("label" in brief.encoding):
            raise SettingError(f"Only one of {path} and the server's data has labels. Give both the same kind of y.")
    elif is_table(brief.dataset):
        data = read_device_texts(path, brief.encoding, tokenizer)
    else:
        data = datasets.TEXTS[brief.dataset](path, tokenizer)
    return data.train, data.test


def _read_folder(path: Path, brief: Brief) -> TrainAndTest:
    if brief.dataset not in datasets.DATASETS or brief.dataset == "digits":
        raise SettingError(f"{path} is a folder, but {brief.dataset} is not read from one. Correct data in node.toml.")
    classes = brief.encoding.get("classes", ())
    data = leaf(path, classes=classes) if brief.dataset == "leaf" else datasets.load(brief.dataset, path)
    if not brief.encoding:
        return data.train, data.test
    train, test = (_recoded(part, data.encoding, brief.encoding, path) for part in (data.train, data.test))
    return train, test


def _recoded(
    examples: TensorDataset, own: Mapping[str, Any], wanted: Mapping[str, Any], source: object
) -> TensorDataset:
    """Number and scale images, speech or text by the server's encoding, `wanted`, rather than by their `own`."""
    inputs, targets = examples.tensors
    if ("characters" in own) != ("characters" in wanted):
        raise SettingError(f"Only one of {source} and the server's data is text. Give this device the same kind.")
    if "characters" in wanted:
        tokens = numbered(own["characters"], wanted["characters"], "character", source)
        return TensorDataset(tokens[inputs], tokens[targets])
    if len(own["means"]) != len(wanted["means"]):
        raise SettingError(f"{source} has {len(own['means'])} channels, and the server's data {len(wanted['means'])}.")
    (mean, sd), (new_mean, new_sd) = means_and_sds(own, inputs), means_and_sds(wanted, inputs)
    classes = numbered(own["classes"], wanted["classes"], "class", source)
    return TensorDataset((inputs * sd + mean - new_mean) / new_sd, classes[targets])


def _read_npz(path: Path, brief: Brief) -> TrainAndTest:
    try:
        with zipfile.ZipFile(path) as archive:
            refuse_too_large(sum(member.file_size for member in archive.infolist()) // 4, path)
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: np.asarray(file[name]) for name in file if name in ("x", "y", "x_test", "y_test")}
            if unread := file.keys() - arrays.keys():
                log.warning("%s: %s is ignored. Only x, y, x_test and y_test count.", path, ", ".join(sorted(unread)))
    except SettingError:
        raise
    except Exception as error:  # damage shows as an error of zipfile, zlib, NumPy or Python's own parser
        raise SettingError(
            f"{path} is damaged, or is not a .npz file of numbers: {' '.join(str(error).split()).rstrip('.')}. "
            "Write it with numpy.savez(path, x=x, y=y)."
        ) from None
    sets = []
    for suffix in ("", "_test") if {"x_test", "y_test"} & arrays.keys() else ("",):
        x, y = arrays.get(f"x{suffix}"), arrays.get(f"y{suffix}")
        if x is None or y is None or x.ndim < 2 or y.shape != (len(x),):
            raise SettingError(f"{path} must hold x{suffix} and y{suffix}, with one label for each example.")
        refuse_too_large(x.size, path)
        if x.dtype.kind != "f" or y.dtype.kind not in "iu" or not np.isfinite(x := x.astype(np.float32)).all():
            raise SettingError(
                f"{path}: x{suffix} must be finite floats, scaled as the server's data, and y{suffix} integers."
            )
        inputs = x.reshape(len(x), *brief.input_shape) if is_same_shape(x.shape[1:], brief.input_shape) else x
        sets.append(TensorDataset(torch.from_numpy(inputs), torch.from_numpy(y.astype(np.int64))))
    return sets[0], sets[1] if len(sets) > 1 else []


def _call(reference: str) -> TrainAndTest:
    try:
        made = resolve(reference)()
        train, test = made if isinstance(made, tuple) else (made, [])
        len(train), len(test)
    except Exception as error:
        raise SettingError(
            f"{reference} gives no data set, or pair of them: {type(error).__name__}: {error}"
        ) from error
    return train, test


def _refuse_misfit(dataset: Any, brief: Brief, source: str) -> None:
    if not is_pair(example := dataset[0]):
        raise SettingError(f"Each example of {source} must be a pair (tensor, label), as in a TensorDataset(x, y).")
    inputs, label = example
    if list(inputs.shape) != brief.input_shape:
        raise SettingError(
            f"{source} has inputs of shape {list(inputs.shape)}, but the model takes {brief.input_shape}."
        )
    labels = dataset.tensors[1] if type(dataset) is TensorDataset else torch.as_tensor(label)
    if labels.min() < 0 and brief.training.get("predicts_words"):
        labels = labels.clamp(min=0)  # its padding
    if brief.classes != REGRESSION and (labels.min() < 0 or labels.max() >= brief.classes):
        raise SettingError(f"{source} has labels outside 0 to {brief.classes - 1}.")
