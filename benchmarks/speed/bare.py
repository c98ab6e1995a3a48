"""A plain PyTorch loop on one thread."""

import random
import sys

import torch

from benchmarks.speed.stopwatch import Stopwatch
from benchmarks.speed.work import WORKS, travelling

if __name__ == "__main__":
    torch.set_num_threads(1)
    work = WORKS[sys.argv[1]]
    model, stopwatch = work.first_model(), Stopwatch(work.cohort)
    shared = {name: array.clone() for name, array in travelling(model).items()}
    for _ in range(work.rounds):
        mean = {name: torch.zeros_like(array, dtype=torch.float32) for name, array in shared.items()}
        for client in random.sample(range(work.clients), work.cohort):
            model.load_state_dict(shared, strict=False)
            work.train(model, client)
            for name, array in travelling(model).items():
                mean[name].add_(array, alpha=1 / work.cohort)
        shared = mean
        stopwatch.applied(work.cohort)
    model.load_state_dict(shared, strict=False)
    stopwatch.report(accuracy=work.accuracy(model))
