"""The models of one stack, what changes their gradients, and what a step on them must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from fedext.clients.stacked.rules import SGD, Rates, Rule, Tensors, column
from fedext.clients.stacked.streams import Streams

_CLIP_EPSILON = 1e-6  # as in clip_grad_norm_


@dataclass
class Stack:
    """`arrays` are the models, which train in place. Each gradient gains mu * (w - anchor), and its correction.

    `has_padding` says that some labels may be -100. A batch with no other has a loss of NaN, and no gradient.
    """

    arrays: dict[str, torch.Tensor]
    trained: Collection[str]
    rates: Rates
    streams: Streams
    has_padding: bool
    rule: Rule = field(default_factory=SGD)
    clip_norm: float | None = None
    anchors: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # each with the mus
    corrections: dict[str, torch.Tensor] = field(default_factory=dict)
    _memory: dict[str, Any] = field(default_factory=dict, init=False)
    _drifts: dict[int, list[Callable[[], object]]] = field(default_factory=dict, init=False)

    @property
    def is_plain(self) -> bool:
        """Say whether a step is just `drift`, and then minus the rate times the loss's gradient."""
        return self.rule == SGD() and not self.clip_norm

    def step(self, of_loss: Tensors) -> None:
        """Move the first clients, as many as have gradients."""
        gradients, count = dict(of_loss), len(next(iter(of_loss.values())))
        weights = {name: self.arrays[name][:count] for name in gradients}
        for name, (anchor, mus) in self.anchors.items():
            gradients[name] = gradients[name].addcmul(weights[name] - anchor[:count], column(mus, weights[name]))
        for name, correction in self.corrections.items():
            gradients[name] = gradients[name] + correction[:count]
        if self.clip_norm:
            shares = (self.clip_norm / (norms(gradients) + _CLIP_EPSILON)).clamp(max=1)
            gradients = {name: gradient * column(shares, gradient) for name, gradient in gradients.items()}
        self.rule.apply(weights, gradients, self.rates, self._memory)

    def drift(self, count: int) -> None:
        """Take that share of a plain step which is not the loss's, for the first clients."""
        if count not in self._drifts:
            self._drifts = {count: [*self._bound_drifts(count)]}
        for drift in self._drifts[count]:
            drift()

    def _bound_drifts(self, count: int) -> Iterator[Callable[[], object]]:
        """To take these views costs a small model more than to use them."""
        for name, (anchor, mus) in self.anchors.items():
            weights = self.arrays[name][:count]
            yield partial(weights.lerp_, anchor[:count], column(self.rates.each * mus, weights))
        for name, correction in self.corrections.items():
            weights = self.arrays[name][:count]
            yield partial(weights.addcmul_, correction[:count], column(self.rates.each, weights), value=-1)


def norms(arrays: Tensors) -> torch.Tensor:
    """Return each client's L2 norm over all of these."""
    each = [torch.linalg.vector_norm(array.reshape(len(array), -1), dim=1) for array in arrays.values()]
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack(each), dim=0)
    return total


class Step(ABC):
    """Runs a stack's models on a batch for each of the first clients. `outputs` are those of the latest step."""

    outputs: torch.Tensor

    @abstractmethod
    def take(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Train, and return the losses before the step."""

    @abstractmethod
    def measure(
        self, inputs: torch.Tensor, targets: torch.Tensor, batch_statistics: bool = False
    ) -> tuple[torch.Tensor, Tensors]:
        """Return the losses and gradients, as `fedext.clients.losses.measure` does."""

    def squared_gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> Tensors:
        """Return the sums of the squares of single examples' gradients."""
        sums: dict[str, torch.Tensor] = {}
        for example in zip(inputs.split(1, dim=1), targets.split(1, dim=1), strict=True):
            for name, gradient in self.measure(*example)[1].items():
                sums[name] = sums[name].addcmul_(gradient, gradient) if name in sums else gradient.square()
        return sums
