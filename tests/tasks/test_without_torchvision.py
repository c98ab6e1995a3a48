"""torchvision is optional, since it would make pip replace a vendor's PyTorch."""

import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.models import resnet18
from torchvision.transforms import v2

from fedext.cli import main
from fedext.core.errors import SettingError
from fedext.experiment.setup.recipe import Recipe
from fedext.tasks.datasets import load
from fedext.tasks.models import model_builder
from tests.tasks.test_datasets import write_idx_files

PROJECT = Path(__file__).parents[2] / "pyproject.toml"


@pytest.fixture
def absent(monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.chdir(tmp_path)


def test_it_is_no_dependency():
    assert not [name for name in tomllib.loads(PROJECT.read_text())["project"]["dependencies"] if "vision" in name]


def test_our_resnet18_is_torchvisions_bit_for_bit(absent):
    def after_a_step(build):
        torch.manual_seed(3)
        (outputs := (model := build())(torch.randn(2, 3, 33, 40))).square().sum().backward()
        return list(model.state_dict()), outputs, [(p, p.grad) for p in model.parameters()]

    ours = after_a_step(model_builder("resnet18-gn", (3, 33, 40), 7))
    theirs = after_a_step(partial(resnet18, num_classes=7, norm_layer=partial(nn.GroupNorm, 2)))
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=0, atol=0)


@pytest.mark.parametrize("how", ["crop", "flip", "crop-flip"])
def test_our_augmentation_is_torchvisions_bit_for_bit(how, absent):
    def draws(transform):
        torch.manual_seed(0)
        return torch.stack([transform(torch.randn(3, 16, 25)) for _ in range(30)])

    steps = {"crop": v2.RandomCrop((16, 25), 2), "flip": v2.RandomHorizontalFlip()}
    ours = Recipe("cnn", (3, 16, 25), 10)._augmentation(how)
    theirs = v2.Compose([steps[name] for name in how.split("-")])
    assert torch.equal(draws(ours), draws(theirs))


@pytest.mark.parametrize("options", ["--model torchvision:resnet18", "--dataset mnist", "--dataset cifar10"])
def test_what_needs_it_says_so_in_one_line(options, absent, capsys):
    assert main(["run", *options.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "needs torchvision: run pip install torchvision" in line


def test_an_earlier_download_is_read_without_it(absent, tmp_path):
    write_idx_files(tmp_path / "data/MNIST/raw")
    assert len(load("mnist", None).test) == 12


def test_one_that_was_built_for_another_pytorch_is_named(absent, tmp_path, monkeypatch):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchvision")
    with pytest.raises(SettingError, match=r"fails to load \(operator torchvision::nms"):
        model_builder("torchvision:resnet18", (3, 32, 32), 10)
