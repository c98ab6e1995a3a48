"""Each example gets one row. The columns that tell it apart come first, and the model's answer follows.

| The model predicts | `prediction` | Further columns |
|---|---|---|
| A class | Its name, as in the label, the folders or the published data set | `probability_CLASS` for each class |
| A quantity | A number in the label's own unit | |
| The next word | The word that the likeliest tokens make, one at a time | `probability`, the product of theirs |
| The next character | The likeliest | `probability`, then `prediction_2` and `probability_2`, up to the fifth |

With over 1,000 classes, only the five likeliest are given, as for characters. A column of yours that has one of these
names gets `input_` before its name.

Probabilities are the softmax of the model's scores. For `svm` they are (score + 1) / 2, cut to between 0 and 1 and
scaled to a sum of 1, since the squared hinge loss is least where a score is 2p - 1. Neither kind is calibrated
afterwards.
"""

import math
from pathlib import Path

import torch
from flwr.app import ArrayRecord

from fedext.clients.torch_client import pick_device
from fedext.core.errors import RunError, SettingError
from fedext.prediction import files, rows, texts
from fedext.prediction.blueprint import Blueprint
from fedext.prediction.examples import BATCH, Columns, Examples, Shown
from fedext.tasks.data import REGRESSION
from fedext.tasks.loaders.published import IMAGE_SETS
from fedext.tasks.loaders.speech import FEATURES
from fedext.tasks.tokens import Tokenizer
from fedext.wire.flower import log

_MOST_CLASSES, _RANKS = 1000, 5
_DIGITS = 7  # those of a float32


@torch.no_grad()
def predict(blueprint: Blueprint, arrays: ArrayRecord, source: Path, fill_unknown: bool, device: str) -> Columns:
    if not source.exists():
        raise SettingError(f"{source} does not exist. Name the file or the folder with the examples to predict.")
    place = pick_device(device)
    if "text" in blueprint.encoding:
        return _of_pretrained(blueprint, arrays, source, place)
    if blueprint.lacks_size:
        blueprint = files.sized_by(source, blueprint, arrays)
    examples = _read(source, blueprint, fill_unknown)
    model = blueprint.build(arrays).to(place)
    answers: Columns = {}
    for batch in examples.batches:
        for name, values in _answers(model(batch.to(place)), blueprint).items():
            answers.setdefault(name, []).extend(values)
    if examples.notes:
        count = len(answers["prediction"])
        answers["note"] = [examples.notes.get(row, "") for row in range(count)]
        text = "%d of %d examples have something that training never had. The column note says what."
        log.warning(text, len(examples.notes), count)
    return _beside(examples.shown, answers)


def _of_pretrained(blueprint: Blueprint, arrays: ArrayRecord, source: Path, place: torch.device) -> Columns:
    given, shown = texts.read_texts(source, blueprint)
    given = [text.strip() for text in given]  # as in training, for a space at the end would begin a word
    tokenizer, model = Tokenizer.of(blueprint.recipe.model, blueprint.encoding), blueprint.build(arrays).to(place)
    model.register_forward_pre_hook(
        lambda _, unnamed, named: (unnamed, {name: tensor.to(place) for name, tensor in named.items()}),
        with_kwargs=True,
    )
    if "label" in blueprint.encoding:
        return _beside(shown, _answers(tokenizer.scores(model, given), blueprint))
    words, chances = zip(*(tokenizer.next_word(model, text) for text in given), strict=True)
    _refuse_diverged(torch.tensor(chances)[:, None], blueprint)
    return _beside(shown, {"prediction": list(words), "probability": [round(one, _DIGITS) for one in chances]})


