"""A strategy and a model of a user's own."""

from dataclasses import dataclass, field

from torch import nn

from fedext.strategies import EventStrategy, Update, Version


@dataclass
class PairsState:
    waiting: list[Update] = field(default_factory=list)
    pairs: int = 0


@dataclass(eq=False)
class Pairs(EventStrategy[PairsState]):
    share: float = 0.5

    def initial_state(self, run):
        return PairsState()

    def on_update(self, run, update):
        self.state.waiting.append(update)
        if len(self.state.waiting) < 2:
            return None
        (one, other), self.state.waiting = self.state.waiting, []
        self.state.pairs += 1
        arrays = {name: self.share * one.arrays[name] + (1 - self.share) * other.arrays[name] for name in run.model}
        return Version(arrays, [one.receipt, other.receipt], note={"pairs": self.state.pairs})


def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
