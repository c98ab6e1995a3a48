"""`--dataset` names one of these data sets, and `--data-dir` says where its files are.

| `--dataset` | Source | One input | Owners |
|---|---|---|---|
| `digits` | scikit-learn | 1 x 8 x 8 | |
| `mnist`, `fashion-mnist` | A download, or idx files | 1 x 28 x 28 | |
| `cifar10`, `cifar100` | A download, or the unpacked archive | 3 x 32 x 32 | |
| `synthetic:ALPHA,BETA`, `synthetic:iid` | Generated | 60 numbers | 30 |
| `text` | Text files | 80 characters | The files |
| `speech-commands` | WAV files | 1 x 40 x 98 | The speakers |
| `speech-commands:mel` | The same files | 1 x 128 x 98 | The speakers |
| `images` | A folder of images for each class | Channels x height x width | |
| `leaf` | LEAF's JSON files | Numbers, characters or text | The users |
| `FILE.csv` | [A table](docs/reference/tables.md) | Its columns, or its text | A column |
| `hf:NAME` | Hugging Face | An image, or columns | A column |
| `module:function` | Your own code | Any tensor | Optional |

An *owner* is whoever an example came from, such as a speaker or a hospital. Data that has owners can be
[split by them](docs/reference/data.md#splits). Where a data set brings no test set, fedext holds out a fifth of it, or
of each owner's examples. That fifth is the same whatever the seed. In a folder, names that begin with a dot are
ignored.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, TensorDataset

from fedext.core.errors import SettingError, cause_in
from fedext.tasks.data import MAX_CLASSES, REGRESSION, Data, is_pair, targets_of
from fedext.tasks.loaders.huggingface import from_hugging_face
from fedext.tasks.loaders.images import images
from fedext.tasks.loaders.leaf import leaf
from fedext.tasks.loaders.speech import FEATURES, speech_commands
from fedext.tasks.loaders.standard import cifar10, cifar100, digits, fashion_mnist, mnist
from fedext.tasks.loaders.synthetic import synthetic
from fedext.tasks.loaders.text import text
from fedext.tasks.references import resolve
from fedext.tasks.sharing import share_out
from fedext.tasks.tokens import Tokenizer
from fedext.wire.flower import log

__all__ = ["DATASETS", "Data", "digits", "fashion_mnist", "load", "share_out"]

DATASETS: dict[str, Callable[[Path | None], Data]] = {
    "digits": digits,
    "mnist": mnist,
    "fashion-mnist": fashion_mnist,
    "cifar10": cifar10,
    "cifar100": cifar100,
    "text": text,
    **{name: partial(speech_commands, features=features) for name, features in FEATURES.items()},
    "images": images,
    "leaf": leaf,
}
# Those that a pretrained model can read, through its tokenizer.
TEXTS: dict[str, Callable[[Path | None, Tokenizer], Data]] = {"text": text, "leaf": leaf}


def load(name: str, folder: Path | None) -> Data:
    """Load a data set by the name that `--dataset` takes. Tables are the one kind that it does not read.

    Parameters
    ----------
    name
        Such as "digits", "synthetic:1,1", "hf:NAME" or "module:function".
    folder
        What `--data-dir` would name, or None.

    Examples
    --------
    Of the 1,797 digits, a fifth, rounded down, is the test set.

    >>> from fedext.tasks.datasets import load
    >>> data = load("digits", None)
    >>> len(data.train), len(data.test), data.input_shape, data.classes
    (1438, 359, (1, 8, 8), 10)
    """
    if name in DATASETS:
        return DATASETS[name](folder)
    kind, _, detail = name.partition(":")
    if kind == "synthetic":
        if folder is not None:
            raise SettingError("synthetic data is generated, not read: leave out --data-dir.")
        return synthetic(detail)
    if kind == "hf" and detail:
        return from_hugging_face(detail, folder)
    if kind and detail and kind != "speech-commands":
        return _from_function(name, folder)
    raise SettingError(
        f"--dataset must be {', '.join(DATASETS)}, synthetic:ALPHA,BETA, synthetic:iid, hf:NAME, FILE.csv "
        f"or module:function, not {name!r}."
    )


def _from_function(reference: str, folder: Path | None) -> Data:
    """`--dataset hospital:wards` calls the function `wards` of hospital.py.

    The module must be installed, in the working folder or beside the experiment file. If `--data-dir` is given, the
    function gets it as a `Path`. It returns one of these:

    - one PyTorch data set of pairs (tensor, target), of which a fifth is held out
    - a tuple of two such data sets, for training and for testing
    - a [`Data`](docs/reference/data.md#in-python), which can also name each example's owner

    Integer targets are classes, counted from 0. Float targets make the task a regression. A data set may load its
    examples lazily, but it must have a length and an index. Only a `TensorDataset` can be trained in
    [stacks](docs/reference/simulation.md), many nodes at once.
    """
    try:
        made = resolve(reference)(*([] if folder is None else [folder]))
        sets = [made.train, made.test] if isinstance(made, Data) else list(made) if type(made) is tuple else [made]
        if len(sets) not in (1, 2):
            raise TypeError(f"it returned {len(sets)} values")
        for dataset in sets:
            _refuse_other_than_pairs(dataset)
        targets = [] if isinstance(made, Data) else [targets_of(dataset) for dataset in sets]
    except Exception as error:
        raise SettingError(
            f"--dataset {reference} gives no data set, or pair of them: {type(error).__name__}: {cause_in(error)}"
        ) from error
    if isinstance(made, Data):
        _refuse_wrong_owners(made, reference)
        return made
    classes = _count_classes(targets, reference)
    sets = [_with_usual_types(dataset, classes) for dataset in sets]
    return Data(sets[0], sets[1], classes) if len(sets) == 2 else Data.holding_out(sets[0], classes)


def _refuse_other_than_pairs(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not len(dataset):
        raise TypeError("a data set must have an index and at least one example")
    if not is_pair(dataset[0]):
        raise TypeError("each example must be a pair (tensor, target), as in a TensorDataset(x, y)")


def _count_classes(targets: list[Any], reference: str) -> int:
    if all(each.dtype.kind == "f" and each.size == len(each) and np.isfinite(each).all() for each in targets):
        if (values := np.unique(np.concatenate(targets, axis=None))).tolist() == list(range(len(values))):
            log.warning(
                "The targets of %s are the whole numbers 0 to %d, but as floats, so this is a regression. If they "
                "are classes, return them as integers, with .long().",
                *(reference, len(values) - 1),
            )
        return REGRESSION
    if not all(each.dtype.kind in "iu" and each.min() >= 0 for each in targets):
        raise SettingError(f"The targets of {reference} must be integer classes from 0, or one finite float each.")
    if not (largest := max(int(each.max()) for each in targets)):
        raise SettingError(f"Every label of {reference} is 0. It takes two classes to learn anything.")
    if largest >= MAX_CLASSES:
        raise SettingError(f"{reference} has the label {largest}. Number the classes from 0 without gaps.")
    return largest + 1


def _with_usual_types(dataset: Any, classes: int) -> Any:
    """NumPy's doubles and 32-bit labels are what the models and losses do not take."""
    if type(dataset) is not TensorDataset:
        return dataset
    inputs, targets = (t.float() if t.is_floating_point() else t.long() for t in dataset.tensors)
    if targets.numel() == len(targets):
        targets = targets.reshape(-1, 1) if classes == REGRESSION else targets.reshape(-1)
    return TensorDataset(inputs, targets)


def _refuse_wrong_owners(data: Data, reference: str) -> None:
    for name, owners, dataset in (("owners", data.owners, data.train), ("test_owners", data.test_owners, data.test)):
        fits = isinstance(owners, np.ndarray) and owners.shape == (len(dataset),) and owners.dtype.kind == "i"
        if owners is not None and not (fits and owners.min() >= 0):
            raise SettingError(
                f"The {name} of {reference} must be a NumPy array of one integer from 0 for each example."
            )