def _read(source: Path, blueprint: Blueprint, fill_unknown: bool) -> Examples:
    """New data is read as the training data was, and gets the scale, the categories and the size that training fixed.

    What you give depends on the run's data:

    - **A table** takes a table with the model's columns, in any order. Other columns, the label among them, may be
      there or not. The output repeats all of them.
    - **Images**, the standard sets included, take an image, or a folder with images at any depth. Each is cut at its
      centre, scaled and coloured to the shape of training. `digits`, MNIST and Fashion-MNIST are light on black, so new
      images must be too. The output names each `file`.
    - **Speech** takes a WAV file or a folder of them. The output names each `file`.
    - **Text** takes a `.txt` file with a text on each line, a folder with a text in each `.txt` file, or a table with
      the run's `--text-column`, or else a column `text`. The output repeats the `text`, the `file` or all columns. A
      text to classify is cut to its first `--max-tokens`, as in training. What comes next follows from a text's end.
    - **LEAF** takes a `.json` file in its layout, or the same kind of data in a form above. The output has the `user`,
      with the `text` or the `row`.
    - **Columns of numbers from `hf:NAME`** take a table with those columns. The output has the `row`, and the table's
      other columns.
    - **Any other numbers, or pixels,** take a table with a header, and a column for each number in order. Columns named
      `id`, `label`, `target`, `class` or `y` are no inputs, and the output repeats them after the `row`. Pixels go from
      0 to 255, and for `digits` to 16.

    Except for tables and text, you may also give a `.npy` file, or a `.npz` file with an array `x`. It holds inputs as
    the model takes them, and nothing is scaled. fedext does not know what a function of your own did to its data, so
    give its model numbers that you have prepared in the same way.
    """
    dataset, suffix = blueprint.dataset, "" if source.is_dir() else source.suffix.lower()
    if "columns" in blueprint.encoding:
        return rows.read_rows(source, blueprint, fill_unknown)
    if "characters" in blueprint.encoding:
        return texts.read_characters(source, blueprint, fill_unknown)
    if suffix in (".npy", ".npz"):
        return files.read_array(source, blueprint)
    if suffix == ".json" and dataset == "leaf":
        return files.read_leaf(source, blueprint)
    if dataset in FEATURES:
        return files.read_sounds(source, blueprint)
    if suffix in (".csv", ".tsv", ".txt") and not blueprint.recipe.training.get("takes_tokens"):
        inputs, shown = rows.read_numbers(source, blueprint)
        return Examples(files.scaled(inputs, blueprint).split(BATCH), shown)
    may_be_images = dataset.partition(":")[0] in ("images", "leaf", "hf", *IMAGE_SETS) and not blueprint.input_columns
    if may_be_images and len(blueprint.recipe.input_shape) == 3:
        return files.read_images(source, blueprint)
    raise SettingError(
        f"A model of {dataset} takes inputs of shape {list(blueprint.recipe.input_shape)}, and {source} is no table or "
        "array of those. Write them with numpy.savez(path, x=x)."
    )


def _answers(outputs: torch.Tensor, blueprint: Blueprint) -> Columns:
    if outputs.ndim > 2 and "characters" not in blueprint.encoding:
        raise SettingError("The model answers at each position of its input. Call it through load_run(...).model().")
    scores = (outputs[:, :, -1] if outputs.ndim > 2 else outputs)[:, : blueprint.recipe.classes].cpu().double()
    _refuse_diverged(scores, blueprint)
    if blueprint.recipe.classes == REGRESSION:
        label = blueprint.encoding.get("label", {"mean": 0, "scale": 1})
        values = scores[:, 0] * label["scale"] + label["mean"]
        decimals = _DIGITS - math.floor(math.log10(label["scale"]))
        return {"prediction": [round(value, decimals) for value in values.tolist()]}
    names, probabilities = blueprint.class_names, _probabilities(scores, blueprint).round(decimals=_DIGITS)
    if len(names) <= _MOST_CLASSES and "characters" not in blueprint.encoding:
        each = {f"probability_{name}": column for name, column in zip(names, probabilities.T.tolist(), strict=True)}
        return {"prediction": [names[best] for best in scores.argmax(1).tolist()], **each}
    answers: Columns = {}
    for rank, classes in enumerate(scores.topk(min(_RANKS, len(names))).indices.T, start=1):
        ending = f"_{rank}" if rank > 1 else ""
        answers[f"prediction{ending}"] = [names[one] for one in classes.tolist()]
        answers[f"probability{ending}"] = probabilities.gather(1, classes[:, None])[:, 0].tolist()
    return answers


def _refuse_diverged(scores: torch.Tensor, blueprint: Blueprint) -> None:
    if not scores.max(1).values.isfinite().all():
        raise RunError(
            f"The model of {blueprint.folder} gives no finite answer. Its training has diverged, or an input is huge."
        )


def _probabilities(scores: torch.Tensor, blueprint: Blueprint) -> torch.Tensor:
    if blueprint.recipe.model != "svm":
        return scores.softmax(1)
    # The squared hinge loss is least where a class's score is 2p - 1. The floor serves rows that no class claims.
    shares = ((scores + 1) / 2).clamp(1e-12, 1)
    return shares / shares.sum(1, keepdim=True)


def _beside(shown: Shown, answers: Columns) -> Columns:
    """The user's own columns come first. One whose name is taken gets another."""
    columns: Columns = {}
    for name, cells in shown:
        while name in answers or name in columns:
            name = f"input_{name}"
        columns[name] = cells
    return columns | answers
