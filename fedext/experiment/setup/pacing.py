"""Clients are told which of the app's own rounds it is, however many versions the strategy makes.

Those rounds are spread evenly over each run, and sent as `server-round`. So a client's schedule, such as a cosine of
`server-round / num-server-rounds`, is played once under every strategy. A legacy `on_fit_config_fn` gets the same
number, but `evaluate_fn` gets the version.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import Message

from fedext.core import keys
from fedext.runtime.settings import RunSettings
from fedext.wire import records

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Pace:
    """Spreads `rounds` evenly over a run, so that a schedule by `server-round` is played once under every strategy."""

    rounds: int
    settings: RunSettings

    def of_training(self, server_round: int, grid: Any) -> int:
        return min(self.rounds, 1 + int(self.rounds * self.settings.share_done(server_round - 1, grid.now) + _ROUNDING))

    def apply_to(self, strategy: Any) -> None:
        """It changes the class, and keeps its name, since a run folder would record a hook on the object."""
        kind, pace = type(strategy), self

        def configure_train(self: Any, server_round: int, arrays: Any, config: Any, grid: Any) -> list[Message]:
            requests = kind.configure_train(self, server_round, arrays, config, grid)
            return _in_round(requests, pace.of_training(server_round, grid))

        strategy.__class__ = type(kind.__name__, (kind,), {"configure_train": configure_train})


def _in_round(requests: Iterable[Message], number: int) -> list[Message]:
    for request in (requests := list(requests)):
        for config in records.config_records(request.content).values():
            if keys.SERVER_ROUND in config:
                config[keys.SERVER_ROUND] = number
    return requests
