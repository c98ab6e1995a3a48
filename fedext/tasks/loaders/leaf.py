"""`--dataset leaf` reads the JSON layout of the LEAF benchmark (Caldas et al., arXiv 1812.01097):

    {"user_data": {"ann": {"x": ["What a day!", "Never again."], "y": [1, 0]}}}

`--data-dir` is one file, a folder of `.json` files, or a folder with `train` and `test` (or else `val`). The users are
the owners, and a user who is in several files is one owner. The keys `users` and `num_samples` are not read. The task
follows from what each `x` and `y` is:

- **Numbers and a class**, as in FEMNIST and Synthetic, are classified. The inputs are standardised, and 784 numbers
  become an image of 1 x 28 x 28.
- **A text of fixed length and its next character**, as in Shakespeare, make the task of
  [`text`](docs/reference/data.md#text). Every position is scored, where LEAF scores only the last. Since the windows
  overlap, a fifth that has to be held out is each user's last.
- **A text and a class**, as in Sentiment140, are classified by a [pretrained model](docs/reference/pretrained.md#text).
  `x` may also be five fields that end in the text.
- **A text whose `y` is an object, null or absent**, as in Reddit, has its next words predicted by a pretrained model.
  `x` may also be lists of words, which are joined without `<BOS>`, `<EOS>` and `<PAD>`.

CelebA, whose `x` names an image file, cannot be read.
"""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fedext.core.errors import SettingError, cause_in
from fedext.tables.names import lookalikes
from fedext.tasks.data import HELD_OUT, MAX_CLASSES, Data, Indices, hold_out_each, refuse_too_large, standardised
from fedext.tasks.encoding import numbered
from fedext.tasks.loaders.folders import existing, files_under, read_text, subfolders
from fedext.tasks.loaders.text import from_windows
from fedext.tasks.tokens import Tokenizer
from fedext.wire.flower import log

_Example: TypeAlias = tuple[str, Any, Any]  # its user, x and y

_MARKS = ("<BOS>", "<EOS>", "<PAD>")  # of Reddit's comments
_TWEET_FIELDS = 5  # Sentiment140's id, date, query, user and text
_FEMNIST = (1, 28, 28)


def leaf(folder: Path | None, tokenizer: Tokenizer | None = None, classes: Sequence[Any] = ()) -> Data:
    """Read numbers or characters, or with a tokenizer, text. A device numbers its labels by the server's `classes`."""
    parts = [[example for path in paths for example in _examples(path)] for paths in _files(folder)]
    if not all(parts):
        raise SettingError(f"{folder} has no examples for training, or none for testing.")
    users = {user: number for number, user in enumerate(sorted({user for part in parts for user, _, _ in part}))}
    is_characters = not tokenizer and all(isinstance(x, str) and isinstance(y, str) for _, x, y in parts[0])
    if len(parts) == 1:
        parts = _split(parts[0], np.array([users[user] for user, _, _ in parts[0]]), is_characters, folder)
    owners = [np.array([users[user] for user, _, _ in part]) for part in parts]
    if tokenizer:
        texts = [[_text(example, folder) for example in part] for part in parts]
        if all(y is None or isinstance(y, dict) for part in parts for _, _, y in part):
            return tokenizer.data(texts, None, owners, {"clients": list(users)})
        labels, classes = _labels(parts, classes, folder)
        label = {"name": "y", "classes": classes}
        return tokenizer.data(texts, labels, owners, {"label": label, "clients": list(users)})
    if is_characters:
        data = from_windows([_windows(part, len(parts[0][0][1]), folder) for part in parts], owners, folder)
    else:
        inputs = _numbers([*parts[0], *parts[1]], folder).split([len(part) for part in parts])
        data = standardised(inputs, *_labels(parts, classes, folder), owners)
    return replace(data, encoding={**data.encoding, "clients": sorted({user for user, _, _ in parts[0]})})


def texts_in(path: Path) -> tuple[list[str], list[str]]:
    """Return the user and the x of each example to predict."""
    examples = _some_examples(path)
    texts = [_text(example, path) for example in examples]
    if not all(texts):
        raise SettingError(f"{path}: an x of {examples[texts.index('')][0]!r} is empty. Remove it.")
    return [user for user, _, _ in examples], texts


def numbers_in(path: Path) -> tuple[list[str], Tensor]:
    examples = _some_examples(path)
    return [user for user, _, _ in examples], _numbers(examples, path)


def _some_examples(path: Path) -> list[_Example]:
    if not (examples := _examples(path)):
        raise SettingError(f"{path} has no examples.")
    return examples


def _files(folder: Path | None) -> list[list[Path]]:
    """Return those for training and, if there are any, those for testing."""
    if folder is not None and folder.is_file():
        return [[folder]]
    folder = existing(folder, "leaf", "LEAF's .json files, or of train and test")
    named = {path.name.lower(): path for path in subfolders(folder)}
    if "train" in named:
        files = [files_under(named[name], [".json"]) for name in ("train", "test", "val") if name in named][:2]
    else:  # not deeper, where LEAF's scripts leave several copies of the data
        files = [[path for path in files_under(folder, [".json"]) if path.parent == folder]]
    if not all(files):
        raise SettingError(
            f"{folder} lacks .json files. Point --data-dir at one, or at the folder with train and test."
        )
    refuse_too_large(2 * sum(path.stat().st_size for paths in files for path in paths), folder)
    return files


