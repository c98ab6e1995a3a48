import copy
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from fedext import Fleet
from fedext.clients import DurableState, LatencyMod, TorchClient
from fedext.clients.batches import Batches
from fedext.strategies import AdaptiveFedProx, FedBuff, FedOpt, TimelyFL
from fedext.wire import compression, records
from fedext.wire.flower import server_identity
from tests.helpers import arrays_of, play


def blobs(size=24, seed=0):
    labels = torch.arange(size) % 2
    return TensorDataset(
        torch.randn(size, 4, generator=torch.Generator().manual_seed(seed)) + 3 * labels[:, None], labels
    )


def ask(app, config, arrays=None, kind="train", run_config=None, state=None):
    """Send one message to node 0, and return the reply's arrays and metrics."""
    with server_identity():
        content = RecordDict({"arrays": arrays or app.initial_arrays(), "config": ConfigRecord(config)})
        context = Context(1, 0, {"partition-id": 0}, RecordDict() if state is None else state, run_config or {})
        reply = app(Message(content, 0, kind), context).content
    return arrays_of(reply.get("arrays", {})), reply["metrics"]


def reference(model, data, steps, optimizer, penalty=lambda: 0):
    """Train on whole batches with a plain PyTorch loop."""

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(data.tensors[0]), data.tensors[1]) + penalty()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model.state_dict()


def assert_same(arrays, state, atol=1e-5):
    assert list(arrays) == list(state)
    for name, tensor in state.items():
        np.testing.assert_allclose(arrays[name], tensor.numpy(), atol=atol, err_msg=name)


def small_net():
    return nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2))


@pytest.mark.parametrize(
    "optimizer",
    [None, partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW, partial(torch.optim.LBFGS, max_iter=2)],
    ids=["sgd", "momentum", "adamw", "lbfgs"],
)
def test_it_trains_as_a_plain_loop_does(optimizer, device):
    torch.manual_seed(0)
    model, data = small_net(), blobs()
    arrays, metrics = ask(TorchClient(model, [data], optimizer=optimizer, device=device), {"local-steps": 3, "lr": 0.1})
    assert_same(arrays, reference(model, data, 3, (optimizer or torch.optim.SGD)(model.parameters(), lr=0.1)), 1e-4)
    assert (metrics["local-steps"], metrics["num-examples"]) == (3, 24)
    assert metrics["compute-seconds"] > 0


def test_the_proximal_term_is_half_mu_times_the_squared_distance_from_a_copy(device):
    model, data = small_net(), blobs()
    arrays, metrics = ask(TorchClient(model, [data], device=device), {"local-steps": 4, "lr": 0.5, "proximal-mu": 0.7})
    anchor = copy.deepcopy(model).requires_grad_(False)

    def penalty():
        return 0.7 / 2 * sum(((p - a) ** 2).sum() for p, a in zip(model.parameters(), anchor.parameters(), strict=True))

    assert_same(arrays, reference(model, data, 4, torch.optim.SGD(model.parameters(), 0.5), penalty))
    assert metrics["proximal-mu"] == 0.7


@pytest.mark.parametrize(
    ("config", "run_config", "steps"),
    [
        ({"local-steps": 11}, {"local-epochs": 2}, 11),
        ({"batch-size": 10}, {"local-epochs": 5}, 15),
        ({}, {}, 1),
        ({"local-epochs": 5}, {"local-steps": 1}, 5),
        ({"local_epochs": 2, "batch_size": 12}, {}, 4),
    ],
)
def test_the_number_of_steps(config, run_config, steps):
    arrays, metrics = ask(TorchClient(small_net, [blobs()]), config, run_config={"lr": 0.1} | run_config)
    assert arrays["1.num_batches_tracked"] == metrics["local-steps"] == steps


