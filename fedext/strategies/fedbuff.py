"""FedBuff: step once for every few updates, whoever sent them.

Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", AISTATS 2022 (arXiv 2106.06639).
"""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from fedext.core import checks, optimizers, ranges, staleness, stepping
from fedext.core.buffer import Buffer
from fedext.core.errors import SettingError
from fedext.core.events import Drop, Send, Timer, Update, Version
from fedext.core.machine import Run
from fedext.core.optimizers import Moments, Momentum, ServerOptimizer
from fedext.core.staleness import StalenessWeight
from fedext.core.stored import EDITION
from fedext.runtime.settings import Unsaid
from fedext.strategies.base import EventStrategy
from fedext.wire.flower import log

_PLAIN_RATE, _RATE_OF_DEFAULT_BUFFER = Unsaid(1.0), 0.5
_PAUSE = 0.1  # of a node's last task


@dataclass
class FedBuffState:
    buffer: Buffer = field(default_factory=Buffer)
    moments: Moments = field(default_factory=Moments)
    weight: float = 0.0
    discounted_weight: float = 0.0
    paused: set[int] = field(default_factory=set)
    timer_to_set: Timer | None = None


@dataclass(eq=False)
class FedBuff(EventStrategy[FedBuffState]):
    """Lets nodes train without waiting for one another, and steps once for every few updates.

    A node's delta is the model that it was sent minus the one that it trained. The server collects K = `buffer_size`
    deltas in a buffer, and discounts each by s, the `staleness_weight` of its [staleness](docs/concepts.md#staleness).
    Then it makes the next [version](docs/concepts.md#versions) of the model w:

        w = w - server_lr * (sum of s(staleness) * delta) / K

    It asks nothing of a client.

    Examples
    --------
    Two nodes need a second for a task, and so fill a buffer of two every second. Nobody waits for the third.

    >>> from fedext import Fleet, simulate_timing
    >>> from fedext.strategies import FedBuff
    >>> fleet, config = Fleet.scripted([1, 1, 10]), {"local-steps": 1}
    >>> simulate_timing(FedBuff(buffer_size=2), 1000, fleet, train_config=config, num_rounds=3).times
    [0.0, 1.0, 2.0, 3.0]

    Parameters
    ----------
    buffer_size
        K, which may exceed the concurrency. The default is a quarter of the concurrency, rounded up.
    concurrency
        How many nodes train at once. The default is all of them. When a node replies, its place goes to a random idle
        node, which may be the same one.
    server_lr
        The rate of the server's step. Left out, it is 0.5 with the default buffer of a quarter, and otherwise 1. A node
        that trains alone is never stale, so it gets the rate of 1 too.
    staleness_weight
        A [staleness weight](docs/algorithms/fedbuff.md#staleness-weights), by default `Polynomial(0.5)`.
    server_optimizer
        A [server optimiser](docs/algorithms/fedopt.md#server-optimisers), with its own rate, in place of the plain
        step. Staleness acts as momentum already, so `Momentum` gives a warning.
    max_staleness
        Updates that are staler than this are dropped, and do not count towards K. The default keeps all.
    weight_by_examples
        Weigh each delta by its node's examples, and divide by their sum in place of K. This changes the default buffer,
        as the notes explain.
    normalize
        With "weights", the staleness weights are divided out as well. That cancels the discount when the whole buffer
        is stale.
    redispatch
        With "immediate", a node's place is filled as soon as its update arrives. With "after_step", it stays empty
        until that update has been applied, so K must not exceed the concurrency.
    flush
        At `max_seconds`, apply a part-filled buffer, scaled by how full it is, instead of discarding it.

    Notes
    -----
    **Why the default rate is a half.** FedAvg moves the model by 1 / C of each of its C updates. With K = C / 4, an
    update is about four versions stale, so a rate of 1 moves the model by 4 * s(4) / C, which is 1.8 times as far.
    Steps that come a round late oscillate from about 1.6 times as far, if nodes train close to their optimum. If you
    give a `buffer_size` below half the concurrency, try `server_lr=0.5` as well.

    **Weights by examples count only within a buffer**, and a buffer of 1 cancels them. With `weight_by_examples`, the
    default K is therefore the whole concurrency, and a node that has replied waits for the buffer to fill, for up to a
    tenth of its last task. On about equal nodes that is exactly FedAvg. A fast node still counts once for each of its
    updates. Under `redispatch="after_step"` the default K stays a quarter.

    **It is FedAvg on any fleet** with `redispatch="after_step"` and `weight_by_examples=True`, if K, the concurrency
    and the number of nodes are equal.

    Departures from the paper
    -------------------------
    The paper is Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", AISTATS 2022 (arXiv
    2106.06639). We read its abstract. The rules follow its authors' code, FLSim, and APPFL 1.12.0.

    - At second hand, the paper has the division by K, the polynomial discount, and K = 10 with 1,000 nodes at once.
    - The default K and rate, the sampling and the last four parameters are ours. Batch-norm statistics are averaged,
      and not stepped.
    - To carry a rate over: FLSim sums without dividing, so its rate is `server_lr / K`. APPFL divides by all N clients,
      so `server_lr` is its alpha * K / N.
    """

    buffer_size: int | None = None
    concurrency: int | None = None
    server_lr: float = _PLAIN_RATE
    staleness_weight: StalenessWeight = staleness.INVERSE_SQRT
    _: KW_ONLY
    server_optimizer: ServerOptimizer | None = None
    max_staleness: int | None = None
    weight_by_examples: bool = False
    normalize: Literal["count", "weights"] = "count"
    redispatch: Literal["immediate", "after_step"] = "immediate"
    flush: bool = False

    takes_aggregator = takes_privacy = True
    _is_halved = _buffers_a_round = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.optional_whole("buffer_size", self.buffer_size)
        checks.optional_whole("max_staleness", self.max_staleness, at_least=0)
        checks.one_of("normalize", self.normalize, ["count", "weights"])
        checks.one_of("redispatch", self.redispatch, ["immediate", "after_step"])
        staleness.checked(self.staleness_weight)
        if self.promised_privacy and self.weight_by_examples:
            raise SettingError(
                "Privacy counts each update as one, whatever its examples. Leave out weight_by_examples."
            )
        is_unset = isinstance(self.server_lr, Unsaid)
        if self.buffer_size is None:
            # Held slots and a whole round's buffer would wait for the slowest node, as FedAvg does.
            self._buffers_a_round = self.weight_by_examples and self.redispatch == "immediate"
            self._is_halved = is_unset and self.server_optimizer is None and not self._buffers_a_round
        if is_unset:
            self.server_lr = Unsaid(_RATE_OF_DEFAULT_BUFFER if self._is_halved else 1.0)
        if self._is_halved or self._buffers_a_round:
            self.defaults_edition = EDITION
        self._optimizer = optimizers.choose(self.server_optimizer, self.server_lr)
        if self.concurrency is not None:
            self._refuse_unfillable_buffer(self.concurrency)
        if isinstance(self._optimizer, Momentum) and self._optimizer.beta > 0:
            log.warning("Staleness acts as momentum already: with more, FedBuff often stalls or diverges.")

    @classmethod
    def tuning_ranges(cls, concurrency: int) -> ranges.Ranges:
        return {"buffer_size": ranges.counts(1, concurrency), "server_lr": ranges.rates(0.3, 3)}

    def keep_former_defaults(self) -> None:
        super().keep_former_defaults()
        if self._is_halved:
            self.server_lr, self._optimizer = 1.0, optimizers.choose(None)
        self._is_halved = self._buffers_a_round = False

    def initial_state(self, run: Run) -> FedBuffState:
        self._refuse_unfillable_buffer(run.concurrency)
        if self.weight_by_examples and self._size(run) == 1 < run.concurrency:
            log.warning("weight_by_examples does nothing in a buffer of 1. Raise buffer_size to %d.", run.concurrency)
        return FedBuffState()

    def assign(self, run: Run) -> Iterable[Send | Timer]:
        state = self.state
        held = len(state.buffer) if self.redispatch == "after_step" else 0
        free = run.free_slots - held - len(state.paused)
        if held:  # nodes may have left since the start: keep enough slots to fill the buffer
            free = max(free, self._size(run) - held - run.running, int(run.running == 0))
        decisions: list[Send | Timer] = [Send(node=node) for node in run.draw(free, excluding=state.paused)]
        if timer := state.timer_to_set:
            decisions.append(Timer(max(timer.at, run.now), timer.key))
            state.timer_to_set = None
        return decisions

    def on_update(self, run: Run, update: Update) -> Version | Drop | None:
        if self.max_staleness is not None and update.staleness > self.max_staleness:
            return Drop(f"staleness {update.staleness} is above max_staleness")
        discount = staleness.discount(self.staleness_weight, update.staleness)
        weight = update.examples if self.weight_by_examples else 1.0
        state = self.state
        state.buffer = state.buffer or self.new_buffer()
        state.buffer.add(update, weight, discount)
        state.weight += weight
        state.discounted_weight += weight * discount
        if len(state.buffer) >= self._size(run) and state.buffer.is_ready:
            return self._step(run)
        if self._buffers_a_round:
            # Of equal nodes, all but the last would always start from an old model, and be discounted for that.
            state.paused.add(update.node)
            state.timer_to_set = Timer(run.now + _PAUSE * update.seconds, update.node)
        return None

    def on_timer(self, run: Run, key: int) -> Version | None:
        self.state.paused.discard(key)
        return None

    def on_end(self, run: Run) -> Version | None:
        return self._step(run) if self.flush and self.state.buffer else None

    def _step(self, run: Run) -> Version:
        state, buffer = self.state, self.state.buffer
        scale = min(1.0, len(buffer) / self._size(run))
        if self.normalize == "weights" and state.discounted_weight > 0:
            scale *= state.weight / state.discounted_weight
        if self._is_halved and run.concurrency == 1:  # nothing is stale
            scale /= _RATE_OF_DEFAULT_BUFFER
        state.buffer, state.weight, state.discounted_weight = Buffer(), 0.0, 0.0
        state.paused.clear()
        buffer.seal(run.secret, len(buffer))
        return Version(stepping.along_mean(buffer, run.model, self._optimizer, state.moments, scale), buffer.receipts)

    def _size(self, run: Run) -> int:
        return self.buffer_size or (run.concurrency if self._buffers_a_round else math.ceil(run.concurrency / 4))

    def _refuse_unfillable_buffer(self, concurrency: int) -> None:
        if self.redispatch == "after_step" and self.buffer_size and self.buffer_size > concurrency:
            raise SettingError(
                f"A buffer of {self.buffer_size} can never fill: with redispatch='after_step', the {concurrency} "
                "nodes that train at once all wait for it. Lower it, or raise concurrency or min_available_nodes."
            )
