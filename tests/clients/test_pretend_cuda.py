"""The rules that the tests on a GPU rely on. Where there is a real GPU, this checks that they are its rules."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("gpu")


def there(*shape):
    return torch.ones(*shape, device="cuda")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: there(2) + torch.ones(2), "same device"),
        (lambda: torch.ones(()).add_(there(())), "device"),
        (lambda: torch.ones(2)[there(1).long()], "device"),
        (lambda: nn.Linear(2, 2)(there(1, 2)), "same device"),
        (lambda: nn.Linear(2, 2).cuda()(torch.ones(1, 2)), "same device"),
        (lambda: nn.CrossEntropyLoss(torch.ones(2))(there(1, 2), there(1).long()), "same device"),
        (lambda: ThreadPoolExecutor(1).submit(torch.add, there(2), torch.ones(2)).result(), "same device"),
        (lambda: there(2).numpy(), "can't convert"),
        (lambda: np.asarray(there(2)), "can't convert"),
        (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "generator"),
        (lambda: nn.LSTM(2, 2).cuda().eval()(there(3, 1, 2))[0].sum().backward(), "training mode"),
    ],
)
def test_what_a_gpu_refuses(mistake, words):
    with pytest.raises((RuntimeError, TypeError), match=words):
        mistake()


def test_what_a_gpu_allows():
    model = nn.Linear(2, 1).cuda()
    model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.zeros(1)})
    output = model(there(3, 2)[torch.tensor([0, 2])]).sum() * torch.tensor(2.0)
    output.backward()
    assert (output.item(), model.weight.grad.numpy(force=True).tolist()) == (8, [[4, 4]])
    assert (output.is_cuda, model.weight.grad.device.type, output.cpu().is_cuda) == (True, "cuda", False)
