"""The overrides that Flower's tutorials teach."""

from fedext.strategies import FedAsync, FedBuff, Timer
from tests.helpers import assert_lawful, client, play, record


def test_a_rate_that_is_halved_in_configure_train_is_halved_once_for_each_version():
    class Decaying(FedBuff):
        def configure_train(self, server_round, arrays, config, grid):
            if server_round % 5 == 0:
                config["lr"] *= 0.5
            return super().configure_train(server_round, arrays, config, grid)

    seen = set()
    app = client(lambda call: seen.add((call.config["server-round"], call.config["lr"])))
    play(Decaying(buffer_size=10), [1, 2, 3], app, config={"lr": 1.0, "local-steps": 1}, num_rounds=12)
    assert seen == {(server_round, 0.5 ** (server_round // 5)) for server_round in range(1, 13)}


def test_aggregate_train_may_change_the_replies_and_the_model():
    class Meddling(FedBuff):
        def aggregate_train(self, server_round, replies):
            for reply in replies:
                reply.content["arrays"] = record({"w": reply.content["arrays"]["w"].numpy() + 1})
            arrays, metrics = super().aggregate_train(server_round, replies)
            return arrays and record({"w": arrays["w"].numpy() * 10}), metrics

    assert play(Meddling(2), [1], num_rounds=1).w == 20


def test_a_reply_that_aggregate_train_filters_out_is_a_failure():
    class Choosy(FedAsync):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, [r for r in replies if r.metadata.src_node_id != 1])

    played = play(Choosy(), [1, 1], num_rounds=4)
    assert_lawful(played.events)
    assert set(played.of("failure", "node", "reason")) == {(1, "withheld")}


def test_configure_train_may_leave_a_node_out():
    class Choosy(FedAsync):
        def configure_train(self, *arguments):
            return [m for m in super().configure_train(*arguments) if m.metadata.dst_node_id != 1]

    played = play(Choosy(concurrency=1), [1, 1, 1], num_rounds=20)
    assert_lawful(played.events)
    assert set(played.of("dispatch", "node")) == {0, 2}


def test_a_delta_is_taken_from_the_model_that_configure_train_sent():
    class Shifting(FedBuff):
        def configure_train(self, server_round, arrays, config, grid):
            return super().configure_train(server_round, record({"w": [100.0]}), config, grid)

    assert play(Shifting(1), [1], num_rounds=3).w == 3


def test_a_subclass_with_its_own_constructor_and_metric_function():
    class Named(FedBuff):
        def __init__(self, name, **arguments):
            super().__init__(**arguments)
            self.name = name

    def worst(contents, key):
        return max((content["metrics"] for content in contents), key=lambda metrics: metrics["loss"])

    app = client(lambda call: call.reply(loss=float(call.node)))
    result = play(Named("x", buffer_size=3, train_metrics_aggr_fn=worst), [1] * 3, app, num_rounds=1).result
    assert result.train_metrics_clientapp[1]["loss"] == 2


def test_a_task_that_configure_train_leaves_out_frees_its_one_slot():
    class Choosy(FedAsync):
        def configure_train(self, *arguments):
            return [m for m in super().configure_train(*arguments) if m.metadata.dst_node_id != 1]

    assert play(Choosy(concurrency=1), [1, 1, 1], num_rounds=20).of("dispatch", "time") == list(range(20))


def test_timers_for_one_instant_ring_in_the_order_in_which_they_were_set():
    class Timed(FedAsync):
        def assign(self, run):
            return super().assign(run) if run.now else [Timer(1, key) for key in (2, 0, 1)]

        def on_timer(self, run, key):
            rung.append(key)

    rung = []
    play(Timed(), [1], num_rounds=1)
    assert rung == [2, 0, 1]
