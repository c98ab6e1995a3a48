"""Selectors, aggregators, attachments and client parts, each tried with a method of the kind that it is meant for."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader, TensorDataset

from fedext import Fleet, simulate_timing
from fedext.clients import Part, TorchClient, train
from fedext.core.errors import RunError, SettingError
from fedext.deploy import client_app
from fedext.deploy.server_app import Deployment
from fedext.experiment.options.spec import Spec
from fedext.store.folder import read_events
from fedext.strategies import (
    AdaptiveFedProx,
    Aggregator,
    AsyPFL,
    Buffer,
    Constant,
    FedADM,
    FedAsync,
    FedBuff,
    FedCompass,
    FedOpt,
    Selector,
    Send,
    TimelyFL,
)
from tests.fake_grid import ThreadGrid
from tests.helpers import client, play, record, trace
from tests.strategies.contenders import CONFIG, MODEL, STRATEGIES, obedient


@pytest.mark.parametrize("name", [name for name in STRATEGIES if "oort" not in name])
def test_a_function_chooses_the_nodes_of_every_strategy(name):
    strategy = STRATEGIES[name](selector=lambda nodes, count, run: [node for node in nodes if node % 2][:count])
    played = play(strategy, [1, 2, 3, 4.5, 1, 2.5], obedient(), MODEL, CONFIG, num_rounds=6)
    assert set(played.of("dispatch", "node")) == {1, 3, 5}


@pytest.mark.parametrize("chosen", [[7], [0, 0], [0, 1, 2]], ids=["unknown", "twice", "too many"])
def test_a_wrong_choice_is_named(chosen):
    with pytest.raises(RunError, match="selector must return up to 2 of the nodes"):
        play(FedBuff(concurrency=2, selector=lambda *_: chosen), [1, 1, 1], num_rounds=1)


@dataclass
class Utilities:
    of: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Greedy(Selector):
    """Tries each node once, and then takes those that report the most."""

    def initial_state(self):
        return Utilities()

    def select(self, run, count, excluding):
        return sorted(set(run.idle) - set(excluding), key=lambda node: (-run.selection.of.get(node, np.inf), node))[
            :count
        ]

    def prepare(self, send):
        return dataclasses.replace(send, reports=[*send.reports, "utility"])

    def observe(self, run, update):
        run.selection.of[update.node] = update.metric("utility")


def test_a_selector_learns_from_what_it_asks_for_and_remembers_across_a_resume(tmp_path):
    app = client(lambda call: call.reply(call.w, utility=[1, 9, 5][call.node]))
    for rounds in (2, 4, 6):
        play(FedAsync(concurrency=1, selector=Greedy()), [1, 1, 1], app, num_rounds=rounds, out=tmp_path, resume=True)
    assert [event["node"] for event in read_events(tmp_path) if event["kind"] == "arrival"] == [0, 1, 2, 1, 1, 1]
    with pytest.raises(RunError, match="lacks the metric 'utility'"):
        play(FedAsync(selector=Greedy()), [1], num_rounds=1)


def test_timing_alone_asks_the_selector_too():
    strategy, fleet = FedAsync(concurrency=1, selector=Greedy()), Fleet.scripted([1, 2, 4])
    assert simulate_timing(strategy, 8, fleet, train_config={"local-steps": 1}, num_rounds=4).times == [0, 1, 3, 7, 8]


@dataclass
class Buckets(Buffer):
    count: int = 3
    buckets: dict[int, Buffer] = field(default_factory=dict)

    @property
    def is_ready(self):
        return len(self.buckets) == self.count

    def add(self, update, weight=1.0, discount=1.0):
        self.receipts.append(update.receipt)
        self.buckets.setdefault(update.node % self.count, Buffer()).add(update, 1.0, discount)

    def mean_delta(self, scale=1.0):
        means = [bucket.mean_delta(scale) for bucket in self.buckets.values()]
        return {name: np.median([mean[name] for mean in means], axis=0) for name in means[0]}


@dataclass(frozen=True)
class MedianOfBuckets(Aggregator):
    def new_buffer(self):
        return Buckets()


def test_an_aggregator_keeps_a_fast_bad_node_from_filling_the_buffer_and_is_resumed(tmp_path):
    app = client(lambda call: call.w - [100, 0.3, 0.5][call.node])
    for seconds in (4.5, 5.5):
        strategy = FedBuff(2, staleness_weight=Constant(), aggregator=MedianOfBuckets())
        played = play(strategy, [1, 2, 5], app, max_seconds=seconds, out=tmp_path, resume=True)
    # It waits for the third bucket, and then steps by the median of 100, 0.3 and 0.5.
    assert (played.result.times, played.w) == ({0: 0, 1: 5}, pytest.approx([-0.5]))


@pytest.mark.parametrize("kind", [FedOpt, AdaptiveFedProx, TimelyFL])
def test_an_aggregator_serves_rounds_too(kind):
    def step(call):
        confirmed = {key: value for key, value in call.config.items() if key in ("proximal-mu", "probe", "local-steps")}
        w = {} if "probe" in confirmed else call.w - [100, 0.3, 0.5][call.node]
        return call.reply(w, train_loss=1.0, compute_seconds=1.0, **confirmed)

    played = play(kind(server_optimizer=None, aggregator=MedianOfBuckets()), [1, 1, 1], client(step), num_rounds=1)
    assert played.w == pytest.approx([-0.5])


@pytest.mark.parametrize("kind", [FedAsync, FedCompass, AsyPFL, FedADM])
def test_a_strategy_that_makes_no_mean_refuses_an_aggregator(kind):
    with pytest.raises(SettingError, match=f"{kind.__name__} weighs each update by a rule of its own"):
        kind(aggregator=MedianOfBuckets())


@pytest.mark.parametrize("setting", [{"selector": "oort"}, {"selector": Greedy}, {"aggregator": np.median}])
def test_what_is_no_selector_or_aggregator_is_refused(setting):
    with pytest.raises(SettingError, match=f"{next(iter(setting))} must be"):
        FedBuff(**setting)


class Corrected(Part):
    key = "corrected"

    def __init__(self, training):
        super().__init__(training)
        training.follow(self.key)
        training.attach("echo", training.received["correction"])

    def after_backward(self):
        for name, parameter in self.training.trainable().items():
            parameter.grad += self.training.received["correction"][name]


@dataclass(eq=False)
class Scaffold(FedOpt):
    """Option II of Karimireddy et al., with every control variate held on the server."""

    client_parts = (Corrected,)

    def open_round(self, run):
        if not run.version:
            self.own = {node: {name: 0.0 * array for name, array in run.model.items()} for node in run.online}
        self.mean = {name: sum(own[name] for own in self.own.values()) / len(self.own) for name in run.model}
        return [
            Send(
                node=send.node,
                instructions={"corrected": 1},
                attachments={"correction": {name: self.mean[name] - self.own[send.node][name] for name in run.model}},
                collects=["echo"],
            )
            for send in super().open_round(run)
        ]

    def receive(self, run, update):
        for name, delta in update.delta().items():
            slope = delta / (update.steps * run.config["lr"])
            self.own[update.node][name] = (slope - update.attachments["echo"][name]).astype(np.float32)


# Squared errors whose gradients are w and 2 * (w - 2).
DATA = [TensorDataset(torch.tensor([[x]]), torch.tensor([[y]])) for x, y in ((0.5**0.5, 0.0), (1.0, 2.0))]
TASK = {"lr": 0.1, "local-steps": 2}


def line():
    return torch.nn.Linear(1, 1, bias=False)


def own_loop():
    app = ClientApp()

    @app.train()
    def handle(message, context):
        model, content = line(), message.content
        model.load_state_dict(content["arrays"].to_torch_state_dict())
        loader, sgd = DataLoader(DATA[context.node_config["partition-id"]]), torch.optim.SGD(model.parameters(), 0.1)
        own = {"parts": Scaffold.client_parts, "attachments": content["attachments"]}
        return train(model, loader, torch.nn.MSELoss(), sgd, content["config"], context, **own).reply(message)

    return app


@pytest.mark.parametrize("make", [lambda: TorchClient(line, DATA, loss=torch.nn.MSELoss(), stack=True), own_loop])
def test_a_strategy_brings_its_own_part_and_its_attachments_travel_both_ways_at_their_cost(make, tmp_path):
    fleet, weights = Fleet.scripted([1, 1]).replace(down_mbps=64e-6, up_mbps=32e-6), []
    for rounds in (1, 2):
        model = {"weight": np.ones((1, 1), np.float32)}
        played = play(Scaffold(), fleet, make(), model, TASK, num_rounds=rounds, out=tmp_path, resume=True)
        weights.append(played.arrays["weight"].item())
    # Round 1 reaches 0.81 and 1.36. With corrections of -1.375 and 1.375, round 2 moves by 0.0551 and 0.0819.
    assert weights == pytest.approx([1.085, 1.1535], abs=1e-4)
    assert played.of("dispatch", "bytes") == played.of("arrival", "bytes") == [8, 8]
    assert played.result.times[1] == pytest.approx(1 + 2 + 2)


def test_timing_alone_charges_attachments_as_a_simulation_does():
    fleet, model = Fleet.scripted([1]).replace(down_mbps=64e-6, up_mbps=32e-6), record({"w": np.ones(1, np.float32)})
    timing = simulate_timing(Scaffold(), model, fleet, train_config=TASK, num_rounds=1)
    assert (timing.times[1], timing.bytes_down, timing.bytes_up) == (pytest.approx(5), 8, 8)


def test_timing_alone_gives_an_update_the_attachments_that_it_collects():
    seen = []

    class Reading(FedAsync):
        def assign(self, run):
            return [Send(node=node, collects=["drift"]) for node in run.draw(run.free_slots)]

        def on_update(self, run, update):
            seen.append(update.attachments["drift"])
            return super().on_update(run, update)

    simulate_timing(Reading(), 8, Fleet.scripted([1]), train_config=TASK, num_rounds=2)
    assert seen == [{}, {}]  # like its arrays


def test_a_client_keeps_no_part_of_an_earlier_strategy():
    class Unequipped(Scaffold):
        client_parts = ()

    app, model = TorchClient(line, DATA, loss=torch.nn.MSELoss()), {"weight": np.ones((1, 1), np.float32)}
    play(Scaffold(), [1, 1], app, model, TASK, num_rounds=1)
    with pytest.raises(RunError, match="lacks the metric 'corrected'"):
        play(Unequipped(), [1, 1], app, model, TASK, num_rounds=1)


@pytest.mark.usefixtures("assemble_at_once")
def test_a_deployed_device_gets_the_strategys_part(tmp_path):
    grid = ThreadGrid(client_app.app, [100, 201])
    for node in grid.nodes:
        config = {"partition-id": node % 100, "data": "partition", "state-dir": str(tmp_path / "state")}
        grid.contexts[node] = Context(1, node, config, RecordDict(), {})
    Deployment(Spec(strategies=(f"{__name__}:Scaffold",), model="linear", clients=2, rounds=2)).start(grid, tmp_path)
    arrivals = [event["bytes"] for event in read_events(tmp_path) if event["kind"] == "arrival"]
    assert arrivals == [2 * 650 * 4] * 4


class Collecting(FedAsync):
    def assign(self, run):
        return [Send(node=node, collects={"twice"}) for node in run.draw(run.free_slots)]

    def on_update(self, run, update):
        return super().on_update(run, dataclasses.replace(update, arrays=update.attachments["twice"]))


class Doubling(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0], 2 * parameters[0]], 1, {}


def test_a_numpy_client_uploads_attachments_and_is_refused_those_that_go_down():
    app = ClientApp(client_fn=lambda context: Doubling().to_client())
    assert trace(Collecting(1), [1], app, model=1.0, num_rounds=2)[1].tolist() == [[2], [4]]
    with pytest.raises(RunError, match="A NumPyClient takes one list of arrays"):
        play(Scaffold(), [1], app, num_rounds=1)


def test_a_part_without_a_key_is_refused():
    with pytest.raises(SettingError, match="has a key"):
        TorchClient(line, DATA, parts=[Part])


def test_an_older_strategy_keeps_its_own_selector_and_aggregator():
    @dataclass(eq=False)
    class Declaring(FedBuff):
        aggregator: str = "krum"
        selector: object = len

    class Assigning(FedBuff):
        def __init__(self):
            super().__init__()
            self.aggregator, self.selector = "krum", len

    assert play(Declaring(), [1], num_rounds=2).w == play(Assigning(), [1], num_rounds=2).w == 2
