"""Small clients and models, and a way to run them and read the log."""

from dataclasses import dataclass

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedext import Fleet, TimedResult, simulate


def record(arrays):
    return ArrayRecord({name: Array.from_numpy_ndarray(np.asarray(value)) for name, value in arrays.items()})


def arrays_of(array_record):
    return {name: array.numpy() for name, array in array_record.items()}


def reply(message, arrays=None, **metrics):
    named = {key.replace("_", "-"): value for key, value in metrics.items()}
    content = RecordDict({"metrics": MetricRecord({"num-examples": 1} | named)})
    if arrays is not None:
        content["arrays"] = record(arrays)
    return Message(content, reply_to=message)


@dataclass
class Call:
    """What a test's client knows. `task` counts the node's tasks from 0."""

    message: Message
    context: object
    task: int

    @property
    def node(self):
        return self.context.node_config["partition-id"]

    @property
    def config(self):
        return self.message.content["config"]

    @property
    def arrays(self):
        return arrays_of(self.message.content["arrays"])

    @property
    def w(self):
        return self.message.content["arrays"]["w"].numpy()

    def reply(self, w=None, **metrics):
        arrays = w if isinstance(w, dict) else {"w": self.w if w is None else np.broadcast_to(w, self.w.shape) * 1.0}
        return reply(self.message, arrays, **metrics)


def client(train=lambda call: call.w + 1, evaluate=None, mods=None):
    """Make a stock ClientApp. `train` returns a reply, or just the new `w`."""
    app = ClientApp(mods=mods)

    @app.train()
    def _train(message, context):
        counter = context.state.setdefault("tasks", MetricRecord({"count": 0}))
        call = Call(message, context, counter["count"])
        counter["count"] += 1
        answer = train(call)
        return answer if isinstance(answer, Message) else call.reply(answer)

    @app.evaluate()
    def _evaluate(message, context):
        done = context.state["tasks"]["count"] if "tasks" in context.state else 0
        return reply(message, **evaluate(Call(message, context, done)))

    return app


def descending(targets, lr=0.1, examples=None, **metrics):
    """Make a client that takes its `local-steps` gradient steps on |w - target|^2 / 2."""

    def train(call):
        w, steps = call.w, call.config["local-steps"]
        for _ in range(steps):
            w = w - lr * (w - np.asarray(targets[call.node]))
        return call.reply(w, local_steps=steps, num_examples=examples[call.node] if examples else 1, **metrics)

    return client(train)


@dataclass
class Played:
    result: TimedResult
    events: list

    @property
    def arrays(self):
        return arrays_of(self.result.arrays)

    @property
    def w(self):
        return self.arrays["w"]

    def of(self, kind, *fields):
        events = [event for event in self.events if event["kind"] == kind]
        if len(fields) == 1:
            return [event[fields[0]] for event in events]
        return [tuple(event[field] for field in fields) for event in events] if fields else events


def play(strategy, fleet, app=None, model=0.0, config=None, watch=lambda event: None, **options):
    """Simulate. A list as `fleet` gives seconds per step, and by default a task is one step."""
    events = []
    if not isinstance(model, ArrayRecord):
        model = record(model if isinstance(model, dict) else {"w": np.atleast_1d(np.asarray(model, dtype=float))})
    result = simulate(
        strategy,
        app or client(),
        model,
        fleet if isinstance(fleet, Fleet) else Fleet.scripted(fleet),
        train_config=ConfigRecord({"local-steps": 1} if config is None else config),
        on_event=lambda event: (events.append(event), watch(event)),
        **options,
    )
    return Played(result, events)


def assert_same_study(one, other, files):
    """Two folders hold the same tables, logs and models, so many in all."""
    names = ("summary.csv", "tuning.csv", "events.jsonl", "model.npz")
    paths = [path.relative_to(one) for path in one.rglob("*") if path.name in names]
    assert len(paths) == files
    assert [path for path in paths if (one / path).read_bytes() != (other / path).read_bytes()] == []


def trace(strategy, fleet, app=None, **options):
    """Simulate, and also return `w` after each version."""
    models = []

    def keep(version, arrays):
        models.append(arrays["w"].numpy())

    return play(strategy, fleet, app, evaluate_fn=keep, **options), np.array(models[1:])


def assert_lawful(events):
    """Check what holds for the log of any of our strategies, from the log alone."""
    assert [event["time"] for event in events] == sorted(event["time"] for event in events)
    assert (events[0]["kind"], events[-1]["kind"]) == ("start", "end")
    online, holding, sent, awaited, held, version = set(events[0]["nodes"]), {}, {}, set(), set(), 0
    for event in events:
        kind, node, task = event["kind"], event.get("node"), event.get("task")
        if kind == "join":
            assert node not in online
            online.add(node)
        elif kind == "leave":
            online.remove(node)
        elif kind == "dispatch":
            assert node in online
            assert node not in holding, "a node holds two tasks"
            assert event["version"] == version
            assert task not in sent
            holding[node], sent[task] = task, event
            awaited.add(task)
        elif kind in ("arrival", "reject", "failure"):
            awaited.remove(task)
            if event.get("reason") not in ("timeout", "deadline"):
                assert holding.pop(node) == task
            if kind == "arrival" and not sent[task].get("note", {}).get("probe"):
                held.add(task)
        elif kind == "late":
            assert task not in awaited
            assert holding.pop(node) == task
        elif kind == "drop":
            assert task in held or "no examples" in event["reason"]
            held.discard(task)
        elif kind == "aggregate":
            assert event["version"] == version + 1
            for applied, member, staleness in zip(event["tasks"], event["nodes"], event["staleness"], strict=True):
                held.remove(applied)
                assert (member, staleness) == (sent[applied]["node"], version - sent[applied]["version"])
            version += 1
    assert events[-1]["unapplied"] == len(held)
