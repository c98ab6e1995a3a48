"""Data sets by name."""

from collections.abc import Callable
from pathlib import Path

from fedext.core.errors import SettingError
from fedext.tasks.data import Data
from fedext.tasks.loaders.function import from_function
from fedext.tasks.loaders.huggingface import from_hugging_face
from fedext.tasks.loaders.images import images
from fedext.tasks.loaders.speech import speech_commands
from fedext.tasks.loaders.standard import cifar10, cifar100, digits, fashion_mnist, mnist
from fedext.tasks.loaders.synthetic import synthetic
from fedext.tasks.loaders.text import text
from fedext.tasks.sharing import share_out

__all__ = ["DATASETS", "Data", "digits", "fashion_mnist", "load", "share_out"]

DATASETS: dict[str, Callable[[Path | None], Data]] = {
    "digits": digits,
    "mnist": mnist,
    "fashion-mnist": fashion_mnist,
    "cifar10": cifar10,
    "cifar100": cifar100,
    "text": text,
    "speech-commands": speech_commands,
    "images": images,
}


def load(name: str, folder: Path | None) -> Data:
    if name in DATASETS:
        return DATASETS[name](folder)
    kind, _, detail = name.partition(":")
    if kind == "synthetic":
        if folder is not None:
            raise SettingError("synthetic data is generated, not read: leave out --data-dir.")
        return synthetic(detail)
    if kind == "hf" and detail:
        return from_hugging_face(detail, folder)
    if kind and detail:
        return from_function(name, folder)
    raise SettingError(
        f"--dataset must be {', '.join(DATASETS)}, synthetic:ALPHA,BETA, synthetic:iid, hf:NAME, FILE.csv "
        f"or module:function, not {name!r}."
    )
