"""Do the asynchronous strategies, with no argument, end where FedAvg does after as many updates, and sooner?

    python -m benchmarks.defaults [--data-dir FOLDER] [--nodes 2 3 10] [--seeds 5]
    python -m benchmarks.defaults --three-sites

Only FedAvg is tuned, and the others get its client rate: that is what happens to an app whose strategy is swapped.
The client is written in NumPy because the grid has some 150,000 tasks. docs/results.md has the method and the table.
"""

import argparse
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import TensorDataset

from fedext import Fleet, Target, simulate
from fedext.clients import TorchClient
from fedext.core.arrays import Tensor
from fedext.strategies import EventStrategy, FedAsync, FedBuff, FedCompass, FedOpt
from fedext.tasks.loaders.standard import fashion_mnist
from fedext.tasks.networks import cnn

ROUNDS, STEPS, BATCH, MOMENTUM = 15, 20, 32, 0.9
WIDTHS = (196, 48, 48, 10)
EXAMPLES_EACH, HELD_OUT = 500, 2000
RATES, TUNING_SEED = (0.02, 0.05, 0.1), 100
SPLITS = {"IID": math.inf, "Dirichlet 0.5": 0.5}
NEAR = 0.03  # the race is to FedAvg's final accuracy less this

STRATEGIES: dict[str, Callable[[], EventStrategy[Any]]] = {
    "`FedOpt()`": FedOpt,
    "`FedBuff()`": FedBuff,
    "`FedAsync()`": FedAsync,
    "`FedCompass()`": FedCompass,
    "`FedBuff(server_lr=1)`": partial(FedBuff, server_lr=1),
    "`FedCompass(step_ratio=5)`": partial(FedCompass, step_ratio=5),
}


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    labels: Tensor

    def __getitem__(self, rows: Any) -> "Examples":
        return Examples(self.inputs[rows], self.labels[rows])


@dataclass(frozen=True)
class Curve:
    """The time and the accuracy after each round's worth of updates."""

    seconds: list[float]
    accuracies: list[float]

    @property
    def final(self) -> float:
        return fmean(self.accuracies[-3:])

    def seconds_to(self, accuracy: float) -> float:
        points = zip(self.seconds, self.accuracies, strict=True)
        return next((time for time, one in points if one >= accuracy), math.inf)


def activations(weights: Sequence[Tensor], inputs: Tensor) -> list[Tensor]:
    """Return the input of each layer, and then the scores."""
    layers = [inputs]
    for matrix, bias in zip(weights[:-2:2], weights[1::2], strict=False):
        layers.append(np.maximum(layers[-1] @ matrix + bias, 0))
    return [*layers, layers[-1] @ weights[-2] + weights[-1]]


def gradients(weights: Sequence[Tensor], batch: Examples) -> Iterator[tuple[int, Tensor]]:
    """Yield the gradient of the mean cross-entropy for each array, by its position."""
    *layers, scores = activations(weights, batch.inputs)
    error = np.exp(scores - scores.max(1, keepdims=True))
    error /= error.sum(1, keepdims=True)
    error[np.arange(BATCH), batch.labels] -= 1
    error /= BATCH
    for layer in reversed(range(len(layers))):
        yield 2 * layer, layers[layer].T @ error
        yield 2 * layer + 1, error.sum(0)
        if layer:
            error = error @ weights[2 * layer].T * (layers[layer] > 0)


def client(shares: Sequence[Examples]) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        own, config = shares[int(context.node_config["partition-id"])], message.content.config_records["config"]
        weights = message.content.array_records["arrays"].to_numpy_ndarrays()
        velocities = [np.zeros_like(array) for array in weights]
        steps, rate = int(str(config["local-steps"])), float(str(config["lr"]))
        for rows in np.random.randint(EXAMPLES_EACH, size=(steps, BATCH)):
            for position, gradient in gradients(weights, own[rows]):
                velocities[position] *= MOMENTUM
                velocities[position] += gradient
            for array, velocity in zip(weights, velocities, strict=True):
                array -= rate * velocity
        metrics = MetricRecord({"num-examples": EXAMPLES_EACH, "local-steps": steps})
        return Message(RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics}), reply_to=message)

    return app


def share_out(data: Examples, nodes: int, alpha: float, rng: np.random.Generator) -> list[Examples]:
    """Deal each class to the nodes in Dirichlet shares, and let each node draw equally many from what it was dealt."""
    shares = rng.dirichlet([alpha] * nodes, 10).T if math.isfinite(alpha) else np.ones((nodes, 10))
    chances = (mix[data.labels] for mix in shares)
    return [data[rng.choice(len(one), EXAMPLES_EACH, p=one / one.sum())] for one in chances]


