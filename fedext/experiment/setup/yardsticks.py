"""Two names for `--strategy` show what federating is worth, by not federating.

- `central` trains one model on all the data. It takes a whole round's steps, one after another, in the time of a mean
  task on the fleet. It is scored on the same test set as the others.
- `alone` trains a model on each client, from the same first model. The clients take turns and lose time on their links
  as under FedBuff, so they get as many steps. Its score is the mean of up to 20 clients' models on the whole test set.
  For a `personal-` or `worst-tenth-` metric, each is scored on its own test data. That is done about ten times a run.

Both are tuned like the others and shown below them, but are not ranked. Compression, privacy and faulty clients do not
apply to them. They cannot be used with `--app`, or deployed.
"""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import Message, MetricRecord

from fedext.core import keys
from fedext.core.events import Receipt, Send, Update, Version
from fedext.core.machine import Run
from fedext.core.target import PERSONAL
from fedext.fleet import Device, Fleet
from fedext.strategies import EventStrategy, FedOpt
from fedext.wire import records


@dataclass(eq=False)
class Centralised(FedOpt):
    """Its one node holds all the data, so a round is plain training."""


def one_machine(fleet: Fleet, task_seconds: Iterable[float]) -> Fleet:
    """Return a machine that does a whole round's steps in the time of a mean task on the fleet."""
    return Fleet([Device(0.0, seconds_per_task=statistics.fmean(task_seconds))], f"one machine for {fleet.name}")


@dataclass(eq=False)
class TrainingAlone(EventStrategy[list[Receipt]]):
    """Nodes take turns as under FedBuff, but each trains a model of its own, and those are what is scored."""

    concurrency: int | None = None

    def initial_state(self, run: Run) -> list[Receipt]:
        return []

    def assign(self, run: Run) -> Iterable[Send]:
        return [Send(node=node, instructions={keys.TRAIN_ALONE: 1}) for node in run.draw(run.free_slots)]

    def on_update(self, run: Run, update: Update) -> Version | None:
        self.state.append(update.receipt)
        if len(self.state) < run.concurrency:
            return None
        receipts, self.state = self.state, []
        return Version({}, receipts)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        for reply in filter(Message.has_content, replies := list(replies)):
            for scores in records.metric_records(reply.content).values():  # the shared model is still the first one
                scores.update(
                    {n.removeprefix(PERSONAL): value for n, value in scores.items() if n.startswith(PERSONAL)}
                )
        return super().aggregate_evaluate(server_round, replies)
