"""Whatever trains in a loop written by hand trains the same under fedext, whichever strategy gives the instructions."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from torch import nn
from torch.utils.data import DataLoader

from fedext.clients import TorchClient, load_personal, train
from fedext.wire.flower import server_identity
from tests.clients.kinds import KINDS, SIZE
from tests.clients.test_torch_client import ask

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

STEPS, RATE = 3, 0.1
INSTRUCTIONS = {
    "FedBuff, FedCompass": {},
    "AdaptiveFedProx": {"proximal-mu": 0.7, "measure-start": 1},
    "FedADM": {"proximal-mu": 0.3, "measure-ends": 1, "send-gradient": 1},
    "AsyPFL": {"lr-scale": 0.5, "personal-lambda": 2.0, "personal-lr-scale": 1.0, "fisher-examples": 0},
    "TimelyFL": {"frozen-arrays": None},
}
AT_ONCE = INSTRUCTIONS["AdaptiveFedProx"] | INSTRUCTIONS["FedADM"] | INSTRUCTIONS["AsyPFL"]


def built(kind):
    torch.manual_seed(0)
    return kind.model()


def floats(state):
    return {name: tensor.detach().float().clone() for name, tensor in state.items()}


def sent(model, names):
    state = floats(model.state_dict())
    return ArrayRecord({name: state[name] for name in names})


def config_for(kind, instructions):
    config = {"local-steps": STEPS, "lr": RATE, "batch-size": SIZE} | instructions
    if "frozen-arrays" in config:  # the first weight that trains, under each of its names
        named = [(name, p) for name, p in built(kind).named_parameters(remove_duplicate=False) if p.requires_grad]
        config["frozen-arrays"] = [name for name, p in named if p is named[0][1]]
    return config


def by_hand(kind, config):
    """Return the weights, the personal weights and the metrics of a plain loop on whole batches."""
    model, personal, (inputs, targets) = built(kind), built(kind), kind.data().tensors
    loss = kind.by_hand or kind.loss or nn.functional.cross_entropy
    weights = [p for p in model.parameters() if p.requires_grad]
    optimizer, anchors, losses = kind.optimizer(weights, lr=RATE), [p.detach().clone() for p in weights], []
    for group in optimizer.param_groups:
        group["lr"] *= config.get("lr-scale", 1)
    for name in config.get("frozen-arrays", ()):
        model.get_parameter(name).requires_grad_(False)
    with torch.no_grad():
        start = float(loss(built(kind).eval()(inputs), targets))
    kind.mode(model), kind.mode(personal)

    def closure():
        optimizer.zero_grad()
        total = value = loss(model(inputs), targets)
        if mu := config.get("proximal-mu"):
            total = value + mu / 2 * sum((p - a).square().sum() for p, a in zip(weights, anchors, strict=True))
        if total.requires_grad:
            total.backward()
        losses[-1].append(float(value.detach()))
        return total

    own = [p for p in personal.parameters() if p.requires_grad]
    rates = [group["lr"] for group in optimizer.param_groups for _ in group["params"]]
    for _ in range(STEPS):
        losses.append([])
        kind.step(optimizer, closure)
        if tie := config.get("personal-lambda"):
            gradients = torch.autograd.grad(loss(personal(inputs), targets), own, materialize_grads=True)
            for v, w, gradient, rate in zip(own, weights, gradients, rates, strict=True):
                v.data = (v.data - rate * gradient.to_dense() + rate * tie * w.data) / (1 + rate * tie)
    metrics = {"num-examples": SIZE, "local-steps": STEPS, "train-loss": sum(each[0] for each in losses) / STEPS}
    if "measure-start" in config and "measure-ends" not in config:
        metrics["start-loss"] = start / (SIZE if getattr(loss, "reduction", "") == "sum" else 1)
    return floats(model.state_dict()), floats(personal.state_dict()), metrics


def through_torch_client(kind, config, state, exchange, device):
    loss = {"loss": kind.loss} if kind.loss else {}
    app = TorchClient(
        lambda: built(kind), [kind.data()], optimizer=kind.optimizer, exchange=exchange, device=device, **loss
    )
    arrays = app.initial_arrays()
    config = config | dict(getattr(arrays, "config", {}))
    config.pop("bfloat16-arrays", None)
    return list(arrays), *ask(app, config, arrays, state=state)


def through_train(kind, config, state, _, device):
    model = built(kind).to(device)
    optimizer = kind.optimizer([p for p in model.parameters() if p.requires_grad], lr=RATE)
    loss = kind.by_hand or kind.loss or nn.functional.cross_entropy
    with server_identity():
        content = RecordDict({"arrays": sent(model, model.state_dict()), "config": ConfigRecord(config)})
        trained = train(model, DataLoader(kind.data(), SIZE), loss, optimizer, config, Context(1, 0, {}, state, {}))
        reply = trained.reply(Message(content, 0, "train")).content
    return list(content["arrays"]), {name: a.numpy() for name, a in reply["arrays"].items()}, reply["metrics"]


@pytest.mark.parametrize("strategy", INSTRUCTIONS)
@pytest.mark.parametrize("name", KINDS)
def test_weights_examples_and_metrics_are_those_of_a_plain_loop(name, strategy):
    assert_as_by_hand(KINDS[name], INSTRUCTIONS[strategy], "cpu")


@pytest.mark.parametrize("name", [name for name in KINDS if name not in ("DataParallel", "compiled")])
def test_on_a_gpu_they_are_those_of_a_plain_loop_on_the_cpu(name, gpu):
    assert_as_by_hand(KINDS[name], AT_ONCE, gpu)


def assert_as_by_hand(kind, instructions, device):
    config = config_for(kind, instructions)
    weights, personal, expected = by_hand(kind, config)
    close = {"atol": kind.tolerance, "rtol": kind.tolerance}
    for way, exchange in ((through_train, None), (through_torch_client, "all"), (through_torch_client, "trainable")):
        state = RecordDict()
        names, arrays, metrics = way(kind, config, state, exchange, device)
        uploaded = [name for name in names if name not in config.get("frozen-arrays", ())]
        assert [name for name in arrays if not name.startswith("gradient/")] == uploaded
        torch.testing.assert_close(
            {name: torch.tensor(arrays[name]).float() for name in uploaded}, {n: weights[n] for n in uploaded}, **close
        )
        assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=10 * kind.tolerance)
        if "personal-lambda" in config:
            model = built(kind)
            assert load_personal(model, Context(1, 0, {}, state, {}))
            torch.testing.assert_close(floats(model.state_dict()), personal, **close)
