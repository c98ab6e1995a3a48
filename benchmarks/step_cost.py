"""Holds counted steps against timed ones, on one core: python -m benchmarks.step_cost"""

import statistics
import time

import torch

from fedext.clients import count_gflop
from fedext.tasks.models import model_builder

BATCH_SIZE, CLASSES, SECONDS = 32, 10, 2
GREY, COLOUR = (1, 28, 28), (3, 32, 32)
MODELS = {
    **dict.fromkeys(("linear", "mlp", "cnn", "fedavg-cnn"), GREY),
    **dict.fromkeys(("resnet20", "resnet18-gn", "vgg11"), COLOUR),
    **dict.fromkeys(("torchvision:mobilenet_v2", "torchvision:resnet50"), COLOUR),
}


def step_seconds(model: torch.nn.Module, inputs: torch.Tensor) -> float:
    optimizer, targets = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randint(CLASSES, [len(inputs)])
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS:
        started = time.process_time()
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(inputs), targets))
        optimizer.step()
        times.append(time.process_time() - started)
    return statistics.median(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Model | Counted GFLOP | Milliseconds | GFLOP a second |")
    for name, shape in MODELS.items():
        built, batch = model_builder(name, shape, CLASSES, torch.float32)(), torch.randn(BATCH_SIZE, *shape)
        gflop, seconds = count_gflop(built, batch), step_seconds(built, batch)
        print(f"| `{name}` | {gflop:g} | {1000 * seconds:.3g} | {gflop / seconds:.0f} |", flush=True)
