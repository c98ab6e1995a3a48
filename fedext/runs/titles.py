"""The names of strategies as papers write them."""

import re
from collections import Counter
from collections.abc import Iterable

_KEY = r"(?:app_config\.[\w.-]+|\w[\w.]*)"  # only an app's keys keep their hyphens
_TITLES = {
    name.lower(): name
    for name in (
        *("FedAvg", "FedProx", "FedAvgM", "FedAdagrad", "FedAdam", "FedYogi", "FedADM", "AsyPFL", "FedAsync"),
        *("FedBuff", "TimelyFL", "FedCompass", "CA2FL", "FADAS", "SCAFFOLD", "FedNova", "Oort", "Median"),
        "Over-selection",
    )
} | {
    "compass": "FedCompass",
    "adaptive-fedprox": "Adaptive FedProx",
    "delayed-nesterov": "Delayed Nesterov",
    "trimmed-mean": "Trimmed mean",
    "central": "Centralised",
    "alone": "Training alone",
}


def titles(names: Iterable[str]) -> dict[str, str]:
    """A name of the user's own stays as it is, and so do any two that would read alike."""
    found = {name: _title(name) for name in names}
    counts = Counter(found.values())
    return {name: title if counts[title] == 1 else name for name, title in found.items()}


def _title(name: str) -> str:
    """An ablation adds ",key=value" to a name, and a report on unlike runs " (folder)"."""
    stem, rest = re.split(rf"(?=,{_KEY}=| \()|\Z", name, maxsplit=1)
    title = _TITLES.get(stem) or re.sub(r"^[\w.]+:(?=\w+$)", "", stem)
    return title + re.sub(rf",(?={_KEY}=)", ", ", rest)
