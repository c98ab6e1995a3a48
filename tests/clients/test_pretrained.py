"""A TorchClient whose frozen weights stay at home, with Hugging Face's models, clipping and mixed precision."""

import copy
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import TensorDataset

from fedext.clients import TorchClient
from fedext.strategies import AdaptiveFedProx, AsyPFL, FedADM, FedBuff, FedCompass, FedOpt, TimelyFL
from tests.clients import kinds
from tests.clients.test_torch_client import ask, assert_same
from tests.helpers import play

CONFIG = {"lr": 0.1, "local-steps": 2, "batch-size": 12}
HEAD = 6 * 3 + 3  # weights


def head_only(model=kinds.frozen_backbone, data=None, **options):
    data = [data or kinds.points()] * 2
    return TorchClient(model, data, test_data=data, exchange="trainable", device="cpu", **options)


@pytest.mark.parametrize(
    "strategy",
    [FedBuff(2), FedAvg(), AdaptiveFedProx(), AsyPFL(), FedCompass(), TimelyFL()],
    ids=lambda s: type(s).__name__,
)
def test_only_what_trains_travels_and_the_run_is_that_of_the_whole_model(strategy):
    torch.manual_seed(0)
    model = kinds.frozen_backbone()
    app = head_only(model)
    played = play(copy.deepcopy(strategy), [1, 1], app, app.initial_arrays(), CONFIG, num_rounds=3)
    assert set(played.of("dispatch", "bytes")) == {4 * HEAD}
    whole = TorchClient(model, [kinds.points()] * 2, test_data=[kinds.points()] * 2, stack=False, device="cpu")
    expected = play(strategy, [1, 1], whole, whole.initial_arrays(), CONFIG, num_rounds=3).arrays
    assert_same(expected, app.model(played.result.arrays).state_dict())


def test_fedadms_gradient_is_no_larger_than_what_trains():
    app = head_only()
    played = play(FedADM(), [1, 1], app, app.initial_arrays(), CONFIG, num_rounds=2, max_seconds=1000)
    assert max(played.of("arrival", "bytes")) <= 2 * 4 * HEAD


def test_one_base_serves_all_nodes_and_all_clients_with_an_equal_builder():
    built, used = [], set()

    @dataclass(frozen=True)
    class Builder:
        def __call__(self):
            built.append(kinds.frozen_backbone())
            built[-1][0][0].register_forward_hook(lambda layer, *_: used.add(layer.weight.data_ptr()))
            return built[-1]

    apps = [TorchClient(Builder(), [kinds.points()] * 6, exchange="trainable") for _ in range(2)]
    for app in apps:
        play(FedBuff(), [1] * 6, app, app.initial_arrays(), CONFIG, num_rounds=3)
    assert len(built) == 1
    assert used == {built[0][0][0].weight.data_ptr()}


def test_the_seed_draws_what_trains_and_leaves_the_base():
    first, second = head_only().initial_arrays(1), head_only().initial_arrays(2)
    assert first == head_only().initial_arrays(1) != second
    assert first.config == second.config


@pytest.mark.parametrize("strategy", [FedOpt(), FedAvg()], ids=type)
@pytest.mark.parametrize("name", ["0.0.weight", "0.1.running_mean"])
def test_a_node_with_another_base_says_so(strategy, name):
    model = kinds.frozen_backbone()
    other = copy.deepcopy(model)
    other.state_dict()[name].view(-1)[-1] += 1e-3
    with pytest.raises(RuntimeError, match="frozen weights are not the server's"):
        play(strategy, [1, 1], head_only(other), head_only(model).initial_arrays(), CONFIG, num_rounds=1)


def test_a_run_does_not_resume_on_another_base(tmp_path):
    def run(rounds):
        app = head_only(kinds.frozen_backbone())  # drawn anew
        play(FedOpt(), [1, 1], app, app.initial_arrays(), CONFIG, num_rounds=rounds, out=tmp_path, resume=True)

    run(1)
    with pytest.raises(ValueError, match="frozen-digest"):
        run(2)


def test_ends_that_disagree_on_what_travels_are_told():
    whole = TorchClient(kinds.frozen_backbone, [kinds.points()] * 2)
    for app, arrays, words in (
        (head_only(), whole.initial_arrays(), "takes 2 arrays"),
        (whole, head_only().initial_arrays(), 'exchange="trainable" too'),
    ):
        with pytest.raises(RuntimeError, match=words):
            play(FedOpt(), [1, 1], app, arrays, CONFIG, num_rounds=1)


def test_a_frozen_weight_that_training_changes_is_refused():
    def model():
        return nn.Sequential(nn.EmbeddingBag(kinds.WORDS, 4, max_norm=0.1).requires_grad_(False), nn.Linear(4, 3))

    with pytest.raises(ValueError, match=r"changed '0\.weight'"):
        ask(head_only(model, kinds.sentences()), CONFIG)


