"""`--dataset hf:NAME` reads a Hugging Face data set of images or numbers.

It needs `pip install '.[huggingface]'`, in a copy of the repository. `NAME` is a data set on the Hub, a folder of data
files, or a folder from `save_to_disk`. `--data-dir` is the cache. Options follow the name, as in
`hf:./letters,label=character,client=writer`.

| Option | Meaning | Without it |
|---|---|---|
| `label` | The column to predict. Floats make a regression | The column `label` or `labels`, or the only `ClassLabel` |
| `input` | The column to predict from | The column of images, or else all others, which must be numbers |
| `client` | The column of owners | There are no owners |
| `config` | The data set's configuration | Its default |

There must be a split named `train`. The test set is the first of `test`, `validation` and `valid` that has labels.
Inputs are standardised. Columns of text or audio are refused: save text as a CSV file, and
[fine-tune a model](docs/reference/pretrained.md#text) on that.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedext.core.errors import SettingError
from fedext.tasks.data import MAX_CLASSES, Data, hold_out, refuse_too_large, standardised
from fedext.tasks.loaders.images import read_pictures
from fedext.tasks.references import import_extra

_OPTIONS = ("config", "label", "input", "client")
_TEST_SPLITS = ("test", "validation", "valid")
_ROWS_AT_ONCE = 1024


def from_hugging_face(reference: str, cache: Path | None) -> Data:
    name, options = _parse(reference)
    source, datasets = f"hf:{name}", import_extra("datasets", "--dataset hf:")
    splits = _open(datasets, name, options.get("config"), cache)
    if "train" not in splits:
        raise SettingError(f"{source} has no split named train, only {', '.join(splits)}.")
    features = splits["train"].features
    for key, column in options.items():
        if key != "config" and column not in features:
            raise SettingError(f"{source} has no column {column!r}. It has {', '.join(features)}.")
    label = options.get("label") or _label_column(datasets, features, source)
    columns = (
        [options["input"]] if "input" in options else [c for c in features if c not in (label, options.get("client"))]
    )
    tested = [splits[n] for n in _TEST_SPLITS if n in splits and _has_labels(datasets, splits[n], label)][:1]
    table = datasets.concatenate_datasets([splits["train"], *tested])
    targets, classes = _targets(table, label, source)
    owners = _numbered(table, options["client"], source)[1] if "client" in options else None
    cut = len(splits["train"])
    parts = (np.arange(cut), np.arange(cut, len(table))) if tested else hold_out(cut, owners)
    if pictures := [column for column in columns if isinstance(features[column], datasets.Image)]:
        if len(pictures) > 1:
            raise SettingError(f"{source} has several columns of images. Choose one: {source},input={pictures[0]}.")
        cells = _column(table, pictures[0], source).to_pylist()
        inputs = read_pictures([[cells[i]["bytes"] or Path(cells[i]["path"]) for i in part] for part in parts], source)
    else:
        numbers = _numbers(table, columns, source)
        inputs = [numbers[part] for part in parts]
    by_owner = [None if owners is None else owners[part] for part in parts]
    data = standardised(inputs, [targets[part] for part in parts], classes, by_owner)
    return replace(data, input_columns=() if pictures else columns)


def _parse(reference: str) -> tuple[str, dict[str, str]]:
    name, *pairs = reference.split(",")
    options = {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}
    if not (options.keys() <= set(_OPTIONS) and all(options.values())):
        raise SettingError(f"Write hf:NAME,key=value with keys from {', '.join(_OPTIONS)}, not hf:{reference}.")
    return name, options


def _open(datasets: Any, name: str, config: str | None, cache: Path | None) -> Any:
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading local files would call out
    try:
        if any((Path(name) / marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            saved = datasets.load_from_disk(name)
            return saved if isinstance(saved, dict) else {"train": saved}
        builder = datasets.load_dataset_builder(name, config, cache_dir=cache and str(cache))
        refuse_too_large((builder.info.dataset_size or 0) // 4, f"hf:{name}")
        builder.download_and_prepare()
        return builder.as_dataset()
    except SettingError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise SettingError(f"hf:{name} could not be loaded: {type(error).__name__}: {reason}") from error


def _label_column(datasets: Any, features: Any, source: str) -> str:
    named = [column for column in features if column.lower() in ("label", "labels")]
    found: list[str] = named or [c for c, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    if len(found) != 1:
        raise SettingError(f"Say what to predict, as {source},label=COLUMN. The columns are {', '.join(features)}.")
    return found[0]


def _has_labels(datasets: Any, split: Any, label: str) -> bool:
    """Benchmarks withhold those of their test sets, by leaving them empty or as the class -1."""
    withheld = {None, -1} if isinstance(split.features.get(label), datasets.ClassLabel) else {None}
    return label in split.features and any(
        isinstance(cell, list | dict) or cell not in withheld for cell in split.with_format("arrow")[label].to_pylist()
    )


def _column(table: Any, name: str, source: str) -> Any:
    column = table.with_format("arrow")[name]
    if column.null_count:
        raise SettingError(f"{source} has {column.null_count} empty cells in {name!r}. Fill them, or drop their rows.")
    return column


def _numbered(table: Any, name: str, source: str) -> tuple[list[Any], Any]:
    cells = _column(table, name, source).to_pylist()
    if not isinstance(cells[0], str | int):
        raise SettingError(f"The column {name!r} of {source} must hold one name or whole number in each row.")
    distinct, numbers = np.unique(cells, return_inverse=True)
    return distinct.tolist(), numbers


def _targets(table: Any, label: str, source: str) -> tuple[torch.Tensor, list[Any]]:
    """Return them and the names of the classes, of which a column of floats has none."""
    kind = table.features[label]
    if getattr(kind, "dtype", "").startswith("float"):
        return _numbers(table, [label], source), []
    classes, numbers = _numbered(table, label, source)
    if hasattr(kind, "names"):
        if classes[0] < 0:
            raise SettingError(f"Some rows of {source} have no {label!r}. Drop them.")
        classes, numbers = kind.names, np.array(classes)[numbers]
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise SettingError(f"{source} has {len(classes)} classes in {label!r}. It takes 2 to {MAX_CLASSES:,}.")
    return torch.from_numpy(numbers), classes


def _numbers(table: Any, names: list[str], source: str) -> torch.Tensor:
    """Put the columns side by side. A single column of matrices keeps its shape, as an image with one channel."""
    if not names:
        raise SettingError(f"{source} has no column left to predict from.")
    # Through Arrow, since the NumPy format of datasets 4.1 imports a name that torchvision has dropped.
    columns = [_column(table, name, source) for name in names]
    shapes = [np.array(column[:1].to_pylist(), object).shape[1:] for column in columns]
    widths = [math.prod(shape) for shape in shapes]
    refuse_too_large(len(table) * sum(widths), source)
    numbers = np.empty((len(table), sum(widths)), np.float32)
    for name, column, block in zip(names, columns, np.split(numbers, np.cumsum(widths)[:-1], 1), strict=True):
        for start in range(0, len(table), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            if (values := _finite(column[rows].to_pylist())) is None or values.shape != block[rows].shape:
                raise SettingError(
                    f"The column {name!r} of {source} holds neither images nor finite numbers of one shape. "
                    f"Name another as {source},input=COLUMN, or encode it through module:function."
                )
            block[rows] = values
    if len(names) == 1 and len(shapes[0]) in (2, 3):
        numbers = numbers.reshape(len(table), *(1, *shapes[0])[-3:])
    return torch.from_numpy(numbers)


def _finite(cells: list[Any]) -> NDArray[Any] | None:
    try:
        values = np.array(cells).reshape(len(cells), -1)
    except ValueError:  # their lengths differ
        return None
    return values if values.dtype.kind in "fiub" and np.isfinite(values).all() else None
