"""Fine-tunes a pretrained transformer under TimelyFL: slow devices train and upload only its last blocks.

    python examples/transformer/finetune.py
    python examples/transformer/finetune.py --csv reviews.csv --text review --label stars

Without a file, it learns which package of Python's standard library a docstring is from.
"""

import argparse
import ast
import csv
import logging
import random
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord
from transformers import AutoModel, AutoTokenizer

from fedext import FedextError, Fleet, simulate
from fedext.clients import TorchClient
from fedext.fleet import Device
from fedext.strategies import TimelyFL
from fedext.tasks.datasets import Data, share_out

PACKAGES, DOCSTRINGS_EACH = ("asyncio", "email", "logging", "unittest", "xml"), 80
SECONDS_PER_STEP = (1, 1, 1.2, 1.5, 2, 3, 4, 8)


class Classifier(torch.nn.Module):
    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, torch.nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, **tokens: torch.Tensor) -> torch.Tensor:
        is_word = tokens["attention_mask"].unsqueeze(2)
        scores: torch.Tensor = self.head((self.encoder(**tokens).last_hidden_state * is_word).sum(1) / is_word.sum(1))
        return scores


def docstrings() -> list[tuple[str, str]]:
    rows = []
    for package in PACKAGES:
        files = (Path(sysconfig.get_path("stdlib")) / package).rglob("*.py")
        nodes = [
            node for file in files if "test" not in file.parts[-3:] for node in ast.walk(ast.parse(file.read_bytes()))
        ]
        texts = [ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        openings = sorted({" ".join(text.split()[:20]) for text in texts if text})
        rows += [(text, package) for text in random.Random(0).sample(openings, DOCSTRINGS_EACH)]
    return rows


def read_csv(path: Path, text: str, label: str) -> list[tuple[str, str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [(row.get(text), row.get(label)) for row in csv.DictReader(file) if any(row.values())]
    except (OSError, UnicodeError, csv.Error) as error:
        sys.exit(f"Cannot read {path} as CSV in UTF-8: {error}")
    if not rows or not all(map(all, rows)):
        sys.exit(f"Each row of {path} needs a {text!r} and a {label!r}, between commas. See --text and --label.")
    return [(str(words), str(name).strip()) for words, name in rows]


def blocks(names: Iterable[str]) -> list[list[str]]:
    """Group the arrays into the embeddings, each numbered block, and what follows the last."""
    layers: list[list[str]] = []
    previous: object = "none yet"
    for name in names:
        if (number := re.findall(r"\.(\d+)\.", name)[:1]) != previous:
            layers.append([])
        layers[-1].append(name)
        previous = number
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--csv", type=Path, help="labelled text of your own")
    parser.add_argument("--text", default="text", help="its column of text")
    parser.add_argument("--label", default="label", help="its column of classes")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=24, help="where to cut a text off")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    rows = read_csv(options.csv, options.text, options.label) if options.csv else docstrings()
    if len(classes := sorted({name for _, name in rows})) < 2:
        sys.exit(f"The column {options.label!r} must have at least two classes.")
    data = Data.holding_out([(text, classes.index(name)) for text, name in rows], len(classes))
    train, _ = share_out(data, "dirichlet:2", len(SECONDS_PER_STEP), seed=0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def collate(examples: list[tuple[str, int]]) -> tuple[Any, torch.Tensor]:
        texts, labels = zip(*examples, strict=True)
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=options.tokens, return_tensors="pt")
        return tokens, torch.tensor(labels)

    torch.manual_seed(0)
    model = Classifier(AutoModel.from_pretrained(options.model, use_safetensors=True), len(classes))
    client = TorchClient(model, train, collate=collate)
    layers = blocks(model.state_dict())
    uploads: dict[int, int] = {}
    score = client.evaluate_fn(data.test)

    def evaluate(version: int, arrays: ArrayRecord) -> Any:
        scores: Any = score(version, arrays)
        print(f"Round {version}: accuracy {scores['accuracy']:.2f}", flush=True)
        return scores

    def note_upload(event: Any) -> None:
        if event["kind"] == "arrival":
            uploads[event["node"]] = max(event["bytes"], uploads.get(event["node"], 0))

    logging.getLogger("flwr").setLevel(logging.WARNING)  # the strategy's summary would name every array
    simulate(
        # By default a layer costs its number of weights, and half of those are in embeddings that cost little.
        TimelyFL(layers=layers, layer_costs=[0.2, *[1] * (len(layers) - 2), 0.1], max_epochs=1),
        client,
        client.initial_arrays(),
        Fleet([Device(seconds) for seconds in SECONDS_PER_STEP]),
        num_rounds=options.rounds,
        train_config=ConfigRecord({"lr": 0.05, "batch-size": 8}),
        evaluate_fn=evaluate,
        on_event=note_upload,
    )
    for node, size in sorted(uploads.items()):
        print(f"Device {node}, at {SECONDS_PER_STEP[node]} s a step, uploaded up to {size / 1e6:.1f} MB a round")


if __name__ == "__main__":
    try:
        main()
    except FedextError as error:
        sys.exit(str(error))