class Squares(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor(index), index**2


class Stream(Squares, IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(7))


@pytest.mark.parametrize(
    "dataset",
    [Squares(), Stream(), Subset(TensorDataset(torch.arange(9), torch.arange(9) ** 2), np.arange(7)[::-1])],
    ids=type,
)
def test_batches_are_full_and_every_epoch_holds_each_example_once(dataset):
    data = Batches(dataset, torch.device("cpu"))
    stream = data.shuffled(3, seed=0)
    inputs, targets = (torch.stack(part) for part in zip(*(next(stream) for _ in range(7)), strict=True))
    assert torch.equal(targets, inputs**2)
    assert inputs.reshape(3, 7).sort().values.tolist() == [list(range(7))] * 3
    assert [size for _, size in data.in_order(3)] == [3, 3, 1]


def test_a_model_that_works_in_place_leaves_the_test_set_as_it_was():
    data = Batches(TensorDataset(inputs := torch.arange(7), torch.zeros(7)), torch.device("cpu"))
    assert [batch[0].neg_().tolist() for batch, _ in data.in_order(3)] == [[0, -1, -2], [-3, -4, -5], [-6]]
    assert inputs.tolist() == list(range(7))


def test_dict_examples_several_inputs_and_a_regression_loss():
    class Adder(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(()))

        def forward(self, a, b):
            return self.w * (a + b)

    def collate(rows):
        column = {key: torch.tensor([row[key] for row in rows]) for key in rows[0]}
        return {"a": column["a"], "b": column["b"]}, column["y"]

    rows = [{"a": 1.0, "b": 1.0, "y": 6.0}]
    app = TorchClient(Adder, lambda _: rows, test_data=[rows], loss=nn.MSELoss(), collate=collate)
    assert ask(app, {"lr": 0.125})[0]["w"] == 3
    assert ask(app, {}, kind="evaluate")[1] == {"num-examples": 1, "loss": 36}
    with pytest.raises(ValueError, match="collate"):
        ask(TorchClient(Adder, [rows]), {"lr": 1.0})


def test_scores_cover_every_example_and_skip_padding():
    logits = torch.tensor([[2.0, 0.0]]).repeat(300, 1)
    data = TensorDataset(logits, (torch.arange(300) >= 225).long())
    app = TorchClient(nn.Identity, [data])
    expected = 0.75 * np.log1p(np.exp(-2)) + 0.25 * np.log1p(np.exp(2))
    assert app.evaluate_fn(data)(0, app.initial_arrays()) == pytest.approx({"accuracy": 0.75, "loss": expected})
    padded = TensorDataset(logits[:4], torch.tensor([0, 1, -100, -100]))
    assert app.evaluate_fn(padded)(0, app.initial_arrays())["accuracy"] == 0.5


@pytest.mark.parametrize("strategy", [FedBuff(2), FedAvg(fraction_evaluate=0)], ids=type)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_it_learns_in_every_precision_even_beside_a_node_without_data(strategy, dtype):
    data = [TensorDataset(x.to(dtype), y) for x, y in (blobs(size, size).tensors for size in (24, 33, 0, 200))]
    app = TorchClient(lambda: small_net().to(dtype), data[:3], device="cpu")
    config = {"lr": 0.1, "local-steps": 4, "batch-size": 8}
    played = play(
        strategy, [1, 2, 3], app, app.initial_arrays(), config, num_rounds=8, evaluate_fn=app.evaluate_fn(data[3])
    )
    assert played.result.evaluate_metrics_serverapp[8]["accuracy"] > 0.9


def test_initial_arrays_follow_their_seed_alone():
    app, before = TorchClient(small_net, []), torch.get_rng_state()
    assert app.initial_arrays(1) == app.initial_arrays(1) != app.initial_arrays(2)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: TorchClient(small_net, blobs()), "list of data sets"),
        (lambda: TorchClient(small_net, [], optimizer=torch.optim.SGD(small_net().parameters())), "must build one"),
        (lambda: TorchClient([blobs()], small_net), "model must be"),
        (lambda: TorchClient(small_net, [], loss=nn.MSELoss), "an instance"),
        (lambda: TorchClient(small_net, [], optimizer="adam"), "must build one"),
        (lambda: ask(TorchClient(nn.Linear(4, 1), [blobs()]), {"lr": 0.1}), "one output"),
        (lambda: ask(TorchClient(small_net, [blobs()]), {"lr": "0.1"}), "lr must be a number"),
        (lambda: ask(TorchClient(small_net, [DataLoader(blobs())]), {"lr": 0.1}), "DataLoader"),
        (lambda: ask(TorchClient(small_net, [blobs()]), {}), "no learning rate"),
        (lambda: ask(TorchClient(small_net, []), {"lr": 0.1}), "partition-id is 0"),
        (lambda: ask(TorchClient(small_net, [blobs()]), {}, kind="evaluate"), "needs test_data"),
        (lambda: ask(TorchClient(small_net, [blobs()], device="cuda:99"), {}), "no CUDA device"),
    ],
)
def test_mistakes_say_what_to_change(act, message):
    with pytest.raises(ValueError, match=message):
        act()


def test_a_stream_starts_at_a_random_place():
    data = Batches(Stream(), torch.device("cpu"))
    assert {int(next(data.shuffled(1, seed))[0]) for seed in range(7)} == set(range(7))


def test_the_data_sets_must_match_the_fleet():
    app = TorchClient(small_net, [blobs()] * 3)
    with pytest.raises(RuntimeError, match="3 data sets for 2 nodes"):
        play(FedBuff(), [1, 1], app, app.initial_arrays(), {"lr": 0.1}, num_rounds=1)


