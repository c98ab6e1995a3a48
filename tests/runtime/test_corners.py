"""Uses of the loop that are rare, and right: odd but valid values, ties, and what travels outside the model."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet, Target, simulate_timing
from fedext.core.errors import RunError
from fedext.strategies import FedAsync, FedBuff, FedOpt, Send
from fedext.strategies.fedbuff import FedBuffState
from tests.helpers import assert_lawful, client, play, record
from tests.strategies.contenders import CONFIG, MODEL, STRATEGIES, obedient, train


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_node_without_examples_keeps_no_round_from_opening(name, tmp_path):
    app = obedient(lambda call: train(call, examples=8 * (call.node > 0)))
    for rounds in (3, 8):
        strategy = STRATEGIES[name](min_train_nodes=3)
        speeds = [1, 2, 3, 4] if name == "fedbuff-median" else [1, 2, 3]  # it needs three that have examples
        played = play(strategy, speeds, app, MODEL, CONFIG, num_rounds=rounds, out=tmp_path, resume=True)
    assert played.result.stop_reason == "num_rounds"


def test_ties_under_over_selection_fall_by_the_seed_in_both_simulators():
    def heard(seed):
        played = play(FedOpt(concurrency=4, over_selection=0.5), Fleet.equal(6), num_rounds=30, seed=seed)
        assert_lawful(played.events)
        return played.of("aggregate", "nodes")

    assert {node for nodes in heard(0) for node in nodes} == set(range(6))
    assert heard(0) == heard(0) != heard(1)
    strategy, config = FedOpt(concurrency=4, over_selection=0.5), {"local-steps": 1}
    timing = simulate_timing(strategy, 8, Fleet.equal(6), 1, train_config=config, num_rounds=1)
    assert timing.contributors == set(heard(1)[0])


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize(
    ("names", "options"),
    [
        (("w", "bn.running_mean", "bn.running_var", "n"), {}),
        (("0", "1", "2", "3"), {}),
        (("w", "a", "b", "n"), {"statistics": ["a", "b"]}),
    ],
    ids=["named", "numbered", "declared"],
)
def test_a_negative_variance_never_reaches_the_model(names, options, limit):
    model = dict(zip(names, (np.zeros(1), np.zeros(2), np.ones(2), np.array(0)), strict=True))
    app = client(lambda call: call.reply(model | {names[1]: np.array([-0.5, 0]), names[2]: np.array([-1e30, 1.5])}))
    arrays = play(FedOpt(max_update_norm=limit, **options), [1], app, model, num_rounds=1).arrays
    assert (arrays[names[1]].tolist(), arrays[names[2]].tolist()) == ([-0.5, 0], [1, 1.5])


def test_the_limit_holds_back_statistics_that_alone_are_wild():
    model = {"w": np.zeros(1), "bn.running_var": np.array([3.0, 4.0])}
    app = client(lambda call: call.reply({"w": np.array([0.5]), "bn.running_var": np.array([1e30, 4])}))
    played = play(FedOpt(max_update_norm=2), [1], app, model, num_rounds=1)
    # They have a norm of 5, so they may move by 2 * 5.
    assert (played.w, played.arrays["bn.running_var"]) == (0.5, pytest.approx([13, 4]))


BYTE_A_SECOND = Fleet.scripted([1]).replace(down_mbps=8e-6, up_mbps=8e-6)


def with_extras(call):
    answer = call.reply(curve=[1.0, 2.0, 3.0])
    answer.content["notes"] = ConfigRecord({"blob": bytes(30), "text": "free"})
    return answer


@pytest.mark.parametrize(
    "strategy",
    [FedAsync(), FedAvg(min_train_nodes=1, min_available_nodes=1, min_evaluate_nodes=0, fraction_evaluate=0)],
    ids=type,
)
def test_bytes_and_lists_of_numbers_are_charged_wherever_they_travel(strategy):
    config = {"local-steps": 1, "blob": bytes(100), "pieces": [b"ab", b"c"], "slope": [0.5, 0.25], "names": ["free"]}
    played = play(strategy, BYTE_A_SECOND, client(with_extras), config=config, num_rounds=1)
    down, up = 8 + 100 + 3 + 16, 8 + 24 + 30
    assert (played.of("dispatch", "bytes"), played.of("arrival", "bytes")) == ([down], [up])
    assert played.result.times[1] == pytest.approx(down + 1 + up)
    assert simulate_timing(FedAsync(), 8, BYTE_A_SECOND, train_config=config, num_rounds=1).bytes_down == down


class Unpacking(FedAsync):
    def aggregate_train(self, server_round, replies):
        for reply in replies:
            reply.content["arrays"] = record({"w": reply.content["arrays"]["w"].numpy().astype(float)})
        return super().aggregate_train(server_round, replies)


class Withholding(FedAsync):
    def aggregate_train(self, server_round, replies):
        return None, None


@pytest.mark.parametrize(("strategy", "kind"), [(Unpacking(), "arrival"), (Withholding(), "failure")])
def test_the_log_has_the_bytes_that_travelled_whatever_an_override_makes_of_them(strategy, kind):
    app = client(lambda call: call.reply({"w": call.w.astype(np.float16)}))
    assert play(strategy, BYTE_A_SECOND, app, max_seconds=12).of(kind, "time", "bytes") == [
        (pytest.approx(8 + 1 + 2), 2)
    ]


class Loose(FedAsync):
    def assign(self, run):
        for node in np.array(run.draw(run.free_slots)):
            told = {"scale": np.float32(0.5)}
            yield Send(
                node=node, steps=np.int64(2), instructions=told, returns=run.model.keys(), reports={"x": 0}.keys()
            )

    def on_update(self, run, update):
        assert (update.metric("scale"), update.metric("x")) == (0.5, 1)
        return super().on_update(run, update)


def test_views_and_numpy_numbers_in_a_task_are_sent_resumed_and_timed(tmp_path):
    app = client(lambda call: call.reply(call.w, x=1, scale=call.config["scale"], local_steps=2))
    for rounds in (1, 3):
        played = play(Loose(), [1, 1.25], app, num_rounds=rounds, out=tmp_path, resume=True)
    timing = simulate_timing(Loose(), 8, Fleet.scripted([1, 1.25]), train_config={"local-steps": 1}, num_rounds=3)
    assert list(played.result.times.values()) == timing.times == [0, 2, 2.5, 4]


@pytest.mark.parametrize("number", [np.float32, np.int64, torch.tensor])
def test_a_metric_may_be_a_number_of_numpy_or_pytorch(number, tmp_path):
    strategy = FedAsync(train_metrics_aggr_fn=lambda *_: {"seen": number(1)})
    scoring = {"evaluate_fn": lambda version, arrays: {"score": number(version)}, "target": Target("score", at_least=2)}
    result = play(strategy, [3], num_rounds=5, out=tmp_path, **scoring).result
    assert (result.time_to_target, result.train_metrics_clientapp[1]) == (6, {"seen": 1})


def test_a_client_that_puts_a_numpy_number_into_a_record_is_told_what_to_write():
    with pytest.raises(RunError, match=r"write float\(value\)"):
        play(FedAsync(), [1], client(lambda call: MetricRecord({"loss": np.float32(1)})), num_rounds=1)


def test_an_error_of_several_lines_keeps_its_cause_and_loses_its_traceback():
    def fail(call):
        raise RuntimeError("Error(s) in loading state_dict:\n\tMissing key(s): fc.bias")

    events = []
    with pytest.raises(RunError):
        play(FedAsync(), [1], client(fail), num_rounds=1, watch=events.append)
    cause = "RuntimeError: Error(s) in loading state_dict: Missing key(s): fc.bias"
    assert {event["detail"] for event in events if event["kind"] == "failure"} == {cause}
    assert events[-1]["detail"].endswith(cause)


def evaluations(strategy, nodes, **options):
    asked = []
    app = client(evaluate=lambda call: asked.append(call.node) or {"loss": 1.0})
    played = play(strategy, Fleet.equal(nodes), app, **options)
    return len(asked), played


def test_evaluation_on_the_nodes_grows_no_faster_than_the_fleet():
    def asked(nodes):
        return evaluations(FedAsync(concurrency=2, fraction_evaluate=1), nodes, num_rounds=nodes)[0]

    # All nodes evaluate after 2 updates, then whenever a fifth as many updates as nodes have come, and at the end.
    assert (asked(20), asked(200)) == (6 * 20, 6 * 200)


@pytest.mark.parametrize("strategy", [FedOpt(fraction_evaluate=1), FedAvg()], ids=type)
@pytest.mark.parametrize("end", [{"num_rounds": 16}, {"max_seconds": 1.61}], ids=str)
def test_the_number_of_evaluations_on_the_nodes_can_be_limited_and_the_last_model_gets_one(strategy, end):
    _, played = evaluations(strategy, 2, max_federated_evaluations=4, **end)
    assert played.of("federated_evaluate", "version") == [1, 5, 9, 13, 16]


@dataclass
class CountingState(FedBuffState):
    steps: int = 0


class Counting(FedBuff):
    def __init__(self):
        super().__init__(2)
        self.updates, self._nodes, self.say = 0, [], print

    def initial_state(self, run):
        return CountingState()

    def on_update(self, run, update):
        self.updates += 1
        self._nodes.append(update.node)
        self.last_seen = run.now
        version = super().on_update(run, update)
        self.state.steps += version is not None
        return version


def test_what_a_subclass_keeps_in_attributes_or_in_its_state_is_resumed(tmp_path, caplog):
    play(Counting(), [1, 2.5], num_rounds=2, out=tmp_path)
    play(resumed := Counting(), [1, 2.5], num_rounds=2, out=tmp_path, resume=True)
    assert (resumed.updates, resumed._nodes, resumed.last_seen, resumed.state.steps) == (4, [0, 0, 1, 0], 3, 2)
    assert "restore" not in caplog.text


def test_an_attribute_that_cannot_be_kept_is_named_once(tmp_path, caplog):
    class Opaque(FedAsync):
        def on_update(self, run, update):
            self.smoother = object()
            return super().on_update(run, update)

    play(Opaque(), [1], num_rounds=3, out=tmp_path, checkpoint_seconds=0)
    assert caplog.text.count("attribute smoother holds no plain data") == 1


@pytest.mark.parametrize("name", ["run.json", "events.jsonl", "model.npz"])
def test_a_resume_leaves_a_file_of_the_users_that_has_one_of_our_names(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=r"fedext wrote|Choose another folder"):
        play(FedAsync(), [1], num_rounds=1, out=tmp_path, resume=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}
