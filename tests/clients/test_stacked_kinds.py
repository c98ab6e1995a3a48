"""Each kind of model, optimiser and instruction that a stack serves, against the plain path in double precision."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from fedext import Fleet
from fedext.clients import TorchClient
from fedext.clients.augmentation import Augmentation, Augmented
from fedext.clients.stacked import stacker
from fedext.clients.stacked.chain import Chain
from fedext.clients.stacked.lot import Lot
from fedext.clients.stacked.parts import SERVED
from fedext.clients.stacked.streams import draws_of
from fedext.clients.trainer import PARTS
from fedext.core.errors import SettingError
from fedext.grids.in_process import InProcessHost
from fedext.strategies import EventStrategy, FedBuff, Send, Version
from fedext.wire import records
from tests.clients.test_stacked import CONFIG, MODELS, assert_same_updates, datasets, stacks, updates  # noqa: F401
from tests.helpers import play

pytestmark = pytest.mark.usefixtures("stacks")


def dropping():
    first = nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 9), nn.ReLU(), nn.Dropout(0.5)
    return nn.Sequential(*first, nn.Linear(9, 7), nn.Dropout(0.2), nn.ReLU(), nn.Linear(7, 3))


class Tutorial(nn.Module):
    """In the manner of most examples: layers as attributes, and functions between them."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.pool = nn.Conv2d(1, 3, 3), nn.Conv2d(3, 4, 2), nn.MaxPool2d(2)
        self.fc1, self.fc2, self.drop = nn.Linear(16, 8), nn.Linear(8, 3), nn.Dropout2d(0.3)

    def forward(self, x):
        x = functional.dropout(self.pool(functional.relu(self.conv1(x))), 0.2, self.training)
        x = self.drop(self.conv2(x)).tanh().view(x.size(0), -1)
        x = functional.dropout(torch.relu(self.fc1(x)), training=self.training)
        return functional.log_softmax(self.fc2(x), dim=1)


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = (
            nn.Conv2d(1, 2, 3, padding=1, bias=False),
            nn.BatchNorm2d(2),
            nn.Linear(128, 3),
        )
        self.drop, self.channels = nn.Dropout(0.3, inplace=True), nn.Dropout2d()

    def forward(self, x):
        return self.head(self.drop(self.channels(self.norm(self.conv(x))) + x).flatten(1))


class Viewing(Skip):
    def forward(self, x):
        return self.head(self.norm(self.conv(x)).view(-1, 128))


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.embed((2 * x).flatten(1).abs().long().clamp(max=4)).mean(1))


KINDS = {"dropping": dropping, "tutorial": Tutorial, "skip": Skip, "viewing": Viewing, "words": Words}


@pytest.fixture
def agree(request):
    def check(build, **options):
        plain, stacked = (
            updates(build, stack, torch.float64, **{"device": "cpu"} | options) for stack in (False, True)
        )
        assert_same_updates(plain, stacked, request.getfixturevalue("stacks"))

    return check


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_comes_out_as_it_does_alone_with_the_same_masks(kind, agree):
    agree(KINDS[kind])


def test_a_model_that_is_copied_for_each_task_draws_nothing_for_that(stacks):  # noqa: F811
    model, results = dropping().double(), []
    for stack in (False, True):
        app = TorchClient(model, datasets(torch.float64), device="cpu", stack=stack)
        results.append(play(FedBuff(2), [1] * 6, app, app.initial_arrays(), CONFIG, num_rounds=3).arrays)
    assert stacks
    for name, array in results[0].items():
        np.testing.assert_allclose(results[1][name], array, atol=1e-12)


@pytest.mark.parametrize(("build", "is_chain"), [(dropping, True), (Tutorial, True), (Skip, False), (Words, False)])
def test_a_row_of_layers_gets_the_fast_step_however_it_is_written(build, is_chain):
    assert isinstance(TorchClient(build, datasets(), device="cpu").stacker()._model.way, Chain) == is_chain