def _after_two_steps(config, **options):
    data = [TensorDataset(torch.ones(1, 1), torch.zeros(1, 1))] * 2
    app = TorchClient(lambda: nn.Linear(1, 1, bias=False), data, loss=nn.MSELoss(), **options)
    config = {"lr": 0.1, "local-steps": 2} | config
    return play(FedOpt(), [1, 1], app, {"weight": np.ones((1, 1), np.float32)}, config, num_rounds=1).arrays["weight"]


@pytest.mark.parametrize("options", [{}, {"stack": False}, {"optimizer": torch.optim.SGD}], ids=str)
@pytest.mark.parametrize(
    ("config", "weight"),
    # The gradient is 2 * w. With momentum, w goes to 0.8 and then by 0.1 * (0.5 * 2 + 1.6). Decay makes it 3 * w.
    [({"momentum": 0.5}, 0.54), ({"weight-decay": 1.0}, 0.49), ({"weight_decay": 1}, 0.49)],
    ids=str,
)
def test_a_requests_momentum_and_weight_decay_are_followed(config, weight, options):
    assert _after_two_steps(config, **options) == pytest.approx(weight)


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({"momentum": 0.5}, {"optimizer": torch.optim.Adam}, "sets momentum, which Adam lacks"),
        ({"lr-schedule": "cosine:10"}, {}, "follows no lr-schedule"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(config, options, words):
    with pytest.raises(RuntimeError, match=words):
        _after_two_steps(config, **options)


@pytest.mark.parametrize("method", ["int8", "topk:0.2"])
@pytest.mark.parametrize("strategy", [AdaptiveFedProx, TimelyFL])
def test_a_stack_measures_and_compresses_as_single_tasks_do(strategy, method):
    def run(stack):
        app = TorchClient(
            lambda: nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3)),
            [blobs(24, i) for i in range(3)],
            stack=stack,
            device="cpu",
        )
        config = {"lr": 0.1, "local-steps": 2, "batch-size": 8}
        return play(strategy(), [1, 2, 9], app, app.initial_arrays(), config, num_rounds=3, compression=method)

    stacked, single = run(True), run(False)
    assert stacked.of("arrival", "time", "bytes") == single.of("arrival", "time", "bytes")
    assert max(single.of("arrival", "bytes")) < max(single.of("dispatch", "bytes")) / 2
    for name, array in single.arrays.items():
        np.testing.assert_allclose(stacked.arrays[name], array, atol=1e-3)


def test_a_requests_weight_decay_spares_a_group_that_has_none():
    def optimizer(weights, lr):
        return torch.optim.SGD(
            [{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0}], lr, weight_decay=9
        )

    model = nn.Linear(4, 2)
    app = TorchClient(model, [blobs()], loss=lambda outputs, _: 0 * outputs.sum(), optimizer=optimizer, device="cpu")
    arrays, _ = ask(app, {"lr": 1.0, "weight-decay": 0.5})
    assert_same(arrays, {"weight": model.weight.detach() / 2, "bias": model.bias.detach()})


def topk_upload(mods):
    """One step from zero changes the weights by (3, 4), and the node may send one of the two."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    data = TensorDataset(torch.tensor([[-3.0, -4.0]]), torch.zeros(1))
    app = TorchClient(model, [data], loss=lambda outputs, _: outputs.sum(), mods=mods, device="cpu")
    config = ConfigRecord({"lr": 1.0, "local-steps": 1, "upload-compression": "topk:0.5"})
    with server_identity():
        request = Message(RecordDict({"arrays": app.initial_arrays(), "config": config}), 0, "train")
        reply = app(request, Context(1, 0, {"partition-id": 0}, RecordDict(), {}))
    return compression.decode("topk", reply.content["arrays"]["weight"].data, (2,)).tolist()


def test_what_top_k_has_not_sent_is_in_the_durable_state(tmp_path):
    assert topk_upload([DurableState(tmp_path)]) == [0, 4]
    assert topk_upload([DurableState(tmp_path)]) == [3 + 3, 0], "after a reboot"


def test_injected_latency_times_the_compressed_upload_and_other_mods_see_plain_arrays(monkeypatch):
    def read(message, context, call_next):
        reply = call_next(message, context)
        assert reply.content["arrays"]["weight"].numpy().tolist() == [[3, 4]]
        return reply

    seen = []
    monkeypatch.setattr(records, "payload_bytes", lambda content: seen.append(content["arrays"]["weight"].stype) or 0)
    assert topk_upload([LatencyMod(Fleet.scripted([1e-6])), read]) == [0, 4]
    assert seen == ["numpy.ndarray", "fedext.topk"], "the download, and then the upload"
