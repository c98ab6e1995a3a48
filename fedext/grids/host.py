"""Where tasks really train."""

from abc import ABC, abstractmethod

from flwr.app import Message

from fedext.store.resumable import Resumable
from fedext.wire.flower import FlowerRun


class Host(Resumable, ABC):
    """Runs a request at any moment between `submit` and `fetch`, and knows nothing of virtual time.

    Its snapshot holds the nodes' state. Requests that were not fetched are submitted again after a restore.
    """

    @property
    @abstractmethod
    def run(self) -> FlowerRun: ...

    @abstractmethod
    def node_ids(self, count: int) -> list[int]:
        """Return the node that plays each of `count` devices."""

    @abstractmethod
    def submit(self, request: Message, seed: int) -> None: ...

    @abstractmethod
    def fetch(self, message_id: str) -> Message:
        """Wait for the reply. It is asked for at most once."""

    @abstractmethod
    def settle(self, message_id: str, keep_state: bool) -> None:
        """Forget a request, fetched or not. `keep_state` commits what it wrote to `context.state`."""