@pytest.mark.parametrize(("build", "is_turned"), [(Skip, True), (Viewing, False)])
def test_a_stack_of_one_keeps_its_channels_last_if_the_model_allows(build, is_turned, monkeypatch, stacks):  # noqa: F811
    monkeypatch.setitem(stacker._LIMITS, "cpu", (1, 2**30, 2**30))
    assert TorchClient(build, datasets(), device="cpu").stacker()._model.way.has_channels_last == is_turned
    plain, alone = (updates(build, stack, torch.float64, device="cpu") for stack in (False, True))
    assert set(stacks) == {1}
    assert_same_updates(plain, alone, [*stacks, 2])


OPTIONS = {
    "Adam": {"optimizer": partial(torch.optim.Adam, betas=(0.8, 0.9), weight_decay=0.1)},
    "AdamW": {"optimizer": partial(torch.optim.AdamW, amsgrad=True, weight_decay=0.5, eps=1e-3)},
    "clipped": {"clip_norm": 0.3},
}


@pytest.mark.parametrize("model", ["cnn", "custom"])
@pytest.mark.parametrize("option", OPTIONS)
def test_adam_and_clipping(option, model, device, stacks):  # noqa: F811
    def trained(stack):
        app = TorchClient(
            lambda: MODELS[model]().double(), datasets(torch.float64), stack=stack, device=device, **OPTIONS[option]
        )
        play(strategy := Telling({"proximal-mu": 0.5}), [1] * 6, app, app.initial_arrays(), CONFIG, num_rounds=9)
        return strategy.state

    assert_same_updates(trained(False), trained(True), stacks)


@pytest.mark.parametrize("how", [(True, True), (True, False), (False, True)], ids=["both", "crop", "flip"])
@pytest.mark.parametrize(("build", "device"), [(dropping, "cpu"), (MODELS["cnn"], "cuda")], indirect=["device"])
def test_each_image_is_cropped_and_flipped_as_it_would_be_alone(how, build, device, agree):
    agree(build, data=[Augmented(own, Augmentation(*how)) for own in datasets(torch.float64)], device=device)


@dataclass(eq=False)
class Telling(EventStrategy):
    """Gives these instructions with tasks of unequal length."""

    told: dict

    def initial_state(self, run):
        return []

    def assign(self, run):
        for node in run.draw(run.free_slots):
            correction = {name: np.full_like(a, 0.1 * node) for name, a in run.model.items() if a.dtype.kind == "f"}
            attached = {"correction": correction} if "add-correction" in self.told else {}
            yield Send(node=node, steps=2 + node % 3, config=self.told, attachments=attached)

    def on_update(self, run, update):
        self.state.append(update)
        return Version(update.arrays, [update.receipt])


PERSONAL = {"personal-lambda": 3.0, "personal-lr-scale": 0.5}
INSTRUCTIONS = {
    "personal": PERSONAL | {"fisher-examples": 6, "lr-scale": 0.5},
    "personal without Fisher": PERSONAL | {"fisher-examples": 0},
    "ends": {"measure-ends": 1, "send-gradient": 1, "proximal-mu": 0.3},
    "correction": {"add-correction": 1},
    "reach and utility": {"measure-reach": 1, "measure-utility": 1, "proximal-mu": 2.0},
    "alone": {"train-alone": 1, "proximal-mu": 1.0},
}