def test_a_frozen_weight_that_changes_through_its_data_is_refused():
    model = kinds.frozen_backbone()
    model[0][0].register_forward_pre_hook(lambda layer, _: setattr(layer.weight, "data", 0.9 * layer.weight.data))
    with pytest.raises(ValueError, match="which is frozen"):
        ask(head_only(model), CONFIG)


@pytest.mark.parametrize("exchange", ["all", "trainable"])
def test_a_model_whose_copy_would_train_the_original_is_refused(exchange):
    model = kinds.mlp()
    model[0].extra = extra = nn.Linear(4, 6)
    model[0].register_forward_hook(lambda _, inputs, outputs: outputs + extra(*inputs))
    with pytest.raises(ValueError, match=r"holds on to '0\.extra\.weight'"):
        ask(TorchClient(model, [kinds.points()], exchange=exchange, device="cpu"), CONFIG)


def test_the_model_that_is_handed_out_can_be_merged_without_harm():
    app = head_only(kinds.lora, kinds.sentences())
    arrays, evaluate = app.initial_arrays(), app.evaluate_fn(kinds.sentences())
    before = evaluate(0, arrays)
    app.model(arrays).merge_and_unload()
    assert evaluate(0, arrays) == before


@pytest.mark.parametrize("strategy", [AdaptiveFedProx, AsyPFL, FedADM])
def test_mixed_precision_covers_every_pass_of_a_half_precision_base(strategy):
    def model():
        return nn.Sequential(nn.Linear(4, 6).bfloat16().requires_grad_(False), nn.Linear(6, 3))

    app = head_only(model, mixed_precision="bfloat16")
    options = {"num_rounds": 2, "max_seconds": 1000, "evaluate_fn": app.evaluate_fn(kinds.points())}
    played = play(strategy(), [1, 1], app, app.initial_arrays(), CONFIG, **options)
    assert (len(played.of("aggregate")), played.of("failure")) == (2, [])


@pytest.mark.parametrize("length", [kinds.WORDS - 1, kinds.WORDS])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_as_many_positions_as_classes_are_not_mistaken_for_them(length, is_transposed):
    model, inputs, targets = (
        nn.Embedding(kinds.WORDS, kinds.WORDS),
        kinds.tokens(4, length),
        kinds.tokens(4, length, seed=1),
    )
    expected = kinds.next_words(model(inputs), targets).item()
    if is_transposed:
        model.register_forward_hook(lambda _, __, outputs: outputs.transpose(1, 2))
    app = TorchClient(model, [])
    assert app.evaluate_fn(TensorDataset(inputs, targets))(0, app.initial_arrays())["loss"] == pytest.approx(expected)


