"""`fedext export` and `Run.export` write a run's weights for other programs. They never replace what exists.

A name that ends in `.safetensors` gives a file with the arrays under their `state_dict` names, which
`safetensors.torch.load_file` opens. To prepare inputs for it in another program, follow the recipe in
[the run's folder](docs/reference/run-folder.md).

For a pretrained model, such a file holds only what was trained. Name a folder instead, to get
[the layout that PEFT or transformers opens](docs/reference/pretrained.md#the-result), with the tokenizer. A run writes
that folder itself when it ends, so this serves one that has not.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord
from safetensors.torch import save_file

from fedext.clients.models import to_tensors
from fedext.core.errors import SettingError
from fedext.prediction.blueprint import Blueprint
from fedext.runs.formats import as_text
from fedext.store.files import refuse_existing, replacing

_SIGNED_NUMBER = re.compile(r"[-+][\d.,]*\d\.?([eE][-+]?\d+)?", re.ASCII)


def write_predictions(columns: Mapping[str, Sequence[Any]], out: Path) -> None:
    """`fedext predict` writes these columns in UTF-8, with commas, and never replaces a file that exists.

    A text that a spreadsheet would run as a formula gets an apostrophe before it.
    """
    with (
        _room_for(out),
        replacing(out) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(as_text, columns))
        writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))


def _cell(value: Any) -> Any:
    """The input's cells are copied as text, and -3.5 among them is no formula."""
    return value if isinstance(value, str) and _SIGNED_NUMBER.fullmatch(value) else as_text(value)


def write_weights(arrays: ArrayRecord, out: Path) -> None:
    with _room_for(out), replacing(out) as scratch:
        scratch.touch()  # safetensors would report a bad place as an error of its own
        usual_mode = scratch.stat().st_mode
        save_file(to_tensors(arrays), scratch, metadata={"format": "pt"})
        scratch.chmod(usual_mode)  # safetensors lets only the owner read it


def write_pretrained(blueprint: Blueprint, arrays: ArrayRecord, out: Path) -> None:
    assert blueprint.recipe.pretrained
    blueprint.check_base()
    with _room_for(out):
        blueprint.recipe.pretrained.save(to_tensors(arrays), out)


@contextmanager
def _room_for(out: Path) -> Iterator[None]:
    refuse_existing(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise SettingError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