@pytest.mark.parametrize(
    ("build", "device"),
    [(dropping, "cpu"), (Tutorial, "cpu"), (Skip, "cpu"), (MODELS["mlp"], "cuda"), (Viewing, "cuda")],
    indirect=["device"],
)
@pytest.mark.parametrize("told", INSTRUCTIONS)
def test_an_instruction_gives_the_same_reply_and_leaves_the_same_state(told, build, device, stacks, monkeypatch):  # noqa: F811
    def trained(stack):
        kept, data = {}, [Augmented(own, Augmentation(True, True)) for own in datasets(torch.float64)]
        monkeypatch.setattr(InProcessHost, "close", lambda host: kept.update(host._states))
        app = TorchClient(lambda: build().double(), data, stack=stack, device=device)
        play(strategy := Telling(INSTRUCTIONS[told]), [1] * 6, app, app.initial_arrays(), CONFIG, num_rounds=12)
        return strategy.state, {node: records.decode(state["personal-model"]) for node, state in kept.items()}

    (plain, kept_plainly), (stacked, kept) = trained(False), trained(True)
    assert_same_updates(plain, stacked, stacks)
    assert len(kept) == (6 if told.startswith(("personal", "alone")) else 0)
    ours = [*(kept[node] for node in kept_plainly), *(update.gradient for update in stacked)]
    for own, expected in zip(ours, [*kept_plainly.values(), *(update.gradient for update in plain)], strict=True):
        assert list(own) == list(expected)
        for name, array in expected.items():
            np.testing.assert_allclose(own[name], array, rtol=1e-6, atol=1e-8, strict=True)
    assert bool(stacked[0].gradient) == (told == "ends")


def test_every_part_of_ours_is_served():
    assert list(SERVED) == list(PARTS)


@pytest.mark.parametrize(("dtype", "draws_each"), [(torch.float32, 1), (torch.float64, 2)])
def test_building_a_layer_takes_32_bits_for_each_weight_or_64_for_a_double(dtype, draws_each):
    assert draws_of(partial(nn.Linear, 1100, 1000, dtype=dtype), 2**23) == 1101 * 1000 * draws_each
    assert draws_of(partial(nn.Linear, 1100, 1000, dtype=dtype), 1000) is None


def test_a_subclass_is_stacked_unless_it_has_a_hand_in_the_task():
    class Preset(TorchClient):
        def __init__(self):
            super().__init__(MODELS["linear"], datasets(), device="cpu", stack=True)

        def describe(self):
            return "linear"

    class Calling(Preset):
        def __call__(self, message, context):
            return super().__call__(message, context)

    assert Preset().stacker()
    with pytest.raises(SettingError, match="methods of its own"):
        Calling().stacker()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="The pretend GPU has no random numbers of its own.")
@pytest.mark.parametrize("augmented", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_real_gpu_draws_the_same_masks_in_a_stack(kind, augmented, agree):
    data = [Augmented(own, Augmentation(True, True)) if augmented else own for own in datasets(torch.float64)]
    agree(KINDS[kind], data=data, device="cuda")


class Traffic(TorchFunctionMode):
    """Counts what crosses to a GPU, and each call for which the host would wait."""

    READS = frozenset({"item", "tolist", "numpy", "cpu", "nonzero", "__float__", "__int__", "__bool__", "__index__"})

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "to" and result.is_cuda and not args[0].is_cuda:
            self.counts.update(copies=1, bytes=result.nbytes, waits=not (kwargs or {}).get("non_blocking"))
        self.counts["waits"] += name in self.READS and args[0].is_cuda
        return result


@pytest.mark.parametrize(
    "told", [{}, INSTRUCTIONS["personal"], INSTRUCTIONS["ends"]], ids=["plain", "AsyPFL", "FedADM"]
)
@pytest.mark.parametrize("model", ["cnn", "normed"])
def test_on_a_gpu_a_further_step_sends_only_its_indices_and_waits_for_nothing(model, told, gpu, monkeypatch):
    def traffic(steps):
        def counted(lot, parts):
            with mode:
                return train(lot, parts)

        mode, data = Traffic(), [TensorDataset(*datasets()[0][: 20 + size]) for size in range(6)]
        monkeypatch.setattr(Lot, "train", counted)
        app, config = TorchClient(MODELS[model], data, device=gpu), CONFIG | told | {"local-steps": steps}
        play(FedBuff(6), Fleet.scripted([1] * 6), app, app.initial_arrays(), config, num_rounds=1)
        return mode.counts

    train = Lot.train
    short, long = traffic(2), traffic(12)
    assert (long["copies"], long["waits"]) == (short["copies"], short["waits"])
    assert long["bytes"] - short["bytes"] == 10 * 6 * CONFIG["batch-size"] * 8