def run(
    strategy: EventStrategy[Any], train: Examples, test: Examples, fleet: Fleet, alpha: float, rate: float, seed: int
) -> Curve:
    rng, nodes = np.random.default_rng(seed), len(fleet)
    model = [
        rng.uniform(-(inputs**-0.5), inputs**-0.5, shape).astype(np.float32)
        for inputs, outputs in pairwise(WIDTHS)
        for shape in ((inputs, outputs), outputs)
    ]
    curve, updates, now = Curve([], []), 0, 0.0

    def count(event: Mapping[str, Any]) -> None:
        nonlocal updates, now
        if event["kind"] == "aggregate":
            updates, now = updates + len(event["nodes"]), event["time"]

    def evaluate(version: int, arrays: ArrayRecord) -> MetricRecord:
        while len(curve.seconds) < min(ROUNDS, updates // nodes):
            scores = activations(arrays.to_numpy_ndarrays(), test.inputs)[-1]
            curve.seconds.append(now)
            curve.accuracies.append(float((scores.argmax(1) == test.labels).mean()))
        return MetricRecord({"rounds": len(curve.seconds)})

    simulate(
        *(strategy, client(share_out(train, nodes, alpha, rng)), ArrayRecord(model), fleet, seed),
        train_config=ConfigRecord({"local-steps": STEPS, "lr": rate}),
        num_rounds=ROUNDS * nodes,
        target=Target("rounds", at_least=ROUNDS),
        evaluate_fn=evaluate,
        on_event=count,
    )
    return curve


def load(folder: Path | None) -> tuple[Examples, Examples, Examples]:
    """Return Fashion-MNIST at half its resolution: for training, for tuning, and for the test."""

    def halved(dataset: Any) -> Examples:
        images, labels = (tensor.numpy() for tensor in dataset.tensors)
        return Examples(images.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, WIDTHS[0]), labels)

    data = fashion_mnist(folder)
    train = halved(data.train)
    return train[HELD_OUT:], train[:HELD_OUT], halved(data.test)[:HELD_OUT]


def cell(curves: Sequence[Curve], baselines: Sequence[Curve]) -> str:
    """The mean and the worst difference from FedAvg in points, and the median of how many times as fast."""
    pairs = list(zip(curves, baselines, strict=True))
    gaps = [100 * (curve.final - baseline.final) for curve, baseline in pairs]
    leads = [base.seconds_to(base.final - NEAR) / curve.seconds_to(base.final - NEAR) for curve, base in pairs]
    return f"{fmean(gaps):+.1f} ({min(gaps):+.1f}), " + (f"{lead:.1f}x" if (lead := median(leads)) else "missed")


def three_sites(strategy: EventStrategy[Any], folder: Path | None, seed: int) -> tuple[float, float]:
    """Return LeNet's accuracy and the seconds after 24 updates from two fast sites and a slow one."""
    data = fashion_mnist(folder)
    sizes: list[int] = []
    rows = torch.randperm(60_000, generator=torch.Generator().manual_seed(seed))[: 3 * 640].view(3, -1)
    sites = [TensorDataset(*data.train[own]) for own in rows]
    app = TorchClient(lambda: cnn((1, 28, 28), 10), sites, optimizer=partial(torch.optim.SGD, momentum=MOMENTUM))
    result = simulate(
        *(strategy, app, app.initial_arrays(seed), Fleet.scripted([0.5, 0.5, 20]), seed),
        train_config=ConfigRecord({"lr": 0.1, "local-steps": STEPS, "batch-size": BATCH}),
        num_rounds=24,
        target=Target("updates", at_least=24),
        evaluate_fn=lambda *_: MetricRecord({"updates": sum(sizes)}),
        on_event=lambda event: sizes.append(len(event["nodes"])) if event["kind"] == "aggregate" else None,
    )
    scores: Any = app.evaluate_fn(TensorDataset(*data.test[:HELD_OUT]))(0, result.arrays)
    return scores["accuracy"], result.seconds


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_grid(folder: Path | None, sizes: Sequence[int], seeds: range) -> None:
    train, validation, test = load(folder)
    print_row("Split", "Nodes", "Rate", *STRATEGIES)
    for (split, alpha), nodes in product(SPLITS.items(), sizes):
        fleet = Fleet.phones(nodes, TUNING_SEED)
        tried = {rate: run(FedOpt(), train, validation, fleet, alpha, rate, TUNING_SEED).final for rate in RATES}
        rate = max(tried, key=tried.__getitem__)
        baselines, *others = (
            [run(make(), train, test, Fleet.phones(nodes, seed), alpha, rate, seed) for seed in seeds]
            for make in STRATEGIES.values()
        )
        final = fmean(curve.final for curve in baselines)
        print_row(split, nodes, rate, f"{final:.1%}", *(cell(curves, baselines) for curves in others))


def print_three_sites(folder: Path | None, seeds: range) -> None:
    print_row("Strategy", "Accuracy", "Seconds")
    for name, make in STRATEGIES.items():
        scores, seconds = zip(*(three_sites(make(), folder, seed) for seed in seeds), strict=True)
        print_row(name, f"{fmean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%})", f"{median(seconds):,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 3, 5, 10, 30, 100])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--three-sites", action="store_true")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.three_sites:
        print_three_sites(options.data_dir, range(options.seeds))
    else:
        print_grid(options.data_dir, options.nodes, range(options.seeds))


if __name__ == "__main__":
    main()
