"""Run folders whose every figure can be worked out by hand."""

import csv
from html.parser import HTMLParser

from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg

from fedext import Target
from fedext.runs import label
from fedext.runs.ranking import rank
from fedext.runs.reading import read_history
from fedext.strategies import FedBuff
from tests.helpers import play

# Markup, a formula, mathematics, a hidden legend entry, a path, and all that LaTeX reserves.
AWKWARD_NAMES = ("=<script>$x^$</script>", "_a&b%#{}~\\", '[*]../"q"--|')


def make_run(folder, strategy, name, level=0.3, speeds=(1, 4), labelled=None, score=None, **options):
    """A task is one step, the model has 8 bytes, and accuracy is a tenth of the version."""
    fields = {"target": level and Target("accuracy", at_least=level), "task": {"dataset": "none"}} | (labelled or {})
    label.write(folder, label.Label(name, **fields))
    score = score or (lambda version: {"accuracy": version / 10})
    options = {"max_seconds": 12, "evaluate_fn": lambda version, _: MetricRecord(score(version))} | options
    play(strategy, speeds, out=folder, **options)
    return read_history(folder)


def pair(folder, level=0.3, name="fedbuff", **options):
    """FedAvg makes a version every 4 s. FedBuff makes one at 1, 2, 3, 4, 4, 5, ... s."""
    baseline = make_run(folder / "a", FedAvg(fraction_evaluate=0), "fedavg", level, **options)
    return [baseline, make_run(folder / "b", FedBuff(1), name, level, **options)]


def repeats(folder, name, seconds_per_version, **options):
    """One device, so the target of three versions takes three times as long as one."""
    runs = []
    for seed, seconds in enumerate(seconds_per_version):
        runs.append(make_run(folder / f"{name}-{seed}", FedBuff(1), name, speeds=[seconds], seed=seed, **options))
        runs[-1].settings["fleet"]["digest"] = seed  # as if the strategies had shared their devices
    return runs


def ranked(runs):
    return rank(runs)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.html = path.read_text(encoding="utf-8")
        self.tags, self.links, self.text, self.figures = [], [], [], []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]
        self.figures += [dict(attributes)["id"]] if tag == "figure" else []

    def handle_data(self, data):
        self.text.append(data)

    @property
    def words(self):
        return " ".join("".join(self.text).split())
