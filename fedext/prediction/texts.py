"""New texts: the lines of a file, the files of a folder, a column of a table, or the x of LEAF's JSON."""

from pathlib import Path

import torch

from fedext.core.errors import SettingError
from fedext.prediction.blueprint import Blueprint
from fedext.prediction.examples import FILL, Examples, Shown, columns_of
from fedext.prediction.files import listed, names_of
from fedext.prediction.rows import open_table
from fedext.tasks.loaders import leaf
from fedext.tasks.loaders.folders import read_text
from fedext.tasks.text_table import texts_of


def read_texts(source: Path, blueprint: Blueprint) -> tuple[list[str], Shown]:
    """Return them, and the columns that tell them apart."""
    suffix = "" if source.is_dir() else source.suffix.lower()
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and blueprint.dataset.lower().endswith(".txt")):
        table, (column,) = open_table(source, [blueprint.encoding.get("text", {}).get("column") or "text"], blueprint)
        return texts_of(table, column), columns_of(table)
    if suffix == ".json":
        users, texts = leaf.texts_in(source)
        return texts, [("user", users), ("text", texts)]
    paths = listed(source, [".txt"], "text in .txt or .csv files")
    if source.is_dir():
        texts = [read_text(path).removesuffix("\n") for path in paths]
        for path in (path for path, text in zip(paths, texts, strict=True) if not text.strip()):
            raise SettingError(f"{path} is empty. Remove it.")
        return texts, [("file", names_of(paths, source))]
    if not (texts := [line for line in read_text(source).split("\n") if line.strip()]):
        raise SettingError(f"{source} is empty. Write one text on each line.")
    return texts, [("text", texts)]


def read_characters(source: Path, blueprint: Blueprint, fill_unknown: bool) -> Examples:
    """The model sees the end of each text, as far back as it did in training."""
    texts, shown = read_texts(source, blueprint)
    token_of = {character: token for token, character in enumerate(blueprint.encoding["characters"])}
    rows, notes = [], {}
    for position, text in enumerate(texts):
        end = text[-blueprint.recipe.input_shape[0] :]
        rows.append([token_of[character] for character in end if character in token_of])
        if unknown := "".join(sorted(set(end) - token_of.keys())):
            notes[position] = f"{unknown!r} left out"
            if not (fill_unknown and rows[-1]):
                remedy = f"Correct it. {FILL}" if rows[-1] else "Remove that text."
                raise SettingError(f"{source}: text {position + 1} has {unknown!r}, which training had not. {remedy}")
    return Examples((torch.tensor([row]) for row in rows), shown, notes)