def test_labels_are_shifted_under_a_loss_with_a_padding_token_of_its_own():
    model, words = kinds.gpt2(), kinds.tokens(4, 5).masked_fill(torch.arange(5) > 2, 0)
    app = TorchClient(model, [TensorDataset(words, words)], loss=partial(nn.functional.cross_entropy, ignore_index=0))
    expected = model(input_ids=words, labels=words.masked_fill(words == 0, -100)).loss.item()
    assert ask(app, {"lr": 0.1})[1]["train-loss"] == pytest.approx(expected, rel=1e-5)
    scores = app.evaluate_fn(TensorDataset(words, words))(0, app.initial_arrays())
    assert scores["perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)


def test_pefts_own_state_dict_can_be_sent():
    from peft import get_peft_model_state_dict

    adapters = get_peft_model_state_dict(model := kinds.lora())
    arrays, _ = ask(head_only(model, kinds.sentences()), CONFIG | {"lr": 0.0}, ArrayRecord(adapters))
    assert_same(arrays, adapters)


@pytest.mark.parametrize("strategy", [FedOpt(fraction_evaluate=1), FedAvg()], ids=type)
def test_bfloat16_travels_in_two_bytes_and_loses_nothing(strategy):
    model, data = kinds.frozen_backbone().bfloat16(), kinds.points(dtype=torch.bfloat16)
    app = head_only(model, data)
    played = play(copy.deepcopy(strategy), [1, 1], app, app.initial_arrays(), CONFIG, num_rounds=3)
    assert {*played.of("dispatch", "bytes"), *played.of("arrival", "bytes")} == {2 * HEAD}
    whole = TorchClient(model, [data] * 2, test_data=[data] * 2, device="cpu")
    expected = play(strategy, [1, 1], whole, whole.initial_arrays(), CONFIG, num_rounds=3)
    np.testing.assert_array_equal(played.arrays["2.weight"], expected.arrays["2.weight"])
    assert played.result.evaluate_metrics_clientapp == expected.result.evaluate_metrics_clientapp != {}


@pytest.mark.parametrize("exchange", ["all", "trainable"])
@pytest.mark.parametrize("as_buffer", [True, False])
def test_random_features_outside_the_state_dict_are_drawn_once_for_the_run(exchange, as_buffer):
    seen = set()

    class Features(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            if as_buffer:
                self.register_buffer("features", torch.randn(1, 4, 4), persistent=False)
            else:
                self.features = [np.random.randn(4, 4)]

        def forward(self, x):
            seen.add(str(self.features[0].tolist()))
            return super().forward(x @ torch.as_tensor(self.features[0]).to(x))

    server, nodes = (TorchClient(Features, [kinds.points()] * 2, exchange=exchange) for _ in range(2))
    play(
        FedBuff(),
        [1, 2],
        nodes,
        server.initial_arrays(3),
        CONFIG,
        num_rounds=3,
        evaluate_fn=server.evaluate_fn(kinds.points()),
    )
    assert len(seen) == 1


def test_a_model_that_was_loaded_in_evaluation_mode_trains_with_dropout():
    from peft import LoraConfig, get_peft_model

    model, modes = get_peft_model(kinds.bert().eval(), LoraConfig(target_modules=["q_lin"])), []
    model.distilbert.embeddings.dropout.register_forward_hook(lambda module, *_: modes.append(module.training))
    ask(head_only(model, kinds.sentences()), CONFIG)
    assert modes == [True, True]


@pytest.mark.parametrize("as_dicts", [True, False])
def test_hugging_faces_unshifted_labels_give_the_models_own_loss(as_dicts):
    model, words = kinds.gpt2().eval(), kinds.tokens(40, 5)
    labels = words.masked_fill(torch.arange(5) > 1 + torch.arange(40)[:, None] // 10, -100)
    rows = [{"input_ids": w, "labels": t} if as_dicts else (w, t) for w, t in zip(words, labels, strict=True)]
    app, expected = TorchClient(model, [rows]), model(input_ids=words, labels=labels).loss.item()
    scores = app.evaluate_fn(rows)(0, app.initial_arrays())
    assert (scores["loss"], scores["perplexity"]) == pytest.approx((expected, math.exp(expected)), rel=1e-5)
    assert ask(app, {"lr": 0.1, "batch-size": 40})[1]["train-loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.tensor([1.0, 9, 3])),
        nn.CrossEntropyLoss(ignore_index=0),
        nn.CrossEntropyLoss(label_smoothing=0.2),
    ],
    ids=["weights", "ignored", "smoothed"],
)
def test_scores_are_those_of_one_batch_that_holds_everything(loss):
    outputs, targets = kinds.drawn(600, 3), torch.arange(600) // 280
    scores = TorchClient(nn.Identity, [], loss=loss).evaluate_fn(TensorDataset(outputs, targets))(0, ArrayRecord())
    accuracy = (outputs.argmax(1) == targets)[targets != loss.ignore_index].float().mean()
    assert scores == pytest.approx({"loss": loss(outputs, targets).item(), "accuracy": accuracy.item()}, rel=1e-5)


def test_a_large_vocabulary_is_scored_a_few_rows_at_a_time():
    sizes, model = [], nn.Embedding(kinds.WORDS, 2**16)
    model.register_forward_hook(lambda _, __, outputs: sizes.append(outputs.numel()))
    app = TorchClient(model, [])
    app.evaluate_fn(TensorDataset(kinds.tokens(9, 64), kinds.tokens(9, 64)))(0, app.initial_arrays())
    assert max(sizes) == 2**25


@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("clip_norm", [None, 0.05])
def test_clipping_and_mixed_precision_are_those_of_a_plain_loop_with_no_step_skipped(precision, clip_norm):
    # Inputs this large overflow float16 at the first scale of the loss.
    torch.manual_seed(0)
    model, (inputs, targets), types = nn.Linear(4, 3), kinds.points().tensors, set()
    model.register_forward_hook(lambda _, __, outputs: types.add(outputs.dtype))
    app = TorchClient(
        model, [TensorDataset(20 * inputs, targets)], clip_norm=clip_norm, mixed_precision=precision, device="cpu"
    )
    arrays, _ = ask(app, CONFIG | {"lr": 0.01})
    assert types == {getattr(torch, precision or "float32")}
    optimizer, before = torch.optim.SGD(model.parameters(), 0.01), model.weight.detach().clone()
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(20 * inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm or math.inf)
        optimizer.step()
    move = (model.weight - before).abs().max().item()
    assert_same(arrays, model.state_dict(), move * (0.05 if precision else 1e-3))