def _examples(path: Path) -> list[_Example]:
    refuse_too_large(2 * path.stat().st_size, path)
    try:
        document = json.loads(read_text(path), object_pairs_hook=lambda pairs: _without_repeats(pairs, path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise SettingError(f"{path} is not valid JSON: {cause_in(error)}.") from None
    if not (isinstance(document, dict) and isinstance(by_user := document.get("user_data"), dict)):
        raise SettingError(f'{path} is not in LEAF\'s layout: {{"user_data": {{"USER": {{"x": [...], "y": [...]}}}}}}.')
    examples: list[_Example] = []
    for user, own in by_user.items():
        inputs = own.get("x") if isinstance(own, dict) else None
        targets = own.get("y", [None] * len(inputs)) if isinstance(inputs, list) else None
        if not (isinstance(inputs, list) and isinstance(targets, list) and len(inputs) == len(targets)):
            raise SettingError(f"{path}: the user {user!r} needs a list x, and a list y of the same length.")
        examples += [(user, _packed(x), y) for x, y in zip(inputs, targets, strict=True)]
    return examples


def _without_repeats(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise SettingError(f"{path} has the key {twice!r} twice in one object. Join the two, or rename one.")
    return table


def _packed(x: Any) -> Any:
    """As a list, a number takes eight times the memory."""
    if isinstance(x, list) and x and {int, float}.issuperset(map(type, x)):
        with np.errstate(over="ignore"), suppress(OverflowError):
            return np.array(x, np.float32)
    return x


def _split(examples: list[_Example], owners: Indices, in_order: bool, source: object) -> list[list[_Example]]:
    """Shakespeare's windows overlap, so there it is the last fifth of each user's that is held out."""
    parts = hold_out_each(len(examples), owners, in_order)
    if not len(parts[1]):
        raise SettingError(f"{source} has too few examples to hold out a fifth: it takes {HELD_OUT} of one user.")
    return [[examples[row] for row in rows] for rows in parts]


def _text(example: _Example, source: object) -> str:
    user, x, _ = example
    if isinstance(x, list) and all(isinstance(piece, list) for piece in x):
        words = [word for piece in x for word in piece if word not in _MARKS]
        x = " ".join(words) if all(isinstance(word, str) for word in words) else None
    elif isinstance(x, list) and len(x) == _TWEET_FIELDS:
        x = x[-1]
    if not isinstance(x, str):
        raise SettingError(f"{source}: an x of {user!r} is not text, which --model hf: needs. Choose another model.")
    return x


def _labels(parts: list[list[_Example]], classes: Sequence[Any], source: object) -> tuple[list[Tensor], list[Any]]:
    names = [[int(y) if type(y) is float and y.is_integer() else y for _, _, y in part] for part in parts]
    if {type(name) for own in names for name in own} not in ({int}, {str}, {bool}):
        raise SettingError(f"{source}: every y must be a class, and all of them whole numbers or all of them names.")
    found = sorted({name for own in names for name in own})
    if pair := lookalikes(map(str, found)):
        log.warning("%s has both %r and %r as y, which count as different.", source, *pair)
    known = list(classes or found)
    labels = [numbered(own, known, "class", source) for own in names]
    if not 2 <= len(known) <= MAX_CLASSES:
        raise SettingError(f"{source} has {len(known)} different y. It takes 2 to {MAX_CLASSES:,} classes.")
    return labels, known


def _windows(part: list[_Example], length: int, source: object) -> Any:
    if not all(isinstance(x, str) and isinstance(y, str) and (len(x), len(y)) == (length, 1) for _, x, y in part):
        raise _needs_a_model(source)
    refuse_too_large(3 * len(part) * length, source)
    points = "".join(x + y for _, x, y in part).encode("utf-32-le", "replace")
    return np.frombuffer(points, "<u4").reshape(len(part), -1)


def _numbers(part: list[_Example], source: object) -> Tensor:
    for user, x, _ in part:
        if isinstance(x, str) or (isinstance(x, list) and x and _is_wordy(x)):
            raise _needs_a_model(source)
        if not (isinstance(x, np.ndarray) and x.shape == part[0][1].shape and np.isfinite(x).all()):
            raise SettingError(f"{source}: each x must be one list of as many finite numbers, unlike one of {user!r}.")
    inputs = torch.from_numpy(np.stack([x for _, x, _ in part]))
    return inputs.view(-1, *_FEMNIST) if inputs.shape[1] == np.prod(_FEMNIST) else inputs


def _is_wordy(x: list[Any]) -> bool:
    return all(isinstance(item, str) for item in (x[0] if isinstance(x[0], list) else x))


def _needs_a_model(source: object) -> SettingError:
    return SettingError(f"{source} holds text, which needs a pretrained model: add --model hf:NAME.")
