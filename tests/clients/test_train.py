"""`train` with what users bring: wrappers, PEFT, Opacus, samplers and odd batches."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from fedext.clients import TorchClient, train
from fedext.wire.flower import server_identity
from tests.clients import kinds
from tests.clients.test_torch_client import ask
from tests.helpers import arrays_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run(model, loader=None, config=(), optimizer=None, state=None, loss=None):
    context = Context(1, 0, {}, RecordDict() if state is None else state, {})
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.5)
    loader = DataLoader(kinds.points(), 12) if loader is None else loader
    return train(model, loader, loss or nn.CrossEntropyLoss(), optimizer, dict(config), context)


def answer(trained, tensors):
    with server_identity():
        content = RecordDict({"arrays": ArrayRecord(dict(tensors)), "config": ConfigRecord()})
        return arrays_of(trained.reply(Message(content, 0, "train")).content["arrays"])


def assert_equal(arrays, tensors, atol=0.0):
    assert list(arrays) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(arrays[name], tensor.detach(), atol=atol, rtol=0, err_msg=name)


def attention(*order):
    return nn.Sequential(OrderedDict((name, nn.Linear(4, 4, bias=False)) for name in order))


@pytest.mark.parametrize("wrapper", ["module", "_orig_mod", "_module"])
def test_arrays_are_matched_by_name_through_a_wrapper(wrapper):
    inner, theirs = attention("query", "key"), attention("key", "query").state_dict()
    model = nn.Sequential(OrderedDict({wrapper: inner}))
    assert_equal(answer(run(model), theirs), {name: inner.state_dict()[name] for name in theirs})
    frozen = run(model, config={"frozen-arrays": ["key.weight"]})
    assert list(answer(frozen, theirs)) == ["query.weight"]
    arrays, _ = ask(TorchClient(model, [kinds.points()]), {"lr": 0.0}, ArrayRecord(theirs))
    assert_equal(arrays, theirs)


def test_arrays_that_match_neither_by_name_nor_by_number_are_refused():
    with pytest.raises(ValueError, match="none of them for 'value'"):
        answer(run(attention("query", "key")), {"value": torch.ones(1)})


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"bias": "all"}], ids=str)
@pytest.mark.parametrize("instruction", ["", "send-gradient", "frozen-arrays"])
def test_pefts_adapters_return_under_pefts_names(options, instruction):
    from peft import get_peft_model_state_dict

    model = kinds.lora(**options)
    before = {name: tensor.clone() for name, tensor in get_peft_model_state_dict(model).items()}
    first = next(iter(before))
    config = {"": {}, "send-gradient": {"measure-ends": 1, instruction: 1}, "frozen-arrays": {instruction: [first]}}
    arrays = answer(run(model, DataLoader(kinds.sentences(), 12), config[instruction]), before)
    after = get_peft_model_state_dict(model)
    assert torch.equal(before[first], after[first]) == (instruction == "frozen-arrays")
    if instruction == "send-gradient":  # one step of plain SGD at a rate of 0.5
        after = after | {f"gradient/{name}": (before[name] - after[name]) / 0.5 for name in before}
    assert_equal(arrays, {n: t for n, t in after.items() if (n, instruction) != (first, "frozen-arrays")}, 1e-5)


def test_a_node_keeps_no_personal_copy_of_frozen_weights():
    state, config = RecordDict(), {"personal-lambda": 1.0, "personal-lr-scale": 1.0, "fisher-examples": 2}
    run(model := kinds.lora(), DataLoader(kinds.sentences(), 12), config, state=state)
    assert list(state["personal-model"]) == [name for name, p in model.named_parameters() if p.requires_grad]


def test_gradients_that_a_hook_clips_to_a_hundredth_move_the_model_by_half_of_that():
    model = kinds.mlp()
    before = nn.utils.parameters_to_vector(model.parameters())
    run(model, optimizer=kinds.hooked(list(model.parameters()), 0.5))
    assert (nn.utils.parameters_to_vector(model.parameters()) - before).norm().item() == pytest.approx(0.005, rel=1e-3)


def test_a_layer_that_one_task_froze_keeps_its_statistics_no_longer():
    model = kinds.normed()
    run(model, config={"frozen-arrays": [name for name in model.state_dict() if name.startswith("0.")]})
    run(model)
    assert model[0][1].num_batches_tracked == 1


def private(**options):
    from opacus import PrivacyEngine

    torch.manual_seed(0)
    model, engine = kinds.mlp(), PrivacyEngine()
    given = {"module": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5), "criterion": nn.CrossEntropyLoss()}
    options = {"noise_multiplier": 1.0, "max_grad_norm": 0.5, "data_loader": DataLoader(kinds.points(), 1)} | options
    model, optimizer, *criterion, loader = engine.make_private(**given, **options)
    return engine, model, optimizer, criterion[0] if criterion else given["criterion"], loader


@pytest.mark.parametrize("mu", [0.0, 0.8])
@pytest.mark.parametrize("options", [{}, {"grad_sample_mode": "ghost", "poisson_sampling": False}], ids=str)
def test_opacus_takes_private_steps_with_the_proximal_term_after_its_noise(mu, options):
    _, model, optimizer, loss, loader = private(**options)
    anchors, sizes = [p.detach().clone() for p in model.parameters()], []
    for inputs, targets in loader:
        pulls = [mu * (p.detach() - anchor) for p, anchor in zip(model.parameters(), anchors, strict=True)]
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
        sizes.append(len(inputs))
        for parameter, pull in zip(model.parameters(), pulls, strict=True):
            parameter.data -= 0.5 * pull
    assert options or 0 in sizes  # Poisson sampling has given an empty batch

    engine, own, optimizer, loss, loader = private(**options)
    trained = run(own, loader, {"proximal-mu": mu}, optimizer, loss=loss)
    assert_equal(answer(trained, kinds.mlp().state_dict()), model._module.state_dict(), 1e-5)
    assert engine.accountant.history == [(1.0, 1 / 12, 12)]
    assert trained.metrics["num-examples"] == 12
    assert trained.metrics["train-loss"] > 0


@pytest.mark.parametrize(("key", "strategy"), [("measure-ends", "FedADM"), ("personal-lambda", "AsyPFL")])
def test_gradients_that_opacus_would_not_protect_are_refused(key, strategy):
    _, model, optimizer, _, loader = private()
    with pytest.raises(ValueError, match=f"{strategy} takes gradients of its own"):
        run(model, loader, {key: 1}, optimizer)


def test_sparse_adam_feels_the_proximal_term():
    # With every row in every batch, it is Adam.
    data, results = TensorDataset(torch.arange(kinds.WORDS).repeat(3, 1), torch.tensor([0, 0, 1])), []
    for is_sparse, kind in ((True, torch.optim.SparseAdam), (False, torch.optim.Adam)):
        torch.manual_seed(0)
        model = nn.EmbeddingBag(kinds.WORDS, 3, sparse=is_sparse)
        run(model, DataLoader(data, 3), {"proximal-mu": 1.0, "local-steps": 5}, kind(list(model.parameters()), 0.1))
        results.append(model.weight)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


class Numbered(TensorDataset):
    def __init__(self):
        super().__init__(kinds.drawn(8, 4), torch.arange(8) % 3)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "options",
    [
        lambda _: {},
        lambda _: {"shuffle": True, "generator": torch.Generator().manual_seed(0)},
        lambda data: {"sampler": DistributedSampler(data, 1, 0)},
    ],
    ids=["in order", "seeded", "distributed"],
)
def test_short_tasks_go_on_through_a_loader_whose_order_is_always_the_same(options):
    data, state = Numbered(), RecordDict()
    for config in ({"local-steps": 2}, {"local-steps": 2}):
        run(kinds.mlp(), DataLoader(data, 2, **options(data)), config, state=state)
        run(kinds.mlp(), DataLoader(Numbered(), 2), {"local-steps": 1, "probe": 1}, state=state)
    assert sorted(data.read) == list(range(8))


def test_short_tasks_go_on_through_a_shuffle_that_the_handler_seeds():
    data, state = Numbered(), RecordDict()
    for _ in range(2):
        torch.manual_seed(42)
        run(kinds.mlp(), DataLoader(data, 2, shuffle=True), {"local-steps": 2}, state=state)
    assert sorted(data.read) == list(range(8))


def test_a_random_samplers_start_loss_is_of_the_same_examples_each_time():
    model, loader = kinds.mlp(), DataLoader(Numbered(), 4, sampler=WeightedRandomSampler([1] * 8, 8))
    assert len({run(copy.deepcopy(model), loader, {"measure-start": 1}).metrics["start-loss"] for _ in range(3)}) == 1


def test_a_model_that_has_no_loss_in_evaluation_mode_still_trains():
    model = kinds.mlp()
    model.register_forward_hook(lambda own, _, outputs: (outputs, outputs) if own.training else outputs.sum())
    trained = run(model, config={"measure-start": 1}, loss=lambda both, y: nn.functional.cross_entropy(both[1], y))
    assert (trained.metrics["local-steps"], "start-loss" in trained.metrics) == (1, False)


def test_a_frozen_batch_norm_stays_in_a_backbone_that_trains():
    model = kinds.normed()
    model[0].eval()[1].requires_grad_(False)
    run(model)
    assert model[0][1].num_batches_tracked == 0


def test_what_opacus_could_not_do_as_told_is_refused():
    from opacus.utils.batch_memory_manager import wrap_data_loader

    _, model, optimizer, _, loader = private()
    with pytest.raises(ValueError, match="BatchMemoryManager"):
        run(model, wrap_data_loader(data_loader=loader, max_batch_size=1, optimizer=optimizer), (), optimizer)
    _, model, optimizer, loss, loader = private(grad_sample_mode="ghost", poisson_sampling=False)
    assert run(model, loader, {"measure-start": 1}, optimizer, loss=loss).metrics["start-loss"] > 0
    with pytest.raises(ValueError, match="ghost clipping"):
        run(model, loader, {"frozen-arrays": ["0.bias"]}, optimizer, loss=loss)


def test_whole_epochs_leave_no_state():
    state = RecordDict()
    run(kinds.mlp(), DataLoader(Numbered(), 3), state=state)
    assert not state


@pytest.mark.parametrize(
    ("options", "examples", "steps"),
    [
        ({"batch_size": 3}, 8, 3),
        ({"batch_size": 3, "drop_last": True}, 8, 2),
        ({"batch_size": 2, "sampler": SubsetRandomSampler([1, 4, 6])}, 3, 2),
        ({"batch_size": 2, "sampler": range(5)}, 5, 3),
        ({"batch_size": 4, "sampler": WeightedRandomSampler([1] * 8, 20)}, 8, 5),
        ({"batch_sampler": [[0], [1, 2, 3]]}, 4, 2),
        ({"batch_size": None, "sampler": BatchSampler(range(6), 4, drop_last=False)}, 6, 2),
    ],
)
def test_examples_are_those_that_the_sampler_draws_from(options, examples, steps):
    torch.manual_seed(0)
    model = kinds.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for inputs, targets in DataLoader(Numbered(), **options):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    torch.manual_seed(0)
    trained = run(kinds.mlp(), DataLoader(Numbered(), **options))
    assert (trained.metrics["num-examples"], trained.metrics["local-steps"]) == (examples, steps)
    assert_equal(arrays_of(trained.arrays), model.state_dict())


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: run(kinds.mlp(), loss=nn.CrossEntropyLoss(reduction="none")), "one number for a batch"),
        (lambda: TorchClient(lambda: nn.LazyLinear(3), []).initial_arrays(), "is lazy"),
    ],
)
def test_what_cannot_train_or_travel_is_refused_with_the_cause(act, words):
    with pytest.raises(ValueError, match=words):
        act()
